"""Matrix products, and convolution with its two gradients. Dims are `[N, C, *spatial]`, whatever the strides."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from anyshape.compiler import symbolic as sym
from anyshape.compiler.shape import Dims
from anyshape.frontend.operators.convolution import channels_last_conv, transposed_conv
from anyshape.frontend.windows import Sliding
from anyshape.graph.enums import ConvolutionMode
from anyshape.graph.nodes.operation import Context, Value, common_dims, declared, operation, sizes
from anyshape.ops.decompositions.elements import reverse


@operation()
def matmul(node: Context, A: Value, B: Value) -> Value:
    """`A[..., M, K] @ B[..., K, N]`. The leading dims broadcast."""
    fits = min(A.rank, B.rank) >= 2 and sizes(A)[-1] == sizes(B)[-2]
    node.check(fits, f"cannot multiply dims {sizes(A)} by {sizes(B)}")
    batch = common_dims(A.dims[:-2], B.dims[:-2])
    a, b = node.factors(node.fitted(A, batch + A.dims[-2:], "A"), node.fitted(B, batch + B.dims[-2:], "B"))
    return a.dot(b)


def sliding(
    node: Context,
    taps: Sequence[int],
    padding: Sequence[int],
    stride: Sequence[int],
    dilation: Sequence[int],
    pre_padding: Sequence[int],
    post_padding: Sequence[int],
) -> list[Sliding]:
    rank = len(taps)
    node.check(not (padding and (pre_padding or post_padding)), "give padding, or pre_padding and post_padding")
    columns = []
    for name, values, least in [
        ("stride", stride, 1),
        ("dilation", dilation, 1),
        ("padding", pre_padding or padding, 0),
        ("padding", post_padding or padding, 0),
    ]:
        columns.append(values or (least,) * rank)
        fits = len(columns[-1]) == rank and min(columns[-1]) >= least
        node.check(fits, f"its {name} must be {rank} integers of at least {least}, but is {list(values)}")
    return [Sliding(taps[at], *(column[at] for column in columns)) for at in range(rank)]


def positions(node: Context, axes: Sequence[Sliding], spatial: Dims) -> Dims:
    for axis, size in zip(axes, spatial):
        node.tracer.require(axis.span, "<=", axis.before + size + axis.after, "the window within the padded image")
    return tuple(
        sym.floordiv(n + axis.before + axis.after - axis.span, axis.stride) + 1 for axis, n in zip(axes, spatial)
    )


def _check_ranks(node: Context, a: Value, b: Value) -> None:
    node.check(a.rank == b.rank >= 3, f"its operands need one rank of at least 3, but have dims {sizes(a)}, {sizes(b)}")


def _groups(node: Context, channels: int, per_group: int, filters: int) -> int:
    fits = channels % per_group == 0 and filters % (channels // per_group) == 0
    node.check(fits, f"{channels} channels and {filters} filters of {per_group} channels do not form whole groups")
    return channels // per_group


def _filter(w: Value, groups: int, mode: ConvolutionMode) -> Value:
    w = w.assume((w.dims[0] // groups * groups, w.dims[1], *sizes(w)[2:]), "the filter's taps and groups")
    return _oriented(w, mode)


def _oriented(w: Value, mode: ConvolutionMode) -> Value:
    for axis in range(2, w.rank) if mode is ConvolutionMode.CONVOLUTION else ():
        w = reverse(w, axis)
    return w


def _stated(node: Context, rank: int) -> tuple[int, ...]:
    node.check(len(node.stated[0]) in (0, rank), f"its output must have rank {rank}, not dims {list(node.stated[0])}")
    return node.stated[0]


@operation()
def conv_fprop(
    node: Context,
    image: Value,
    weight: Value,
    padding: Sequence[int] = (),
    stride: Sequence[int] = (),
    dilation: Sequence[int] = (),
    convolution_mode: ConvolutionMode = ConvolutionMode.CROSS_CORRELATION,
    *,
    pre_padding: Sequence[int] = (),
    post_padding: Sequence[int] = (),
) -> Value:
    """Convolve `image[N, C, ...]` with `weight[K, C / groups, ...]`."""
    _check_ranks(node, image, weight)
    groups = _groups(node, sizes(image)[1], sizes(weight)[1], sizes(weight)[0])
    axes = sliding(node, sizes(weight)[2:], padding, stride, dilation, pre_padding, post_padding)
    counts = positions(node, axes, image.dims[2:])
    x, w = node.factors(image, _filter(weight, groups, convolution_mode))
    y = channels_last_conv(x.moveaxis(1, -1), w.moveaxis(1, -1), axes, groups)
    return y.assume((y.dims[0], *counts, y.dims[-1])).moveaxis(-1, 1)


@operation()
def conv_dgrad(
    node: Context,
    loss: Value,
    filter: Value,
    padding: Sequence[int] = (),
    stride: Sequence[int] = (),
    dilation: Sequence[int] = (),
    convolution_mode: ConvolutionMode = ConvolutionMode.CROSS_CORRELATION,
    *,
    pre_padding: Sequence[int] = (),
    post_padding: Sequence[int] = (),
) -> Value:
    """The gradient of the image. Set the result's dims if there are groups or a stride above 1."""
    _check_ranks(node, loss, filter)
    stated, (filters, per_group, *taps) = _stated(node, loss.rank), sizes(filter)
    groups = _groups(node, stated[1], per_group, filters) if stated else 1
    axes = sliding(node, taps, padding, stride, dilation, pre_padding, post_padding)
    spatial = tuple((n - 1) * a.stride + a.span - a.before - a.after for a, n in zip(axes, loss.dims[2:]))
    if any(axis.stride > 1 for axis in axes):
        least = [max(declared(size), 1) for size in spatial]
        most = [declared(size) + axis.stride - 1 for size, axis in zip(spatial, axes)]
        node.check(stated, f"the image's size is ambiguous, from {least} to {most}: call set_dim on the output")
        spatial = node.chosen(2)
    for size in spatial:
        node.tracer.require(1, "<=", size, "the image's size")
    w = _filter(filter, groups, convolution_mode)
    dy, w = node.factors(node.like(loss, (loss.dims[0], w.dims[0], *positions(node, axes, spatial)), "loss"), w)
    return transposed_conv(dy, w, axes, spatial, groups, dy.dtype.accumulator)


