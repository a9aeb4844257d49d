"""A convolution's windows, laid out as the columns of a matrix."""

from __future__ import annotations

from collections.abc import Sequence

from anyshape.compiler import symbolic as sym
from anyshape.frontend.operators.pooling import Pool
from anyshape.graph.nodes.contraction import positions, sliding
from anyshape.graph.nodes.operation import Context, Value, operation, sizes
from anyshape.ops.decompositions.elements import clamp


def _check_window(node: Context, window: Sequence[int], dims: Sequence[int]) -> None:
    fits = len(window) == len(dims) - 2 > 0 and min(window) > 0
    node.check(fits, f"the window {list(window)} needs a positive size for each spatial axis of {list(dims)}")


@operation()
def im2col(
    node: Context,
    image: Value,
    window: Sequence[int],
    padding: Sequence[int] = (),
    stride: Sequence[int] = (),
    dilation: Sequence[int] = (),
    *,
    pre_padding: Sequence[int] = (),
    post_padding: Sequence[int] = (),
) -> Value:
    """The windows of `image[N, C, ...]`, as `[N, C * taps, positions]`."""
    _check_window(node, window, sizes(image))
    axes, rank = sliding(node, window, padding, stride, dilation, pre_padding, post_padding), image.rank
    counts = positions(node, axes, image.dims[2:])
    windows = Pool(axes, axes, counts).windows(node.number(image), 0)
    windows = windows.transpose([0, 1, *range(rank, windows.rank), *range(2, rank)])
    return windows.reshape([image.dims[0], image.dims[1] * sym.product(window), sym.product(counts)])


@operation()
def im2col_backward(
    node: Context,
    loss: Value,
    window: Sequence[int],
    padding: Sequence[int] = (),
    stride: Sequence[int] = (),
    dilation: Sequence[int] = (),
    *,
    pre_padding: Sequence[int] = (),
    post_padding: Sequence[int] = (),
) -> Value:
    """The gradient of the image, whose dims the caller sets on the result. This is col2im."""
    node.check(loss.rank == 3, f"its loss must be [N, C * taps, positions], but has dims {sizes(loss)}")
    node.check(node.stated[0], "call set_dim on its output, with the image's dims")
    _check_window(node, window, node.stated[0])
    axes, rank, tracer = (
        sliding(node, window, padding, stride, dilation, pre_padding, post_padding),
        len(window),
        node.tracer,
    )
    channels, *spatial = node.chosen(1)
    counts = positions(node, axes, tuple(spatial))
    dy = node.like(loss, (loss.dims[0], channels * sym.product(window), sym.product(counts)), "loss")
    # Each element gathers from the one window, if any, in which each tap meets it.
    taps, met, meets = (
        [tracer.iota(size, rank + at, 2 * rank) for at, size in enumerate(window)],
        [],
        tracer.constant(True),
    )
    for at, (axis, size, count) in enumerate(zip(axes, spatial, counts)):
        start = tracer.iota(size, at, 2 * rank) + axis.before - taps[at] * axis.dilation
        met.append(clamp(start / axis.stride, 0, count - 1))
        meets = meets & (met[at] * axis.stride).apply("eq", start)
    terms = node.number(dy).reshape([dy.dims[0], channels, *window, *counts]).gather(2, *taps, *met)
    return meets.where(terms, 0).reduce("add", range(-rank, 0)).squeeze(*range(-rank, 0))
