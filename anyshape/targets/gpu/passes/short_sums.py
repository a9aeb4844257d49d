"""Depthwise convolutions and batches of tiny products have no use for the matrix cores.

So they become reductions, which get loop kernels and fuse with what is around them.
"""

from __future__ import annotations

from anyshape.compiler import symbolic as sym
from anyshape.compiler.ir import Instruction, Module
from anyshape.compiler.rewrite import Rewriter, rewrite, rule
from anyshape.ops import Broadcast, Cast, Conv, Dot, Pad, Pointwise, Reduce, Reshape, Transpose, Window
from anyshape.passes.shared.outline import is_one_matrix
from anyshape.passes.simplify import RULES as SIMPLIFICATIONS

_MOST_TERMS, _THIN = 16, 4  # a tiny product's K, and the shorter side of its result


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


def _is_tiny(ins: Instruction) -> bool:
    """Whether it is a batch of them, with no shared operand that would make it one tall product."""
    if not isinstance(ins.op, Dot) or ins.dtype != ins.inputs[0].dtype.accumulator or not ins.dtype.is_float:
        return False
    depth, side = ins.inputs[0].dims[-1], min(map(sym.upper, ins.dims[-2:]))
    is_small = isinstance(depth, int) and 0 < depth <= _MOST_TERMS and side <= _THIN
    return is_small and not any(map(is_one_matrix, ins.inputs))


@rule(Dot)
def weighted_sum(ins: Instruction, build: Rewriter) -> Instruction | None:
    if not _is_tiny(ins):
        return None
    (a, b), (*batch, m, n), rank = ins.inputs, ins.dims, ins.shape.rank
    b, k = build(Transpose((*range(rank - 2), rank - 1, rank - 2)), b), a.dims[-1]
    factors = build(Reshape((*batch, m, 1, k)), a), build(Reshape((*batch, 1, n, k)), b)
    terms = (build(Cast(ins.dtype), build(Broadcast((*batch, m, n, k)), x)) for x in factors)
    products = build(Pointwise("mul"), *terms)
    return build(Reshape(ins.dims), build(Reduce("add", (rank,)), products))


def tiny_products(module: Module) -> Module:
    return rewrite(module, [weighted_sum, *SIMPLIFICATIONS]) if any(map(_is_tiny, module.instructions)) else module


def depthwise(module: Module) -> Module:
    if not any(isinstance(x.op, Conv) and x.op.is_depthwise(x.inputs[1].dims) for x in module.instructions):
        return module
    return rewrite(module, [weighted_pooling, *SIMPLIFICATIONS])
