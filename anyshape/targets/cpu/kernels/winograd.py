"""Winograd's 3×3 convolution, which makes an output tile of 4×4 with a quarter of the multiplications.

In one dimension, a tile is `Aᵀ((G w) ⊙ (Bᵀ x))`. In two, each point of the transformed patch is a matrix product over
the channels. A task is a band of tiles and one panel of output channels, and a thread transforms a band's input
only once for all the panels of it that it takes in a row.

The taps along any further axis, as in a volume, count as more channels. Under a dilation, a tile's pixels lie that far
apart, and so many tiles interleave.
"""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.polynomial.polynomial import polyfromroots

from anyshape import ops
from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import Array, DType
from anyshape.compiler.ir import Instruction
from anyshape.compiler.shape import Index, unflatten
from anyshape.compiler.symbolic import Dim
from anyshape.ops.views import concrete, view_chain
from anyshape.targets.codegen.emitter import Emitter, Mask
from anyshape.targets.codegen.group import Group
from anyshape.targets.codegen.ir import Value, lane
from anyshape.targets.codegen.lowering import Lowering
from anyshape.targets.codegen.native import Machine
from anyshape.targets.codegen.problems import MatrixBatch
from anyshape.targets.cpu.codegen import intrinsics
from anyshape.targets.cpu.codegen.schedule import PREVIOUS, Phase, Schedule, Workspace
from anyshape.targets.cpu.codegen.vectors import Sweep, named
from anyshape.targets.cpu.kernels.copies import Packed
from anyshape.targets.cpu.kernels.tiles import HEIGHT, MicroKernel, Panel, RowTiles, bands_to_occupy

_POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}  # and infinity; these lose fewer bits than ±1 and ±2
_FEWEST_CHANNELS, _FEWEST_PIXELS = 16, 36  # below which the transforms cost more than they save
_LARGEST_WEIGHTS = 256 * 256  # for tiles of 4×4, which make them four times as large
_WIDEST_DILATION = 4  # beyond which the tiles may reach far past a small image
_BAND_BYTES = 320 << 10  # of transformed input, which should stay in the second-level cache
_CACHED_WEIGHTS = 4 << 20  # bytes. Each band reads more than this from afar, so bands had better be few than small
_TALL_BAND_BYTES = 8 << 20
_DEPTH = 256  # channels of a panel that are multiplied, or fetched ahead, at a time


@dataclass(frozen=True)
class Transform:
    """The Toom-Cook matrices for tiles of `size` outputs along each axis."""

    size: int

    @staticmethod
    def suiting(conv: Instruction) -> Transform | None:
        """The transform for a convolution with constant weights, if one pays and ANYSHAPE_WINOGRAD is not "off"."""
        op, (outputs, *taps, inputs) = conv.op, conv.inputs[1].dims
        assert isinstance(op, ops.Conv) and isinstance(outputs, int) and isinstance(inputs, int)
        plain = taps[-2:] == [3, 3] and op.strides[-2:] == (1, 1) and op.groups == 1
        plain = plain and max(op.dilations[-2:]) <= _WIDEST_DILATION
        pixels = sym.upper(sym.product(conv.dims[-3:-1])) / math.prod(op.dilations[-2:])
        pays = min(inputs, outputs) >= _FEWEST_CHANNELS and pixels >= _FEWEST_PIXELS
        if not (plain and pays and conv.inputs[1].dtype == DType.f32) or os.environ.get("ANYSHAPE_WINOGRAD") == "off":
            return None
        weights = inputs * outputs * math.prod(concrete(taps[:-2]))
        return Transform(4 if weights <= _LARGEST_WEIGHTS and pixels >= 4 * _FEWEST_PIXELS else 2)

    @property
    def patch(self) -> int:
        return self.size + 2

    def _powers(self, count: int) -> Array:
        return np.vstack([np.vander(_POINTS[self.size], count, increasing=True), np.eye(count)[-1]])

    @cached_property
    def output(self) -> Array:
        return self._powers(self.size).T

    @cached_property
    def input(self) -> Array:
        points = _POINTS[self.size]
        rows = [np.append(polyfromroots([q for q in points if q != p]), 0) for p in points]
        return np.vstack([*rows, polyfromroots(points)])

    @cached_property
    def weights(self) -> Array:
        """From the nine taps to the points of the patch."""
        points = _POINTS[self.size]
        scales = np.array([*(np.prod([p - q for q in points if q != p]) for p in points), 1])
        return np.kron(matrix := self._powers(3) / scales[:, None], matrix)


