"""Reductions and scans."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.frontend.node import Node
from anyshape.frontend.operators.activation import softmax_axes
from anyshape.frontend.operators.rearranging import merge_axes
from anyshape.frontend.registry import operator
from anyshape.ops.decompositions.elements import reverse
from anyshape.ops.reduction import identity
from anyshape.ops.sequential import Cumulative
from anyshape.ops.tracing import Tensor
from anyshape.ops.views import replaced


def _real(x: Tensor) -> Tensor:
    return x if x.dtype.is_float else x.cast(DType.f64)


def _mean(x: Tensor, axes: Sequence[int]) -> Tensor:
    """That of no elements is 0, as in onnxruntime. An exported EmbeddingBag relies on it for an empty bag."""
    return x.reduce("add", axes) / sym.maximum(sym.product(x.dims[axis] for axis in axes), 1)


def _log_sum_exp(x: Tensor, axes: Sequence[int]) -> Tensor:
    peak = x.reduce("max", axes)
    peak = (peak.apply("abs") < math.inf).where(peak, 0)
    return (x - peak).apply("exp").reduce("add", axes).apply("log") + peak


_REDUCTIONS: dict[str, Callable[[Tensor, Sequence[int]], Tensor]] = {
    "ReduceSum": lambda x, axes: x.reduce("add", axes),
    "ReduceProd": lambda x, axes: x.reduce("mul", axes),
    "ReduceMax": lambda x, axes: x.reduce("max", axes),
    "ReduceMin": lambda x, axes: x.reduce("min", axes),
    "ReduceMean": _mean,
    "ReduceSumSquare": lambda x, axes: (x * x).reduce("add", axes),
    "ReduceL1": lambda x, axes: x.apply("abs").reduce("add", axes),
    "ReduceL2": lambda x, axes: (_real(x) * _real(x)).reduce("add", axes).apply("sqrt"),
    "ReduceLogSum": lambda x, axes: _real(x).reduce("add", axes).apply("log"),
    "ReduceLogSumExp": lambda x, axes: _log_sum_exp(_real(x), axes),
}


@operator(*_REDUCTIONS)
def reduction(node: Node, x: Tensor, axes: Tensor | None = None) -> Tensor:
    chosen = sorted({x.axis(axis) for axis in node.axes(axes) or ()})
    if not chosen and not node.flag("noop_with_empty_axes"):
        chosen = list(range(x.rank))
    y = _REDUCTIONS[node.op_type](x.widen(), chosen).cast(x.dtype)
    return y.squeeze(*chosen) if not node.flag("keepdims", True) else y


def arg_extreme(x: Tensor, axis: int, combiner: str, last: bool = False) -> Tensor:
    """Where along an axis, which stays, the largest or smallest element is. NaN beats every number."""
    extent, positions = x.dims[axis], x.tracer.iota(x.dims[axis], axis, x.rank)
    wins = x.apply("eq", x.reduce(combiner, [axis]))
    if x.dtype.is_float:
        wins = wins | x.apply("isnan")
    return wins.where(positions, 0 if last else extent).reduce("max" if last else "min", [axis])


@operator("ArgMax", "ArgMin")
def arg_reduction(node: Node, x: Tensor) -> Tensor:
    axis = x.axis(node.integer("axis", 0))
    node.tracer.require(sym.minimum(sym.product(replaced(x.dims, axis, 1)), 1), "<=", x.dims[axis], "the axis's size")
    y = arg_extreme(x, axis, node.op_type[3:].lower(), node.flag("select_last_index"))
    return y if node.flag("keepdims", True) else y.squeeze(axis)


@operator("CumSum", "CumProd")
def cumulative(node: Node, x: Tensor, axis: Tensor) -> Tensor:
    along, combiner = x.axis(node.fixed_integer(axis, "the axis")), "add" if node.op_type == "CumSum" else "mul"
    y = x.moveaxis(along, -1)
    y = reverse(y, -1) if node.flag("reverse") else y
    if node.flag("exclusive"):
        others = (0,) * (x.rank - 1)
        y = y.pad((*others, 1), (*others, 0), identity(combiner, x.dtype)).slice(-1, 0, x.dims[along])
    y = node.tracer(Cumulative(combiner), y)
    return (reverse(y, -1) if node.flag("reverse") else y).moveaxis(-1, along)


@operator("Hardmax")
def hardmax(node: Node, x: Tensor) -> Tensor:
    axes = softmax_axes(node, x)
    rows = merge_axes(x, axes.start, axes.stop)
    positions = node.tracer.iota(rows.dims[axes.start], axes.start, rows.rank)
    return positions.apply("eq", arg_extreme(rows, axes.start, "max")).cast(x.dtype).reshape(x.dims)
