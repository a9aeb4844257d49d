"""Dot and convolution as a blocked matrix product.

A task is a band of rows and a span of panels. It takes K a block at a time, so that the band's part of A stays in the
second-level cache, and sweeps each panel down the band while it fetches the next. An operand that does not lie in
memory as the micro-kernel wants it is copied through its load hook, a block at a time.

A finished tile goes through the first-level cache to its epilogue, which is thus compiled for one row and not for
every height of tile. The micro-kernel, on vectors or on AMX, gives the sizes of tiles and blocks.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property, partial

from anyshape import ops
from anyshape.compiler import symbolic as sym
from anyshape.compiler.symbolic import Dim
from anyshape.ops.dequantize import WHOLE_CELLS
from anyshape.targets.codegen import ir
from anyshape.targets.codegen.emitter import Emitter, Mask
from anyshape.targets.codegen.group import UNITS
from anyshape.targets.codegen.lowering import Lowering
from anyshape.targets.codegen.native import Machine
from anyshape.targets.codegen.problems import Matmul
from anyshape.targets.cpu.codegen import intrinsics
from anyshape.targets.cpu.codegen.prefetch import fetch_for
from anyshape.targets.cpu.codegen.schedule import PREVIOUS, Phase, Schedule, Workspace
from anyshape.targets.cpu.codegen.vectors import CACHE_LINE, named, provided
from anyshape.targets.cpu.kernels.compressed import PanelDecoder
from anyshape.targets.cpu.kernels.copies import Packed, PanelCopier, Runs
from anyshape.targets.cpu.kernels.tiles import MicroKernel, Panel, RowTiles, bands_to_occupy

_COLUMNS = 128  # in a span
_TASKS_EACH = 16  # for a thread, so that the threads end together
_COARSER = 4  # times, are the spans and tasks where each has to copy A


@dataclass(frozen=True)
class _Blocks:
    """K, which is `taps` runs of `run` neighbours, cut into blocks of several whole runs or of a piece of one."""

    taps: Dim
    run: Dim
    most: int
    step: int  # so much of K the micro-kernel takes at once

    @cached_property
    def pieces(self) -> Dim:
        return sym.maximum(sym.ceildiv(self.run, self.most), 1)

    @cached_property
    def piece(self) -> Dim:
        return self.run if self.pieces == 1 else sym.round_up(sym.ceildiv(self.run, self.pieces), max(16, self.step))

    @cached_property
    def runs(self) -> Dim:
        """How many runs a block holds: so many that no step straddles two blocks."""
        if self.taps == 1:
            return 1
        unit = 1 if sym.divides(self.step, self.run) else self.step
        fit = sym.maximum(self.most // (unit * sym.maximum(self.run, 1)), 1) * unit
        return sym.round_up(sym.maximum(sym.ceildiv(self.taps, sym.ceildiv(self.taps, fit)), 1), unit)

    @cached_property
    def count(self) -> Dim:
        return sym.maximum(sym.ceildiv(self.taps, self.runs), 1) * self.pieces

    @property
    def multiple(self) -> int:
        """Of which every block's depth is one."""
        return math.gcd(16, *sym.terms(self.run).values())

    def part(self, block: Dim) -> tuple[Dim, Dim, Dim, Dim]:
        """The first tap, the taps, and the start and length within each."""
        tap, start = block // self.pieces * self.runs, block % self.pieces * self.piece
        taps = self.runs if sym.divides(self.runs, self.taps) else sym.clamp(self.taps - tap, 0, self.runs)
        even = self.pieces * self.piece == self.run
        return tap, taps, start, self.piece if even else sym.clamp(self.run - start, 0, self.piece)


@dataclass(frozen=True)
class _Task:
    batch: Dim
    tiles: RowTiles
    first_tile: Dim
    height: Dim  # in tiles
    first_panel: Dim
    span: Dim
    new_band: ir.Value  # whether this thread's last task had another band


