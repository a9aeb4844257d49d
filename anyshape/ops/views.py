"""Views: ops that choose or reorder elements and compute nothing.

A view's shape says where its elements lie in its input's buffer. Inside a kernel it is index arithmetic instead.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import Array
from anyshape.compiler.ir import Instruction, Op
from anyshape.compiler.shape import Dims, Index, Shape, reindex
from anyshape.compiler.symbolic import Dim


def concrete(value: Any) -> Any:
    """A symbolic attribute within `evaluate`, where it holds plain ints."""
    return value


@dataclass(frozen=True)
class View(Op):
    def source_index(self, index: Index, source: Dims) -> Index:
        """Which element of the input, whose dims are `source`, stands at `index`."""
        raise NotImplementedError


@dataclass(frozen=True)
class Reshape(View):
    """The same elements in the same row-major order, under other dims. Guards see to it that the counts agree.

    Where no strides describe the result, its shape is dense, and lower_contiguous finds it a place in some kernel.
    """

    dims: Dims

    def shape(self, x: Shape) -> Shape:
        count = sym.product(self.dims)
        self.require(count == x.elements or not sym.provably_different(count, x.elements), "{} is not {}", x, self.dims)
        return x.reshaped(self.dims) or Shape.dense(x.dtype, self.dims)

    def evaluate(self, x: Array) -> Array:
        return x.reshape(concrete(self.dims))

    def source_index(self, index: Index, source: Dims) -> Index:
        return reindex(index, self.dims, source)

    def result_index(self, index: Index, source: Dims) -> Index:
        return reindex(index, source, self.dims)

    def regroups(self, source: Dims) -> bool:
        """Whether it does more than add and drop axes of size 1."""
        return [dim for dim in source if dim != 1] != [dim for dim in self.dims if dim != 1]


@dataclass(frozen=True)
class Transpose(View):
    """Reorder the axes without moving data."""

    order: tuple[int, ...]

    @property
    def inverse(self) -> Transpose:
        return Transpose(tuple(self.order.index(axis) for axis in range(len(self.order))))

    def shape(self, x: Shape) -> Shape:
        self.require(
            sorted(self.order) == list(range(x.rank)), "{} does not permute the axes of {}", list(self.order), x
        )
        return x.permuted(self.order)

    def evaluate(self, x: Array) -> Array:
        return x.transpose(self.order)

    def source_index(self, index: Index, source: Dims) -> Index:
        return tuple(index[axis] for axis in self.inverse.order)

    def result_index(self, index: Index, source: Dims) -> Index:
        return tuple(index[axis] for axis in self.order)


@dataclass(frozen=True)
class Broadcast(View):
    """Repeat axes of size 1, keeping the rank. A symbolic dim that differs from its target is 1 or equal to it."""

    dims: Dims

    def steps(self, source: Dims) -> Dims:
        """For each axis, 1 where it walks its input and 0 where it repeats."""
        return tuple(1 if old == new else sym.clamp(old - 1, 0, 1) for old, new in zip(source, self.dims))

    def shape(self, x: Shape) -> Shape:
        fits = all(a == b or not (sym.provably_different(a, 1) and sym.provably_different(a, b))
                   for a, b in zip(x.dims, self.dims))  # fmt: skip
        self.require(x.rank == len(self.dims) and fits, "{} does not broadcast to {}", x, list(self.dims))
        return x.strided(self.dims, [stride * step for stride, step in zip(x.strides, self.steps(x.dims))])

    def evaluate(self, x: Array) -> Array:
        return np.broadcast_to(x, concrete(self.dims))

    def source_index(self, index: Index, source: Dims) -> Index:
        return tuple(i * step for i, step in zip(index, self.steps(source)))


@dataclass(frozen=True)
class Slice(View):
    """Along each axis, `dims` elements from `starts`, `steps` apart. All of them lie within the input."""

    starts: Dims
    steps: Dims
    dims: Dims

    @staticmethod
    def along(source: Dims, axis: int, start: Dim, size: Dim, step: Dim = 1) -> Slice:
        rank = len(source)
        return Slice(
            replaced((0,) * rank, axis, start), replaced((1,) * rank, axis, step), replaced(source, axis, size)
        )

    def shape(self, x: Shape) -> Shape:
        self.require(len(self.starts) == len(self.steps) == len(self.dims) == x.rank, "its rank is not that of {}", x)
        for start, step, size, extent in zip(self.starts, self.steps, self.dims, x.dims):
            for end in (start, start + (size - 1) * step) if sym.lower(size) > 0 else ():
                self.require(sym.upper(end) >= 0 and sym.lower(end - extent) < 0, "it reaches outside {}", x)
        strides = [stride * step for stride, step in zip(x.strides, self.steps)]
        return x.strided(self.dims, strides, x.address(self.starts) - x.offset)

    def evaluate(self, x: Array) -> Array:
        for axis, (start, step, size) in enumerate(concrete(zip(self.starts, self.steps, self.dims))):
            x = x[(slice(None),) * axis + (slice(start, None, step or 1),)][(slice(None),) * axis + (slice(size),)]
        return x

    def source_index(self, index: Index, source: Dims) -> Index:
        return tuple(start + i * step for i, start, step in zip(index, self.starts, self.steps))


@dataclass(frozen=True)
class Window(View):
    """Slide a window along an axis, which becomes `count` positions. The window's `size` taps are a new last axis."""

    axis: int
    count: Dim
    size: Dim
    stride: Dim = 1
    dilation: Dim = 1

    def shape(self, x: Shape) -> Shape:
        self.require(0 <= self.axis < x.rank, "{} has no axis {}", x, self.axis)
        step = x.strides[self.axis]
        strides = (*replaced(x.strides, self.axis, step * self.stride), step * self.dilation)
        return x.strided((*replaced(x.dims, self.axis, self.count), self.size), strides)

    def evaluate(self, x: Array) -> Array:
        count, size, stride, dilation = concrete((self.count, self.size, self.stride, self.dilation))
        taps = np.arange(count)[:, None] * stride + np.arange(size) * dilation
        return np.asarray(np.moveaxis(np.take(x, taps, self.axis), self.axis + 1, -1))

    def source_index(self, index: Index, source: Dims) -> Index:
        return replaced(index[:-1], self.axis, index[self.axis] * self.stride + index[-1] * self.dilation)


def replaced(dims: Dims, axis: int, dim: Dim) -> Dims:
    return (*dims[:axis], dim, *dims[axis + 1 :])


def is_alias(ins: Instruction) -> bool:
    """Whether an instruction is a view that strides can describe."""
    if isinstance(ins.op, Reshape):
        return ins.inputs[0].shape.reshaped(ins.op.dims) is not None
    return isinstance(ins.op, View)


def view_chain(ins: Instruction) -> tuple[Instruction, list[Instruction]]:
    """The nearest instruction beneath `ins` that is no view, and the views on it, innermost first."""
    views = []
    while isinstance(ins.op, View):
        views.append(ins)
        ins = ins.inputs[0]
    return ins, views[::-1]


def source_index(views: list[Instruction], index: Index) -> Index:
    """Which element beneath a chain of views, innermost first, stands at an index of the last."""
    for view in reversed(views):
        assert isinstance(view.op, View)
        index = view.op.source_index(index, view.inputs[0].dims)
    return index
