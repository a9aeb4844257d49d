"""Convolutions. The primitive is channels-last, so each is bracketed by transposes that later passes cancel."""

from __future__ import annotations

import math
from collections.abc import Sequence

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.shape import Dims
from anyshape.compiler.symbolic import Dim
from anyshape.frontend.node import Node
from anyshape.frontend.operators.indexing import scatter
from anyshape.frontend.operators.rearranging import merge_axes, split_axis
from anyshape.frontend.registry import operator
from anyshape.frontend.windows import Sliding, auto_pad, sliding, stated_sliding
from anyshape.ops.contraction import Conv
from anyshape.ops.decompositions.elements import reverse
from anyshape.ops.tracing import Tensor
from anyshape.ops.views import replaced


def _channels_last(x: Tensor, w: Tensor, axes: Sequence[Sliding], groups: int) -> tuple[Conv, Tensor, Tensor]:
    strides, dilations = tuple(axis.stride for axis in axes), tuple(axis.dilation for axis in axes)
    before, after = tuple(axis.before for axis in axes), tuple(axis.after for axis in axes)
    x = x.assume((*x.dims[:-1], w.dims[-1] * groups), "the number of input channels")
    return Conv(strides, dilations, before, after, groups), x, w


def channels_last_conv(x: Tensor, w: Tensor, axes: Sequence[Sliding], groups: int) -> Tensor:
    return x.tracer(*_channels_last(x, w, axes, groups))


