"""Ops that sample an image at coordinates that are data."""

from __future__ import annotations

from functools import reduce

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.symbolic import Dim
from anyshape.frontend.node import Node
from anyshape.frontend.operators.convolution import add_bias
from anyshape.frontend.operators.rearranging import merge_axes, split_axis
from anyshape.frontend.registry import MICROSOFT, operator
from anyshape.frontend.windows import sliding
from anyshape.ops.decompositions.elements import take
from anyshape.ops.decompositions.sampling import Sampler, affine_grid, taps, unit_coordinates, weighted_samples
from anyshape.ops.tracing import Tensor


@operator("GridSample")
@operator("GridSample", domain=MICROSOFT)
def grid_sample(node: Node, x: Tensor, grid: Tensor) -> Tensor:
    node.check(x.rank == grid.rank >= 3, f"cannot sample {x} with the grid {grid}")
    grid = grid.assume((x.dims[0], *grid.dims[1:-1], x.rank - 2), "the grid's dims")
    grid = grid.cast(DType.f64 if DType.f64 in (x.dtype, grid.dtype) else DType.f32)
    mode = node.choice("mode", "linear", "bilinear", "nearest", "cubic", "bicubic").removeprefix("bi")
    padding = node.choice("padding_mode", "zeros", "border", "reflection")
    return Sampler(mode, padding, node.flag("align_corners")).sample(x, grid).cast(x.dtype)


@operator("AffineGrid")
def affine_grid_(node: Node, theta: Tensor, size: Tensor) -> Tensor:
    spatial = node.sizes(size, "size")[2:]
    rank = len(spatial)
    matrices = theta.widen().assume((theta.dims[0] if theta.rank else 1, rank, rank + 1), "the dims of theta")
    coordinates = unit_coordinates(node.tracer, spatial, node.flag("align_corners"), matrices.dtype)
    return affine_grid(matrices, coordinates).cast(theta.dtype)


@operator("DeformConv")
def deform_conv(
    node: Node, x: Tensor, w: Tensor, offsets: Tensor, bias: Tensor | None = None, mask: Tensor | None = None
) -> Tensor:
    """Coordinates have the axes `[batch, offset group, *taps, *positions]`."""
    node.check(x.rank == w.rank >= 3, f"cannot convolve {x} with {w}")
    groups, fields, rank = node.positive("group", 1), node.positive("offset_group", 1), x.rank - 2
    windows, batch, kernel = sliding(node, x.dims[2:], w.dims[2:]), x.dims[0], w.dims[2:]
    counts = [window.positions(size) for window, size in zip(windows, x.dims[2:])]
    offsets = offsets.widen().assume([batch, fields * sym.product(kernel) * rank, *counts], "the dims of the offsets")
    offsets = split_axis(offsets, 1, fields, *kernel, rank)

    def iota(count: Dim, axis: int) -> Tensor:
        return node.tracer.iota(count, axis, 2 + 2 * rank)

    axes = []
    for k, (window, count) in enumerate(zip(windows, counts)):
        regular = iota(count, 2 + rank + k) * window.stride + iota(window.taps, 2 + k) * window.dilation - window.before
        axes.append(taps(regular.cast(offsets.dtype) + take(offsets, 2 + rank, k), "linear"))
    image = split_axis(x, 1, fields, -1).moveaxis(2, -1)
    columns = reduce(Tensor.__add__, weighted_samples(image, [iota(batch, 0), iota(fields, 1)], axes))
    if mask is not None:
        columns = columns * mask.widen().reshape((*columns.dims[:-1], 1))
    columns = merge_axes(merge_axes(columns.cast(x.dtype).moveaxis(-1, 2), 3 + rank, 3 + 2 * rank), 1, 3 + rank)
    y = split_axis(merge_axes(w, 1, w.rank), 0, groups, -1).dot(split_axis(columns, 1, groups, -1))
    return add_bias(y.reshape([batch, w.dims[0], *counts]).moveaxis(1, -1), bias).cast(x.dtype).moveaxis(-1, 1)