def transformed_weights(conv: Instruction) -> Instruction | None:
    """The `[O, patch², C]` weights from which a group's body makes those of its convolution, if it does."""
    match view_chain(conv.inputs[1])[0]:
        case Instruction(ops.Dot(), [_, weights]):
            return weights
    return None


def _times(emit: Emitter, matrix: Array, xs: Sequence[Value]) -> list[Value]:
    results = []
    for row in matrix.tolist():
        (factor, total), *rest = sorted(((c, x) for c, x in zip(row, xs) if c), key=lambda term: term[0] != 1)
        total = total if factor == 1 else emit("mul", total, factor)
        for factor, x in rest:
            total = emit("fma", x, factor, total)
        results.append(total)
    return results


class Winograd:
    def __init__(self, group: Group, weights: Instruction, machine: Machine) -> None:
        self.group, self.conv = group, group.anchor
        self.outputs, points, self.channels = weights.dims
        assert isinstance(self.channels, int) and isinstance(points, int)
        self.transform = next(t for t in map(Transform, _POINTS) if t.patch**2 == points)
        self.points, self.panel = points, Panel.of(DType.f32, DType.f32, self.outputs, machine)
        depth = points * self.channels
        matrix = MatrixBatch(
            group, weights, 1, self.outputs, depth, lambda _, n, k: (n, *unflatten(k, weights.dims[1:]))
        )
        packed = Packed.of(matrix, self.panel)
        assert packed
        self.weights = packed
        assert isinstance(self.conv.op, ops.Conv)
        self.op, self.dilations = self.conv.op, self.conv.op.dilations[-2:]
        sides = (sym.ceildiv(n, self.transform.size * d) * d for n, d in zip(self.conv.dims[-3:-1], self.dilations))
        self.grid = (*self.conv.dims[:-3], *sides)
        self.tiles, self.panels = RowTiles.of(sym.product(self.grid)), sym.ceildiv(self.outputs, self.panel.width)
        self.step = (
            -(-self.channels // 16 | 1) * 16 + 32
        )  # an odd number of lines, so that the points spread over the cache
        self.lda = points * self.step + 16
        if sym.upper(weights.shape.bytes) > _CACHED_WEIGHTS:
            most = min(max(_TALL_BAND_BYTES // (4 * HEIGHT * self.lda), 3), 12)
        else:
            most = min(max(_BAND_BYTES // (4 * HEIGHT * self.lda), 3), 6)
        self.blocks = -(-self.channels // _DEPTH)
        self.depth = self.channels if self.blocks == 1 else -(-self.channels // (16 * self.blocks)) * 16
        bands = sym.maximum(sym.ceildiv(self.tiles.count, most), bands_to_occupy(self.tiles.count, self.panels), 1)
        self.band = sym.clamp(sym.ceildiv(self.tiles.count, bands), 1, most)
        self.bands = sym.ceildiv(self.tiles.count, self.band)
        self.micro = MicroKernel(
            self.panel, self.tiles.heights, self.lda, math.gcd(self.channels, self.depth), prefetches=True
        )
        self.space, self.ldc = Workspace(), (points + 1) * self.panel.width
        self.patches = self.space.reserve(DType.f32, most * HEIGHT * self.lda)
        self.products = self.space.reserve(DType.f32, most * HEIGHT * self.ldc)

    def schedule(self) -> Schedule:
        time = self.tiles.count * self.panels * self.points * (self.channels + 16) * self.panel.vectors
        phase = Phase(self.bands * self.panels, time, self._task)
        return Schedule([phase], self.space.size, [self.micro.function()], intrinsics.PREFETCH, "_winograd")

    def _task(self, lower: Lowering, task: Dim) -> None:
        emit, panel, channels = lower.emit, self.panel, self.channels
        tiles, band = self.tiles.named(emit), named(emit, "size", self.band)
        down, number = named(emit, "band", task // self.panels), named(emit, "panel", task % self.panels)
        height = named(emit, "height", sym.minimum(tiles.count - down * band, band))
        top, bottom = (named(emit, "row", tiles.start(down * band + tile)) for tile in (0, height))
        with emit.when(emit("not", emit("eq", PREVIOUS // self.panels, down))), emit.loop(bottom, top) as tile:
            self._transform_input(lower, tile, (tile - top) * self.lda)
        patches, products = self.patches.pointer(lower), self.products.pointer(lower)
        pace = named(emit, "pace", panel.pace(height))
        with emit.loop(self.points, hint="point") as point, emit.loop(self.blocks, hint="block") as block:
            first = block * self.depth
            depth = named(emit, "depth", sym.minimum(self.depth, channels - first))
            k = point * channels + first
            b, ahead = (self.weights.address(lower, 0, number, k + i * self.depth) for i in (0, 2))
            with emit.loop(height, hint="tile") as tile:
                row, rows = tiles.span(emit, down * band + tile)
                a = patches, (row - top) * self.lda + point * self.step + first, self.lda
                c = products, (row - top) * self.ldc + point * panel.width, self.ldc
                self.micro.call(emit, rows, depth, a, b, c, block, *self.weights.fetch(lower, ahead, depth, pace, tile))
        with emit.loop(bottom, top) as tile:
            self._transform_output(lower, tile, (tile - top) * self.ldc, number)

    def _corner(self, emit: Emitter, tile: Dim) -> tuple[Index, Dim, Dim]:
        """The plane, row and column of a tile's first output."""
        *plane, y, x = (named(emit, "at", i) for i in unflatten(tile, self.grid))
        top, left = (i // d * d * self.transform.size + i % d for i, d in zip((y, x), self.dilations))
        return tuple(plane), top, left

    def _transform_input(self, lower: Lowering, tile: Dim, at: Dim) -> None:
        (image, *plane), top, left = self._corner(lower.emit, tile)
        *taps, _, _, channels = self.conv.inputs[1].dims[1:]
        with lower.emit.loop(sym.product(taps), hint="tap") as tap:
            sources = (self.op.source(axis, *pair) for axis, pair in enumerate(zip(plane, unflatten(tap, taps))))
            self._transform_patch(lower, (image, *sources), top, left, at + tap * channels)

    def _transform_patch(self, lower: Lowering, plane: Index, top: Dim, left: Dim, at: Dim) -> None:
        emit, size, op, source = lower.emit, self.transform.patch, self.op, self.conv.inputs[0]
        lanes, patches = self.panel.lanes, self.patches.pointer(lower)
        half_done = emit.allocate("half_done", DType.f32, size * size * lanes)
        edges = (0, *(1 for _ in op.strides), 0)  # a tile may reach past the image on any side
        patch = MatrixBatch(
            self.group, source, size, size, source.dims[-1],
            lambda i, j, c: (*plane, op.source(-2, top, i), op.source(-1, left, j), c), (edges, edges),
        )  # fmt: skip

        def visit(c: Dim, mask: Mask) -> None:
            with emit.loop(size) as j:
                column = [patch.load(lower, i, j, c, mask) for i in range(size)]
                for i, x in enumerate(_times(emit, self.transform.input, column)):
                    emit.store(half_done, (i * size + j) * lanes + lane(lanes), x)
            with emit.loop(size) as y:
                row = [emit.load(half_done, (y * size + i) * lanes + lane(lanes)) for i in range(size)]
                for i, x in enumerate(_times(emit, self.transform.input, row)):
                    emit.store(patches, at + (y * size + i) * self.step + c, x)

        Sweep(source.dims[-1], lanes).each(emit, visit)

    def _transform_output(self, lower: Lowering, tile: Dim, at: Dim, number: Dim) -> None:
        emit, size, patch, panel = lower.emit, self.transform.size, self.transform.patch, self.panel
        (plane, top, left), (down, across) = self._corner(emit, tile), self.dilations
        products, width = self.products.pointer(lower), panel.width

        def in_place(start: Dim, stride: int) -> None:
            xs = [emit.load(products, at + start + i * stride + lane(panel.lanes)) for i in range(patch)]
            for i, x in enumerate(_times(emit, self.transform.output, xs)):
                emit.store(products, at + start + i * stride + lane(panel.lanes), x)

        with emit.loop(patch * panel.vectors) as v:
            in_place(v * panel.lanes, patch * width)
        with emit.loop(sym.minimum(size, sym.ceildiv(self.conv.dims[-3] - top, down))) as i:
            with emit.loop(panel.vectors) as v:
                in_place(i * patch * width + v * panel.lanes, width)

            def visit(j: Dim, column: Dim, mask: Mask) -> None:
                total = emit.load(products, at + (i * patch + j) * width + column)
                lower.push(self.conv, (*plane, top + i * down, left + j * across, number * width + column), total, mask)

            columns = sym.minimum(size, sym.ceildiv(self.conv.dims[-2] - left, across))
            panel.visit_tile(emit, columns, self.outputs, number, visit)
