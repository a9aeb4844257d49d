"""Ops that rearrange, repeat or join elements."""

from __future__ import annotations

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.shape import Dims
from anyshape.compiler.symbolic import Dim
from anyshape.frontend.limits import MAX_RANK
from anyshape.frontend.node import Node
from anyshape.frontend.registry import operator
from anyshape.frontend.values import Value
from anyshape.ops.folding import symbolic_value
from anyshape.ops.tracing import Tensor


@operator("Identity", "MemcpyFromHost", "MemcpyToHost")
def identity(node: Node, x: Value) -> Value:
    """onnxruntime leaves the copies in a model that it has optimised for a GPU."""
    return x


def quotient(total: Dim, part: Dim) -> Dim:
    """`total / part`, where a guard is to see to it that nothing is left over."""
    exact = sym.exact_quotient(total, part)
    return exact if exact is not None else sym.floordiv(total, sym.maximum(part, 1))


def split_axis(x: Tensor, axis: int, *parts: Dim) -> Tensor:
    """`x` with one axis reshaped into `parts`, of which one may be -1."""
    axis = x.axis(axis)
    rest = quotient(x.dims[axis], sym.product(part for part in parts if part != -1))
    dims = [rest if part == -1 else part for part in parts]
    x.tracer.require(sym.product(dims), "==", x.dims[axis], f"splitting axis {axis} of {x}")
    return x.assume((*x.dims[:axis], sym.product(dims), *x.dims[axis + 1 :])).reshape(
        (*x.dims[:axis], *dims, *x.dims[axis + 1 :])
    )


def merge_axes(x: Tensor, start: int, stop: int) -> Tensor:
    return x.reshape((*x.dims[:start], sym.product(x.dims[start:stop]), *x.dims[stop:]))


@operator("Reshape")
def reshape(node: Node, x: Tensor, shape: Tensor) -> Tensor:
    copied = () if node.flag("allowzero") else x.dims
    dims = [_entry(node, x, axis, dim, copied) for axis, dim in enumerate(_reshape_target(node, x, shape, copied))]
    node.check(dims.count(-1) <= 1, "the shape has more than one -1")
    dims = [dim if dim == -1 else node.size(dim, "the shape") for dim in dims]
    if -1 in dims:
        resolve = node.tracer.equalities.resolve
        dims[dims.index(-1)] = quotient(resolve(x.elements), resolve(-sym.product(dims)))
    return x.reshape(dims)


def _entry(node: Node, x: Tensor, axis: int, stated: Dim, copied: Dims) -> Dim:
    """An entry of a Reshape's target, as a size or -1. One that is computed from dims may come to 0 or -1 as well."""
    may_copy, resolve = axis < len(copied), node.tracer.equalities.resolve
    if isinstance(stated, int):
        return copied[axis] if stated == 0 and may_copy else stated
    if any(symbol.lo < 0 for symbol in stated.symbols):  # it is data, which `_reshape_target` has seen to
        return stated
    is_factor = sym.divides(resolve(stated), resolve(x.elements))  # so where it is 0, the result is empty either way
    least = sym.minimum(x.elements, 1) if may_copy and not is_factor else 0
    if node.decide(least, "<=", stated, f"entry {axis} of the shape is a size", True, remote=True):
        return stated
    if node.decide(stated, "==", -1, f"entry {axis} of the shape is -1", True):
        return -1
    node.tracer.require(0, "<=", stated, "the shape")
    return copied[axis] if may_copy else stated


def _reshape_target(node: Node, x: Tensor, shape: Tensor, copied: Dims) -> Dims:
    """The shape's entries. Those that are data have a 0 or -1 replaced before they are read, so each is one symbol."""
    node.check(shape.dtype.is_integer, f"the shape must be integers, but is {shape}")
    rank = node.settled(shape.elements, "the length of the shape")
    if not isinstance(rank, int) or rank > MAX_RANK or symbolic_value(shape.ins) is not None:
        return node.read(shape, "shape")
    stated = shape.cast(DType.i64).reshape([rank])
    stated = stated.apply("eq", 0).where(node.tracer.sizes((*copied, *[0] * rank)[:rank]), stated)
    is_free = stated.apply("eq", -1)
    rest = x.elements / is_free.where(1, stated).reduce("mul", [0]).apply("max", 1)
    read = node.read((is_free & (is_free.cast(DType.i64).reduce("add", [0]) <= 1)).where(rest, stated), "shape")
    target: list[Dim] = []
    for piece in shape.reshape([rank]).pieces():
        known = symbolic_value(piece.ins)
        target += read[len(target) :][: node.static(piece.elements, "the rank")] if known is None else known.flat
    return tuple(target)


