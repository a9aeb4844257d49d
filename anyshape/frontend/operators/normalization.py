"""Normalisations. They compute in fp32 or wider, and take the variance about the mean."""

from __future__ import annotations

from collections.abc import Iterable

from anyshape.compiler.dtype import DType
from anyshape.frontend.node import Node
from anyshape.frontend.registry import operator
from anyshape.ops.tracing import Tensor


def inverse_rms(x: Tensor, axes: Iterable[int], epsilon: float) -> Tensor:
    return 1 / ((x * x).mean(axes) + epsilon).apply("sqrt")


def standardize(x: Tensor, axes: Iterable[int], epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """`x` with mean 0 and variance 1, its mean, and the inverse of its standard deviation."""
    axes, x = list(axes), x.widen()
    mean = x.mean(axes)
    inverse = inverse_rms(x - mean, axes, epsilon)
    return (x - mean) * inverse, mean, inverse


def affine(x: Tensor, scale: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if scale is None else x * scale.cast(x.dtype).broadcast(x.dims)
    return x if bias is None else x + bias.cast(x.dtype).broadcast(x.dims)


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
    return [affine(x.widen() * inverse, scale, None).cast(scale.dtype), inverse]
