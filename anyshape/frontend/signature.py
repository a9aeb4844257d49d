"""The types and symbolic dims of a model's inputs."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import TypeAlias

import numpy as np
import onnx

from anyshape.compiler.kinds import Declared
from anyshape.compiler.symbolic import Dim, Symbol
from anyshape.errors import InputError, ModelError
from anyshape.frontend.tensors import dtype_of

DimBounds: TypeAlias = "Mapping[str, int | tuple[int | None, int | None]]"
InputDims: TypeAlias = "Mapping[str, Sequence[int | str | None]]"


def declared_inputs(model: onnx.ModelProto, dims: DimBounds, input_dims: InputDims) -> tuple[Declared, ...]:
    """The inputs that a caller may give. From IR version 4 on, those include the initialisers that are listed."""
    graph = model.graph
    stored = {x.name for x in graph.initializer} | {x.values.name for x in graph.sparse_initializer}
    inputs = {x.name: x for x in graph.input if x.name not in stored or (model.ir_version >= 4 and _is_plain(x))}
    _check_names("input_dims", "input", input_dims, list(inputs))
    stated = {name: _stated_dims(x, input_dims.get(name)) for name, x in inputs.items()}
    names = dict.fromkeys(dim for axes in stated.values() for dim in axes or () if _is_name(dim))
    for name, axes in stated.items():
        for axis, dim in enumerate(axes or ()):
            if axes and not _is_name(dim) and not (isinstance(dim, int) and dim >= 0):
                fresh = f"{name}_{axis}"
                while fresh in names:
                    fresh += "_"
                names[fresh], axes[axis] = None, fresh
    _check_names("dims", "symbol", dims, [str(name) for name in names])
    ports = []
    for name, x in inputs.items():
        sizes = tuple(d if isinstance(d, int) else _bounded(d, dims) for d in stated[name] or ())
        ports.append(replace(_port("input", x), dims=sizes, ranked=stated[name] is not None, stored=name in stored))
    return tuple(ports)


def declared_outputs(graph: onnx.GraphProto) -> tuple[Declared, ...]:
    """What the file says of the outputs, for when nothing better can be derived."""
    return tuple(_port("output", y) for y in graph.output)


def _unwrapped(x: onnx.ValueInfoProto) -> tuple[onnx.TypeProto, bool, bool]:
    """The type of the tensors in a value, whether the value is optional, and whether it is a sequence."""
    inner = x.type.optional_type.elem_type if (optional := x.type.HasField("optional_type")) else x.type
    inner = inner.sequence_type.elem_type if (sequence := inner.HasField("sequence_type")) else inner
    return inner, optional, sequence


def _port(role: str, x: onnx.ValueInfoProto) -> Declared:
    inner, optional, sequence = _unwrapped(x)
    stated = inner.tensor_type
    try:
        dtype = dtype_of(stated.elem_type or onnx.TensorProto.FLOAT * (role == "output")).numpy
    except ModelError as error:
        raise ModelError(f"{role} '{x.name}': {error}") from None
    dims = [
        d.dim_value if d.HasField("dim_value") else Symbol(str(d.dim_param) or f"{x.name}_{axis}")
        for axis, d in enumerate(stated.shape.dim)
    ]
    return Declared(x.name, dtype, tuple(dims), stated.HasField("shape"), optional=optional, sequence=sequence)


def _is_plain(x: onnx.ValueInfoProto) -> bool:
    """Whether it is a tensor of a type that an input can have."""
    try:
        dtype_of(x.type.tensor_type.elem_type)
    except ModelError:
        return False
    return True


def _is_name(dim: int | str) -> bool:
    return isinstance(dim, str) and dim not in ("", "?", "None", "-1")


def _check_names(option: str, kind: str, given: Mapping[str, object], real: list[str]) -> None:
    if not isinstance(given, Mapping):
        raise InputError(f"{option} must map {kind} names to sizes, but is {given!r}")
    for name in given:
        if name not in real:
            listed = ", ".join(f"'{x}'" for x in real) or "none"
            raise InputError(f"{option}: the model has no {kind} '{name}'; it has {listed}")


def _stated_dims(x: onnx.ValueInfoProto, restated: Sequence[int | str | None] | None) -> list[int | str] | None:
    """None if the rank is unknown. In a sequence, a name does not say that the items agree, so it is dropped."""
    inner, _, sequence = _unwrapped(x)
    if (kind := inner.WhichOneof("value")) != "tensor_type":
        what = f"a {kind.removesuffix('_type').replace('_', ' ')}" if kind else "no type"
        raise ModelError(f"input '{x.name}' has {what}, and only tensors, sequences and optionals are supported")
    shape, known = inner.tensor_type.shape, inner.tensor_type.HasField("shape")
    dims: list[int | str] = [d.dim_value if d.HasField("dim_value") else str(d.dim_param) for d in shape.dim]
    if restated is not None:
        listed = isinstance(restated, list | tuple) or getattr(restated, "ndim", 0) == 1
        if not listed or not all(d is None or isinstance(d, Integral | str) for d in restated):
            raise InputError(f"input_dims: '{x.name}' needs a list of sizes and names, but got {restated!r}")
        if known and dims and len(restated) != len(dims):
            raise InputError(f"input_dims: '{x.name}' has rank {len(dims)}, but {len(restated)} dims were given")
        dims = ["" if d is None else d if isinstance(d, str) else int(d) for d in restated]
    elif not known:
        return None
    return [dim if isinstance(dim, int) or not sequence else "" for dim in dims]


def _bounded(name: str, dims: DimBounds) -> Dim:
    bounds = dims.get(name, (None, None))
    bounds = bounds.tolist() if isinstance(bounds, np.ndarray) else bounds
    pair = tuple(bounds) if isinstance(bounds, tuple | list) else (bounds, bounds)
    if len(pair) == 2 and all(x is None or isinstance(x, Integral) for x in pair):
        lo, hi = int(pair[0] or 0), math.inf if pair[1] is None else int(pair[1])
        if 0 <= lo <= hi:
            return lo if lo == hi else Symbol(name, lo, hi)
    raise InputError(f"dims: '{name}' needs a size or bounds (lo, hi) with 0 <= lo <= hi, but got {bounds!r}")
