"""Batch, layer, RMS, instance and group norms. As in cuDNN, `inv_variance` is `1 / sqrt(variance + epsilon)`."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from anyshape.compiler import symbolic as sym
from anyshape.graph.enums import NormFwdPhase
from anyshape.graph.nodes.operation import Arguments, Context, Value, operation, sizes, summed_to
from anyshape.ops.decompositions.normalization import affine, grouped, inverse_rms, standardize


def _input_gradient(dy: Value, normal: Value, inverse: Value, axes: Sequence[int], centred: bool = True) -> Value:
    """The gradient of `x`, given that of `normal`, which is `x`, less its mean if `centred`, times `inverse`."""
    return ((dy - dy.mean(axes) if centred else dy) - normal * (dy * normal).mean(axes)) * inverse


def _is_per_channel(dims: Sequence[int], x: Value) -> bool:
    """`[C]`, or `[1, C]` with any ones after it, or `[C, 1, 1]` as NumPy would broadcast it, or a single number."""
    long = [(axis, dim) for axis, dim in enumerate(dims) if dim != 1]
    places = (0, 1) if len(dims) in (1, x.rank - 1) else (1,)
    return len(dims) <= x.rank and (not long or any(long == [(axis, sizes(x)[1])] for axis in places))


def _per_channel(node: Context, x: Value, **parameters: Value) -> list[Value]:
    node.check(x.rank >= 2, f"its input needs a channel axis, but has dims {sizes(x)}")
    for name, value in parameters.items():
        node.check(
            _is_per_channel(sizes(value), x),
            f"{name} has dims {sizes(value)}, not one for each of {sizes(x)[1]} channels",
        )
    shaped = {name: value.reshape((1, value.elements) + (1,) * (x.rank - 2)) for name, value in parameters.items()}
    return [node.real(node.fitted(value, x.dims, name)) for name, value in shaped.items()]


def _as_stated(node: Context, output: int, x: Value, statistic: Value, otherwise: Value) -> Value:
    """A sum or statistic for each channel, in the per-channel form set on an output, or else that of `otherwise`."""
    stated = node.stated[output]
    form = stated if stated and _is_per_channel(stated, x) else sizes(otherwise)
    return statistic.reshape([1 if dim == 1 else x.dims[1] for dim in form])


def _batch_axes(x: Value) -> list[int]:
    return [0, *range(2, x.rank)]


def _parameter_gradients(node: Context, dy: Value, normal: Value, scale: Value) -> list[Value]:
    """Those of a per-channel scale and bias, which are the node's second and third results."""
    results = []
    for at, terms in enumerate((dy * normal, dy), 1):
        shared = max(node.stated[at] or sizes(scale)) == 1
        results.append(_as_stated(node, at, dy, terms.reduce("add", _batch_axes(dy) + [1] * shared), scale))
    return results


@operation(lambda arguments: [True] * 3 + [arguments["in_running_mean"] is not None] * 2)
def batchnorm(
    node: Context,
    input: Value,
    scale: Value,
    bias: Value,
    in_running_mean: Value | None = None,
    in_running_var: Value | None = None,
    epsilon: Value | float = 1e-5,
    momentum: Value | float = 0.1,
) -> list[Value | None]:
    """Training: the result, mean, inv_variance, and the next running mean and (unbiased) variance, or None."""
    node.check((in_running_mean is None) == (in_running_var is None), "give both running statistics, or neither")
    x, (gain, shift) = node.real(input), _per_channel(node, input, scale=scale, bias=bias)
    y, mean, inverse = standardize(x, _batch_axes(x), node.scalar(epsilon, "epsilon"))
    statistics = [mean, inverse]
    if in_running_mean and in_running_var:
        old = _per_channel(node, x, in_running_mean=in_running_mean, in_running_var=in_running_var)
        count, rate = sym.product(x.dims[axis] for axis in _batch_axes(x)), node.scalar(momentum, "momentum")
        variance = ((x - mean) * (x - mean)).reduce("add", _batch_axes(x)) / sym.maximum(count - 1, 1)
        statistics += [before * (1 - rate) + seen * rate for before, seen in zip(old, (mean, variance))]
    shaped = [_as_stated(node, at, x, statistic, mean) for at, statistic in enumerate(statistics, 1)]
    return [affine(y, gain, shift), *shaped, None, None][:5]


