"""Reductions over windows that overlap: depthwise convolutions and poolings.

A thread takes a tile of adjacent windows, and keeps their accumulators in registers. It walks over the elements beneath
them in the order in which those lie, so it loads each element and each weight once, and no load waits for another.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import groupby, product
from typing import TypeAlias

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.ir import Instruction
from anyshape.compiler.shape import Dims, Index, unflatten
from anyshape.compiler.symbolic import Dim
from anyshape.ops.views import concrete, replaced
from anyshape.targets.base import Kernel
from anyshape.targets.codegen import ir
from anyshape.targets.codegen.domain import Domain
from anyshape.targets.codegen.emitter import Emitter
from anyshape.targets.codegen.group import UNITS
from anyshape.targets.codegen.lowering import Lowering
from anyshape.targets.gpu.cards import Card
from anyshape.targets.gpu.codegen.hoisting import around_the_wait
from anyshape.targets.gpu.codegen.source import INT_MAX, Grid, all_nonnegative
from anyshape.targets.gpu.kernels.families import Foreign, Request, Tier, family
from anyshape.targets.gpu.kernels.loops.rows import combiner, nothing
from anyshape.targets.gpu.kernels.loops.teams import LAUNCH, dividing

_THREADS = 128
_PLANAR_RESIDENT = 3  # blocks. With no such figure, ptxas makes the loads wait for each other to save registers
_EARLY_WEIGHTS = 256  # bytes, which hold those of a 7×7 window
_STRIPS = (16, 32, 48, 64)  # the channels that a block may take of each pixel
_LONGEST = 1 << 30  # of a dim, so that an index within it has 32 bits
_UNROLLED = 64  # taps. A larger window is a loop over its outer axes

_Place: TypeAlias = tuple[int, ...]  # of a window in a tile, or of a tap in a window
_Totals: TypeAlias = dict[tuple[_Place, Instruction], ir.Value]


@dataclass(frozen=True)
class _Slide:
    """A step along the rows' `axis` moves the window by `stride` of its taps along `tap_axis`."""

    axis: int
    tap_axis: int
    stride: int


@dataclass(frozen=True)
class _Windows:
    domain: Domain
    taps: tuple[int, ...]
    looped: int  # how many of the window's axes are not unrolled
    slides: tuple[_Slide, ...]  # the last two along which unrolled taps overlap

    @staticmethod
    def of(domain: Domain) -> _Windows:
        if len(domain.stages) != 1 or domain.has_element_outputs or sym.symbols(*domain.column_dims):
            raise Foreign("needs one result for each window of a static size")
        if domain.has_updates:
            raise Foreign("needs results that two threads may both store")
        taps = concrete(domain.column_dims)
        looped = next(at for at in range(len(taps) + 1) if math.prod(taps[at:]) <= _UNROLLED)
        slides = {
            axis: _Slide(axis, tap_axis, stride)
            for steps in domain.operand_strides
            for tap_axis in range(looped, len(taps))
            for stride in range(taps[tap_axis] - 1, 0, -1)
            for axis, kept in enumerate(domain.kept)
            if steps[kept] == stride * steps[domain.axes[tap_axis]] != 0 and domain.dims[kept] != 1
        }
        if not slides or 0 in taps:
            raise Foreign("needs windows that overlap")
        return _Windows(domain, taps, looped, tuple(slides[axis] for axis in sorted(slides))[-2:])

    @property
    def is_planar(self) -> bool:
        """Whether they slide along the last axis, as in a channels-first image."""
        return self.slides[-1].axis == len(self.domain.kept) - 1


@dataclass(frozen=True)
class _Tile:
    """The windows that a thread takes along each slide, for a vector of `lanes` channels."""

    sizes: tuple[int, ...]
    lanes: int


