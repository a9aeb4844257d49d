"""Resizing, and the spatial transformer: an affine grid, and sampling an image on a grid."""

from __future__ import annotations

from functools import reduce

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.shape import Dims
from anyshape.graph.enums import InterpolationMode, PaddingMode
from anyshape.graph.nodes.operation import Context, Value, operation, sizes
from anyshape.ops.decompositions import sampling
from anyshape.ops.decompositions.resizing import Filter, Stretch, weighted
from anyshape.ops.sequential import Scatter


def _transform(node: Context, mode: InterpolationMode, align_corners: bool) -> str:
    if mode is InterpolationMode.BILINEAR:
        return "align_corners" if align_corners else "half_pixel"
    node.check(not align_corners, "align_corners is for BILINEAR")
    return "asymmetric"


def _chosen_spatial(node: Context, x: Value) -> Dims:
    node.check(x.rank >= 3, f"its input must be [N, C, ...], but has dims {sizes(x)}")
    node.check(len(node.stated[0]) == x.rank, f"call set_dim on its output, with {sizes(x)[:2]} and the spatial sizes")
    return node.chosen(2)


@operation()
def resample(node: Context, input: Value, mode: InterpolationMode, align_corners: bool = False) -> Value:
    """`input[N, C, ...]` at the spatial sizes that the caller sets on the result."""
    transform, is_nearest = _transform(node, mode, align_corners), mode is InterpolationMode.NEAREST
    y = node.number(input) if is_nearest else node.real(input)
    for axis, new in enumerate(_chosen_spatial(node, input), 2):
        if not (stretch := Stretch.between(y.dims[axis], new)).is_identity:
            whole, fraction = stretch.source(node.tracer.iota(new), transform, DType.f32 if is_nearest else y.dtype)
            y = y.gather(axis, whole) if is_nearest else Filter().interpolate(y, axis, stretch, whole, fraction)
    return y


@operation()
def resample_backward(node: Context, loss: Value, mode: InterpolationMode, align_corners: bool = False) -> Value:
    """The gradient of the input of `resample`, whose dims the caller sets on the result."""
    transform, dx, tracer = _transform(node, mode, align_corners), node.real(loss), node.tracer
    for axis, old in enumerate(_chosen_spatial(node, loss), 2):
        new = dx.dims[axis]
        if (stretch := Stretch.between(old, new)).is_identity:
            continue
        # Each element gathers from the outputs around where it lands, so that no two threads add to one place.
        own = tracer.iota(old, 0, 2)
        reach = sym.maximum(sym.ceildiv(new - align_corners, sym.maximum(old - align_corners, 1)), 1)
        near = Stretch.between(new, old).source(own, transform)[0] + (tracer.iota(2 * reach) + (1 - reach))
        places = near.apply("max", 0).apply("min", new - 1)
        whole, fraction = stretch.source(places, transform, dx.dtype)
        is_nearest = mode is InterpolationMode.NEAREST
        taps = [(whole, tracer.constant(1, dx.dtype))] if is_nearest else [(whole, 1 - fraction), (whole + 1, fraction)]
        weights = reduce(Value.__add__, (stretch.clamped(at).apply("eq", own).where(share, 0) for at, share in taps))
        terms = weighted(dx, axis, places, places.apply("eq", near).where(weights, 0))
        dx = terms.reduce("add", [axis + 1]).squeeze(axis + 1)
    return dx


def _coordinates(node: Context, spatial: Dims, align_corners: bool, dtype: DType) -> list[Value]:
    """As in PyTorch, a lone pixel lies at 0."""
    lines = sampling.unit_coordinates(node.tracer, spatial, align_corners, dtype)
    return [line * sym.minimum(size - 1, 1) for line, size in zip(lines, spatial)]


@operation()
def affine_grid(node: Context, theta: Value, align_corners: bool = True) -> Value:
    """Where `theta[N, 2, 3]` sends each pixel. The caller sets the result's dims, `[N, H, W, 2]`."""
    fits = theta.rank == 3 and sizes(theta)[2] == sizes(theta)[1] + 1
    node.check(fits, f"theta must be [N, axes, axes + 1], but has dims {sizes(theta)}")
    batch, rank, _ = sizes(theta)
    node.check(len(node.stated[0]) == rank + 2, f"call set_dim on its output, with {batch}, {rank} sizes, and {rank}")
    matrices = node.real(theta.assume((theta.dims[0], rank, rank + 1), "the dims of theta"))
    return sampling.affine_grid(matrices, _coordinates(node, node.chosen(1)[:-1], align_corners, matrices.dtype))


