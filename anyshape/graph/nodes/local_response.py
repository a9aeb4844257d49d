"""Norms by the energy of a neighbourhood: of channels in LRN, and of pixels in divisive normalisation."""

from __future__ import annotations

import math

from anyshape.frontend.operators.pooling import Pool
from anyshape.frontend.windows import Sliding
from anyshape.graph.nodes.operation import Context, Value, operation, sizes
from anyshape.ops.decompositions.normalization import channel_sums


def _response(node: Context, x: Value, size: int, alpha: float, k: float) -> Value:
    node.check(size > 0, f"its size must be positive, but is {size}")
    return channel_sums(x * x, (size - 1) // 2, size // 2) * (alpha / size) + k


@operation()
def lrn(node: Context, input: Value, size: int = 5, alpha: float = 1e-4, beta: float = 0.75, k: float = 2.0) -> Value:
    """`x / (k + alpha * mean(x²)) ** beta`, with the mean over `size` neighbouring channels."""
    x = node.real(input)
    return x * _response(node, x, size, alpha, k).apply("pow", -beta)


@operation()
def lrn_backward(
    node: Context, loss: Value, input: Value, size: int = 5, alpha: float = 1e-4, beta: float = 0.75, k: float = 2.0
) -> Value:
    """The gradient of the input of `lrn`."""
    x, dy = node.real(input), node.real(node.like(loss, input.dims, "loss"))
    base = _response(node, x, size, alpha, k)
    direct = dy * base.apply("pow", -beta)
    return direct - x * channel_sums(direct * x / base, size // 2, (size - 1) // 2) * (2 * alpha * beta / size)


def _neighbourhoods(x: Value, behind: int, ahead: int) -> Pool:
    axes = [Sliding(behind + 1 + ahead, 1, 1, behind, ahead)] * (x.rank - 2)
    return Pool(axes, axes, x.dims[2:])


def _deviations(node: Context, x: Value, means: Value | None, size: int) -> tuple[Pool, Value]:
    """For each pixel, its neighbours less its own mean. Those beyond the edges count as 0."""
    node.check(size > 0, f"its size must be positive, but is {size}")
    node.check(x.rank >= 3, f"its input must be [N, C, ...], but has dims {sizes(x)}")
    pool = _neighbourhoods(x, (size - 1) // 2, size // 2)
    if means is None:
        return pool, pool.windows(x, 0)
    exists = pool.windows(node.tracer.constant(True).broadcast((1, 1, *x.dims[2:])), False)
    return pool, exists.where(pool.windows(x, 0) - means.reshape(x.dims + (1,) * (x.rank - 2)), 0)


@operation()
def divisive_normalization(
    node: Context,
    input: Value,
    means: Value | None = None,
    size: int = 5,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 2.0,
) -> Value:
    """`x / (k + alpha * mean((neighbours - means)²)) ** beta`, over `size` pixels along each spatial axis."""
    x = node.real(input)
    pool, deviations = _deviations(node, x, means and node.real(node.like(means, x.dims, "means")), size)
    base = pool.reduce(deviations * deviations, "add") * (alpha / math.pow(size, x.rank - 2)) + k
    return x * base.apply("pow", -beta)


@operation(lambda arguments: [True, arguments["means"] is not None])
def divisive_normalization_backward(
    node: Context,
    loss: Value,
    input: Value,
    means: Value | None = None,
    size: int = 5,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 2.0,
) -> list[Value]:
    """The gradients of the input and of the means."""
    x, dy = node.real(input), node.real(node.like(loss, input.dims, "loss"))
    means = means and node.real(node.like(means, x.dims, "means"))
    pool, deviations = _deviations(node, x, means, size)
    share = alpha / math.pow(size, x.rank - 2)
    base = pool.reduce(deviations * deviations, "add") * share + k
    direct = dy * base.apply("pow", -beta)
    pull = direct * x / base * (2 * share * beta)  # less the gradient of each of a pixel's deviations, per unit of it
    mirrored, own = _neighbourhoods(x, size // 2, (size - 1) // 2), x.reshape(x.dims + (1,) * (x.rank - 2))
    pulls = mirrored.windows(pull, 0) * (own - mirrored.windows(means, 0) if means else own)
    return [direct - mirrored.reduce(pulls, "add"), pull * pool.reduce(deviations, "add")]
