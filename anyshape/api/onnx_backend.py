"""The adapter to the `onnx.backend` interface."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from anyshape import targets
from anyshape.api.compilation import compile
from anyshape.api.model import Model
from anyshape.errors import Error, InputError, TargetError
from anyshape.frontend import NeedsValues, import_model

_TARGETS = {"CPU": "cpu", "CUDA": "gpu", "GPU": "gpu"}
_OPTIONS = ("dims", "input_dims", "precision", "keep_io_types", "threads", "seed", "calibration")


class BackendRep(base.BackendRep):
    """A prepared model. `model` is the compiled model behind it."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._outputs_type = base.namedtupledict("Outputs", [port.name for port in model.outputs])

    def run(self, inputs: Any, **options: Any) -> tuple[Any, ...]:
        """The outputs, by position or by name, for inputs in a list, in a dict or as one array."""
        outputs = self.model.run(inputs if isinstance(inputs, Mapping | list | tuple) else [inputs], **options)
        return self._outputs_type(*outputs)


class Backend(base.Backend):
    """A device is "CPU", or "GPU" or "CUDA" with an optional ":index". Other options are those of `compile`."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        try:
            targets.resolve(*_target(device))
        except (InputError, TargetError):
            return False
        return True

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **options: Any) -> bool:
        try:
            import_model(model, dims=options.get("dims"), input_dims=options.get("input_dims"))
        except Error as error:
            if not isinstance(error, NeedsValues):
                return False
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **options: Any) -> BackendRep:
        target, index = _target(device)
        passed = {name: options[name] for name in _OPTIONS if name in options}  # onnx's runner adds some of its own
        return BackendRep(compile(model, options.get("target", target), device=index, **passed))

    @classmethod
    def run_model(cls, model: onnx.ModelProto, inputs: Any, device: str = "CPU", **options: Any) -> tuple[Any, ...]:
        return cls.prepare(model, device, **options).run(inputs)

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **options: Any
    ) -> tuple[Any, ...]:
        """Run one node, at the opset `opset_version` or else the newest."""
        names = [name for name in node.input if name]
        if not isinstance(inputs, Mapping) and len(inputs) != len(names):
            raise InputError(f"the node has {len(names)} inputs, but {len(inputs)} were given")
        arrays = {
            name: np.asarray(x) for name, x in (inputs.items() if isinstance(inputs, Mapping) else zip(names, inputs))
        }
        ports = [
            onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in arrays.items()
        ]
        results = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        version = options.get("opset_version", 1 if node.domain else onnx.defs.onnx_opset_version())
        graph = onnx.helper.make_graph([node], "node", ports, results)
        model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid(node.domain, version)])
        return cls.run_model(model, arrays, device, **options)


def _target(device: str) -> tuple[str, int]:
    kind, _, index = device.upper().partition(":")
    if kind not in _TARGETS or not (index or "0").isdecimal():
        raise InputError(f"unknown device '{device}': use {', '.join(_TARGETS)}")
    return _TARGETS[kind], int(index or 0)
