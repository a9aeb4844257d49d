"""Rules that turn degenerate products and convolutions into cheaper ops."""

from __future__ import annotations

from anyshape.compiler import symbolic as sym
from anyshape.compiler.ir import Instruction
from anyshape.compiler.rewrite import Rewriter, rule
from anyshape.ops import Broadcast, Cast, Conv, Dot, Pad, Pointwise, Reduce, Reshape, Transpose, Window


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
def depthwise_conv(ins: Instruction, build: Rewriter) -> Instruction | None:
    """With one channel a group there is no matrix: it is a weighted pooling."""
    assert isinstance(ins.op, Conv)
    conv, (x, w) = ins.op, ins.inputs
    if not (w.dims[-1] == 1 and w.dims[0] == conv.groups > 1):
        return None
    taps = w.dims[1:-1]
    x = build(Pad((0, *conv.before, 0), (0, *conv.after, 0)), x, build.constant(0, x.dtype))
    for axis, window in enumerate(zip(ins.dims[1:-1], taps, conv.strides, conv.dilations), start=1):
        x = build(Window(axis, *window), x)
    w = build(Broadcast(x.dims), build(Reshape((1,) * (len(taps) + 1) + w.dims[:-1]), w))
    products = build(Pointwise("mul"), build(Cast(ins.dtype), x), build(Cast(ins.dtype), w))
    if sym.product(taps) != 1:
        products = build(Reduce("add", tuple(range(ins.shape.rank, x.shape.rank))), products)
    return build(Reshape(ins.dims), products)


RULES = [outer_product, pixelwise_conv, depthwise_conv]
