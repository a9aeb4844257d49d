"""Dot and convolution as a blocked matrix product.

A task is a band of rows and a few panels of columns. It takes K a block at a time, so that the band's part of A stays
in the second-level cache, and sweeps each panel down the band while it fetches the next. An operand that does not lie
in memory as the micro-kernel wants it is copied through its load hook, a block at a time.
"""

from __future__ import annotations

import math
import os
from dataclasses import dataclass, replace
from functools import cached_property

from anyshape import ops
from anyshape.compiler import symbolic as sym
from anyshape.compiler.shape import Index
from anyshape.compiler.symbolic import Dim
from anyshape.targets.codegen.emitter import Mask
from anyshape.targets.codegen.group import UNITS
from anyshape.targets.codegen.ir import Pointer
from anyshape.targets.codegen.lowering import Lowering
from anyshape.targets.codegen.native import Machine
from anyshape.targets.codegen.problems import Matmul
from anyshape.targets.cpu.copies import PanelCopier, copy_row
from anyshape.targets.cpu.packing import is_packed, panel_address
from anyshape.targets.cpu.schedule import Phase, Schedule, Workspace
from anyshape.targets.cpu.tiles import HEIGHT, MicroKernel, Panel, RowTiles
from anyshape.targets.cpu.vectors import named, provided, share

_DEPTH = int(os.environ.get("KC", 384)) * 4  # bytes of each row of A in a block
_BAND = int(os.environ.get("MC", 24))  # tiles
_COLUMNS = int(os.environ.get("NC", 128))  # in a task; four times as many where it pays for a copy of A
_TASKS_EACH = int(os.environ.get("TE", 8))  # for a thread, so that they end together


