"""A concat that costs nothing, since the kernels that make its parts write them side by side."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from anyshape.compiler.dtype import Array, DType
from anyshape.compiler.ir import Op
from anyshape.compiler.shape import Dims, Shape
from anyshape.ops.indexing import Concat
from anyshape.ops.views import concrete


@dataclass(frozen=True)
class Allocate(Op):
    """A buffer in the arena, which no one may read before it is filled. Its `number` tells it from others like it."""

    dtype: DType
    dims: Dims
    number: int
    slots: tuple[int | None, ...] = ()

    def shape(self) -> Shape:
        return Shape.dense(self.dtype, self.dims)

    def evaluate(self) -> Array:
        return np.zeros(concrete(self.dims), self.dtype.numpy)


@dataclass(frozen=True)
class Fill(Op):
    """`x`, lying in `place`, which is a view of an allocated buffer. It is always a result of a group."""

    def shape(self, place: Shape, x: Shape) -> Shape:
        self.require((place.dtype, place.dims) == (x.dtype, x.dims), "cannot fill {} with {}", place, x)
        return place

    def evaluate(self, place: Array, x: Array) -> Array:
        return x


@dataclass(frozen=True)
class Joined(Op):
    """The concat of parts that have filled `place` between them."""

    axis: int

    def shape(self, place: Shape, *parts: Shape) -> Shape:
        whole = Concat(self.axis).shape(*parts)
        self.require((place.dtype, place.dims) == (whole.dtype, whole.dims), "its parts do not fill {}", place)
        return place

    def evaluate(self, place: Array, *parts: Array) -> Array:
        return Concat(self.axis).evaluate(*parts)
