"""Sampling an image at coordinates that are data, and the spatial transformer that is made of it."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import TypeAlias

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.shape import Dims
from anyshape.compiler.symbolic import Dim
from anyshape.ops.decompositions.elements import clamp, take
from anyshape.ops.decompositions.resizing import cubic_weight
from anyshape.ops.tracing import Tensor, Tracer

Taps: TypeAlias = list[tuple[Tensor, Tensor]]  # whole coordinates along one axis, still as floats, with their weights


def taps(place: Tensor, mode: str) -> Taps:
    if mode == "nearest":
        return [(place.apply("round"), place.tracer.constant(1, place.dtype))]
    whole = place.apply("floor")
    if mode == "linear":
        return [(whole, 1 - (place - whole)), (whole + 1, place - whole)]
    return [(whole + k, cubic_weight((place - whole - k).apply("abs"), -0.75)) for k in range(-1, 3)]


@dataclass(frozen=True)
class Corner:
    """One tap along each axis. Its `indices` are within the image even where it is not `inside`."""

    indices: list[Tensor]
    inside: Tensor
    weight: Tensor

    def weigh(self, values: Tensor) -> Tensor:
        """`values` have a last axis of channels."""
        return self.inside.unsqueeze(-1).where(values.cast(self.weight.dtype) * self.weight.unsqueeze(-1), 0)


def corners(extents: Dims, axes: Sequence[Taps]) -> Iterator[Corner]:
    for corner in itertools.product(*axes):
        places = [(place, extent) for (place, _), extent in zip(corner, extents)]
        yield Corner(
            [clamp(place.cast(DType.i64), 0, extent - 1) for place, extent in places],
            reduce(Tensor.__and__, ((place >= 0) & (place < extent) for place, extent in places)),
            reduce(Tensor.__mul__, (weight for _, weight in corner)),
        )


def weighted_samples(image: Tensor, leading: Sequence[Tensor], axes: Sequence[Taps]) -> Iterator[Tensor]:
    """The terms of an interpolation of `image[*leading, *spatial, channels]`, which is zero beyond its edges."""
    for corner in corners(image.dims[len(leading) : -1], axes):
        yield corner.weigh(image.gather(0, *leading, *corner.indices))


def interpolated(x: Tensor, axes: Sequence[Taps]) -> Tensor:
    """`x[N, C, *spatial]` at the taps `[N, *positions]`, with the channels last."""
    images = x.tracer.iota(x.dims[0], 0, x.rank - 1)
    return reduce(Tensor.__add__, weighted_samples(x.moveaxis(1, -1), [images], axes))


@dataclass(frozen=True)
class Sampler:
    """How a grid's coordinates, which run from -1 to 1, address an image. The options are GridSample's."""

    mode: str
    padding: str
    align_corners: bool

    def places(self, grid: Tensor, extents: Dims) -> list[Tensor]:
        """The coordinates along each spatial axis, in pixels. A grid lists them from the last axis."""
        units = [take(grid, -1, len(extents) - 1 - k) + 1 for k in range(len(extents))]
        return [x / 2 * (n - 1) if self.align_corners else (x * n - 1) / 2 for x, n in zip(units, extents)]

    def padded(self, place: Tensor, extent: Dim) -> tuple[Tensor, Tensor]:
        """The place that the padding makes stand for this one, and the derivative of that."""
        slope = place.tracer.constant(1, place.dtype)
        if self.padding == "zeros":
            return place, slope
        if self.padding == "reflection":
            edge, span = 0.0 if self.align_corners else -0.5, sym.maximum(extent - self.align_corners, 1)
            phase = (place - edge).apply("abs").apply("rem", 2 * span)
            slope = (place < edge).apply("xor", phase >= span).where(-slope, slope)
            place = phase.apply("min", 2 * span - phase) + edge
        return clamp(place, 0, extent - 1), ((place > 0) & (place < extent - 1)).where(slope, 0)

    def taps(self, grid: Tensor, extents: Dims) -> list[Taps]:
        along = list(zip(self.places(grid, extents), extents))
        if self.mode == "cubic":
            return [[(self.padded(tap, n)[0], weight) for tap, weight in taps(x, self.mode)] for x, n in along]
        return [taps(self.padded(x, n)[0], self.mode) for x, n in along]

    def sample(self, x: Tensor, grid: Tensor) -> Tensor:
        """`x[N, C, *spatial]` at `grid[N, *positions, axes]`, in the grid's type."""
        return interpolated(x, self.taps(grid, x.dims[2:])).moveaxis(-1, 1)


def unit_coordinates(tracer: Tracer, spatial: Dims, align_corners: bool, dtype: DType) -> list[Tensor]:
    """The pixels' coordinates along each axis, from -1 to 1, ready to broadcast to `[N, *spatial, axes]`."""
    lines = [(tracer.iota(n, axis, len(spatial) + 2).cast(dtype), n) for axis, n in enumerate(spatial, 1)]
    return [i * 2 / sym.maximum(n - 1, 1) - 1 if align_corners else (i * 2 + 1) / n - 1 for i, n in lines]


def affine_grid(theta: Tensor, coordinates: Sequence[Tensor]) -> Tensor:
    """Where the matrices `theta[N, axes, axes + 1]` send each pixel."""
    rank = len(coordinates)
    matrix = theta.reshape((theta.dims[0], *[1] * rank, rank, rank + 1))
    y = take(matrix, -1, rank)
    for k, place in enumerate(coordinates):
        y = y + take(matrix, -1, rank - 1 - k) * place
    return y
