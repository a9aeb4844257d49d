"""Models in which an input's value decides a rank or an axis. They are compiled once for each such value."""

from __future__ import annotations

import logging
import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from anyshape.api.model import Model, ordered
from anyshape.compiler.dtype import Array
from anyshape.compiler.ir import Port, Program
from anyshape.errors import InputError, ModelError
from anyshape.frontend import NeedsValues, Source, import_model
from anyshape.frontend.loading import ModelFile, load_model
from anyshape.frontend.signature import DimBounds, InputDims, declared_outputs, input_shapes
from anyshape.targets.signature import host_array

MAX_VARIANTS = 32

_log = logging.getLogger("anyshape")


def compile_onnx(
    source: Source,
    compile_program: Callable[[Program], Model],
    *,
    target: str,
    dims: DimBounds | None = None,
    input_dims: InputDims | None = None,
) -> Model:
    """Import a model and compile it, now if it can be and otherwise when its deciding values are known."""
    try:
        program = import_model(source, dims=dims, input_dims=input_dims)
    except NeedsValues as need:
        _log.warning("%s, so the model is compiled once for each value", need)
        return SpecialisingModel(load_model(source), need.names, compile_program, target, dims or {}, input_dims or {})
    return compile_program(program)


class SpecialisingModel(Model):
    """Keeps the most recently used variants. `outputs` and `launches` describe the one that ran last."""

    def __init__(
        self,
        file: ModelFile,
        deciding: Sequence[str],
        compile_program: Callable[[Program], Model],
        target: str,
        dims: DimBounds,
        input_dims: InputDims,
    ) -> None:
        self._file, self._compile, self._dims, self._input_dims = file, compile_program, dims, input_dims
        self._deciding = list(deciding)
        self._variants: OrderedDict[tuple[object, ...], Model] = OrderedDict()
        self._lock = threading.Lock()
        shapes = input_shapes(file.proto.graph, dims, input_dims)
        self.inputs = tuple(Port(name, shape.dtype.numpy, shape.dims) for name, shape in shapes.items())
        self.outputs = declared_outputs(file.proto.graph)
        self.target, self.launches, self.host_ops = target, (), ()

    def run(
        self,
        inputs: Mapping[str, Any] | Sequence[Any],
        *,
        out: Mapping[str, Any] | Sequence[Any] | None = None,
        stream: Any = None,
    ) -> list[Any]:
        given = ordered("input", [port.name for port in self.inputs], inputs)
        with self._lock:
            model = self._variant(given)
            self.target, self.outputs, self.launches = model.target, model.outputs, model.launches
        return model.run(given, out=out, stream=stream)

    def _variant(self, given: Sequence[Any]) -> Model:
        while True:
            values = {port.name: _value(port, x) for port, x in zip(self.inputs, given) if port.name in self._deciding}
            key = tuple((name, x.shape, x.tobytes()) for name, x in values.items())
            if key in self._variants:
                self._variants.move_to_end(key)
                return self._variants[key]
            try:
                program = import_model(self._file, dims=self._dims, input_dims=self._input_dims, values=values)
                break
            except NeedsValues as need:  # one that lay beyond the node at which the last import stopped
                self._deciding += need.names
            except ModelError as error:
                raise InputError(f"with {_described(values)}: {error}") from None
        _log.info("compiling for %s", _described(values))
        self._variants[key] = model = self._compile(program)
        if len(self._variants) > MAX_VARIANTS:
            self._variants.popitem(last=False)[1].synchronize()
        return model

    def synchronize(self) -> None:
        with self._lock:
            for model in self._variants.values():
                model.synchronize()

    def save(self, path: object) -> NoReturn:
        self.__reduce__()

    def __reduce__(self) -> NoReturn:
        names = ", ".join(f"'{name}'" for name in self._deciding)
        raise ModelError(f"the model cannot be saved, since it is compiled for each value of {names}")


def _value(port: Port, x: Any) -> Array:
    if hasattr(x, "__dlpack_device__") and not isinstance(x, np.ndarray):
        try:
            x = np.from_dlpack(x, device="cpu")
        except (TypeError, ValueError, BufferError, RuntimeError) as error:
            raise InputError(
                f"input '{port.name}' decides a rank or an axis, so the host must read it: {error}"
            ) from None
    return host_array(port, x)


def _described(values: Mapping[str, Array]) -> str:
    return ", ".join(f"{name} = {x.tolist()}" for name, x in values.items())
