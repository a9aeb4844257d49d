"""Normalisations."""

from __future__ import annotations

import math

from anyshape.compiler.dtype import DType
from anyshape.frontend.node import Node
from anyshape.frontend.registry import operator
from anyshape.ops.decompositions.normalization import affine, channel_sums, grouped, inverse_rms, standardize
from anyshape.ops.tracing import Tensor


def trailing_axes(node: Node, x: Tensor) -> range:
    return range(x.axis(node.integer("axis", -1)), x.rank)


@operator("LayerNormalization")
def layer_norm(node: Node, x: Tensor, scale: Tensor, bias: Tensor | None = None) -> list[Tensor]:
    y, mean, inverse = standardize(x, trailing_axes(node, x), node.number("epsilon", 1e-5))
    stash = node.dtype("stash_type", DType.f32)
    return [affine(y, scale, bias).cast(x.dtype), mean.cast(stash), inverse.cast(stash)]


@operator("RMSNormalization", "SimplifiedLayerNormalization")
def rms_norm(node: Node, x: Tensor, scale: Tensor) -> list[Tensor]:
    inverse = inverse_rms(x.widen(), trailing_axes(node, x), node.number("epsilon", 1e-5))
    return [
        affine(x.widen() * inverse, scale, None).cast(scale.dtype),
        inverse.cast(node.dtype("stash_type", DType.f32)),
    ]


def _by_channel(node: Node, x: Tensor, parameter: Tensor) -> Tensor:
    """A parameter with an element for each channel, ready to broadcast against `x`."""
    node.check(x.rank >= 2, f"it needs a channel axis, but got {x}")
    parameter = parameter.assume(x.dims[1 : 1 + parameter.rank], "the number of channels")
    return parameter.cast(x.dtype.arithmetic).reshape(parameter.dims + (1,) * (x.rank - 1 - parameter.rank))


@operator("BatchNormalization")
def batch_norm(node: Node, x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor) -> list[Tensor]:
    wide, epsilon = x.widen().unsqueeze(1) if x.rank == 1 else x.widen(), node.number("epsilon", 1e-5)
    gain, shift, centre, spread = (_by_channel(node, wide, t) for t in (scale, bias, mean, variance))
    if not node.flag("training_mode"):
        gain = gain / (spread + epsilon).apply("sqrt")
        return [(wide * gain + (shift - centre * gain)).cast(x.dtype).reshape(x.dims)]
    axes, momentum = [0, *range(2, wide.rank)], node.number("momentum", 0.9)
    y, seen, _ = standardize(wide, axes, epsilon)
    moments = [(centre, seen, mean), (spread, ((wide - seen) * (wide - seen)).mean(axes), variance)]
    running = [
        (old * momentum + new * (1 - momentum)).reshape(like.dims).cast(like.dtype) for old, new, like in moments
    ]
    return [affine(y, gain, shift).cast(x.dtype).reshape(x.dims), *running]


@operator("InstanceNormalization")
def instance_norm(node: Node, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    y = standardize(x, range(2, x.rank), node.number("epsilon", 1e-5))[0]
    return affine(y, _by_channel(node, x, scale), _by_channel(node, x, bias)).cast(x.dtype)


@operator("GroupNormalization")
def group_norm(node: Node, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    y = standardize(grouped(x, node.positive("num_groups")), [2], node.number("epsilon", 1e-5))[0]
    if node.opset >= 21:  # before that there is a scale and a bias for each group
        y = y.reshape(x.dims)
    return affine(y, _by_channel(node, y, scale), _by_channel(node, y, bias)).cast(x.dtype).reshape(x.dims)


@operator("MeanVarianceNormalization")
def mean_variance_norm(node: Node, x: Tensor) -> Tensor:
    axes = node.integers("axes", (0, 2, 3)) or range(x.rank)
    centred = x.widen() - x.widen().mean(axes)
    return (centred / ((centred * centred).mean(axes).apply("sqrt") + node.number("epsilon", 1e-9))).cast(x.dtype)


@operator("LpNormalization")
def lp_norm(node: Node, x: Tensor) -> Tensor:
    axes, p = [node.integer("axis", -1)], node.integer("p", 2)
    node.check(p in (1, 2), f"p must be 1 or 2, but is {p}")
    peak = x.widen().apply("abs").reduce("max", axes)
    y = x.widen() / ((peak > 0) & (peak < math.inf)).where(peak, 1)  # so that the squares stay in range
    norm = y.apply("abs").reduce("add", axes) if p == 1 else (y * y).reduce("add", axes).apply("sqrt")
    return (y / norm.apply("eq", 0).where(1, norm)).cast(x.dtype)


@operator("LRN")
def local_response_norm(node: Node, x: Tensor) -> Tensor:
    size, wide = node.positive("size"), x.widen()
    sums = channel_sums(wide * wide, (size - 1) // 2, size // 2)
    base = sums * (node.number("alpha", 1e-4) / size) + node.number("bias", 1.0)
    return (wide / base.apply("pow", node.number("beta", 0.75))).cast(x.dtype)
