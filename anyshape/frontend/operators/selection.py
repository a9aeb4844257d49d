"""Ops that pick elements by their values, most with a result whose size depends on the data."""

from __future__ import annotations

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.symbolic import Dim
from anyshape.frontend.node import Node
from anyshape.frontend.operators.indexing import gather_along, scatter
from anyshape.frontend.operators.rearranging import merge_axes
from anyshape.frontend.registry import operator
from anyshape.ops.sequential import Cumulative, TopK
from anyshape.ops.tracing import Tensor


def _flat(x: Tensor) -> Tensor:
    return x.reshape([x.elements])


def placed(values: Tensor, places: Tensor) -> Tensor:
    """The vector that has `values[i]` at `places[i]`, where the places are a permutation."""
    return scatter(values.tracer.full(places.dims, 0, values.dtype), values, places)


def true_positions(flags: Tensor) -> Tensor:
    """Where a vector of bools is true, in order. Their number is read back."""
    tracer, ones = flags.tracer, flags.cast(DType.i64)
    total, seen, positions = ones.reduce("add", [0]), tracer(Cumulative("add"), ones), tracer.iota(flags.dims[0])
    count = tracer.read_size(total, "count")
    tracer.require(count, "<=", flags.dims[0])
    # The false positions go to the end, so that no two writes meet.
    return placed(positions, flags.where(seen - 1, total + positions - seen)).slice(0, 0, count)


@operator("NonZero")
def nonzero(node: Node, x: Tensor) -> Tensor:
    places = true_positions(_flat(x).cast(DType.bool)).unsqueeze(0)
    rows = []
    for axis, dim in enumerate(x.dims):
        row = places if axis == x.rank - 1 else places / sym.maximum(sym.product(x.dims[axis + 1 :]), 1)
        rows.append(row.apply("rem", sym.maximum(dim, 1)) if axis else row)
    return node.tracer.concat(rows, 0) if rows else places.slice(0, 0, 0)


@operator("Compress")
def compress(node: Node, x: Tensor, condition: Tensor) -> Tensor:
    places = true_positions(node.of_rank(condition, "the condition", 1).cast(DType.bool))
    return x.gather(node.integer("axis"), places) if node.has("axis") else _flat(x).gather(0, places)


@operator("TopK")
def top_k(node: Node, x: Tensor, k: Tensor | None = None) -> list[Tensor]:
    axis = x.axis(node.integer("axis", -1))
    count = node.size(node.integer("k") if k is None else node.read_one(k, "k"), "k")
    node.tracer.require(count, "<=", x.dims[axis], "k")
    places = node.tracer(TopK(count, node.flag("largest", True)), x.moveaxis(axis, -1)).moveaxis(-1, axis)
    return [gather_along(x, axis, places), places]


def argsort(x: Tensor) -> Tensor:
    return x.tracer(TopK(x.dims[0], largest=False), x)


def _same(a: Tensor, b: Tensor) -> Tensor:
    return a.apply("eq", b) | (a.apply("isnan") & b.apply("isnan")) if a.dtype.is_float else a.apply("eq", b)


def _row_ranks(rows: Tensor) -> Tensor:
    """For each row of a matrix, how many come before it in lexicographic order."""
    a, b, columns = rows.unsqueeze(1), rows.unsqueeze(0), rows.tracer.iota(rows.dims[1], 2, 3)
    less = (b < a) | (a.apply("isnan") & ~b.apply("isnan")) if rows.dtype.is_float else b < a
    first_less = less.where(columns, DType.i64.highest).reduce("min", [2])
    first_different = _same(a, b).where(rows.dims[1], columns).reduce("min", [2])
    return _flat(first_less.apply("eq", first_different).cast(DType.i64).reduce("add", [1]))


@operator("Unique", limits="along an axis it compares every pair of slices")
def unique(node: Node, x: Tensor) -> list[Tensor]:
    x, axis = (x, x.axis(node.integer("axis"))) if node.has("axis") else (_flat(x), 0)
    keys = x.cast(DType.u8) if x.dtype == DType.bool else x
    keys = keys if x.rank == 1 else _row_ranks(merge_axes(keys.moveaxis(axis, 0), 1, x.rank))
    size: Dim = keys.dims[0]
    order, positions = argsort(keys), node.tracer.iota(size)
    ordered = keys.gather(0, order)
    is_first = positions.apply("eq", 0) | ~_same(ordered, ordered.gather(0, positions - 1))
    starts = true_positions(is_first)
    firsts = order.gather(0, starts)
    counts = starts.pad([0], [1], size).slice(0, 1, starts.dims[0]) - starts
    groups = placed(node.tracer(Cumulative("add"), is_first.cast(DType.i64)) - 1, order)
    if not node.flag("sorted", True):
        arrival = argsort(firsts)
        firsts, counts = firsts.gather(0, arrival), counts.gather(0, arrival)
        groups = placed(node.tracer.iota(arrival.dims[0]), arrival).gather(0, groups)
    return [x.gather(axis, firsts), firsts, groups, counts]
