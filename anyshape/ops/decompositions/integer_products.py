"""Products and convolutions of bytes that have zero points.

The bytes are multiplied as they are, and the zero points are made up for afterwards, exactly:
Σ (a - p)(b - q) = Σ ab - q Σ a - p Σ (b - q).
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from anyshape.compiler.dtype import DType
from anyshape.ops.contraction import Conv
from anyshape.ops.tracing import Tensor


def is_zero(x: Tensor | None) -> bool:
    return x is None or ((value := x.value) is not None and not value.any())


def sums(x: Tensor, axes: Sequence[int]) -> Tensor:
    """In 32 bits. Weights are summed with no wide copy of them."""
    if (value := x.value) is not None:
        return x.tracer.constant(value.sum(tuple(axes), np.int32, keepdims=True))
    return x.cast(DType.i32).reduce("add", axes)


def integer_dot(a: Tensor, b: Tensor, a_zero: Tensor | None, b_zero: Tensor | None) -> Tensor:
    """Of matrices. Each zero point broadcasts to the result."""
    y, column_sums = a.dot(b), sums(b, [-2])
    if b_zero is not None and not is_zero(b_zero):
        y = y - (sums(a, [-1]) * b_zero.cast(y.dtype)).broadcast(y.dims)
        column_sums = column_sums - b_zero.cast(y.dtype) * b.dims[-2]
    if a_zero is not None and not is_zero(a_zero):
        y = y - (a_zero.cast(y.dtype) * column_sums).broadcast(y.dims)
    return y


def integer_conv(conv: Conv, x: Tensor, w: Tensor, x_zero: Tensor | None, w_zero: Tensor | None) -> Tensor:
    """Channels-last, and padded with the input's zero point. The weights have one, or one for each output."""
    tracer, outputs = x.tracer, w.dims[0]
    if x_zero is not None and not is_zero(x_zero):
        x = x.pad((0, *conv.before, 0), (0, *conv.after, 0), x_zero.cast(x.dtype))
        conv = replace(conv, before=(0,) * len(conv.before), after=(0,) * len(conv.after))
    y, filter_sums = tracer(conv, x, w), sums(w, range(1, w.rank)).reshape([outputs])
    if w_zero is not None and not is_zero(w_zero):
        offsets = w_zero.cast(y.dtype).reshape([w_zero.elements]).broadcast([outputs])
        window_sums = tracer(conv, x, tracer.full((conv.groups, *w.dims[1:]), 1, w.dtype))
        by_output = window_sums.unsqueeze(-1).broadcast((*window_sums.dims, outputs // conv.groups))
        y = y - (window_sums if conv.groups == 1 else by_output.reshape(y.dims)) * offsets
        filter_sums = filter_sums - offsets * (w.elements // outputs)
    if x_zero is not None and not is_zero(x_zero):
        y = y - filter_sums * x_zero.cast(y.dtype).reshape([])
    return y