@operation()
def affine_grid_backward(node: Context, loss: Value, align_corners: bool = True) -> Value:
    """The gradient of theta."""
    rank = loss.rank - 2
    node.check(sizes(loss)[-1] == rank, f"its loss must be [N, *spatial, axes], but has dims {sizes(loss)}")
    dy = node.real(loss.assume((*loss.dims[:-1], rank), "the dims of the loss"))
    terms = [dy * line for line in reversed(_coordinates(node, dy.dims[1:-1], align_corners, dy.dtype))]
    columns = [x.reduce("add", range(1, 1 + rank)).reshape([dy.dims[0], rank, 1]) for x in (*terms, dy)]
    return node.tracer.concat(columns, 2)


def _sampler(mode: InterpolationMode, padding: PaddingMode, align_corners: bool) -> sampling.Sampler:
    return sampling.Sampler(mode.name.lower().removeprefix("bi"), padding.name.lower(), align_corners)


def _grid(node: Context, x: Value, grid: Value) -> Value:
    fits = x.rank == grid.rank >= 3 and (sizes(grid)[0], sizes(grid)[-1]) == (sizes(x)[0], x.rank - 2)
    node.check(fits, f"an input of dims {sizes(x)} needs a grid [N, *positions, {x.rank - 2}], not {sizes(grid)}")
    return node.real(grid.assume((x.dims[0], *grid.dims[1:-1], x.rank - 2), "the grid's dims"))


@operation()
def grid_sample(
    node: Context,
    input: Value,
    grid: Value,
    mode: InterpolationMode = InterpolationMode.BILINEAR,
    padding_mode: PaddingMode = PaddingMode.ZEROS,
    align_corners: bool = True,
) -> Value:
    """`input[N, C, H, W]` at the points `grid[N, P, Q, 2]`, each an x and a y from -1 to 1."""
    return _sampler(mode, padding_mode, align_corners).sample(input, _grid(node, input, grid))


@operation(2)
def grid_sample_backward(
    node: Context,
    loss: Value,
    input: Value,
    grid: Value,
    mode: InterpolationMode = InterpolationMode.BILINEAR,
    padding_mode: PaddingMode = PaddingMode.ZEROS,
    align_corners: bool = True,
) -> list[Value]:
    """The gradients of the input and of the grid."""
    sampler, grid, tracer = _sampler(mode, padding_mode, align_corners), _grid(node, input, grid), node.tracer
    (batch, channels), extents = input.dims[:2], input.dims[2:]
    dy = node.real(node.like(loss, (batch, channels, *grid.dims[1:-1]), "loss")).moveaxis(1, -1)
    axes, dx = sampler.taps(grid, extents), tracer.full([batch, *extents, channels], 0, dy.dtype)
    corners = list(sampling.corners(extents, axes))
    updates = tracer.concat([corner.weigh(dy).unsqueeze(0) for corner in corners], 0)
    indices = [tracer.concat([x.unsqueeze(0) for x in along], 0) for along in zip(*(x.indices for x in corners))]
    dx = tracer(Scatter(0, "add"), dx, updates, tracer.iota(batch, 1, dy.rank).broadcast(indices[0].dims), *indices)
    if mode is InterpolationMode.NEAREST:
        return [dx.moveaxis(-1, 1), tracer.full(grid.dims, 0, dy.dtype)]
    columns = []
    for k, (place, extent) in enumerate(zip(sampler.places(grid, extents), extents)):
        slope, ((low, _), (high, _)) = sampler.padded(place, extent)[1] * (extent - align_corners) / 2, axes[k]
        rise = sampling.interpolated(input, [*axes[:k], [(low, -slope), (high, slope)], *axes[k + 1 :]])
        columns.append((rise * dy).reduce("add", [-1]))
    return [dx.moveaxis(-1, 1), tracer.concat(columns[::-1], -1)]
