"""Shapes with symbolic dims and strides, and the index arithmetic that goes with them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeAlias

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.symbolic import Dim, Symbol

Dims: TypeAlias = "tuple[Dim, ...]"
Index: TypeAlias = "tuple[Dim, ...]"


@lru_cache(maxsize=4096)
def dense_strides(dims: Dims) -> Dims:
    """Row-major strides. An axis of size 1 has stride 0, here and in every `Shape`, so equal layouts compare equal."""
    return tuple(0 if dim == 1 else sym.product(dims[axis + 1 :]) for axis, dim in enumerate(dims))


def flatten(index: Sequence[Dim], dims: Sequence[Dim]) -> Dim:
    """The row-major position of an index."""
    position: Dim = 0
    for i, dim in zip(index, dims, strict=True):
        position = position if dim == 1 else sym.recombine(position * dim + i)
    return position


def unflatten(position: Dim, dims: Sequence[Dim]) -> Index:
    """The index at a row-major position."""
    outermost = next((axis for axis, dim in enumerate(dims) if dim != 1), 0)
    index: list[Dim] = []
    for axis in reversed(range(len(dims))):
        index.append(0 if dims[axis] == 1 else position if axis == outermost else sym.mod(position, dims[axis]))
        position = sym.floordiv(position, dims[axis])
    return tuple(reversed(index))


def reindex(index: Index, dims: Dims, new_dims: Dims) -> Index:
    """The index in `new_dims` of the same row-major position, dividing only within the runs of axes that differ."""
    if dims == new_dims:
        return index
    for cut in range(1, len(dims)):
        size = sym.product(dims[:cut])
        for new_cut in range(1, len(new_dims)):
            if sym.product(new_dims[:new_cut]) == size:
                head = unflatten(flatten(index[:cut], dims[:cut]), new_dims[:new_cut])
                return head + reindex(index[cut:], dims[cut:], new_dims[new_cut:])
    return unflatten(flatten(index, dims), new_dims)


@dataclass(frozen=True, slots=True)
class Shape:
    """A tensor's type and dims, and where its elements lie in its buffer. Strides and offset count elements."""

    dtype: DType
    dims: Dims
    strides: Dims
    offset: Dim = 0

    @staticmethod
    def dense(dtype: DType, dims: Sequence[Dim]) -> Shape:
        return Shape(dtype, tuple(dims), dense_strides(tuple(dims)))

    def strided(self, dims: Sequence[Dim], strides: Sequence[Dim], shift: Dim = 0) -> Shape:
        """Another view of the same buffer."""
        strides = tuple(0 if dim == 1 else stride for dim, stride in zip(dims, strides, strict=True))
        return Shape(self.dtype, tuple(dims), strides, self.offset + shift)

    @property
    def rank(self) -> int:
        return len(self.dims)

    @property
    def elements(self) -> Dim:
        return sym.product(self.dims)

    @property
    def bytes(self) -> Dim:
        return self.elements * self.dtype.size

    @property
    def is_dense(self) -> bool:
        return self.offset == 0 and self.strides == dense_strides(self.dims)

    @property
    def symbols(self) -> frozenset[Symbol]:
        return sym.symbols(*self.dims, *self.strides, self.offset)

    def address(self, index: Sequence[Dim]) -> Dim:
        """The element's position in the buffer."""
        return sym.recombine(self.offset + sym.total(i * s for i, s in zip(index, self.strides, strict=True)))

    def permuted(self, order: Sequence[int]) -> Shape:
        return self.strided([self.dims[axis] for axis in order], [self.strides[axis] for axis in order])

    def reshaped(self, dims: Dims) -> Shape | None:
        """The same elements under other dims, or None where no strides describe that."""
        if self.strides == dense_strides(self.dims):
            return self.strided(dims, dense_strides(dims))
        runs: list[tuple[Dim, Dim]] = []  # the size and stride of each run of adjacent axes
        for dim, stride in zip(self.dims, self.strides):
            if runs and runs[-1][1] == dim * stride:
                runs[-1] = (runs[-1][0] * dim, stride)
            elif dim != 1:
                runs.append((dim, stride))
        strides: list[Dim] = []
        covered: Dim = 1
        for dim in reversed(dims):
            if dim != 1 and not runs:
                return None
            strides.append(runs[-1][1] * covered if dim != 1 else 0)
            covered = covered * dim
            if len(runs) > 1 and covered == runs[-1][0]:
                covered = 1
                runs.pop()
        return self.strided(dims, strides[::-1]) if len(runs) <= 1 else None

    def text(self, write: Callable[[Dim], str] = str) -> str:
        text = f"{self.dtype}[{', '.join(map(write, self.dims))}]"
        if self.is_dense:
            return text
        offset = f"; {write(self.offset)}" if self.offset != 0 else ""
        return f"{text}{{{', '.join(map(write, self.strides))}{offset}}}"

    def __repr__(self) -> str:
        return self.text()
