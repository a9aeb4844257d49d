"""A depthwise convolution has no use for the matrix cores, so it becomes a reduction and gets a loop kernel."""

from __future__ import annotations

from anyshape.compiler import symbolic as sym
from anyshape.compiler.ir import Instruction, Module
from anyshape.compiler.rewrite import Rewriter, rewrite, rule
from anyshape.ops import Broadcast, Cast, Conv, Pad, Pointwise, Reduce, Reshape, Window
from anyshape.passes.simplify import RULES as SIMPLIFICATIONS


@rule(Conv)
def weighted_pooling(ins: Instruction, build: Rewriter) -> Instruction | None:
    conv, (x, w) = ins.op, ins.inputs
    if not (isinstance(conv, Conv) and conv.is_depthwise(w.dims)):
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


def depthwise(module: Module) -> Module:
    if not any(isinstance(x.op, Conv) and x.op.is_depthwise(x.inputs[1].dims) for x in module.instructions):
        return module
    return rewrite(module, [weighted_pooling, *SIMPLIFICATIONS])
