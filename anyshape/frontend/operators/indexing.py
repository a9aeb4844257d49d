"""The gather and scatter families."""

from __future__ import annotations

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.frontend.node import Node
from anyshape.frontend.operators.arithmetic import floored_mod
from anyshape.frontend.registry import MICROSOFT, operator
from anyshape.ops.decompositions.elements import take
from anyshape.ops.folding import symbolic_value
from anyshape.ops.sequential import Scatter
from anyshape.ops.tracing import Tensor
from anyshape.ops.update import WriteCache
from anyshape.ops.views import replaced


def _indices(node: Node, x: Tensor) -> Tensor:
    node.check(x.dtype.is_integer, f"indices must be integers, but got {x}")
    return x.cast(DType.i64)


@operator("Gather")
def gather(node: Node, x: Tensor, indices: Tensor) -> Tensor:
    axis, indices = x.axis(node.integer("axis", 0)), _indices(node, indices)
    if indices.elements == 1 and (known := symbolic_value(indices.ins)) is not None:
        index, extent = known.item(), x.dims[axis]
        if sym.lower(index) >= 0 or sym.upper(index) < 0:
            position = index if sym.lower(index) >= 0 else extent + index
            needed = index + 1 if sym.lower(index) >= 0 else -index
            if not sym.provably_nonnegative(needed - extent - 1):  # a bad index is an error only if it is reached
                node.tracer.require(needed, "<=", extent, f"index {index} of axis {axis}")
                return x.slice(axis, position, 1).reshape((*x.dims[:axis], *indices.dims, *x.dims[axis + 1 :]))
    return x.gather(axis, indices)


def _along(axis: int, indices: Tensor) -> list[Tensor]:
    """An index for every axis: the given one along `axis`, and the element's own along the others."""
    own = [indices.tracer.iota(dim, other, indices.rank) for other, dim in enumerate(indices.dims)]
    return [*own[:axis], indices, *own[axis + 1 :]]


def gather_along(x: Tensor, axis: int, indices: Tensor) -> Tensor:
    return x.gather(0, *_along(axis, indices))


def _element_indices(node: Node, x: Tensor, indices: Tensor) -> list[Tensor]:
    node.check(indices.rank == x.rank, f"the indices {indices} must have the rank of the data {x}")
    return _along(x.axis(node.integer("axis", 0)), _indices(node, indices))


def _tuple_indices(node: Node, x: Tensor, indices: Tensor, batch: int = 0) -> list[Tensor]:
    """The index tuples along the last axis, as a tensor for each axis of `x` that they address."""
    node.check(0 <= batch < min(x.rank, indices.rank), f"{x} and {indices} do not have {batch} batch dims")
    depth = node.static(node.settled(indices.dims[-1], what := "the length of an index tuple"), what)
    node.check(1 <= depth <= x.rank - batch, f"index tuples of length {depth} do not suit {x}")
    indices = _indices(node, indices)
    dims = node.tracer.broadcast_dims(x.dims[:batch], indices.dims[:batch]) + indices.dims[batch:-1]
    x_batch = [node.tracer.iota(dim, axis, len(dims)) for axis, dim in enumerate(x.dims[:batch])]
    return [index.broadcast(dims) for index in (*x_batch, *(take(indices, -1, k) for k in range(depth)))]


@operator("GatherElements")
def gather_elements(node: Node, x: Tensor, indices: Tensor) -> Tensor:
    return x.gather(0, *_element_indices(node, x, indices))


@operator("GatherND")
@operator("GatherND", domain=MICROSOFT)
def gather_nd(node: Node, x: Tensor, indices: Tensor) -> Tensor:
    return x.gather(0, *_tuple_indices(node, x, indices, node.integer("batch_dims", 0)))


