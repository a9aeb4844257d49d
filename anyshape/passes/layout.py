"""Compute in the order in which the data lies, by moving transposes towards the outputs.

Convolution is channels-last and the front end wraps it in transposes. Between two convolutions they meet and cancel.
"""

from __future__ import annotations

from anyshape.compiler.ir import Instruction, Module
from anyshape.compiler.rewrite import Rewriter, rewrite, rule
from anyshape.compiler.shape import Dims
from anyshape.ops import Concat, Elementwise, Gather, Pad, Reduce, Slice, Transpose, Window
from anyshape.passes.simplify import RULES as SIMPLIFICATIONS


def _unpermuted(values: Dims, transpose: Transpose) -> Dims:
    return transpose.source_index(values, ())


@rule(Elementwise)
def sink_below_elementwise(ins: Instruction, build: Rewriter) -> Instruction | None:
    """Follow the first transposed operand, and turn the others its way."""
    for x in ins.inputs:
        if isinstance(turn := x.op, Transpose):
            return build(turn, build(ins.op, *(build(turn.inverse, y) for y in ins.inputs)))
    return None


@rule(Reduce, Pad, Slice, Window, Concat, Gather)
def sink_below_axis_op(ins: Instruction, build: Rewriter) -> Instruction | None:
    """Do the same along the axes' old places."""
    if not isinstance(turn := ins.inputs[0].op, Transpose):
        return None
    x, rest = ins.inputs[0].inputs[0], ins.inputs[1:]
    match ins.op:
        case Reduce(combiner, axes):
            y = build(Reduce(combiner, tuple(sorted(turn.order[axis] for axis in axes))), x)
        case Pad(before, after):
            y = build(Pad(_unpermuted(before, turn), _unpermuted(after, turn)), x, *rest)
        case Slice(starts, steps, dims):
            y = build(Slice(*(_unpermuted(values, turn) for values in (starts, steps, dims))), x)
        case Window(axis, count, size, stride, dilation):
            y = build(Window(turn.order[axis], count, size, stride, dilation), x)
            turn = Transpose((*turn.order, len(turn.order)))
        case Concat(axis) if all(part.op == turn for part in rest):
            y = build(Concat(turn.order[axis]), *(part.inputs[0] for part in ins.inputs))
        case Gather(axis) if len(rest) == 1 and rest[0].shape.rank == 1:
            y = build(Gather(turn.order[axis]), x, *rest)
        case _:
            return None
    return build(turn, y)


def layout(module: Module) -> Module:
    return rewrite(module, [*SIMPLIFICATIONS, sink_below_elementwise, sink_below_axis_op])
