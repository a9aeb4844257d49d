"""Turn products and convolutions with constant fp32 weights into 8-bit ones, given the ranges of their inputs.

Weights are symmetric, with a scale for each output channel. An input is a byte with one scale and a zero point, whose
share of the sum is a constant for each channel. Padding is a byte of 0, so a padded input gets no zero point.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from anyshape.compiler.builder import Builder
from anyshape.compiler.dtype import Array, DType
from anyshape.compiler.ir import Constant, Instruction, Module
from anyshape.compiler.rewrite import transform
from anyshape.ops import Broadcast, Cast, Conv, Dot, Pointwise
from anyshape.ops.views import view_chain
from anyshape.passes.rules.algebra import splat

_SMALLEST_SCALE = float(np.finfo(np.float32).tiny)


def weights_of(ins: Instruction) -> Array | None:
    """The weights of an instruction that can be quantised."""
    if not (isinstance(ins.op, Dot | Conv) and ins.inputs[0].dtype == DType.f32):
        return None
    w = ins.inputs[1]
    if isinstance(ins.op, Conv) and ins.op.is_depthwise(w.dims):
        return None
    if isinstance(ins.op, Dot) and isinstance(w.op, Broadcast) and w.inputs[0].dims[-2:] == w.dims[-2:]:
        w = w.inputs[0]
    if isinstance(w.op, Constant) and w.op.value.size and np.isfinite(w.op.value).all():
        return None if isinstance(view_chain(ins.inputs[0])[0].op, Constant) else w.op.value
    return None


def _in_bytes(build: Builder, ins: Instruction, x: Instruction, weights: Array, low: float, high: float) -> Instruction:
    op, low, high = ins.op, min(low, 0), max(high, 0)
    signed = isinstance(op, Conv) and low < 0 and any(amount != 0 for amount in op.before + op.after)
    scale = max(max(-low, high) / 127 if signed else (high - low) / 255, _SMALLEST_SCALE)
    byte, zero = (DType.i8, 0) if signed else (DType.u8, round(-low / scale))
    x = build(Pointwise("round"), build(Pointwise("mul"), x, splat(build, 1 / scale, x.dtype, x.dims)))
    x = build(Cast(byte), build(Pointwise("add"), x, splat(build, zero, x.dtype, x.dims)))  # a cast saturates

    summed = tuple(range(1, weights.ndim)) if isinstance(op, Conv) else (weights.ndim - 2,)
    scales = np.maximum(np.abs(weights).max(summed, keepdims=True) / 127, _SMALLEST_SCALE)
    rounded = np.rint(weights / scales).astype(np.int8)

    def by_channel(values: Array, dtype: DType) -> Instruction:
        row = values.reshape((1,) * (values.ndim - 1) + (-1,)) if isinstance(op, Conv) else values
        return build(Broadcast(ins.dims), build.constant(row, dtype))

    y = build(op, x, build(Broadcast(ins.inputs[1].dims), build.constant(rounded)))
    if zero:
        y = build(Pointwise("sub"), y, by_channel(zero * rounded.sum(summed, np.int64, keepdims=True), DType.i32))
    return build(Pointwise("mul"), build(Cast(DType.f32), y), by_channel(scale * scales, DType.f32))


def quantize(module: Module, ranges: Mapping[Instruction, tuple[float, float]]) -> Module:
    """`ranges` gives the least and greatest input of each instruction that is to be quantised."""

    def replace(ins: Instruction, inputs: list[Instruction], build: Builder) -> Instruction | None:
        weights = weights_of(ins) if ins in ranges else None
        return None if weights is None else _in_bytes(build, ins, inputs[0], weights, *ranges[ins])

    return transform(module, replace)
