"""A stand-in for onnxruntime's InferenceSession."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from anyshape import targets
from anyshape.api.compilation import OnnxSource, compile
from anyshape.api.container import is_saved_model
from anyshape.api.model import load
from anyshape.compiler.ir import Port
from anyshape.compiler.symbolic import Symbol
from anyshape.errors import InputError, TargetError

_GPU_PROVIDERS = ("CUDA", "Tensorrt", "ROCM", "MIGraphX")
_TARGETS = {"CPUExecutionProvider": "cpu"} | {f"{name}ExecutionProvider": "gpu" for name in _GPU_PROVIDERS}
_TYPE_NAMES = {"float32": "float", "float64": "double"}


@dataclass(frozen=True)
class NodeArg:
    """An input or output. A symbolic dim is given by its name, or by its formula."""

    name: str
    type: str
    shape: list[int | str]

    @staticmethod
    def of(port: Port) -> NodeArg:
        shape = [d if isinstance(d, int) else d.name if isinstance(d, Symbol) else str(d) for d in port.dims]
        return NodeArg(port.name, f"tensor({_TYPE_NAMES.get(port.dtype.name, port.dtype.name)})", shape)


class InferenceSession:
    """Takes the place of `onnxruntime.InferenceSession`. `model` is the compiled model behind it.

    The target is that of the first of `providers` that works here; with none given it is "auto". Of `sess_options`,
    only `intra_op_num_threads` counts, and of a provider's options only `device_id`. Other keywords go to
    `anyshape.compile`, or to `anyshape.load` if the path is that of a saved model.
    """

    def __init__(
        self,
        path_or_bytes: OnnxSource,
        sess_options: Any = None,
        providers: Sequence[str | tuple[str, Mapping[str, Any]]] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **options: Any,
    ) -> None:
        options.setdefault("threads", getattr(sess_options, "intra_op_num_threads", 0) or None)
        if isinstance(path_or_bytes, str | Path) and is_saved_model(Path(path_or_bytes)):
            if unusable := sorted(options.keys() - {"threads", "device"}):
                raise InputError(f"'{path_or_bytes}' is compiled already, so it takes no {', '.join(unusable)}")
            self.model = load(path_or_bytes, **options)
        else:
            if providers and "target" not in options:
                options = _first_working(providers, provider_options or ()) | options
            self.model = compile(path_or_bytes, **options)
        self._positions = {port.name: position for position, port in enumerate(self.model.outputs)}

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        """The named outputs, or all of them if `output_names` is None or empty."""
        for name in output_names or ():
            if name not in self._positions:
                raise InputError(f"unknown output '{name}'. The model's outputs are: {', '.join(self._positions)}")
        outputs = self.model.run(input_feed)
        return [outputs[self._positions[name]] for name in output_names] if output_names else outputs

    def get_inputs(self) -> list[NodeArg]:
        return [NodeArg.of(port) for port in self.model.inputs]

    def get_outputs(self) -> list[NodeArg]:
        return [NodeArg.of(port) for port in self.model.outputs]


def _first_working(
    providers: Sequence[str | tuple[str, Mapping[str, Any]]], provider_options: Sequence[Mapping[str, Any]]
) -> dict[str, Any]:
    """The arguments of `compile` for the first provider whose target works here."""
    reasons = []
    for position, provider in enumerate(providers):
        beside = provider_options[position] if position < len(provider_options) else {}
        name, settings = (provider, beside) if isinstance(provider, str) else provider
        try:
            if name not in _TARGETS:
                raise TargetError("anyshape has no target for it")
            targets.resolve(_TARGETS[name], device := int(settings.get("device_id", 0)))
        except TargetError as error:
            reasons.append(f"{name}: {error}")
            continue
        if reasons:
            targets.log.warning("using %s in place of %s", name, "; ".join(reasons))
        return {"target": _TARGETS[name], "device": device}
    raise TargetError(f"none of the providers works here. {'; '.join(reasons)}")
