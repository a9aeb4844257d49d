"""Reduction, pooling and softmax."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.frontend.operators.pooling import Pool
from anyshape.frontend.operators.reduction import arg_extreme
from anyshape.graph.enums import DataType, ReductionMode, ResampleMode
from anyshape.graph.nodes.contraction import positions, sliding
from anyshape.graph.nodes.operation import Context, Value, declared, operation, sizes
from anyshape.ops.decompositions.normalization import log_softmax

_REDUCTIONS: dict[ReductionMode, Callable[[Value, list[int]], Value]] = {
    ReductionMode.ADD: lambda x, axes: x.reduce("add", axes),
    ReductionMode.MUL: lambda x, axes: x.reduce("mul", axes),
    ReductionMode.MIN: lambda x, axes: x.reduce("min", axes),
    ReductionMode.MAX: lambda x, axes: x.reduce("max", axes),
    ReductionMode.AMAX: lambda x, axes: x.apply("abs").reduce("max", axes),
    ReductionMode.AVG: lambda x, axes: x.mean(axes),
    ReductionMode.NORM1: lambda x, axes: x.apply("abs").reduce("add", axes),
    ReductionMode.NORM2: lambda x, axes: (x * x).reduce("add", axes).apply("sqrt"),
    ReductionMode.MUL_NO_ZEROS: lambda x, axes: x.apply("eq", 0).where(1, x).reduce("mul", axes),
}


def _indices(node: Context, x: Value, axes: list[int], mode: ReductionMode) -> Value:
    """Where each extreme is, counting through the reduced axes in row-major order."""
    extreme = mode in (ReductionMode.MIN, ReductionMode.MAX, ReductionMode.AMAX)
    node.check(extreme, f"only MIN, MAX and AMAX have indices, and not {mode.name}")
    kept = [axis for axis in range(x.rank) if axis not in axes]
    rows = x.transpose(kept + axes).reshape([*(x.dims[a] for a in kept), sym.product(x.dims[a] for a in axes)])
    rows = rows.apply("abs") if mode is ReductionMode.AMAX else rows
    found = arg_extreme(rows, len(kept), "min" if mode is ReductionMode.MIN else "max")
    return found.reshape([1 if axis in axes else dim for axis, dim in enumerate(x.dims)])


@operation(lambda arguments: [True] * (1 + arguments["generate_indices"]), types={1: DataType.INT64})
def reduction(node: Context, input: Value, mode: ReductionMode, *, generate_indices: bool = False) -> list[Value]:
    """Reduce the axes along which the result's dims, which the caller sets, are 1. Extremes may have indices too."""
    stated = node.stated[0]
    node.check(
        len(stated) == input.rank, f"call set_dim on its output, with {sizes(input)} but 1 on the axes to reduce"
    )
    x, axes = node.number(input), [axis for axis, dim in enumerate(stated) if dim == 1]
    y = _REDUCTIONS[mode](x, axes)
    return [y, _indices(node, x, axes, mode)] if generate_indices else [y]


@operation()
def softmax(node: Context, input: Value, axis: int = -1, *, log: bool = False) -> Value:
    """The softmax along one axis, or its logarithm."""
    x = node.real(input)
    return log_softmax(x, [axis]) if log else x.softmax([axis])


@operation()
def softmax_backward(node: Context, loss: Value, output: Value, axis: int = -1, *, log: bool = False) -> Value:
    """The gradient of the softmax's input, from its `output`."""
    dy, y = node.real(node.like(loss, output.dims, "loss")), node.real(output)
    return dy - y.apply("exp") * dy.reduce("add", [axis]) if log else y * (dy - (dy * y).reduce("add", [axis]))


def _pool(node: Context, x: Value, window: Sequence[int], stride: Sequence[int], *pads: Sequence[int]) -> Pool:
    fits = len(window) == x.rank - 2 > 0 and min(window) > 0
    node.check(fits, f"the window {list(window)} needs a positive size for each spatial axis of {sizes(x)}")
    axes = sliding(node, window, pads[0], stride, (), pads[1], pads[2])
    fits = all(declared(pad) < taps for axis, taps in zip(axes, window) for pad in (axis.before, axis.after))
    node.check(fits, "its padding must be smaller than its window")
    return Pool(axes, axes, positions(node, axes, x.dims[2:]))


@operation()
def pooling(
    node: Context,
    input: Value,
    mode: ResampleMode,
    window: Sequence[int],
    padding: Sequence[int] = (),
    stride: Sequence[int] = (),
    *,
    pre_padding: Sequence[int] = (),
    post_padding: Sequence[int] = (),
) -> Value:
    """The maximum or the average of each window of `input[N, C, ...]`."""
    pool = _pool(node, input, window, stride, padding, pre_padding, post_padding)
    if mode is ResampleMode.MAXPOOL:
        x = node.number(input)
        return pool.reduce(pool.windows(x, x.dtype.lowest), "max")
    x = node.real(input)
    return pool.reduce(pool.windows(x, 0), "add") / pool.divisor(x, mode is ResampleMode.AVGPOOL_INCLUDE_PADDING)


@operation()
def pooling_backward(
    node: Context,
    loss: Value,
    input: Value,
    mode: ResampleMode,
    window: Sequence[int],
    padding: Sequence[int] = (),
    stride: Sequence[int] = (),
    *,
    pre_padding: Sequence[int] = (),
    post_padding: Sequence[int] = (),
) -> Value:
    """The gradient of the pooled `input`. Of equal maxima, the first takes it all."""
    pool, x = _pool(node, input, window, stride, padding, pre_padding, post_padding), node.real(input)
    dy = node.real(node.like(loss, x.dims[:2] + pool.counts, "loss"))
    spatial, rank, tracer = x.dims[2:], len(window), node.tracer
    # Each element gathers from the few windows that may cover it, so that no two threads add to one place.
    covering, covers = [], tracer.constant(True)
    for at, (axis, size, count) in enumerate(zip(pool.axes, spatial, pool.counts)):
        place = tracer.iota(size, at, 2 * rank) + axis.before
        which = place / axis.stride - tracer.iota(sym.ceildiv(axis.taps, axis.stride), rank + at, 2 * rank)
        covers = covers & (which >= 0) & (which < count) & (place - which * axis.stride < axis.taps)
        covering.append(which.apply("max", 0).apply("min", count - 1))
    if mode is ResampleMode.MAXPOOL:
        places, nowhere = tracer.iota(sym.product(spatial)).reshape((1, 1, *spatial)), DType.i64.highest
        windows = pool.windows(x, x.dtype.lowest)
        wins = windows.apply("eq", windows.reduce("max", range(-rank, 0))) | windows.apply("isnan")
        winner = pool.reduce(wins.where(pool.windows(places, nowhere), nowhere), "min")
        covers = covers & winner.gather(2, *covering).apply("eq", places.reshape(places.dims + (1,) * rank))
    else:
        dy = dy / pool.divisor(x, mode is ResampleMode.AVGPOOL_INCLUDE_PADDING)
    return pool.reduce(covers.where(dy.gather(2, *covering), 0), "add")