class _Writer:
    def __init__(self, windows: _Windows, tile: _Tile) -> None:
        self.windows, self.domain, self.tile, self.emit = windows, windows.domain, tile, Emitter()
        self.lower = Lowering(self.emit, self.domain.group)
        self.sizes = {slide.axis: size for slide, size in zip(windows.slides, tile.sizes)}
        self.places = list(product(*map(range, tile.sizes)))
        dims = [sym.ceildiv(dim, self.sizes.get(axis, 1)) for axis, dim in enumerate(self.domain.row_dims)]
        self.counts: Dims = (*dims[:-1], dims[-1] // tile.lanes)

    @property
    def valid(self) -> Dim:
        dims = self.domain.row_dims
        fits = (INT_MAX - 2 * _THREADS - sym.product(self.counts), *(_LONGEST - dim for dim in dims))
        return all_nonnegative(*fits, *(dims[axis] - size for axis, size in self.sizes.items() if size > 1))

    @property
    def blocks(self) -> Dim:
        return sym.ceildiv(sym.product(self.counts), _THREADS)

    @property
    def cost(self) -> Dim:
        """By a thread's instructions. It leaves out the memory traffic, which all the tiles share."""
        windows, lanes = self.windows, self.tile.lanes
        taps, spans = math.prod(windows.taps), list(windows.taps)
        for slide, size in zip(windows.slides, self.tile.sizes):
            spans[slide.tap_axis] += (size - 1) * slide.stride
        loads = math.prod(spans) + taps
        instructions = 120 + lanes * len(self.places) * (taps + 6) + loads * (5 + 2 * lanes) // 2
        tenths = sym.maximum(13, 3 + 7 * sym.ceildiv(self.blocks, UNITS))  # of a nanosecond, for each instruction
        return LAUNCH + instructions * tenths // 10

    def write(self, card: Card) -> ir.Block:
        emit, lower, reductions = self.emit, self.lower, self.domain.stages[0]
        rows = self._rows(self._corner())
        opening = len(emit.body)
        outer = self.windows.taps[: self.windows.looped]
        totals = {(place, ins): nothing(emit, ins) for place in self.places for ins in reductions}
        if outer:
            variables = {key: emit.variable(x, self.tile.lanes) for key, x in totals.items()}
            with emit.loop(math.prod(outer), hint="line") as line, lower.reporting_once():
                totals = {key: emit.read(variable) for key, variable in variables.items()}
                self._accumulate(totals, rows, unflatten(line, outer))
                for key, variable in variables.items():
                    emit.assign(variable, totals[key])
            totals = {key: emit.read(variable) for key, variable in variables.items()}
        else:
            with lower.reporting_once():
                self._accumulate(totals, rows, ())
        with lower.reporting_once():
            self._store(totals, rows)
        rest = around_the_wait(emit.body[opening:], self.domain.group, card, _EARLY_WEIGHTS, touches=False)
        return [*emit.body[:opening], *rest]

    def _corner(self) -> Index:
        """This thread's tile. A block takes few channels of many tiles, so that the cache serves what those share."""
        emit, counts, abreast = self.emit, self.counts, self._abreast()
        thread = emit.define("thread", emit.call("thread_id", DType.i32), _THREADS)
        block = emit.define("block", emit.call("block_x", DType.i32), INT_MAX // _THREADS)
        rest: Dim = emit.define("tile", emit.value(block * _THREADS + thread), hi=INT_MAX)
        with emit.when(emit("le", sym.product(counts), rest)):
            emit.leave()
        first, index = min(1, self.windows.slides[0].axis), list[Dim]()
        strips = 1 if abreast == counts[-1] else counts[-1] // abreast
        for count in reversed((*counts[:first], strips, *counts[first:-1], abreast)[1:]):
            index.insert(0, 0 if count == 1 else emit.define("place", emit.value(rest % count), count, hi=INT_MAX))
            rest = rest if count == 1 else emit.define("rest", emit.value(rest // count), hi=INT_MAX)
        index.insert(0, rest)
        return (*index[:first], *index[first + 1 : -1], index[first] * abreast + index[-1])

    def _abreast(self) -> Dim:
        """The vectors that neighbouring threads take before they go on to the next tile: whole sectors, if possible."""
        vectors, lanes = self.counts[-1], self.tile.lanes
        if self.windows.is_planar or not isinstance(vectors, int):
            return vectors
        return max((x // lanes for x in _STRIPS if vectors * lanes % x == 0), default=vectors)

    def _rows(self, corner: Index) -> dict[_Place, Index]:
        """The row at each place in the tile. A last tile overlaps the one before it, and so needs no mask."""
        emit, lanes, start = self.emit, self.tile.lanes, list[Dim]()
        for axis, (at, dim) in enumerate(zip(corner, self.domain.row_dims)):
            size = self.sizes.get(axis, 1)
            value = emit("min", at * size, dim - size) if size > 1 else emit.value(at)
            extent = dim - size + 1 if size > 1 else self.counts[axis]
            start.append(0 if extent == 1 else emit.define("at", value, extent, hi=_LONGEST))
        start[-1] = start[-1] * lanes + ir.lane(lanes)
        steps = {place: dict(zip(self.sizes, place)) for place in self.places}
        return {place: tuple(at + steps[place].get(axis, 0) for axis, at in enumerate(start)) for place in self.places}

    def _accumulate(self, totals: _Totals, rows: dict[_Place, Index], outer: Index) -> None:
        """An extreme is taken along each line first, since the windows above and below then share that."""
        emit, windows = self.emit, self.windows

        def element(step: tuple[_Place, _Place]) -> list[int]:
            place, tap = step[0], [0] * windows.looped + list(step[1])
            for slide, at in zip(windows.slides, place):
                tap[slide.tap_axis] += at * slide.stride
            return tap

        steps = sorted(product(self.places, product(*map(range, windows.taps[windows.looped :]))), key=element)
        lines = [list(line) for _, line in groupby(steps, lambda step: element(step)[:-1])]
        for line, ins in product(lines, self.domain.stages[0]):
            name, extremes = combiner(ins), dict[_Place, ir.Value]()
            partial = extremes if name in ("max", "min") else {place: totals[place, ins] for place, _ in line}
            for place, tap in line:
                x = self.domain.operand(self.lower, ins, rows[place], (*outer, *tap), None)
                partial[place] = emit(name, partial[place], x) if place in partial else x
            for place, x in partial.items():
                totals[place, ins] = emit(name, totals[place, ins], x) if partial is extremes else x

    def _store(self, totals: _Totals, rows: dict[_Place, Index]) -> None:
        """Where the tile lies along the last axis, each of its lines becomes one vector."""
        emit, width = self.emit, self.tile.sizes[-1] if self.windows.is_planar else 1
        for at in range(0, len(self.places), width):
            line = self.places[at : at + width]
            for ins in self.domain.stages[0]:
                vector = totals[line[0], ins]
                for lane in range(1, width):
                    vector = emit("where", emit("eq", ir.lane(width), lane), totals[line[lane], ins], vector)
                self.lower.given[ins] = vector
            row = rows[line[0]]
            self.domain.store_row(self.lower, replaced(row, len(row) - 1, row[-1] + ir.lane(width)), None)


def _tiles(windows: _Windows) -> list[_Tile]:
    """From one window, which fits any size, to as many as the registers hold."""
    taps, stride = math.prod(windows.taps[windows.looped :]), max(x.stride for x in windows.slides)
    lanes = 1 if windows.is_planar else dividing(2, windows.domain.row_dims[-1])
    if len(windows.slides) == 1:
        sizes: list[tuple[int, ...]] = [(1,), (16,) if taps > 8 * stride else (8,)]
    elif windows.is_planar:
        sizes = [(1, 1), (4, 4) if stride == 1 else (8, 2)]
    elif taps > 9:
        sizes = [(1, 1), (2, 4) if stride == 1 else (2, 2), (2, 7)]
    else:
        sizes = [(1, 1), (4, 4) if stride == 1 else (2, 2)]
    return [_Tile(x, lanes) for x in sizes]


@family("reduce", tier=Tier.TUNED)
def windows(request: Request) -> list[Kernel]:
    if not request.card.deep_unrolling:
        raise Foreign("needs a card that can have many masked loads under way")
    found, drafts = _Windows.of(Domain(request.group)), []
    for tile in _tiles(found):
        writer, source = _Writer(found, tile), request.source("x".join(map(str, tile.sizes)))
        grid = Grid(writer.blocks, _THREADS, resident=_PLANAR_RESIDENT * found.is_planar)
        if sym.upper(writer.valid) >= 0:
            drafts.append(source.draft(writer.write(request.card), grid, valid=writer.valid, cost=writer.cost))
    return drafts
