"""Rules that turn degenerate products and convolutions into cheaper ops."""

from __future__ import annotations

from dataclasses import replace
from operator import add

from anyshape.compiler.ir import Instruction
from anyshape.compiler.rewrite import Rewriter, rule
from anyshape.ops import Broadcast, Cast, Conv, Dot, Pad, Pointwise, Reshape, Transpose
from anyshape.ops.folding import uniform_value


@rule(Dot)
def outer_product(ins: Instruction, build: Rewriter) -> Instruction | None:
    """A sum of one term is a product."""
    if ins.inputs[0].dims[-1] != 1:
        return None
    return build(Pointwise("mul"), *(build(Broadcast(ins.dims), build(Cast(ins.dtype), x)) for x in ins.inputs))


@rule(Conv)
def pixelwise_conv(ins: Instruction, build: Rewriter) -> Instruction | None:
    """A convolution that reads each pixel once, alone, is a matrix product."""
    assert isinstance(ins.op, Conv)
    conv, (x, w) = ins.op, ins.inputs
    if {*w.dims[1:-1], *conv.strides, conv.groups} != {1} or set(conv.before + conv.after) != {0}:
        return None
    weights = build(Transpose((1, 0)), build(Reshape((w.dims[0], w.dims[-1])), w))
    weights = build(Reshape((1,) * (x.shape.rank - 2) + weights.dims), weights)
    return build(Reshape(ins.dims), build(Dot(), x, build(Broadcast(x.dims[:-2] + weights.dims[-2:]), weights)))


@rule(Conv)
def pad_inside_conv(ins: Instruction, build: Rewriter) -> Instruction | None:
    """Exporters of "same" padding add the zeros first, which a convolution does at no cost."""
    match ins:
        case Instruction(Conv() as conv, [Instruction(Pad((0, *before, 0), (0, *after, 0)), [x, fill]), w]):
            if uniform_value(fill) == 0 and all(isinstance(n, int) and n >= 0 for n in before + after):
                heads, tails = tuple(map(add, conv.before, before)), tuple(map(add, conv.after, after))
                return build(replace(conv, before=heads, after=tails), x, w)
    return None


RULES = [outer_product, pixelwise_conv, pad_inside_conv]
