"""Ops that fetch each element from a place that depends on its index or on other tensors. They fuse like views."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import Array, DType
from anyshape.compiler.ir import Op
from anyshape.compiler.shape import Dims, Shape
from anyshape.errors import InputError
from anyshape.ops.views import concrete, replaced


@dataclass(frozen=True)
class Concat(Op):
    """Join tensors along an axis."""

    axis: int

    def shape(self, *parts: Shape) -> Shape:
        self.require(bool(parts) and 0 <= self.axis < parts[0].rank, f"there is no axis {self.axis}")
        if len({(x.dtype, replaced(x.dims, self.axis, 0), x.rank) for x in parts}) != 1:
            self.require(False, f"cannot join {', '.join(map(str, parts))} along axis {self.axis}")
        size = sym.total(x.dims[self.axis] for x in parts)
        return Shape.dense(parts[0].dtype, replaced(parts[0].dims, self.axis, size))

    def evaluate(self, *parts: Array) -> Array:
        return np.concatenate(parts, self.axis)


@dataclass(frozen=True)
class Pad(Op):
    """Surround a tensor with copies of a rank-0 `fill`. A negative amount crops."""

    before: Dims
    after: Dims

    def shape(self, x: Shape, fill: Shape) -> Shape:
        self.require(len(self.before) == len(self.after) == x.rank, f"its rank is not that of {x}")
        self.require((fill.dtype, fill.rank) == (x.dtype, 0), f"cannot pad {x} with {fill}")
        return Shape.dense(x.dtype, [a + dim + b for a, dim, b in zip(self.before, x.dims, self.after)])

    def evaluate(self, x: Array, fill: Array) -> Array:
        amounts = list(concrete(zip(self.before, self.after)))
        grown = np.full([max(a, 0) + n + max(b, 0) for n, (a, b) in zip(x.shape, amounts)], fill, x.dtype)
        grown[tuple(slice(max(a, 0), max(a, 0) + n) for n, (a, _) in zip(x.shape, amounts))] = x
        return np.asarray(grown[tuple(slice(max(-a, 0), n + min(b, 0)) for n, (a, b) in zip(grown.shape, amounts))])


def indexed_dims(op: Op, axis: int, data: Shape, indices: Sequence[Shape]) -> Dims:
    """The dims of `data[:, ..., indices[0], indices[1], ...]`, where the first index addresses `axis`."""
    op.require(bool(indices) and 0 <= axis <= data.rank - len(indices), f"too many indices for {data}")
    op.require(all((x.dtype, x.dims) == (DType.i64, indices[0].dims) for x in indices), "indices are i64 of equal dims")
    return (*data.dims[:axis], *indices[0].dims, *data.dims[axis + len(indices) :])


def checked_indices(axis: int, data: Array, indices: Sequence[Array]) -> tuple[slice | Array, ...]:
    for extent, index in zip(data.shape[axis:], indices):
        if (bad := index[(index < -extent) | (index >= extent)]).size:
            raise InputError(f"index {bad.flat[0]} is out of range for an axis of size {extent}")
    return (*[slice(None)] * axis, *indices)


@dataclass(frozen=True)
class Gather(Op):
    """NumPy's advanced indexing, with an index tensor for each of the consecutive axes from `axis` on.

    A negative index counts from the end, and one out of range is an error.
    """

    axis: int

    def shape(self, data: Shape, *indices: Shape) -> Shape:
        return Shape.dense(data.dtype, indexed_dims(self, self.axis, data, indices))

    def evaluate(self, data: Array, *indices: Array) -> Array:
        return np.asarray(data[checked_indices(self.axis, data, indices)], data.dtype)
