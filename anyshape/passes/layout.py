"""Compute in the order in which the data lies, by moving transposes towards the outputs.

Convolution is channels-last and the front end wraps it in transposes. Between two convolutions they meet and cancel.
"""

from __future__ import annotations

from collections.abc import Sequence

from anyshape.compiler import symbolic as sym
from anyshape.compiler.ir import Constant, Instruction, Module, Parameter
from anyshape.compiler.rewrite import Rewriter, rewrite, rule
from anyshape.compiler.shape import Dims
from anyshape.ops import Broadcast, Concat, Elementwise, Gather, Pad, Reduce, Reshape, Slice, Transpose, Window
from anyshape.ops.views import view_chain
from anyshape.passes.rules import channel_groups
from anyshape.passes.simplify import RULES as SIMPLIFICATIONS


def _unpermuted(values: Dims, transpose: Transpose) -> Dims:
    return transpose.source_index(values, ())


def _unstretched(x: Instruction) -> Instruction:
    """Look beneath a broadcast that is there only because two sizes are not provably equal."""
    return x.inputs[0] if isinstance(x.op, Broadcast) and x.inputs[0].dims.count(1) == x.dims.count(1) else x


def _leader(operands: Sequence[Instruction]) -> Instruction:
    """The operand whose layout the others follow. Turning them all leaves the choice as it is, so it is made once."""

    def reluctance(x: Instruction) -> tuple[bool, bool, bool]:
        base = view_chain(x)[0].op
        return isinstance(x.op, Broadcast), isinstance(base, Constant), isinstance(base, Parameter)

    return min(map(_unstretched, operands), key=reluctance)


@rule(Elementwise, Concat)
def sink_below_join(ins: Instruction, build: Rewriter) -> Instruction | None:
    """Follow one operand, and transpose the others its way."""
    if not isinstance(transpose := _leader(ins.inputs).op, Transpose):
        return None
    if isinstance(op := ins.op, Concat):
        op = Concat(transpose.order[op.axis])
        if op.axis != ins.shape.rank - 1 and any(x.op != transpose for x in ins.inputs):
            return None  # it does not join channels, and a key-value cache is not to be transposed for one new row
    return build(transpose, build(op, *(build(transpose.inverse, x) for x in ins.inputs)))


@rule(Transpose)
def turn_outer_product(ins: Instruction, build: Rewriter) -> Instruction | None:
    """What is made of repeated vectors lies no way yet, so it is made as it is wanted. A rotary table is one."""
    transpose = ins.op
    assert isinstance(transpose, Transpose)

    def keeps_its_order(x: Instruction) -> bool:
        axes = [axis for axis in transpose.order if x.dims[axis] != 1]
        return axes == sorted(axes)

    match ins.inputs:
        case [Instruction(Elementwise() as op, operands) as table] if build.uses(table) == 1:
            if all(isinstance(x.op, Broadcast) and keeps_its_order(x.inputs[0]) for x in operands):
                return build(op, *(build(transpose, x) for x in operands))
    return None


@rule(Reduce, Pad, Slice, Window, Gather)
def sink_below_axis_op(ins: Instruction, build: Rewriter) -> Instruction | None:
    """Do the same along the axes' old places."""
    if not isinstance(transpose := ins.inputs[0].op, Transpose):
        return None
    x, rest = ins.inputs[0].inputs[0], ins.inputs[1:]
    match ins.op:
        case Reduce(combiner, axes):
            y = build(Reduce(combiner, tuple(sorted(transpose.order[axis] for axis in axes))), x)
        case Pad(before, after):
            y = build(Pad(_unpermuted(before, transpose), _unpermuted(after, transpose)), x, *rest)
        case Slice(starts, steps, dims):
            y = build(Slice(*(_unpermuted(values, transpose) for values in (starts, steps, dims))), x)
        case Window(axis, count, size, stride, dilation):
            y = build(Window(transpose.order[axis], count, size, stride, dilation), x)
            transpose = Transpose((*transpose.order, len(transpose.order)))
        case Gather(axis) if len(rest) == 1 and rest[0].shape.rank == 1:
            y = build(Gather(transpose.order[axis]), x, *rest)
        case _:
            return None
    return build(transpose, y)


def _runs(old: Dims, new: Dims) -> list[tuple[range, range]]:
    """A reshape, cut into runs of old axes that become runs of new ones. Only guards may vouch for one of the runs."""
    for i in range(1, len(old)):
        for j in range(1, len(new)):
            if sym.product(old[:i]) == sym.product(new[:j]) or sym.product(old[i:]) == sym.product(new[j:]):
                tails = [
                    (range(a.start + i, a.stop + i), range(b.start + j, b.stop + j)) for a, b in _runs(old[i:], new[j:])
                ]
                return _runs(old[:i], new[:j]) + tails
    return [(range(len(old)), range(len(new)))]


@rule(Reshape)
def sink_below_reshape(ins: Instruction, build: Rewriter) -> Instruction | None:
    """Put the runs of axes that a reshape keeps apart in the order in which they lie, if another is then the last."""
    (transposed,) = ins.inputs
    if not isinstance(transpose := transposed.op, Transpose) or 0 in transposed.dims + ins.dims:
        return None
    depths = {
        run: max((transpose.order[axis] for axis in run[0] if transposed.dims[axis] != 1), default=-1)
        for run in _runs(transposed.dims, ins.dims)
    }
    if not (sizable := [depth for depth in depths.values() if depth >= 0]) or sizable[-1] == max(sizable):
        return None
    moved = sorted(depths, key=depths.__getitem__)
    before, after = (tuple(axis for run in moved for axis in run[side]) for side in (0, 1))
    y = build(Reshape(tuple(ins.dims[axis] for axis in after)), build(Transpose(before), transposed))
    return build(Transpose(after).inverse, y)


def layout(module: Module) -> Module:
    sinking = [sink_below_join, sink_below_axis_op, sink_below_reshape]
    return rewrite(module, [*SIMPLIFICATIONS, turn_outer_product, *sinking, *channel_groups.RULES])