@operator("Flatten")
def flatten(node: Node, x: Tensor) -> Tensor:
    axis = node.integer("axis", 1)
    node.check(abs(axis) <= x.rank, f"{x} has no axis {axis}")
    return x.reshape([sym.product(x.dims[:axis]), sym.product(x.dims[axis:])])


@operator("Squeeze")
def squeeze(node: Node, x: Tensor, axes: Tensor | None = None) -> Tensor:
    chosen = node.axes(axes)
    if chosen is None or (axes is None and not chosen):
        chosen = tuple(at for at, dim in enumerate(x.dims) if node.decide(dim, "==", 1, f"axis {at} is 1", False))
    return x.squeeze(*chosen)


@operator("Unsqueeze")
def unsqueeze(node: Node, x: Tensor, axes: Tensor | None = None) -> Tensor:
    chosen = node.axes(axes) if axes is not None else node.integers("axes")
    assert chosen is not None
    rank = x.rank + len(chosen)
    new = {axis % rank for axis in chosen if -rank <= axis < rank}
    node.check(len(new) == len(chosen), f"the axes {list(chosen)} are not distinct axes of a result of rank {rank}")
    old = iter(x.dims)
    return x.reshape([1 if axis in new else next(old) for axis in range(rank)])


@operator("Transpose")
def transpose(node: Node, x: Tensor) -> Tensor:
    return x.transpose([x.axis(axis) for axis in node.integers("perm", reversed(range(x.rank)))])


@operator("Expand")
def expand(node: Node, x: Tensor, shape: Tensor) -> Tensor:
    target = node.sizes(shape, "shape")
    dims = node.tracer.broadcast_dims(x.dims, target)
    for wanted, dim in zip(reversed(target), reversed(dims)):
        if wanted not in (1, dim):
            node.tracer.require(wanted, "~", dim, f"expanding {x}")
    return x.broadcast(dims)


@operator("Tile")
def tile(node: Node, x: Tensor, repeats: Tensor) -> Tensor:
    counts = node.sizes(repeats.assume([x.rank], "the number of repeats"), "repeats")
    for axis, count in enumerate(counts):
        if count != 1:
            repeated = x.unsqueeze(axis).broadcast((*x.dims[:axis], count, *x.dims[axis:]))
            x = merge_axes(repeated, axis, axis + 2)
    return x


@operator("Concat")
def concat(node: Node, x: Tensor, *others: Tensor) -> Tensor:
    axis = node.integer("axis")
    # Exporters join an empty tensor of any rank or dims as if it were not there.
    parts = [part for part in (x, *others) if part.dims != (0,) and part.dims[part.axis(axis)] != 0]
    return node.tracer.concat(parts or [max((x, *others), key=lambda part: part.rank)], axis)


@operator("DepthToSpace")
def depth_to_space(node: Node, x: Tensor) -> Tensor:
    block = node.positive("blocksize")
    node.of_rank(x, "the input", 4)
    if node.choice("mode", "DCR", "CRD") == "DCR":
        y = split_axis(x, 1, block, block, -1).transpose([0, 3, 4, 1, 5, 2])
    else:
        y = split_axis(x, 1, -1, block, block).transpose([0, 1, 4, 2, 5, 3])
    return merge_axes(merge_axes(y, 4, 6), 2, 4)


@operator("SpaceToDepth")
def space_to_depth(node: Node, x: Tensor) -> Tensor:
    block = node.positive("blocksize")
    y = split_axis(split_axis(node.of_rank(x, "the input", 4), 3, -1, block), 2, -1, block)
    order = [0, 3, 5, 1, 2, 4] if node.choice("mode", "DCR", "CRD") == "DCR" else [0, 1, 3, 5, 2, 4]
    return merge_axes(y.transpose(order), 1, 4)
