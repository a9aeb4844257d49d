"""Ops that turn symbolic integers into tensors, and a tensor into a symbol."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from anyshape.compiler.dtype import Array, DType
from anyshape.compiler.ir import Op
from anyshape.compiler.shape import Dims, Shape
from anyshape.compiler.symbolic import Dim, Symbol
from anyshape.ops.views import concrete


@dataclass(frozen=True)
class Iota(Op):
    """The integers from 0 up to `count`."""

    count: Dim

    def shape(self) -> Shape:
        return Shape.dense(DType.i64, [self.count])

    def evaluate(self) -> Array:
        return np.arange(concrete(self.count), dtype=np.int64)


@dataclass(frozen=True)
class Sizes(Op):
    """A small tensor whose elements, listed in row-major order, are symbolic integers."""

    values: Dims
    dims: tuple[int, ...] = ()

    def shape(self) -> Shape:
        self.require(len(self.values) == np.prod(self.dims), f"{len(self.values)} values do not fill {self.dims}")
        return Shape.dense(DType.i64, self.dims)

    def evaluate(self) -> Array:
        return np.array(self.values, np.int64).reshape(self.dims)


@dataclass(frozen=True)
class Bind(Op):
    """Give symbols the values of an i64 vector's elements, which the host reads back. The result is the vector."""

    symbols: tuple[Symbol, ...]

    @property
    def binds(self) -> tuple[Symbol, ...]:
        return self.symbols

    def shape(self, x: Shape) -> Shape:
        self.require((x.dtype, x.dims) == (DType.i64, (len(self.symbols),)), f"cannot bind {self.symbols} to {x}")
        return x

    def evaluate(self, x: Array) -> Array:
        return x
