"""Normalisations. They compute in fp32 or wider, and take the variance about the mean."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from anyshape.compiler import symbolic as sym
from anyshape.compiler.symbolic import Dim
from anyshape.ops.tracing import Operand, Tensor
from anyshape.ops.views import Window, replaced


def inverse_rms(x: Tensor, axes: Iterable[int], epsilon: Operand) -> Tensor:
    return 1 / ((x * x).mean(axes) + epsilon).apply("sqrt")


def standardize(x: Tensor, axes: Iterable[int], epsilon: Operand) -> tuple[Tensor, Tensor, Tensor]:
    """`x` with mean 0 and variance 1, its mean, and the inverse of its standard deviation."""
    axes, x = list(axes), x.widen()
    mean = x.mean(axes)
    inverse = inverse_rms(x - mean, axes, epsilon)
    return (x - mean) * inverse, mean, inverse


def affine(x: Tensor, scale: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if scale is None else x * scale.cast(x.dtype).broadcast(x.dims)
    return x if bias is None else x + bias.cast(x.dtype).broadcast(x.dims)


def grouped(x: Tensor, groups: int) -> Tensor:
    """`x[N, C, ...]` as `[N, groups, the rest]`, whose rows a group norm standardises."""
    batch, channels, spatial = x.dims[0], x.dims[x.axis(1)], x.dims[2:]
    each: Dim = sym.floordiv(channels, groups)
    x = x.assume((batch, groups * each, *spatial), f"dividing {channels} channels into {groups} groups")
    return x.reshape([batch, groups, each * sym.product(spatial)])


def channel_sums(x: Tensor, behind: int, ahead: int) -> Tensor:
    """The sum of each channel with so many of its neighbours."""
    channels, zeros = x.dims[x.axis(1)], (0,) * x.rank
    padded = x.pad(replaced(zeros, 1, behind), replaced(zeros, 1, ahead))
    return x.tracer(Window(1, channels, behind + 1 + ahead), padded).reduce("add", [-1]).squeeze(-1)


def log_softmax(x: Tensor, axes: Sequence[int]) -> Tensor:
    shifted = x - x.reduce("max", axes)
    # The largest term is 1. Summing the others apart from it keeps a log-probability near zero accurate.
    is_peak = shifted.apply("eq", 0)
    ties = is_peak.cast(x.dtype).reduce("add", axes) - 1
    return shifted - (is_peak.where(0, shifted.apply("exp")).reduce("add", axes) + ties).apply("log1p")
