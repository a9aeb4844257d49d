"""Give products and convolutions rows that matrix units can load, which are whole vectors of 16 bytes.

A large one with any other K or count of channels gets zeros on both sides, at the price of a copy of its input. So does
any convolution of bytes, until its pixels are whole words.

A convolution over very few channels, such as an image network's first, would then multiply little but zeros. So its
input is padded, and as many of its rows as the vertical stride are folded into the channels. The taps of a window
along the width are then adjacent in memory, so they count as channels too, through overlapping strides. A 7×7
convolution of 3 channels with stride 2 becomes a 4×1 convolution of 56.

Where the stride does not divide the window's height, the last taps have zero weights, so an infinity or a NaN in the
input also reaches the outputs just above those that read it. Floats are therefore widened only under a `precision`.
Integers stay exact, and a cast to fp8 leaves no infinity, so bytes of both kinds always are.
"""

from __future__ import annotations

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.ir import Constant, Instruction, Module
from anyshape.compiler.rewrite import Rewriter, rewrite, rule
from anyshape.ops import Broadcast, Conv, Dot, Pad, Reshape, Transpose, Window
from anyshape.ops.folding import fold
from anyshape.ops.views import replaced
from anyshape.targets.gpu.cards import Card

_MANY_USES, _DEEP = 128, 128  # with fewer, a copy of the input costs about as much as unaligned loads do


def _few(dtype: DType) -> int:
    """The channels in 16 bytes of the type that the matrix units are most often fed."""
    return 16 if dtype.is_byte else 8


def _fold_rows(build: Rewriter, x: Instruction, rows: int) -> Instruction:
    """`[N, H, W, C]` as `[N, H / rows, W, rows * C]`, with the channels padded."""
    n, height, width, channels = x.dims
    x = build(Transpose((0, 1, 3, 2, 4)), build(Reshape((n, height // rows, rows, width, channels)), x))
    x = build(Reshape((n, height // rows, width, rows * channels)), x)
    return build(Pad((0,) * 4, (0, 0, 0, -rows * channels % _few(x.dtype))), x, build.constant(0, x.dtype))


def _widen(ins: Instruction, build: Rewriter) -> Instruction | None:
    assert isinstance(ins.op, Conv)
    conv, (x, w) = ins.op, ins.inputs
    if not (isinstance(w.op, Constant) and conv.groups == 1 and conv.dilations == (1, 1)):
        return None
    outs, tall, wide, channels = w.op.value.shape
    rows = conv.strides[0]
    if not 0 < channels < _few(x.dtype) or tall < rows:
        return None
    taps, zero = -(-tall // rows), build.constant(0, x.dtype)
    height, width = (ins.dims[1] + taps - 1) * rows, sym.maximum(ins.dims[2] - 1, 0) * conv.strides[1] + wide
    after = (height - conv.before[0] - x.dims[1], width - conv.before[1] - x.dims[2])
    x = _fold_rows(build, build(Pad((0, *conv.before, 0), (0, *after, 0)), x, zero), rows)
    x = build(Transpose((0, 1, 2, 4, 3)), build(Window(2, ins.dims[2], wide, conv.strides[1]), x))
    x = build(Reshape((*x.dims[:3], x.dims[3] * x.dims[4])), x)
    w = _fold_rows(build, build(Pad((0,) * 4, (0, taps * rows - tall, 0, 0)), w, build.constant(0, w.dtype)), rows)
    y = build(Conv((1, 1), (1, 1), (0, 0), (0, 0)), x, build(Reshape((outs, taps, 1, x.dims[3])), w))
    return build(Reshape(ins.dims), y)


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
