"""A stand-in for onnxruntime's InferenceSession. A program that needs more of onnxruntime should use the provider."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from anyshape import targets
from anyshape.api.compilation import OnnxSource, compile
from anyshape.api.container import is_saved_model
from anyshape.api.model import load
from anyshape.compiler.ir import Port, Program
from anyshape.compiler.kinds import Declared
from anyshape.compiler.symbolic import Symbol
from anyshape.errors import InputError, TargetError

if TYPE_CHECKING:
    import onnx

Providers: TypeAlias = "Sequence[str | tuple[str, Mapping[str, Any]]]"

_CPU, _OURS = "CPUExecutionProvider", "AnyshapeExecutionProvider"
_GPU_PROVIDERS = ("CUDA", "Tensorrt", "NvTensorRTRTX", "ROCM", "MIGraphX")
_TARGETS = {_CPU: "cpu", _OURS: "auto"} | {f"{name}ExecutionProvider": "gpu" for name in _GPU_PROVIDERS}
_IGNORED_KEYWORDS = ("disabled_optimizers", "enable_fallback", "read_config_from_model")  # onnxruntime's own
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
        kind = f"tensor({_TYPE_NAMES.get(port.dtype.name, port.dtype.name)})"
        if isinstance(port, Declared):
            kind = f"seq({kind})" if port.sequence else kind
            kind = f"optional({kind})" if port.optional else kind
        return NodeArg(port.name, kind, shape)


@dataclass(frozen=True)
class ModelMetadata:
    """What an ONNX file says of itself."""

    producer_name: str = ""
    graph_name: str = ""
    graph_description: str = ""
    domain: str = ""
    description: str = ""
    version: int = 2**63 - 1  # what onnxruntime gives for none
    custom_metadata_map: dict[str, str] = field(default_factory=dict)

    @staticmethod
    def of(model: onnx.ModelProto) -> ModelMetadata:
        return ModelMetadata(
            model.producer_name,
            model.graph.name,
            model.graph.doc_string,
            model.domain,
            model.doc_string,
            model.model_version if model.HasField("model_version") else ModelMetadata.version,
            {entry.key: entry.value for entry in model.metadata_props},
        )


@dataclass
class SessionOptions:
    """Those of a session that was given none."""

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0


class InferenceSession:
    """Takes the place of `onnxruntime.InferenceSession`. `model` is the compiled model behind it.

    The target is that of the first of `providers` that works here; with none given it is "auto". Of `sess_options`,
    only `intra_op_num_threads` counts, and of a provider's options only `device_id`. Keywords that are not
    onnxruntime's go to `anyshape.compile`, or to `anyshape.load` if the path is that of a saved model.
    """

    def __init__(
        self,
        path_or_bytes: OnnxSource,
        sess_options: Any = None,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **options: Any,
    ) -> None:
        options = {name: value for name, value in options.items() if name not in _IGNORED_KEYWORDS}
        options.setdefault("threads", getattr(sess_options, "intra_op_num_threads", 0) or None)
        self._sess_options = sess_options or SessionOptions(options["threads"] or 0)
        self._model_path = os.fspath(path_or_bytes) if isinstance(path_or_bytes, str | os.PathLike) else None
        self._metadata, self._overridable = ModelMetadata(), list[NodeArg]()
        chosen: dict[str, Mapping[str, Any]] = {}
        if self._model_path and is_saved_model(Path(self._model_path)):
            if unusable := sorted(options.keys() - {"threads", "device"}):
                raise InputError(f"'{self._model_path}' is compiled already, so it takes no {', '.join(unusable)}")
            self.model = load(self._model_path, **options)
        else:
            if providers and "target" not in options:
                name, settings = _first_working(providers, provider_options or ())
                options = {"target": _TARGETS[name], "device": _device(settings)} | options
                chosen[name] = settings
            self.model = compile(path_or_bytes, **options)
            if not isinstance(path_or_bytes, Program):
                self._metadata, self._overridable = _described(path_or_bytes)
        self._providers = chosen or ({_OURS: {}} if self.model.target.startswith("gpu") else {})
        self._providers.setdefault(_CPU, {})  # onnxruntime always lists it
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

    def get_overridable_initializers(self) -> list[NodeArg]:
        return list(self._overridable)

    def get_modelmeta(self) -> ModelMetadata:
        return self._metadata

    def get_providers(self) -> list[str]:
        return list(self._providers)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {name: {key: str(x) for key, x in settings.items()} for name, settings in self._providers.items()}

    def get_session_options(self) -> Any:
        return self._sess_options


def _described(source: OnnxSource) -> tuple[ModelMetadata, list[NodeArg]]:
    """A model's metadata, and the initialisers that it lists as inputs, which a run may give from IR version 4 on."""
    import onnx  # not at the top, since running a saved model must not import it

    from anyshape.frontend.loading import load_model

    model = load_model(source, weights_in_place=True).proto
    stored = {x.name for x in model.graph.initializer} if model.ir_version >= 4 else set()
    overridable = [
        NodeArg(
            x.name,
            f"tensor({onnx.TensorProto.DataType.Name(x.type.tensor_type.elem_type).lower()})",
            [dim.dim_param or dim.dim_value for dim in x.type.tensor_type.shape.dim],
        )
        for x in model.graph.input
        if x.name in stored
    ]
    return ModelMetadata.of(model), overridable


def _device(settings: Mapping[str, Any]) -> int:
    return int(settings.get("device_id", 0))


def _first_working(
    providers: Providers, provider_options: Sequence[Mapping[str, Any]]
) -> tuple[str, Mapping[str, Any]]:
    """The first provider whose target works here, with its options. If we know none of them, that is the CPU's."""
    beside = [*provider_options, *[{}] * len(providers)]
    entries = [(entry, settings) if isinstance(entry, str) else entry for entry, settings in zip(providers, beside)]
    if not any(name in _TARGETS for name, _ in entries):
        entries.append((_CPU, {}))
    reasons = []
    for name, settings in entries:
        try:
            if name not in _TARGETS:
                raise TargetError("anyshape has no target for it")
            targets.resolve(_TARGETS[name], _device(settings or {}))
        except TargetError as error:
            reasons.append(f"{name}: {error}")
            continue
        if reasons:
            targets.log.warning("using %s in place of %s", name, "; ".join(reasons))
        return name, settings or {}
    raise TargetError(f"none of the providers works here. {'; '.join(reasons)}")
