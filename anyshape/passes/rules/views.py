"""Rules that shorten chains of views. They move broadcasts outermost, where other rules can see them."""

from __future__ import annotations

from itertools import pairwise

from anyshape.compiler import symbolic as sym
from anyshape.compiler.ir import Constant, Instruction
from anyshape.compiler.rewrite import Rewriter, rule
from anyshape.compiler.shape import Shape
from anyshape.compiler.symbolic import Dim
from anyshape.ops import Broadcast, Concat, Pad, Reshape, Slice, Transpose, View
from anyshape.ops.views import replaced, view_chain

_WIDEST_CONCAT = 16  # a kernel tests each part for each element, and takes each as an argument


@rule(Reshape, Broadcast, Slice, Concat, Pad)
def drop_identity(ins: Instruction, build: Rewriter) -> Instruction | None:
    """An op that leaves every element where it is does nothing."""
    match ins.op:
        case Slice(starts, steps) if set(starts) - {0} or set(steps) - {1}:
            return None
        case Pad(before) if set(before) - {0}:
            return None
    return ins.inputs[0] if ins.dims == ins.inputs[0].dims else None


@rule(View)
def view_of_scalar(ins: Instruction, build: Rewriter) -> Instruction | None:
    """Any view of a constant of one element is a broadcast of it."""
    base, views = view_chain(ins)
    if not (isinstance(base.op, Constant) and base.shape.elements == 1):
        return None
    if len(views) == 1 and isinstance(ins.op, Broadcast):
        return None
    return build(Broadcast(ins.dims), build.constant(base.op.value.reshape((1,) * ins.shape.rank)))


@rule(Reshape, Broadcast, Transpose, Slice)
def merge_views(ins: Instruction, build: Rewriter) -> Instruction | None:
    """Two views of a kind are one."""
    match ins:
        case Instruction(Reshape(), [Instruction(Reshape(), [x])]):
            return build(ins.op, x)
        case Instruction(Broadcast(), [Instruction(Broadcast(), [x])]):
            return build(ins.op, x)
        case Instruction(Transpose(outer), [Instruction(Transpose(inner), [x])]):
            return build(Transpose(tuple(inner[axis] for axis in outer)), x)
        case Instruction(Slice(starts, steps, dims), [Instruction(Slice() as inner, [x])]):
            strides = tuple(a * b for a, b in zip(steps, inner.steps))
            return build(Slice(inner.source_index(starts, x.dims), strides, dims), x)
    return None


@rule(Transpose)
def transpose_of_ones(ins: Instruction, build: Rewriter) -> Instruction | None:
    """Moving only axes of size 1 is a reshape."""
    assert isinstance(ins.op, Transpose)
    moved = [axis for axis, dim in zip(ins.op.order, ins.dims) if dim != 1]
    return build(Reshape(ins.dims), *ins.inputs) if moved == sorted(moved) else None


@rule(Reshape)
def reshape_around_transpose(ins: Instruction, build: Rewriter) -> Instruction | None:
    """Reshape, transpose, reshape is reshape, transpose, unless the second reshape joins axes that were moved apart."""
    match ins:
        case Instruction(Reshape(dims), [Instruction(Transpose(order), [Instruction(Reshape(middle), [x])])]):
            if (view := Shape.dense(x.dtype, middle).permuted(order).reshaped(dims)) and (axes := _memory_order(view)):
                source = build(Reshape(tuple(dims[axis] for axis in axes)), x)
                return build(Transpose(axes).inverse, source)
    return None


def _memory_order(shape: Shape) -> tuple[int, ...] | None:
    """The axes from outermost to innermost, if the shape is a dense one transposed."""
    order: list[int] = []
    left = [axis for axis, dim in enumerate(shape.dims) if dim != 1]
    stride: Dim = 1
    while left:
        if (axis := next((axis for axis in left if shape.strides[axis] == stride), None)) is None:
            return None
        order.insert(0, axis)
        left.remove(axis)
        stride = stride * shape.dims[axis]
    for axis, dim in enumerate(shape.dims):
        if dim == 1:
            order.insert(axis, axis)
    return tuple(order)


@rule(Transpose, Slice, Reshape)
def view_of_broadcast(ins: Instruction, build: Rewriter) -> Instruction | None:
    """Take the view first and repeat afterwards."""
    (wide,) = ins.inputs
    if not isinstance(wide.op, Broadcast):
        return None
    (x,) = wide.inputs
    if isinstance(ins.op, Transpose):
        return build(Broadcast(ins.dims), build(ins.op, x))
    if any(old not in (1, new) for old, new in zip(x.dims, wide.dims)):
        return None
    if isinstance(ins.op, Slice):
        cuts = zip(x.dims, ins.op.starts, ins.op.steps, ins.dims)
        starts, steps, dims = zip(*((0, 1, 1) if dim == 1 else cut for dim, *cut in cuts))
        return build(Broadcast(ins.dims), build(Slice(starts, steps, dims), x))
    if view := wide.op.shape(Shape.dense(x.dtype, x.dims)).reshaped(ins.dims):
        small = tuple(1 if stride == 0 else dim for dim, stride in zip(view.dims, view.strides))
        if sym.product(small) == x.shape.elements:
            return build(Broadcast(ins.dims), build(Reshape(small), x))
    return None


@rule(Slice)
def slice_of_concat(ins: Instruction, build: Rewriter) -> Instruction | None:
    """A slice within one part is a slice of that part."""
    match ins:
        case Instruction(Slice(starts, steps, dims), [Instruction(Concat(axis), parts)]) if steps[axis] == 1:
            start = starts[axis]
            for part in parts:
                if sym.provably_nonnegative(start) and sym.provably_nonnegative(part.dims[axis] - start - dims[axis]):
                    return build(Slice(replaced(starts, axis, start), steps, dims), part)
                start = start - part.dims[axis]
    return None


@rule(Concat)
def regroup_concat(ins: Instruction, build: Rewriter) -> Instruction | None:
    """Leave out empty parts, and join very many parts in rounds."""
    assert isinstance(ins.op, Concat)
    parts = [x for x in ins.inputs if x.dims[ins.op.axis] != 0]
    if len(parts) > _WIDEST_CONCAT:
        parts = [build(ins.op, *parts[at : at + _WIDEST_CONCAT]) for at in range(0, len(parts), _WIDEST_CONCAT)]
    return build(ins.op, *parts) if 0 < len(parts) < len(ins.inputs) else None


@rule(Concat)
def rejoin_slices(ins: Instruction, build: Rewriter) -> Instruction | None:
    """Two parts that were cut side by side from one tensor are one slice of it."""
    assert isinstance(ins.op, Concat)
    axis = ins.op.axis
    for at, (a, b) in enumerate(pairwise(ins.inputs)):
        if isinstance(cut := a.op, Slice) and a.inputs == b.inputs:
            end = cut.starts[axis] + cut.steps[axis] * a.dims[axis]
            if b.op == Slice(replaced(cut.starts, axis, end), cut.steps, b.dims):
                both = Slice(cut.starts, cut.steps, replaced(a.dims, axis, a.dims[axis] + b.dims[axis]))
                return build(ins.op, *ins.inputs[:at], build(both, *a.inputs), *ins.inputs[at + 2 :])
    return None


RULES = [
    drop_identity,
    view_of_scalar,
    merge_views,
    transpose_of_ones,
    reshape_around_transpose,
    view_of_broadcast,
    slice_of_concat,
    regroup_concat,
    rejoin_slices,
]