@operation()
def batchnorm_inference(
    node: Context, input: Value, mean: Value, inv_variance: Value, scale: Value, bias: Value
) -> Value:
    """`(input - mean) * inv_variance * scale + bias`."""
    centre, inverse, gain, shift = _per_channel(
        node, input, mean=mean, inv_variance=inv_variance, scale=scale, bias=bias
    )
    return (node.real(input) - centre) * inverse * gain + shift


@operation()
def batchnorm_inference_variance_ext(
    node: Context, input: Value, mean: Value, variance: Value, scale: Value, bias: Value, epsilon: Value | float = 1e-5
) -> Value:
    """`(input - mean) / sqrt(variance + epsilon) * scale + bias`."""
    centre, spread, gain, shift = _per_channel(node, input, mean=mean, variance=variance, scale=scale, bias=bias)
    return (node.real(input) - centre) * (gain / (spread + node.scalar(epsilon, "epsilon")).apply("sqrt")) + shift


@operation(3)
def batchnorm_backward(
    node: Context, grad: Value, input: Value, scale: Value, mean: Value, inv_variance: Value
) -> list[Value]:
    """The gradients of the input, scale and bias. The last two have the scale's dims unless others are set."""
    gain, centre, inverse = _per_channel(node, input, scale=scale, mean=mean, inv_variance=inv_variance)
    dy, axes = node.real(node.like(grad, input.dims, "grad")), _batch_axes(input)
    normal = (node.real(input) - centre) * inverse
    return [_input_gradient(dy, normal, inverse * gain, axes), *_parameter_gradients(node, dy, normal, scale)]


def _normalised(node: Context, x: Value, scale: Value) -> tuple[Value, list[int]]:
    """The scale at the rank of `x`, and the axes that it spans, or else the last."""
    gain = node.real(node.fitted(scale, x.dims, "scale"))
    return gain, [axis for axis, dim in enumerate(gain.dims) if dim != 1] or [x.rank - 1]


def _statistic(node: Context, value: Value, x: Value, axes: Sequence[int], what: str) -> Value:
    return node.real(node.like(value, tuple(1 if axis in axes else dim for axis, dim in enumerate(x.dims)), what))


def _training(arguments: Arguments) -> bool:
    return arguments["norm_forward_phase"] is NormFwdPhase.TRAINING


@operation(lambda arguments: [True] + [_training(arguments)] * 2)
def layernorm(
    node: Context,
    norm_forward_phase: NormFwdPhase,
    input: Value,
    scale: Value,
    bias: Value | None = None,
    epsilon: Value | float = 1e-5,
) -> list[Value]:
    """The result, and in training the mean and inv_variance. It normalises the axes that `scale` spans."""
    gain, axes = _normalised(node, input, scale)
    y, mean, inverse = standardize(node.real(input), axes, node.scalar(epsilon, "epsilon"))
    return [affine(y, gain, bias and node.fitted(bias, y.dims, "bias")), mean, inverse]


@operation(3)
def layernorm_backward(
    node: Context, grad: Value, input: Value, scale: Value, mean: Value, inv_variance: Value
) -> list[Value]:
    """The gradients of the input, scale and bias."""
    (gain, axes), dy = _normalised(node, input, scale), node.real(node.like(grad, input.dims, "grad"))
    inverse = _statistic(node, inv_variance, input, axes, "inv_variance")
    normal = (node.real(input) - _statistic(node, mean, input, axes, "mean")) * inverse
    dims = gain.dims[-scale.rank :]
    return [_input_gradient(dy * gain, normal, inverse, axes), summed_to(dy * normal, dims), summed_to(dy, dims)]


@operation(lambda arguments: [True, _training(arguments)])
def rmsnorm(
    node: Context,
    norm_forward_phase: NormFwdPhase,
    input: Value,
    scale: Value,
    bias: Value | None = None,
    epsilon: Value | float = 1e-5,
) -> list[Value]:
    """The result, and in training the inverse of the root mean square over the axes that `scale` spans."""
    (gain, axes), x = _normalised(node, input, scale), node.real(input)
    inverse = inverse_rms(x, axes, node.scalar(epsilon, "epsilon"))
    return [affine(x * inverse, gain, bias and node.fitted(bias, x.dims, "bias")), inverse]


