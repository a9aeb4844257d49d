"""Pooling: padding, a window along each spatial axis, and a reduction."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.shape import Dims
from anyshape.frontend.node import Node
from anyshape.frontend.operators.indexing import scatter
from anyshape.frontend.registry import operator
from anyshape.frontend.windows import Sliding, auto_pad, sliding
from anyshape.ops.tracing import Operand, Tensor
from anyshape.ops.views import Window

_MANY_TAPS = 32  # from which a window may well be larger than its input, as when an export pools globally with it


def _trimmed(axis: Sliding, size: sym.Dim, count: sym.Dim) -> Sliding:
    """A large window, without the taps that lie in the padding at every one of its `count` positions."""
    if sym.upper(axis.taps) < _MANY_TAPS or axis.before == axis.after == 0:
        return axis
    travel = sym.maximum(count - 1, 0) * axis.stride
    skipped = sym.minimum(sym.maximum(axis.before - travel, 0) // axis.dilation, axis.taps - 1)
    before = axis.before - skipped * axis.dilation
    taps = sym.maximum(sym.minimum(axis.taps - skipped, sym.ceildiv(size + before, axis.dilation)), 1)
    after = sym.maximum(travel + (taps - 1) * axis.dilation + 1 - size - before, 0)
    return replace(axis, taps=taps, before=before, after=after)


@dataclass(frozen=True)
class Pool:
    """The windows of a pooling node. In ceil mode the last may reach past the stated padding."""

    stated: Sequence[Sliding]
    axes: Sequence[Sliding]
    counts: Dims

    @staticmethod
    def of(node: Node, x: Tensor) -> Pool:
        spatial = x.dims[2:]
        stated = sliding(node, spatial, node.integers("kernel_shape"))
        if not node.flag("ceil_mode") or auto_pad(node).startswith("SAME"):
            return Pool(stated, stated, tuple(axis.positions(size) for axis, size in zip(stated, spatial)))
        axes = [replace(axis, after=axis.after + axis.stride - 1) for axis in stated]
        counts = [  # no window starts in the padding at the end
            sym.minimum(axis.positions(size), sym.ceildiv(size + axis.before, axis.stride))
            for axis, size in zip(axes, spatial)
        ]
        return Pool(stated, axes, tuple(counts))

    def windows(self, x: Tensor, fill: Operand) -> Tensor:
        """`x` with an axis for each of the window's at the end."""
        axes = [_trimmed(*each) for each in zip(self.axes, x.dims[2:], self.counts)]
        x = x.pad([0, 0, *(axis.before for axis in axes)], [0, 0, *(axis.after for axis in axes)], fill)
        for position, (axis, count) in enumerate(zip(axes, self.counts), 2):
            x = x.tracer(Window(position, count, axis.taps, axis.stride, axis.dilation), x)
        return x

    def reduce(self, windows: Tensor, combiner: str) -> Tensor:
        taps = range(-len(self.axes), 0)
        return windows.reduce(combiner, taps).squeeze(*taps)

    def divisor(self, x: Tensor, count_padding: bool) -> Operand:
        """How many of each window's taps count towards its average."""
        total: Tensor | sym.Dim = 1
        for position, (axis, reach, count) in enumerate(zip(self.stated, self.axes, self.counts), 2):
            lo, hi = (-axis.before, axis.after) if count_padding else (0, 0)
            if (lo, hi) == (-reach.before, reach.after):
                total = total * axis.taps
                continue
            first = x.tracer.iota(count, position, x.rank) * axis.stride - axis.before
            skipped = ((lo - first).apply("max", 0) + (axis.dilation - 1)) / axis.dilation
            reached = ((x.dims[position] + hi - first).apply("max", 0) + (axis.dilation - 1)) / axis.dilation
            total = (reached.apply("min", axis.taps) - skipped).cast(x.dtype) * total
        return total


@operator("MaxPool")
def max_pool(node: Node, x: Tensor) -> list[Tensor]:
    pool = Pool.of(node, x)
    windows = pool.windows(x, x.dtype.lowest)
    y = pool.reduce(windows, "max")
    if not node.wants(1):
        return [y]
    places = pool.windows(node.tracer.iota(x.elements).reshape(x.dims), DType.i64.highest)
    wins = windows.apply("eq", y.reshape(y.dims + (1,) * len(pool.axes))) | ~windows.apply("eq", windows)
    first = pool.reduce(wins.where(places, DType.i64.highest), "min")
    return [y, _column_major(first, x.dims[2:]) if node.flag("storage_order") else first]


def _column_major(places: Tensor, spatial: Dims) -> Tensor:
    """Row-major positions as those with the spatial axes reversed."""
    within = places * 0
    for size in reversed(spatial):
        within = within * size + places.apply("rem", size)
        places = places / size
    return places * sym.product(spatial) + within


@operator("AveragePool")
def average_pool(node: Node, x: Tensor) -> Tensor:
    return window_means(node, x)


def window_means(node: Node, x: Tensor, *, counts_overhang: bool = False) -> Tensor:
    """With `counts_overhang`, the taps that `ceil_mode` puts beyond the padding count whenever the padding does."""
    pool, wide, counts_padding = Pool.of(node, x), x.widen(), node.flag("count_include_pad")
    sums, taps = pool.reduce(pool.windows(wide, 0), "add"), sym.product(axis.taps for axis in pool.stated)
    return (sums / (taps if counts_padding and counts_overhang else pool.divisor(wide, counts_padding))).cast(x.dtype)


def _power(x: Tensor, p: float) -> Tensor:
    return x if p == 1 else x * x if p == 2 else x.apply("sqrt") if p == 0.5 else x.apply("pow", p)


@operator("LpPool")
def lp_pool(node: Node, x: Tensor) -> Tensor:
    pool, p = Pool.of(node, x), node.positive("p", 2)
    return _power(pool.reduce(pool.windows(_power(x.widen().apply("abs"), p), 0), "add"), 1 / p).cast(x.dtype)


@operator("GlobalAveragePool")
def global_average_pool(node: Node, x: Tensor) -> Tensor:
    return x.mean(range(2, x.rank))


@operator("GlobalMaxPool")
def global_max_pool(node: Node, x: Tensor) -> Tensor:
    return x.reduce("max", range(2, x.rank))


@operator("GlobalLpPool")
def global_lp_pool(node: Node, x: Tensor) -> Tensor:
    p = node.positive("p", 2)
    return _power(_power(x.widen().apply("abs"), p).reduce("add", range(2, x.rank)), 1 / p).cast(x.dtype)


@operator("MaxUnpool")
def max_unpool(node: Node, x: Tensor, places: Tensor, shape: Tensor | None = None) -> Tensor:
    axes = sliding(node, x.dims[2:], node.integers("kernel_shape"))
    spatial = [(size - 1) * axis.stride + axis.span - axis.before - axis.after for axis, size in zip(axes, x.dims[2:])]
    stated = (*x.dims[:2], *spatial) if shape is None else node.read(shape.assume([x.rank]), "shape")
    dims = [node.size(dim, "the size of the result") for dim in stated]
    return scatter(node.tracer.full([sym.product(dims)], 0, x.dtype), x, places.cast(DType.i64)).reshape(dims)