@dataclass(frozen=True)
class _Blocks:
    """K, which is `taps` runs of `run` neighbours, cut into blocks of several whole runs or of a piece of one."""

    taps: Dim
    run: Dim
    most: int
    pairing: int

    @cached_property
    def pieces(self) -> Dim:
        return sym.maximum(sym.ceildiv(self.run, self.most), 1)

    @cached_property
    def piece(self) -> Dim:
        return self.run if self.pieces == 1 else sym.round_up(sym.ceildiv(self.run, self.pieces), 16)

    @cached_property
    def runs(self) -> Dim:
        """How many runs a block holds. Pairs must not straddle blocks."""
        fit = sym.maximum(self.most // (self.pairing * sym.maximum(self.run, 1)) * self.pairing, 1)
        return (
            1
            if self.taps == 1
            else sym.round_up(sym.ceildiv(self.taps, sym.ceildiv(self.taps, fit)), self.pairing if fit != 1 else 1)
        )

    @cached_property
    def count(self) -> Dim:
        return sym.maximum(sym.ceildiv(self.taps, self.runs), 1) * self.pieces

    @property
    def multiple(self) -> int:
        return math.gcd(16, *sym.terms(self.run).values())

    def part(self, block: Dim) -> tuple[Dim, Dim, Dim, Dim]:
        """The first tap, the taps, and the start and length within each."""
        tap, start = block // self.pieces * self.runs, block % self.pieces * self.piece
        taps = self.runs if sym.divides(self.runs, self.taps) else sym.clamp(self.taps - tap, 0, self.runs)
        even = self.pieces * self.piece == self.run
        return tap, taps, start, self.piece if even else sym.clamp(self.run - start, 0, self.piece)


class Gemm:
    def __init__(self, problem: Matmul, machine: Machine) -> None:
        self.problem, self.machine = problem, machine
        batch, m, n, k = problem.sizes
        self.panel = panel = Panel.of(problem.b.dtype, n, machine)
        self.tiles, self.panels = RowTiles.of(m), sym.ceildiv(n, panel.width)

        layout = problem.a.layout
        in_place = layout and (layout.column_stride == 1 or k == 1) and problem.a.dtype == panel.a
        self.a_layout = layout if in_place else None
        self.copier = None if is_packed(problem.b, panel) else PanelCopier(problem.b, panel)
        most = _DEPTH // panel.a.size
        run = problem.b.ins.dims[-1] if isinstance(problem.group.anchor.op, ops.Conv) and not in_place else k
        if panel.pairing > 1 and not sym.divides(2, run) and sym.upper(run) > most // 2:
            run = k
        self.blocks = _Blocks(1 if run == k else sym.product(problem.b.ins.dims[1:-1]), run, most, panel.pairing)

        # Tasks are made smaller until there are enough, along M if each would otherwise copy the same part of A.
        wanted = sym.ceildiv(UNITS * (_TASKS_EACH if in_place else _TASKS_EACH // 2), sym.maximum(batch, 1))
        widest = _COLUMNS * (1 if in_place else 4) // panel.width
        bands = sym.ceildiv(self.tiles.count, _BAND)
        if not in_place:
            more = sym.ceildiv(wanted, sym.maximum(sym.ceildiv(self.panels, widest), 1))
            bands = sym.maximum(bands, sym.minimum(more, self.tiles.count // 8))
        self.band = sym.clamp(sym.ceildiv(self.tiles.count, sym.maximum(bands, 1)), 1, _BAND)
        self.bands = sym.ceildiv(self.tiles.count, self.band)
        self.span = sym.clamp(self.panels * self.bands // sym.maximum(wanted, 1), 1, widest)
        self.spans = sym.ceildiv(self.panels, self.span)

        self.space, deepest = Workspace(), int(min(most, sym.upper(k))) + 2 * panel.lanes
        lda = self.a_layout.row_stride if self.a_layout else int(sym.upper(sym.round_up(deepest, 32))) + 16
        self.lda = lda
        self.micro = MicroKernel(
            panel, self.tiles.heights, lda if isinstance(lda, int) else None, self.blocks.multiple, not self.copier
        )
        self.rows_copy = self.space.reserve(panel.a, 0 if self.a_layout else _BAND * HEIGHT * lda)
        self.panel_copy = self.space.reserve(panel.cell, deepest * panel.width if self.copier else 0)
        self.sums = self.space.reserve(
            panel.total, HEIGHT * panel.width * (1 if self.blocks.count == 1 else _BAND * widest)
        )

    def schedule(self) -> Schedule:
        batch, m, n, k = self.problem.sizes
        time = batch * (m + 4) * self.panels * (k + 16) * self.panel.vectors // 6
        phase = Phase(batch * self.bands * self.spans, time, self._task)
        prelude = "\n".join([self.micro.prelude(self.machine), self.copier.prelude if self.copier else ""])
        return Schedule([phase], self.space.size, [self.micro.function()], prelude)

    def _task(self, lower: Lowering, task: Dim) -> None:
        emit, panel, blocks = lower.emit, self.panel, self.blocks
        tiles = self.tiles.named(emit)
        band, bands, span, spans = (named(emit, "size", x) for x in (self.band, self.bands, self.span, self.spans))
        count = self.problem.a.batch
        batch = 0 if count == 1 else named(emit, "batch", task // spans // bands, count)
        down, across = named(emit, "band", task // spans % bands), named(emit, "span", task % spans)
        top = named(emit, "top", tiles.start(down * band))
        height = named(emit, "height", sym.minimum(tiles.count - down * band, band))
        pace = named(emit, "pace", panel.pace(height))
        last = named(emit, "last", sym.minimum(self.panels, (across + 1) * span) - 1)
        sums = self.sums.pointer(lower)

        with emit.loop(total := named(emit, "blocks", blocks.count), hint="block") as block:
            tap, taps, start, length = (named(emit, "k", x) for x in blocks.part(block))
            first, depth = named(emit, "first", tap * blocks.run + start), named(emit, "depth", taps * length)
            if self.a_layout:
                a, a_start = lower.group.inputs[self.a_layout.input], self.a_layout.start(batch) + first
            else:
                a, a_start = self.rows_copy.pointer(lower), -top * self.lda
                with emit.loop(tiles.start(down * band + height), top, hint="m") as m, emit.loop(taps) as i:
                    self._copy_run(lower, batch, m, tap + i, start, length, a, a_start + m * self.lda + i * length)

            with share(emit, self.panels, span, across, "panel") as number:
                if self.copier:
                    self.copier.copy(lower, batch, number, first, depth, copy := self.panel_copy.pointer(lower))
                    b: Dim = emit.define("b", emit.address(copy))
                else:
                    b = panel_address(lower, self.problem.b, panel, batch, number, first)
                    more = sym.is_nonnegative(total - 2 - block) * sym.is_nonnegative(number - last)
                    following = named(emit, "panel", sym.choose(more, across * span, number + 1))
                    k = named(emit, "k", sym.choose(sym.is_nonnegative(number - last), more * (first + depth), first))
                    ahead = panel_address(lower, self.problem.b, panel, batch, following, k)
                with emit.loop(height, hint="tile") as tile:
                    m, rows = tiles.span(emit, down * band + tile)
                    at = 0 if blocks.count == 1 else ((number - across * span) * height + tile) * HEIGHT * panel.width
                    fetch = () if self.copier else panel.fetch(ahead, depth, pace, tile)
                    source = a, a_start + m * self.lda, self.lda
                    self.micro.call(emit, rows, depth, source, b, (sums, at, panel.width), block, *fetch)
                    for _ in provided(emit, total - 1, block + 1):
                        self._finish(lower, batch, m, rows, number, sums, at)

    def _copy_run(
        self, lower: Lowering, batch: Dim, m: Dim, tap: Dim, start: Dim, length: Dim, to: Pointer, at: Dim
    ) -> None:
        a = self.problem.a

        def place(batch: Dim, row: Dim, column: Dim) -> Index:
            *outer, channel = a.place(batch, row, tap * self.blocks.run)
            return (*outer, channel + column)

        run = a if self.blocks.run == a.columns and self.blocks.run != a.ins.dims[-1] else replace(a, place=place)
        copy_row(lower, run, batch, m, start, length, to, at, self.panel.lanes)

    def _finish(self, lower: Lowering, batch: Dim, m: Dim, rows: Dim, number: Dim, sums: Pointer, at: Dim) -> None:
        width = self.panel.width

        def visit(row: Dim, column: Dim, mask: Mask) -> None:
            total = lower.emit.load(sums, at + row * width + column)
            self.problem.finish(lower, batch, m + row, number * width + column, total, mask)

        self.panel.visit_tile(lower.emit, rows, self.problem.b.rows, number, visit)
