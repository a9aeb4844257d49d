"""Give a convolution over very few channels, such as an image network's first, rows that matrix units can load.

The input is padded, and as many of its rows as the vertical stride are folded into the channels. The taps of a window
along the width are then adjacent in memory, so they count as channels too, through overlapping strides. A 7×7
convolution of 3 channels with stride 2 becomes a 4×1 convolution of 56.

Where the stride does not divide the window's height, the last taps have zero weights, so an infinity or a NaN in the
input also reaches the outputs just above those that read it. Floats are therefore widened only under a `precision`.
Integers stay exact, and a cast to fp8 leaves no infinity, so bytes of both kinds always are. Any other convolution of
bytes gets channels of zeros, until its pixels are whole words.
"""

from __future__ import annotations

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.ir import Constant, Instruction, Module
from anyshape.compiler.rewrite import Rewriter, rewrite, rule
from anyshape.ops import Conv, Pad, Reshape, Transpose, Window
from anyshape.ops.folding import fold
from anyshape.targets.gpu.cards import Card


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


def _whole_words(ins: Instruction, build: Rewriter) -> Instruction | None:
    channels, rank = ins.inputs[0].dims[-1], ins.shape.rank
    if not (isinstance(ins.op, Conv) and ins.op.groups == 1 and isinstance(channels, int) and channels % 4):
        return None
    pad = Pad((0,) * rank, (*(0,) * (rank - 1), -channels % 4))
    return build(ins.op, *(build(pad, x, build.constant(0, x.dtype)) for x in ins.inputs))


def widen_channels(module: Module, card: Card, precision: str | None) -> Module:
    @rule(Conv)
    def widen(ins: Instruction, build: Rewriter) -> Instruction | None:
        dtype = ins.inputs[0].dtype
        if dtype in card.matrix_bytes:
            return _widen(ins, build) or _whole_words(ins, build)
        return _widen(ins, build) if precision and dtype.is_float else None

    if not (precision or any(isinstance(x.op, Conv) and x.inputs[0].dtype.is_byte for x in module.instructions)):
        return module
    return rewrite(module, [widen, rule(Pad, Reshape, Transpose)(fold)])
