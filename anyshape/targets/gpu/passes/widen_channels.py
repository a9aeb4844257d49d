"""Give products and convolutions rows that matrix units can load, which are whole vectors of 16 bytes.

A large one with any other K or count of channels gets zeros on both sides, at the price of a copy of its input. So does
any convolution of bytes, until its pixels are whole words.

A convolution over very few channels, such as an image network's first, would then multiply little but zeros. So its
input is padded, and its strides are folded into the channels: a 7×7 convolution of 3 channels with stride 2 becomes a
4×4 convolution of 16. If a pixel is still one vector, an even count of taps along the last axis are channels too,
through overlapping strides: a 3×3 convolution of 3 channels becomes a 3×1 convolution of 32.

The taps that fill up a stride or that count have zero weights, so an infinity or a NaN in the input
also reaches the outputs just before those that read it. Floats are therefore widened only under a `precision`.
Integers stay exact, and a cast to fp8 leaves no infinity, so bytes of both kinds always are.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import chain
from operator import mul

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.ir import Constant, Instruction, Module
from anyshape.compiler.rewrite import Rewriter, rewrite, rule
from anyshape.compiler.shape import Dims
from anyshape.compiler.symbolic import Dim
from anyshape.ops import Broadcast, Conv, Dot, Pad, Reshape, Transpose, Window
from anyshape.ops.folding import fold
from anyshape.ops.views import replaced
from anyshape.targets.gpu.cards import Card

_MANY_USES, _DEEP = 128, 128  # with fewer, a copy of the input costs about as much as unaligned loads do
_LONG = 32  # taps


def _few(dtype: DType) -> int:
    """The channels in 16 bytes of the type that the matrix units are most often fed."""
    return 16 if dtype.is_byte else 8


def _fold_strides(build: Rewriter, x: Instruction, strides: tuple[int, ...], channels: int) -> Instruction:
    """`[N, H, W, C]` as `[N, H / s, W / t, s * t * C]`, and so in any rank, with zeros up to `channels`."""
    rank, sides = x.shape.rank, [side // stride for side, stride in zip(x.dims[1:], strides)]
    x = build(Reshape((x.dims[0], *chain(*zip(sides, strides)), x.dims[-1])), x)
    x = build(Transpose((0, *range(1, 2 * rank - 3, 2), *range(2, 2 * rank - 3, 2), 2 * rank - 3)), x)
    x = build(Reshape((x.dims[0], *sides, sym.product(x.dims[rank - 1 :]))), x)
    return build(
        Pad((0,) * rank, replaced((0,) * rank, rank - 1, channels - x.dims[-1])), x, build.constant(0, x.dtype)
    )


def _padded(build: Rewriter, x: Instruction, before: Dims, sides: Sequence[Dim]) -> Instruction:
    after = (side - ahead - own for side, ahead, own in zip(sides, before, x.dims[1:]))
    return build(Pad((0, *before, 0), (0, *after, 0)), x, build.constant(0, x.dtype))


def _widen(ins: Instruction, build: Rewriter) -> Instruction | None:
    assert isinstance(ins.op, Conv)
    conv, (x, w) = ins.op, ins.inputs
    if not (isinstance(w.op, Constant) and {conv.groups, *conv.dilations} == {1}):
        return None
    (outs, *window, own), strides, few = w.op.value.shape, conv.strides, _few(x.dtype)
    taps, folded = [-(-side // stride) for side, stride in zip(window, strides)], own * math.prod(strides)
    if not 0 < own < few or any(side < stride for side, stride in zip(window, strides)):
        return None
    if taps[-1] > _LONG and 2 * folded < few:  # its own taps are rows enough
        return None
    rank, zeros, ones = x.shape.rank, (0,) * len(taps), (1,) * len(taps)
    joins_taps = folded <= few and taps[-1] > 1
    channels = folded + -folded % (few if folded <= few else 2 * few)  # a matrix instruction takes two vectors
    taps[-1] += taps[-1] % 2 * joins_taps
    sides = [(count + tap - 1) * stride for count, tap, stride in zip(ins.dims[1:], taps, strides)]
    x = _fold_strides(build, _padded(build, x, conv.before, sides), strides, channels)
    w = _fold_strides(build, _padded(build, w, zeros, list(map(mul, taps, strides))), strides, channels)
    if joins_taps:
        x = build(Window(rank - 2, ins.dims[-2], taps[-1], 1), x)
        x = build(Transpose((*range(rank - 1), rank, rank - 1)), x)
        x = build(Reshape((*x.dims[:-2], taps[-1] * channels)), x)
        w = build(Reshape((outs, *taps[:-1], 1, x.dims[-1])), w)
    return build(Reshape(ins.dims), build(Conv(ones, ones, zeros, zeros), x, w))


def _unit(ins: Instruction, precision: str | None) -> int:
    """The multiple to which a product's K, or a convolution's channels, are best padded."""
    (x, w), is_conv = ins.inputs, isinstance(ins.op, Conv)
    if isinstance(ins.op, Conv) and ins.op.groups != 1:
        return 1
    uses = sym.product(w.dims[:-1]) if is_conv else w.dims[-1]  # of each element of `x`
    depth = sym.product(w.dims[1:]) if is_conv else w.dims[-2]
    if isinstance(_source(w).op, Constant) and sym.lower(uses) >= _MANY_USES and sym.lower(depth) >= _DEEP:
        return 4 if x.dtype == DType.f32 and precision == "tf32" else _few(x.dtype)
    return 4 if is_conv and x.dtype.is_byte else 1


def _source(w: Instruction) -> Instruction:
    return w.inputs[0] if isinstance(w.op, Broadcast) and w.inputs[0].dims[-2:] == w.dims[-2:] else w


def _deepen(ins: Instruction, build: Rewriter, unit: int) -> Instruction | None:
    (x, w), rank = ins.inputs, ins.shape.rank
    if not (isinstance(x.dims[-1], int) and (extra := -x.dims[-1] % unit)):
        return None

    def padded(y: Instruction, axis: int) -> Instruction:
        return build(Pad((0,) * rank, replaced((0,) * rank, axis, extra)), y, build.constant(0, y.dtype))

    axis = rank - 1 if isinstance(ins.op, Conv) else rank - 2
    weights, dims = padded(_source(w), axis), replaced(w.dims, axis, w.dims[axis] + extra)
    return build(ins.op, padded(x, rank - 1), weights if weights.dims == dims else build(Broadcast(dims), weights))


def widen_channels(module: Module, card: Card, precision: str | None) -> Module:
    def suits(ins: Instruction) -> bool:
        dtype = ins.inputs[0].dtype
        return bool(precision) if dtype == DType.f32 else dtype in (*card.matrix_bytes, *card.matrix_types)

    @rule(Conv, Dot)
    def widen(ins: Instruction, build: Rewriter) -> Instruction | None:
        if not suits(ins):
            return None
        may_spread = isinstance(ins.op, Conv) and (precision or ins.inputs[0].dtype.is_byte)
        return (_widen(ins, build) if may_spread else None) or _deepen(ins, build, _unit(ins, precision))

    if not any(isinstance(ins.op, Conv | Dot) and suits(ins) for ins in module.instructions):
        return module
    return rewrite(module, [widen, rule(Pad, Reshape, Transpose)(fold)])