class Gemm:
    """With `most_rows`, it is the variant for products of no more than so many."""

    def __init__(
        self,
        problem: Matmul,
        panel: Panel,
        machine: Machine,
        micro: type[MicroKernel] = MicroKernel,
        most_rows: int | None = None,
    ) -> None:
        self.problem, self.panel, self.machine, self.blocking = problem, panel, machine, micro.blocking
        _, m, n, k = problem.sizes
        self.valid = 0 if most_rows is None else most_rows - m
        self.tiles, self.panels = micro.row_tiles(m), sym.ceildiv(n, panel.width)
        self.b = Packed.of(problem.b, panel) or PanelDecoder.of(problem, machine) or PanelCopier(problem.b, panel)
        assert self.b.panel.width == panel.width
        layout = problem.a.layout if micro.reads_in_place else None
        whole = layout and all(sym.divides(panel.pairing, x) for x in (k, layout.row_stride))
        self.a = (
            layout
            if layout and whole and (layout.column_stride == 1 or k == 1) and problem.a.dtype == panel.a
            else None
        )
        self.runs, self.blocks = self._cut_depth()

        line, spare = CACHE_LINE // panel.a.size, max(panel.a_lanes, WHOLE_CELLS, self.blocks.step)
        deepest = int(min(self.blocks.most, sym.upper(k))) + spare  # a copy may write a vector too many, or pad a step
        self.lda = (
            self.a.row_stride if self.a else sym.round_up(deepest, 2 * line) + line
        )  # an odd number of cache lines
        fixed = self.lda if isinstance(self.lda, int) else None
        heights = tuple(x for x in self.tiles.heights if most_rows is None or x <= most_rows)
        self.micro = micro(panel, heights, fixed, self.blocks.multiple, isinstance(self.b, Packed))

        height = self.blocking.height
        self.tallest = min(max(self.blocking.band_bytes // (height * deepest * panel.a.size), 1), self.blocking.band)
        self.widest = _COLUMNS * (1 if self.a else _COARSER) // panel.width
        self.band, self.span = self._cut_outputs()

        self.space, kept = Workspace(), 1 if self.blocks.count == 1 else self.tallest * self.widest
        copied = 0 if isinstance(self.b, Packed) else deepest
        self.a_copy = self.space.reserve(panel.a, 0 if self.a else self.tallest * height * self.lda)
        self.b_copy = self.space.reserve(panel.cell, copied * panel.width)
        self.sums = self.space.reserve(panel.total, kept * height * panel.width)

    def _cut_depth(self) -> tuple[Runs, _Blocks]:
        anchor, k = self.problem.group.anchor, self.problem.a.columns
        most, step = self.blocking.depth // self.panel.a.size, self.panel.pairing * self.blocking.steps
        longest = most // step  # of runs that end within a step, as a block then holds `step` of them
        is_ragged = isinstance(anchor.op, ops.Conv) and not sym.divides(step, anchor.inputs[1].dims[-1])
        if self.blocking.steps > 1 and is_ragged and isinstance(k, int):  # those would be most of K, so take it all
            most = longest = k
        runs = Runs.of(self.problem, self.panel, step, longest)
        return runs, _Blocks(*((1, k) if self.a else (runs.count, runs.length)), most, step)

    def _cut_outputs(self) -> tuple[Dim, Dim]:
        """The tiles in a band and the panels in a span. More tasks come of narrower spans, unless each copies A."""
        copying = _TASKS_EACH // _COARSER if self.blocks.count == 1 else self.blocking.copying_tasks
        wanted = sym.ceildiv(UNITS * (_TASKS_EACH if self.a else copying), sym.maximum(self.problem.a.batch, 1))
        bands = sym.ceildiv(self.tiles.count, self.tallest)
        if not self.a:
            more = sym.ceildiv(wanted, sym.maximum(sym.ceildiv(self.panels, self.widest), 1))
            bands = sym.maximum(bands, sym.minimum(more, self.tiles.count // self.blocking.lowest_band))
        bands = sym.maximum(bands, bands_to_occupy(self.tiles.count // 2, self.problem.a.batch * self.panels))
        band = sym.clamp(sym.ceildiv(self.tiles.count, sym.maximum(bands, 1)), 1, self.tallest)
        return band, sym.clamp(self.panels * bands // sym.maximum(wanted, 1), 1, self.widest)

    def schedule(self, cost: int = 1) -> Schedule:
        batch, m, _, k = self.problem.sizes
        tasks = batch * sym.ceildiv(self.tiles.count, self.band) * sym.ceildiv(self.panels, self.span)
        time = batch * (m // self.blocking.speed + 4) * self.panels * (k + 16) * self.panel.vectors // 6
        prelude = [intrinsics.PREFETCH, self.micro.prelude(self.machine), self.b.prelude]
        phases, functions = [Phase(tasks, time, self._write)], [self.micro.function()]
        return Schedule(phases, self.space.size, functions, "\n".join(prelude), self.micro.suffix, self.valid, cost)

    def _decode(self, emit: Emitter, number: Dim) -> _Task:
        tiles, band, span = self.tiles.named(emit), named(emit, "band", self.band), named(emit, "span", self.span)
        bands, spans = (named(emit, "count", sym.ceildiv(*x)) for x in ((tiles.count, band), (self.panels, span)))
        count = self.problem.a.batch
        batch = 0 if count == 1 else named(emit, "batch", number // spans // bands, count)
        tile, panel = named(emit, "tile", number // spans % bands * band), named(emit, "panel", number % spans * span)
        height, span = sym.minimum(tiles.count - tile, band), sym.minimum(self.panels - panel, span)
        new_band = emit("not", emit("eq", PREVIOUS // spans, number // spans))
        return _Task(batch, tiles, tile, named(emit, "height", height), panel, named(emit, "span", span), new_band)

    def _write(self, lower: Lowering, number: Dim) -> None:
        emit, width, task = lower.emit, self.panel.width, self._decode(lower.emit, number)
        sums, pace = self.sums.pointer(lower), named(emit, "pace", self.panel.pace(task.height))
        blocks = named(emit, "blocks", self.blocks.count)
        with self.micro.ready(emit), emit.loop(blocks, hint="block") as block:
            tap, taps, start, length = (named(emit, "k", x) for x in self.blocks.part(block))
            first, depth = named(emit, "first", tap * self.blocks.run + start), named(emit, "depth", taps * length)
            if self.a:
                a, origin = lower.group.inputs[self.a.input], self.a.start(task.batch) + first
            else:
                a, origin = self.a_copy.pointer(lower), self._copy_band(lower, task, tap, taps, start, length)
            with emit.loop(task.span, hint="panel") as p:
                panel = named(emit, "panel", task.first_panel + p)
                if isinstance(self.b, Packed):
                    b = self.b.address(lower, task.batch, panel, first)
                    ahead = self._ahead(lower, self.b, task, p, first, depth, blocks - 1 - block)
                else:
                    self.b.copy(lower, task.batch, panel, first, depth, copy := self.b_copy.pointer(lower))
                    b, ahead = emit.define("b", emit.address(copy)), 0
                with emit.loop(task.height, hint="tile") as tile:
                    m, rows = task.tiles.span(emit, task.first_tile + tile)
                    at = 0 if blocks == 1 else (p * task.height + tile) * self.blocking.height * width
                    for _ in provided(emit, blocks - 1, block + 1):
                        self._fetch_for_epilogue(lower, task.batch, m, rows, panel)
                    fetch = self.b.fetch(lower, ahead, depth, pace, tile) if isinstance(self.b, Packed) else ()
                    self.micro.call(
                        emit, rows, depth, (a, origin + m * self.lda, self.lda), b, (sums, at, width), block, *fetch
                    )
                    for _ in provided(emit, blocks - 1, block + 1):
                        self._finish(lower, task.batch, m, rows, panel, at)

    def _ahead(self, lower: Lowering, b: Packed, task: _Task, p: Dim, first: Dim, depth: Dim, blocks_left: Dim) -> Dim:
        """The address of the panel that this thread will probably take after the task's `p`th."""
        span_ends, goes_deeper = sym.is_nonnegative(p + 1 - task.span), sym.is_nonnegative(blocks_left - 1)
        panel = task.first_panel + (p + 1) * (1 - span_ends * goes_deeper)
        k = sym.choose(span_ends, goes_deeper * (first + depth), first)
        return b.address(lower, task.batch, named(lower.emit, "panel", panel) % self.panels, named(lower.emit, "k", k))

    def _copy_band(self, lower: Lowering, task: _Task, tap: Dim, taps: Dim, start: Dim, length: Dim) -> Dim:
        """Copy a block of A, and give the offset at which its row 0 would lie."""
        emit, to = lower.emit, self.a_copy.pointer(lower)
        top, bottom = (named(emit, "row", task.tiles.start(task.first_tile + tile)) for tile in (0, task.height))
        stale = task.new_band if self.blocks.count == 1 else None
        with emit.when(stale), emit.loop(bottom, top, hint="m") as m:
            row, step = (m - top) * self.lda, self.blocks.step
            with emit.loop(taps, hint="run") as i:
                self.runs.copy(lower, task.batch, m, tap + i, start, length, to, row + i * length)
            if self.panel.total.is_float and not sym.divides(step, self.problem.a.columns):
                emit.store(to, row + taps * length + ir.lane(step), 0)  # B has zeros there, which would not stop a NaN
        return -top * self.lda

    def _fetch_for_epilogue(self, lower: Lowering, batch: Dim, m: Dim, rows: Dim, panel: Dim) -> None:
        """Fetch what a tile's epilogue will read and write. Its rows lie too far apart for the hardware to guess."""
        total = ir.Value(self.panel.total)
        with lower.emit.loop(rows, hint="row") as row:
            for column in range(0, self.panel.width, CACHE_LINE // self.panel.total.size):
                n = panel * self.panel.width + column
                fetch_for(lower, partial(self.problem.finish, batch=batch, m=m + row, n=n, total=total), m + row)

    def _finish(self, lower: Lowering, batch: Dim, m: Dim, rows: Dim, panel: Dim, at: Dim) -> None:
        width, sums = self.panel.width, self.sums.pointer(lower)

        def visit(row: Dim, column: Dim, mask: Mask) -> None:
            total = lower.emit.load(sums, at + row * width + column)
            self.problem.finish(lower, batch, m + row, panel * width + column, total, mask)

        self.panel.visit_tile(lower.emit, rows, self.problem.b.rows, panel, visit)
