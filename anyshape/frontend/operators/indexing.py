"""The gather and scatter families."""

from __future__ import annotations

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.frontend.node import Node
from anyshape.frontend.registry import operator
from anyshape.ops.folding import symbolic_value
from anyshape.ops.sequential import Scatter
from anyshape.ops.tracing import Tensor


def _indices(node: Node, x: Tensor) -> Tensor:
    node.check(x.dtype.is_integer, f"indices must be integers, but got {x}")
    return x.cast(DType.i64)


def take(x: Tensor, axis: int, position: int) -> Tensor:
    """`x[..., position, ...]` for a position that is known to be in range."""
    return x.slice(axis, position, 1).squeeze(axis)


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


def _element_indices(node: Node, x: Tensor, indices: Tensor) -> list[Tensor]:
    """An index for every axis of `x`: the given one along `axis`, and the element's own along the others."""
    axis = x.axis(node.integer("axis", 0))
    node.check(indices.rank == x.rank, f"the indices {indices} must have the rank of the data {x}")
    own = [node.tracer.iota(dim, other, x.rank) for other, dim in enumerate(indices.dims)]
    return [index.broadcast(indices.dims) for index in (*own[:axis], _indices(node, indices), *own[axis + 1 :])]


def _tuple_indices(node: Node, x: Tensor, indices: Tensor, batch: int = 0) -> list[Tensor]:
    """The index tuples along the last axis, as a tensor for each axis of `x` that they address."""
    node.check(0 <= batch < min(x.rank, indices.rank), f"{x} and {indices} do not have {batch} batch dims")
    depth = node.static(indices.dims[-1], "the length of an index tuple")
    node.check(1 <= depth <= x.rank - batch, f"index tuples of length {depth} do not suit {x}")
    indices = _indices(node, indices)
    dims = node.tracer.broadcast_dims(x.dims[:batch], indices.dims[:batch]) + indices.dims[batch:-1]
    x_batch = [node.tracer.iota(dim, axis, len(dims)) for axis, dim in enumerate(x.dims[:batch])]
    return [index.broadcast(dims) for index in (*x_batch, *(take(indices, -1, k) for k in range(depth)))]


@operator("GatherElements")
def gather_elements(node: Node, x: Tensor, indices: Tensor) -> Tensor:
    return x.gather(0, *_element_indices(node, x, indices))


@operator("GatherND")
def gather_nd(node: Node, x: Tensor, indices: Tensor) -> Tensor:
    return x.gather(0, *_tuple_indices(node, x, indices, node.integer("batch_dims", 0)))


def scatter(x: Tensor, updates: Tensor, *indices: Tensor, axis: int = 0, combiner: str | None = None) -> Tensor:
    dims = x.tracer.broadcast_dims(*(index.dims for index in indices))
    updates = updates.assume((*x.dims[:axis], *dims, *x.dims[axis + len(indices) :]), "the dims of the updates")
    return x.tracer(Scatter(axis, combiner), x, updates, *(index.broadcast(dims) for index in indices))


def _reducing_scatter(node: Node, x: Tensor, updates: Tensor, indices: list[Tensor]) -> Tensor:
    reduction = node.choice("reduction", "none", "add", "mul", "max", "min")
    if x.dtype == DType.bool:
        reduction = {"add": "max", "mul": "min"}.get(reduction, reduction)
    return scatter(x, updates, *indices, combiner=None if reduction == "none" else reduction)


@operator("ScatterElements", "Scatter")
def scatter_elements(node: Node, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    return _reducing_scatter(node, x, updates, _element_indices(node, x, indices))


@operator("ScatterND")
def scatter_nd(node: Node, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    return _reducing_scatter(node, x, updates, _tuple_indices(node, x, indices))