@operation()
def conv_wgrad(
    node: Context,
    image: Value,
    loss: Value,
    padding: Sequence[int] = (),
    stride: Sequence[int] = (),
    dilation: Sequence[int] = (),
    convolution_mode: ConvolutionMode = ConvolutionMode.CROSS_CORRELATION,
    *,
    pre_padding: Sequence[int] = (),
    post_padding: Sequence[int] = (),
) -> Value:
    """The gradient of the filter. Set the result's dims if there are groups, or if several filter sizes would fit."""
    _check_ranks(node, image, loss)
    stated = _stated(node, image.rank)
    groups = _groups(node, sizes(image)[1], stated[1], sizes(loss)[1]) if stated else 1
    axes = sliding(node, stated[2:] or [1] * (image.rank - 2), padding, stride, dilation, pre_padding, post_padding)
    if not stated:
        axes = [_only_fit(node, *along) for along in zip(axes, sizes(image)[2:], sizes(loss)[2:])]
    (batch, channels), spatial = image.dims[:2], image.dims[2:]
    counts = positions(node, axes, spatial)
    x, dy = node.factors(image, node.like(loss, (batch, loss.dims[1] // groups * groups, *counts), "loss"))
    # It is a convolution of the image with the loss, in which batch and channels, and stride and dilation, swap roles.
    x = x.assume((batch, channels // groups * groups, *spatial)).reshape((batch, groups, channels // groups, *spatial))
    x = x.transpose([*range(2, x.rank), 1, 0]).reshape((channels // groups, *spatial, groups * batch))
    swapped = [Sliding(count, a.dilation, a.stride, a.before, a.after) for a, count in zip(axes, counts)]
    dw = channels_last_conv(x, dy.moveaxis(0, -1), swapped, groups)
    for at, axis in enumerate(axes, 1):
        dw = dw.slice(at, 0, axis.taps)
    return _oriented(dw.moveaxis(-1, 0), convolution_mode)


def _only_fit(node: Context, axis: Sliding, size: int, count: int) -> Sliding:
    """The axis with the one number of taps that gives `count` positions."""
    room = declared(size + axis.before + axis.after) - (count - 1) * axis.stride - 1
    fewest, most = max((room - axis.stride) // axis.dilation + 2, 1), room // axis.dilation + 1
    node.check(fewest <= most, f"no filter turns a size of {size} into {count}")
    node.check(fewest == most, f"the filter's size is ambiguous, from {fewest} to {most}: call set_dim on the output")
    return replace(axis, taps=most)