@operation(lambda arguments: [True, True, arguments["has_dbias"]])
def rmsnorm_backward(
    node: Context, grad: Value, input: Value, scale: Value, inv_variance: Value, has_dbias: bool = False
) -> list[Value]:
    """The gradients of the input, the scale and, with `has_dbias`, the bias."""
    (gain, axes), dy = _normalised(node, input, scale), node.real(node.like(grad, input.dims, "grad"))
    inverse = _statistic(node, inv_variance, input, axes, "inv_variance")
    normal, dims = node.real(input) * inverse, gain.dims[-scale.rank :]
    dx = _input_gradient(dy * gain, normal, inverse, axes, centred=False)
    return [dx, summed_to(dy * normal, dims), summed_to(dy, dims)]


def _grouped(node: Context, x: Value, groups: int) -> Value:
    fits = groups > 0 and sizes(x)[1] % groups == 0
    node.check(fits, f"{sizes(x)[1]} channels do not form {groups} whole groups")
    return grouped(x, groups)


def _instances(x: Value) -> Value:
    return x.reshape([*x.dims[:2], sym.product(x.dims[2:])])


def _norm_by_rows(
    node: Context, rows: Callable[[Value], Value], x: Value, scale: Value, bias: Value | None, epsilon: Value | float
) -> list[Value]:
    """An instance or group norm, which standardises the last axis of `rows(x)`."""
    (gain,), shift = _per_channel(node, x, scale=scale), bias and _per_channel(node, x, bias=bias)[0]
    y, *statistics = standardize(rows(node.real(x)), [2], node.scalar(epsilon, "epsilon"))
    statistics = [statistic.reshape(y.dims[:2] + (1,) * (x.rank - 2)) for statistic in statistics]
    return [affine(y.reshape(x.dims), gain, shift), *statistics]


def _norm_by_rows_backward(
    node: Context, rows: Callable[[Value], Value], grad: Value, x: Value, scale: Value, mean: Value, inv_variance: Value
) -> list[Value]:
    (gain,), dy = _per_channel(node, x, scale=scale), node.real(node.like(grad, x.dims, "grad"))
    lined = rows(node.real(x))
    centre, inverse = (
        node.real(node.like(value, lined.dims[:2] + (1,) * (x.rank - 2), what)).reshape([*lined.dims[:2], 1])
        for value, what in ((mean, "mean"), (inv_variance, "inv_variance"))
    )
    normal = (lined - centre) * inverse
    dx = _input_gradient(rows(dy * gain), normal, inverse, [2]).reshape(x.dims)
    return [dx, *_parameter_gradients(node, dy, normal.reshape(x.dims), scale)]


@operation(lambda arguments: [True] + [_training(arguments)] * 2)
def instancenorm(
    node: Context,
    norm_forward_phase: NormFwdPhase,
    input: Value,
    scale: Value,
    bias: Value | None = None,
    epsilon: Value | float = 1e-5,
) -> list[Value]:
    """The result, and in training the mean and inv_variance of each channel of each sample."""
    return _norm_by_rows(node, _instances, input, scale, bias, epsilon)


@operation(3)
def instancenorm_backward(
    node: Context, grad: Value, input: Value, scale: Value, mean: Value, inv_variance: Value
) -> list[Value]:
    """The gradients of the input, scale and bias."""
    return _norm_by_rows_backward(node, _instances, grad, input, scale, mean, inv_variance)


@operation(lambda arguments: [True] + [_training(arguments)] * 2)
def groupnorm(
    node: Context,
    norm_forward_phase: NormFwdPhase,
    input: Value,
    groups: int,
    scale: Value,
    bias: Value | None = None,
    epsilon: Value | float = 1e-5,
) -> list[Value]:
    """The result, and in training the mean and inv_variance of each group of channels of each sample."""
    return _norm_by_rows(node, lambda x: _grouped(node, x, groups), input, scale, bias, epsilon)


@operation(3)
def groupnorm_backward(
    node: Context, grad: Value, input: Value, groups: int, scale: Value, mean: Value, inv_variance: Value
) -> list[Value]:
    """The gradients of the input, scale and bias."""
    return _norm_by_rows_backward(node, lambda x: _grouped(node, x, groups), grad, input, scale, mean, inv_variance)
