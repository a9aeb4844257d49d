"""Ops whose elements depend on one another, so that each is a kernel of its own."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from anyshape.compiler.dtype import Array, DType
from anyshape.compiler.ir import Op
from anyshape.compiler.shape import Shape
from anyshape.compiler.symbolic import Dim
from anyshape.ops.indexing import checked_indices, indexed_dims
from anyshape.ops.pointwise import widened
from anyshape.ops.reduction import COMBINERS
from anyshape.ops.scalar import SCALARS
from anyshape.ops.views import concrete


def _ufunc(combiner: str) -> np.ufunc:
    function = SCALARS[combiner].numpy
    assert isinstance(function, np.ufunc)
    return function


@dataclass(frozen=True)
class Cumulative(Op):
    """The inclusive scan along the last axis."""

    combiner: str

    def shape(self, x: Shape) -> Shape:
        self.require(self.combiner in COMBINERS and x.rank > 0, f"cannot scan {x} with {self.combiner}")
        return Shape.dense(x.dtype, x.dims)

    def evaluate(self, x: Array) -> Array:
        wide = widened(x)
        return _ufunc(self.combiner).accumulate(wide, -1, wide.dtype).astype(x.dtype)


@dataclass(frozen=True)
class Scatter(Op):
    """A copy of `data` with `updates` put where `Gather(axis)` would fetch them.

    They replace the old elements or are combined with them, in row-major order.
    """

    axis: int
    combiner: str | None = None

    def shape(self, data: Shape, updates: Shape, *indices: Shape) -> Shape:
        fits = (updates.dtype, updates.dims) == (data.dtype, indexed_dims(self, self.axis, data, indices))
        self.require(fits and self.combiner in (None, *COMBINERS), f"cannot scatter {updates} into {data}")
        return Shape.dense(data.dtype, data.dims)

    def evaluate(self, data: Array, updates: Array, *indices: Array) -> Array:
        result, where = data.copy(), checked_indices(self.axis, data, indices)
        if self.combiner is None:
            result[where] = updates
        else:
            _ufunc(self.combiner).at(result, concrete(where), updates)
        return result


@dataclass(frozen=True)
class TopK(Op):
    """The positions of the `count` largest or smallest elements along the last axis, in that order.

    Of equal elements the earlier comes first. NaN is larger than everything.
    """

    count: Dim
    largest: bool = True

    def shape(self, x: Shape) -> Shape:
        self.require(x.rank > 0, "a scalar has no last axis")
        return Shape.dense(DType.i64, (*x.dims[:-1], self.count))

    def evaluate(self, x: Array) -> Array:
        x = widened(x)
        if self.largest:
            order = x.shape[-1] - 1 - np.argsort(x[..., ::-1], -1, kind="stable")[..., ::-1]
        else:
            order = np.argsort(x, -1, kind="stable")
        return np.asarray(order[..., : concrete(self.count)], np.int64)


@dataclass(frozen=True)
class Suppress(Op):
    """Which of `boxes[..., N, 4]` a greedy walk along N keeps. A box is its low corner and then its high one.

    The walk keeps an `eligible` box unless it has kept `limit` already, or one whose intersection over union with
    this one is above the rank-0 `threshold`.
    """

    limit: Dim

    def shape(self, boxes: Shape, eligible: Shape, threshold: Shape) -> Shape:
        fits = eligible.rank > 0 and boxes.dims == (*eligible.dims, 4) and threshold.rank == 0
        typed = (boxes.dtype, eligible.dtype, threshold.dtype) == (DType.f32, DType.bool, DType.f32)
        self.require(fits and typed, f"it does not take {boxes}, {eligible} and {threshold}")
        return Shape.dense(DType.bool, eligible.dims)

    def evaluate(self, boxes: Array, eligible: Array, threshold: Array) -> Array:
        result, areas = np.zeros(eligible.shape, bool), (boxes[..., 2:] - boxes[..., :2]).prod(-1)
        for row in np.ndindex(eligible.shape[:-1]):
            kept: list[int] = []
            for box in np.flatnonzero(eligible[row]):
                this, others = boxes[row][box], boxes[row][kept]
                sides = np.minimum(this[2:], others[:, 2:]) - np.maximum(this[:2], others[:, :2])
                shared = sides.prod(-1)
                close = (sides > 0).all(-1) & (shared / (areas[row][kept] + areas[row][box] - shared) > threshold)
                if len(kept) < concrete(self.limit) and not close.any():
                    kept.append(int(box))
            result[row][kept] = True
        return result
