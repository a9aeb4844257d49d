"""Convolutions. The primitive is channels-last, so each is bracketed by transposes that later passes cancel."""

from __future__ import annotations

from collections.abc import Sequence

from anyshape.frontend.node import Node
from anyshape.frontend.registry import operator
from anyshape.frontend.windows import Sliding, sliding
from anyshape.ops.contraction import Conv
from anyshape.ops.tracing import Tensor


def _conv(x: Tensor, w: Tensor, axes: Sequence[Sliding], groups: int) -> Tensor:
    strides, dilations = tuple(axis.stride for axis in axes), tuple(axis.dilation for axis in axes)
    before, after = tuple(axis.before for axis in axes), tuple(axis.after for axis in axes)
    x = x.assume((*x.dims[:-1], w.dims[-1] * groups), "the number of input channels")
    return x.tracer(Conv(strides, dilations, before, after, groups), x, w)


def convolve(node: Node, x: Tensor, w: Tensor) -> Tensor:
    """The node's convolution of ONNX-ordered operands, channels-last and in the accumulator type."""
    node.check(x.rank == w.rank >= 3, f"cannot convolve {x} with {w}")
    groups = node.positive("group", 1)
    w = w.assume((w.dims[0] // groups * groups, *w.dims[1:]), "the number of output channels")
    return _conv(x.moveaxis(1, -1), w.moveaxis(1, -1), sliding(node, x.dims[2:], w.dims[2:]), groups)


def add_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else y + bias.assume(y.dims[-1:], "the length of the bias").cast(y.dtype)


@operator("Conv")
def conv(node: Node, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
    return add_bias(convolve(node, x, w), bias).cast(x.dtype).moveaxis(-1, 1)
