"""Pooling over regions of interest."""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.symbolic import Dim
from anyshape.frontend.node import Node
from anyshape.frontend.registry import operator
from anyshape.ops.decompositions.elements import clamp, take
from anyshape.ops.decompositions.sampling import Taps, taps, weighted_samples
from anyshape.ops.sequential import Cumulative, Scatter
from anyshape.ops.tracing import Tensor


@dataclass(frozen=True)
class _Side:
    """The regions along one axis: where each starts, how wide its bins are, and how many samples a bin takes."""

    axis: int
    extent: Dim
    bins: int
    start: Tensor
    width: Tensor
    samples: Tensor

    @staticmethod
    def of(node: Node, boxes: Tensor, axis: int, extent: Dim, shifted: bool) -> _Side:
        start, bins = take(boxes, 1, 1 - axis), node.positive(("output_height", "output_width")[axis], 1)
        length = take(boxes, 1, 3 - axis) - start
        width, ratio = (length if shifted else length.apply("max", 1)) / bins, node.integer("sampling_ratio", 0)
        samples = node.tracer.full(width.dims, ratio, DType.i64) if ratio > 0 else width.apply("ceil").cast(DType.i64)
        return _Side(axis, extent, bins, start, width, samples.apply("max", 0))

    def taps(self, regions: Tensor, sample: Tensor) -> Taps:
        start, width, samples = (
            x.gather(0, regions).cast(self.width.dtype) for x in (self.start, self.width, self.samples)
        )
        bins = regions.tracer.iota(self.bins, 2 + self.axis, regions.rank).cast(width.dtype)
        place = start + bins * width + (sample.cast(width.dtype) + 0.5) * width / samples
        return taps(((place >= -1) & (place <= self.extent)).where(clamp(place, 0, self.extent - 1), -2), "linear")


def shares(totals: Tensor) -> tuple[Dim, Tensor, Tensor]:
    """Cut the regions' samples into runs of their mean number, so that a large region does not pad all the others.

    Gives that length, and each run's region and first sample. Every region's first run comes first, in order, and there
    are at most as many further ones.
    """
    tracer, count = totals.tracer, totals.dims[0]
    mean = (totals.reduce("add", [0]) + (count - 1)) / sym.maximum(count, 1)
    further = ((totals - 1) / mean.apply("max", 1)).apply("max", 0)
    length, extra = (
        sym.maximum(x, 0) for x in tracer.read(tracer.concat([mean, further.reduce("add", [0])], 0), "samples")
    )
    ends, runs = tracer(Cumulative("add"), further), tracer.iota(extra)
    owners = (ends <= runs.unsqueeze(1)).cast(DType.i64).reduce("add", [1]).squeeze(1)
    firsts = (runs - (ends - further).gather(0, owners) + 1) * length
    return length, tracer.concat([tracer.iota(count), owners], 0), firsts.pad([count], [0])