def scatter(x: Tensor, updates: Tensor, *indices: Tensor, axis: int = 0, combiner: str | None = None) -> Tensor:
    dims = x.tracer.broadcast_dims(*(index.dims for index in indices))
    updates = updates.assume((*x.dims[:axis], *dims, *x.dims[axis + len(indices) :]), "the dims of the updates")
    if x.dtype == DType.bool and combiner:  # a kernel's sum of two trues would wrap to false
        combiner = {"add": "max", "mul": "min"}.get(combiner, combiner)
    return x.tracer(Scatter(axis, combiner), x, updates, *(index.broadcast(dims) for index in indices))


def _reducing_scatter(node: Node, x: Tensor, updates: Tensor, indices: list[Tensor]) -> Tensor:
    reduction = node.choice("reduction", "none", "add", "mul", "max", "min", "mean")
    if reduction == "mean":
        own, added = (node.tracer.full(t.dims, 1, DType.i64) for t in (x, updates))
        counts, wide = scatter(own, added, *indices, combiner="add"), DType.f64 if x.dtype.is_float else DType.i64
        sums = scatter(x.cast(wide), updates.cast(wide), *indices, combiner="add")
        sums = sums if wide.is_float else sums - floored_mod(sums, counts)
        return (sums / counts.cast(wide)).cast(x.dtype)
    return scatter(x, updates, *indices, combiner=None if reduction == "none" else reduction)


@operator("ScatterElements", "Scatter")
def scatter_elements(node: Node, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    return _reducing_scatter(node, x, updates, _element_indices(node, x, indices))


@operator("ScatterND")
def scatter_nd(node: Node, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    if indices.dims[-1:] == (0,):  # an empty tuple addresses the whole tensor
        whole = node.tracer.full(indices.dims[:-1], 0, DType.i64)
        return _reducing_scatter(node, x.unsqueeze(0), updates, [whole]).squeeze(0)
    return _reducing_scatter(node, x, updates, _tuple_indices(node, x, indices))


@operator("TensorScatter")
def tensor_scatter(node: Node, cache: Tensor, update: Tensor, starts: Tensor | None = None) -> Tensor:
    axis = cache.axis(node.integer("axis", -2))
    node.check(axis > 0 and update.rank == cache.rank, f"cannot write {update} into {cache} along axis {axis}")
    batch, size, count = cache.dims[0], cache.dims[axis], update.dims[axis]
    node.tracer.require(count, "<=", size, "the length of the update")
    update = update.assume(replaced(cache.dims, axis, count), "the dims of the update")
    starts = node.tracer.full([batch], 0, DType.i64) if starts is None else _indices(node, starts).reshape([batch])
    return node.tracer(WriteCache(axis, size, node.choice("mode", "linear", "circular")), cache, update, starts)


@operator("OneHot")
def one_hot(node: Node, indices: Tensor, depth: Tensor, values: Tensor) -> Tensor:
    count = node.size(node.read_one(depth.cast(DType.i64), "depth"), "the depth")
    axis = indices.unsqueeze(0).axis(node.integer("axis", -1))
    indices, values = indices.cast(DType.i64).unsqueeze(axis), values.reshape([2])
    hot = (indices < 0).where(indices + count, indices).apply("eq", node.tracer.iota(count, axis, indices.rank))
    return hot.where(take(values, 0, 1), take(values, 0, 0))


@operator("ReverseSequence")
def reverse_sequence(node: Node, x: Tensor, lengths: Tensor) -> Tensor:
    batch, time = node.integer("batch_axis", 1), node.integer("time_axis", 0)
    node.check({batch, time} == {0, 1} and x.rank >= 2, f"the batch and time axes must be the first two of {x}")
    lengths = _indices(node, lengths).assume([x.dims[batch]], "the number of lengths").unsqueeze(time)
    steps = node.tracer.iota(x.dims[time], time, 2)
    indices = {
        batch: node.tracer.iota(x.dims[batch], batch, 2),
        time: (steps < lengths).where(lengths - 1 - steps, steps),
    }
    return x.gather(0, indices[0], indices[1])
