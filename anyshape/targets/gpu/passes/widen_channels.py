"""Give a convolution over very few channels, such as an image network's first, rows that matrix units can load.

The input is padded, and as many of its rows as the vertical stride are folded into the channels. The taps of a window
along the width are then adjacent in memory, so they count as channels too, through overlapping strides. A 7×7
convolution of 3 channels with stride 2 becomes a 4×1 convolution of 56.

Where the stride does not divide the window's height, the last taps have zero weights, so an infinity or a NaN in the
input also reaches the outputs just above those that read it. The pass therefore runs only under a `precision`.
"""

from __future__ import annotations

from anyshape.compiler import symbolic as sym
from anyshape.compiler.ir import Constant, Instruction, Module
from anyshape.compiler.rewrite import Rewriter, rewrite, rule
from anyshape.ops import Conv, Pad, Reshape, Transpose, Window
from anyshape.ops.folding import fold

_FEW = 8  # channels, which is also 16 bytes of a 16-bit type


def _fold_rows(build: Rewriter, x: Instruction, rows: int) -> Instruction:
    """`[N, H, W, C]` as `[N, H / rows, W, rows * C]`, with the channels padded."""
    n, height, width, channels = x.dims
    x = build(Transpose((0, 1, 3, 2, 4)), build(Reshape((n, height // rows, rows, width, channels)), x))
    x = build(Reshape((n, height // rows, width, rows * channels)), x)
    return build(Pad((0,) * 4, (0, 0, 0, -rows * channels % _FEW)), x, build.constant(0, x.dtype))


@rule(Conv)
def widen(ins: Instruction, build: Rewriter) -> Instruction | None:
    assert isinstance(ins.op, Conv)
    conv, (x, w) = ins.op, ins.inputs
    if not (isinstance(w.op, Constant) and x.dtype.is_float and conv.groups == 1 and conv.dilations == (1, 1)):
        return None
    outs, tall, wide, channels = w.op.value.shape
    rows = conv.strides[0]
    if not 0 < channels < _FEW or tall < rows:
        return None
    taps, zero = -(-tall // rows), build.constant(0, x.dtype)
    height, width = (ins.dims[1] + taps - 1) * rows, sym.maximum(ins.dims[2] - 1, 0) * conv.strides[1] + wide
    after = (height - conv.before[0] - x.dims[1], width - conv.before[1] - x.dims[2])
    x = _fold_rows(build, build(Pad((0, *conv.before, 0), (0, *after, 0)), x, zero), rows)
    x = build(Transpose((0, 1, 2, 4, 3)), build(Window(2, ins.dims[2], wide, conv.strides[1]), x))
    x = build(Reshape((*x.dims[:3], x.dims[3] * x.dims[4])), x)
    w = _fold_rows(build, build(Pad((0,) * 4, (0, taps * rows - tall, 0, 0)), w, zero), rows)
    y = build(Conv((1, 1), (1, 1), (0, 0), (0, 0)), x, build(Reshape((outs, taps, 1, x.dims[3])), w))
    return build(Reshape(ins.dims), y)


def widen_channels(module: Module) -> Module:
    return rewrite(module, [widen, rule(Pad, Reshape, Transpose)(fold)])
