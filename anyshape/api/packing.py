"""Sequences and optionals as a caller has them, which is as lists and None, and as the tensors that a program has."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import Array
from anyshape.compiler.ir import Port
from anyshape.compiler.kinds import Declared, Packing
from anyshape.targets import signature
from anyshape.targets.signature import on_host


def shape_of(port: Port, x: Any) -> tuple[int, ...]:
    shape = getattr(x, "shape", None)
    return signature.host_array(port, on_host(port.name, x)).shape if shape is None else tuple(shape)


def packed_shapes(port: Declared, value: Any) -> list[tuple[int, ...]]:
    """The shapes of an input's `tensors`."""
    shapes = [shape_of(port, x) for x in (value if port.sequence else [value])]
    if (ragged := port.packing.ragged) is None:
        return shapes
    rooms = [max([int(sym.lower(dim)), *(shape[axis] for shape in shapes)]) for axis, dim in enumerate(port.dims)]
    return [(len(shapes), *rooms), *[(len(shapes),)] * len(ragged)]


def packed(port: Declared, items: Sequence[Any], dtype: np.dtype[Any]) -> list[Array]:
    """The values of a sequence's `tensors`, with items of `dtype`."""
    ports = [Port(f"{port.name}[{at}]", dtype, ()) for at in range(len(items))]
    arrays = [signature.host_array(item, on_host(item.name, x)) for item, x in zip(ports, items)]
    if (ragged := port.packing.ragged) is None:
        return arrays
    stack = np.zeros(packed_shapes(port, arrays)[0], dtype)
    for at, x in enumerate(arrays):
        stack[at, ...][tuple(map(slice, x.shape))] = x
    return [stack, *(np.array([x.shape[axis] for x in arrays], np.int64) for axis in ragged)]


def unpacked(name: str, packing: Packing, tensors: Iterator[Any]) -> Any:
    """An output, made of as many of `tensors` as its packing takes."""
    is_present = not packing.optional or bool(on_host(name, next(tensors)))
    value: Any
    if packing.ragged is not None:
        stack = on_host(name, next(tensors))
        extents = {axis: on_host(name, next(tensors)).tolist() for axis in packing.ragged}
        value = []
        for at in range(len(stack)):
            cuts = [slice(extents[axis][at] if axis in extents else None) for axis in range(stack.ndim - 1)]
            value.append(np.array(stack[at, *cuts], order="C"))
    else:
        value = next(tensors) if packing.length is None else [next(tensors) for _ in range(packing.length)]
    return value if is_present else None