@operator("RoiAlign")
def roi_align(node: Node, x: Tensor, rois: Tensor, images: Tensor) -> Tensor:
    """Coordinates have the axes `[sample, run, row, column]`. A run is some of the samples of each bin of a region.

    The samples come first, since they are few, and so vectors should run across the channels.
    """
    tracer, count = node.tracer, node.of_rank(rois, "the regions", 2).dims[0]
    transforms = ("half_pixel", "output_half_pixel") if node.opset >= 16 else ("output_half_pixel", "half_pixel")
    shifted = node.choice("coordinate_transformation_mode", *transforms) == "half_pixel"
    boxes = rois.widen().assume([count, 4]) * node.number("spatial_scale", 1.0)
    boxes, extents = boxes - 0.5 if shifted else boxes, node.of_rank(x, "the input", 4).dims[2:]
    rows, columns = (_Side.of(node, boxes, axis, extent, shifted) for axis, extent in enumerate(extents))
    totals, ratio = rows.samples * columns.samples, node.integer("sampling_ratio", 0)
    length, owners, firsts = (
        (ratio * ratio, tracer.iota(count), tracer.full([count], 0, DType.i64)) if ratio > 0 else shares(totals)
    )

    regions = owners.reshape([1, owners.elements, 1, 1])
    sample, across = (
        firsts.reshape(regions.dims) + tracer.iota(length, 0, 4),
        columns.samples.gather(0, regions).apply("max", 1),
    )
    axes = [rows.taps(regions, sample / across), columns.taps(regions, sample.apply("rem", across))]
    terms = weighted_samples(x.moveaxis(1, -1), [images.assume([count]).gather(0, regions)], axes)
    combiner, neutral = ("add", 0) if node.choice("mode", "avg", "max") == "avg" else ("max", boxes.dtype.lowest)
    values = (
        (sample < totals.gather(0, regions))
        .unsqueeze(-1)
        .where(reduce(lambda a, b: a.apply(combiner, b), terms), neutral)
    )
    y = values.reduce(combiner, [0]).squeeze(0)
    if (extra := y.dims[0] - count) != 0:
        y = tracer(Scatter(0, combiner), y.slice(0, 0, count), y.slice(0, count, extra), owners.slice(0, count, extra))
    totals = totals.reshape([count, 1, 1, 1]).cast(y.dtype)
    return (totals > 0).where(y / totals if combiner == "add" else y, 0).cast(x.dtype).moveaxis(-1, 1)


def _bins(node: Node, first: Tensor, last: Tensor, count: int, extent: Dim) -> tuple[Tensor, Tensor]:
    """Along one axis, the pixels of each bin as `[region, bin, tap]`, and which of those taps the bin really has."""
    size, bins = (last - first + 1).apply("max", 1) / count, node.tracer.iota(count, 1, 3).cast(first.dtype)
    edges = (bins * size).apply("floor"), ((bins + 1) * size).apply("ceil")
    start, stop = (clamp((edge + first).cast(DType.i64), 0, extent) for edge in edges)
    most = sym.maximum(node.tracer.read_size((stop - start).reduce("max", range(3)).apply("max", 0), "taps"), 1)
    pixels = start + node.tracer.iota(most, 2, 3)
    return pixels.apply("min", extent - 1), pixels < stop


@operator("MaxRoiPool")
def max_roi_pool(node: Node, x: Tensor, rois: Tensor) -> Tensor:
    """A region is the number of its image and two corners, which are rounded to pixels. An empty bin gives 0."""
    counts, count = node.integers("pooled_shape"), node.of_rank(rois, "the regions", 2).dims[0]
    node.check(len(counts) == 2 and min(counts) > 0, "pooled_shape must be two positive sizes")
    rois = rois.widen().assume([count, 5], "the dims of the regions").reshape([count, 1, 1, 5])
    scaled = rois.slice(3, 1, 4) * node.number("spatial_scale", 1.0)
    corners = (scaled < 0).where((scaled - 0.5).apply("ceil"), (scaled + 0.5).apply("floor"))  # halves go away from 0
    left, top, right, bottom = (take(corners, 3, at) for at in range(4))
    height, width = node.of_rank(x, "the input", 4).dims[2:]
    rows, has_row = (t.unsqueeze(3).unsqueeze(3) for t in _bins(node, top, bottom, counts[0], height))
    columns, has_column = (t.unsqueeze(1).unsqueeze(1) for t in _bins(node, left, right, counts[1], width))
    pixels = x.moveaxis(1, -1).gather(0, take(rois, 3, 0).reshape([count, 1, 1, 1, 1]), rows, columns)
    is_real = (has_row & has_column).unsqueeze(5)
    y = is_real.where(pixels, x.dtype.lowest).reduce("max", [2, 4])
    return is_real.slice(2, 0, 1).slice(4, 0, 1).where(y, 0).squeeze(2, 4).moveaxis(-1, 1)