def convolution(node: Node, x: Tensor, w: Tensor) -> tuple[Conv, Tensor, Tensor]:
    """The node's op, and its ONNX-ordered operands as that takes them."""
    node.check(x.rank == w.rank >= 3, f"cannot convolve {x} with {w}")
    groups = node.positive("group", 1)
    w = w.assume((w.dims[0] // groups * groups, *w.dims[1:]), "the number of output channels")
    return _channels_last(x.moveaxis(1, -1), w.moveaxis(1, -1), sliding(node, x.dims[2:], w.dims[2:]), groups)


def convolve(node: Node, x: Tensor, w: Tensor) -> Tensor:
    """Channels-last, and in the accumulator type."""
    return node.tracer(*convolution(node, x, w))


def add_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else y + bias.assume(y.dims[-1:], "the length of the bias").cast(y.dtype)


@operator("Conv")
def conv(node: Node, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
    return add_bias(convolve(node, x, w), bias).cast(x.dtype).moveaxis(-1, 1)


def _transposed_sliding(node: Node, spatial: Dims, taps: Dims) -> tuple[list[Sliding], list[Dim]]:
    """The axes of a transposed convolution, whose pads crop the result, and the result's sizes."""
    axes, sizes = stated_sliding(node, taps), []
    extras = node.integers("output_padding", ()) or (0,) * len(axes)
    wanted = node.integers("output_shape", ())[-len(axes) :]
    fits = len(extras) == len(axes) and len(wanted) in (0, len(axes))
    node.check(fits, f"its output_padding or output_shape does not suit {len(axes)} spatial dims")
    for position, (axis, size, extra) in enumerate(zip(axes, spatial, extras)):
        full = (size - 1) * axis.stride + axis.span + extra
        if wanted or auto_pad(node).startswith("SAME"):
            sizes.append(wanted[position] if wanted else size * axis.stride)
            axes[position] = axis.padded(sym.maximum(full - sizes[-1], 0), auto_pad(node) == "SAME_UPPER")
        else:
            sizes.append(full - axis.before - axis.after)
    return axes, sizes


def _phase_weights(w: Tensor, axes: Sequence[Sliding], groups: int) -> Tensor:
    """`w[C, O / groups, *taps]` as the weights of a convolution whose channels are `[groups, *phases, O / groups]`."""
    for position, axis in reversed(list(enumerate(axes, 2))):
        if axis.stride > 1:  # a dilation becomes zeros between the taps, so that every phase has the same ones
            w = merge_axes(_extended(w.unsqueeze(position + 1), position + 1, axis.dilation), position, position + 2)
            w = _extended(w, position, sym.round_up(axis.span, axis.stride))
        w = reverse(split_axis(w, position, -1, axis.stride), position)
    w = split_axis(w, 0, groups, -1)
    w = w.transpose([0, *range(4, w.rank, 2), 2, *range(3, w.rank, 2), 1])
    return merge_axes(w, 0, len(axes) + 2)


def _extended(x: Tensor, axis: int, size: Dim) -> Tensor:
    zeros = (0,) * x.rank
    return x.pad(zeros, replaced(zeros, axis, size - x.dims[axis]))


@operator("ConvTranspose")
def conv_transpose(node: Node, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
    node.check(x.rank == w.rank >= 3, f"cannot convolve {x} with {w}")
    axes, sizes = _transposed_sliding(node, x.dims[2:], w.dims[2:])
    sizes = [node.size(size, "the size of the result") for size in sizes]
    return transposed_conv(x, w, axes, sizes, node.positive("group", 1), x.dtype, bias)


def transposed_conv(
    x: Tensor,
    w: Tensor,
    axes: Sequence[Sliding],
    sizes: Sequence[Dim],
    groups: int,
    dtype: DType,
    bias: Tensor | None = None,
) -> Tensor:
    """Outputs a stride apart use the same taps, so each such phase is a plain convolution. One Conv does them all."""
    weights, strides = _phase_weights(w, axes, groups), [axis.stride for axis in axes]
    plain = []
    for axis, taps, extent, size in zip(axes, weights.dims[1:-1], x.dims[2:], sizes):
        dilation = axis.dilation if axis.stride == 1 else 1
        after = sym.maximum(sym.ceildiv(axis.before + size, axis.stride) - extent, 0)
        plain.append(Sliding(taps, 1, dilation, (taps - 1) * dilation, after))
    y = channels_last_conv(x.moveaxis(1, -1), weights, plain, groups)
    if bias is not None:
        bias = bias.assume([groups * w.dims[1]], "the length of the bias").reshape([groups, 1, w.dims[1]])
        y = add_bias(y, bias.broadcast([groups, math.prod(strides), w.dims[1]]).reshape(y.dims[-1:]))
    y, rank = split_axis(y.cast(dtype), -1, groups, *strides, w.dims[1]), len(axes)
    y = y.transpose([0, *(axis for k in range(1, rank + 1) for axis in (k, rank + 1 + k)), rank + 1, 2 * rank + 2])
    y = y.reshape([y.dims[0], *(y.dims[k] * y.dims[k + 1] for k in range(1, y.rank, 2))])
    for position, (axis, size) in enumerate(zip(axes, sizes), 1):
        y = y if (axis.before, size) == (0, y.dims[position]) else y.slice(position, axis.before, size)
    return y.moveaxis(-1, 1)


@operator("Col2Im")
def col_to_im(node: Node, x: Tensor, image: Tensor, block: Tensor) -> Tensor:
    spatial, taps = node.sizes(image, "image shape"), node.sizes(block, "block shape")
    axes, rank = sliding(node, spatial, taps), len(spatial)
    counts = [axis.positions(size) for axis, size in zip(axes, spatial)]
    x = split_axis(split_axis(node.of_rank(x, "the input", 3), 2, *counts), 1, -1, *taps)
    places = [
        node.tracer.iota(axis.taps, k, 2 * rank) * axis.dilation
        + node.tracer.iota(count, rank + k, 2 * rank) * axis.stride
        for k, (axis, count) in enumerate(zip(axes, counts))
    ]
    padded = [axis.before + size + axis.after for axis, size in zip(axes, spatial)]
    y = scatter(node.tracer.full([*x.dims[:2], *padded], 0, x.dtype), x, *places, axis=2, combiner="add")
    for position, (axis, size) in enumerate(zip(axes, spatial), 2):
        y = y.slice(position, axis.before, size)
    return y
