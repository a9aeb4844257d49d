"""Attention that never builds the whole matrix of scores.

A task is a band of one head's queries. It takes the keys a block at a time, and keeps each query's running maximum,
sum of weights and weighted sum of values. Keys outside the queries' ranges are skipped.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

from anyshape.compiler import symbolic as sym
from anyshape.compiler.symbolic import Dim
from anyshape.targets.codegen.emitter import Mask
from anyshape.targets.codegen.group import UNITS, Group
from anyshape.targets.codegen.ir import lane
from anyshape.targets.codegen.llvm_math import exp_of_nonpositive
from anyshape.targets.codegen.lowering import Lowering
from anyshape.targets.codegen.native import Machine
from anyshape.targets.codegen.problems import Attention
from anyshape.targets.cpu.codegen.schedule import Phase, Schedule, Workspace
from anyshape.targets.cpu.codegen.vectors import Sweep, named
from anyshape.targets.cpu.kernels.copies import PanelCopier, copy_row
from anyshape.targets.cpu.kernels.tiles import HEIGHT, MicroKernel, Panel, RowTiles

_KEYS = 256  # in a block
_BAND = 48  # the most tiles in a task
_FEW_QUERIES = 2  # up to which copying the keys and values does not pay


@dataclass(frozen=True)
class _Block:
    """One block of a head's keys."""

    head: Dim
    number: Dim
    count: Dim
    follows: Dim  # positive if the weighted sums hold something already
    skipped: Dim = 0  # keys at its start, which `count` leaves out

    @property
    def first(self) -> Dim:
        return self.number * _KEYS + self.skipped


class _Flash(ABC):
    """The running softmax. A subclass supplies the two products."""

    def __init__(self, group: Group, machine: Machine, most_rows: int) -> None:
        self.problem, self.machine, self.space = Attention(group), machine, Workspace()
        self.heads, self.m, self.n, self.d, self.e = self.problem.sizes
        self.dtype = group.anchor.dtype
        self.panel = Panel.of(self.dtype, self.dtype, self.e, machine, odd=False)  # so that it divides a block
        self.lanes = self.panel.lanes
        self.wide = 2 * self.lanes  # two registers at once hide the latency of exp
        self.q_stride, self.o_stride = sym.round_up(self.d, self.lanes), sym.round_up(self.e, self.panel.width)
        self.queries = self.space.reserve(self.dtype, most_rows * self.q_stride)
        self.scores = self.space.reserve(self.dtype, HEIGHT * _KEYS)
        self.weighted = self.space.reserve(self.dtype, most_rows * self.o_stride)
        self.maxima, self.weights = (self.space.reserve(self.dtype, most_rows) for _ in range(2))
        self.new_maxima = self.space.reserve(self.dtype, HEIGHT)

    @abstractmethod
    def prepare(self, lower: Lowering, block: _Block) -> None: ...

    @abstractmethod
    def multiply_keys(self, lower: Lowering, block: _Block, row: Dim, rows: Dim) -> None:
        """Fill `scores` for a tile of the band's queries."""

    @abstractmethod
    def multiply_values(self, lower: Lowering, block: _Block, row: Dim, rows: Dim) -> None:
        """Add to a tile of `weighted`, or only write it unless the block `follows`."""

    def band(self, lower: Lowering, head: Dim, top: Dim, rows: Dim) -> None:
        emit, lanes = lower.emit, self.lanes
        maxima, weights, weighted = (x.pointer(lower) for x in (self.maxima, self.weights, self.weighted))
        with emit.loop(rows, hint="row") as row:
            copy_row(
                lower,
                self.problem.q,
                head,
                self._query(lower, top + row),
                0,
                self.d,
                self.queries.pointer(lower),
                row * self.q_stride,
                lanes,
            )
            emit.store(maxima, row, -math.inf)
            emit.store(weights, row, 0)
            if self.problem.is_ranged:  # any block may be a tile's first
                with emit.loop(self.o_stride // lanes) as step:
                    emit.store(weighted, row * self.o_stride + step * lanes + lane(lanes), 0)
        tiles, (start, stop) = RowTiles.of(rows).named(emit), self._keys(lower, head, top, rows)
        with emit.loop(sym.maximum(sym.ceildiv(stop, _KEYS), 1), start // _KEYS, hint="block") as number:
            block = self._block(lower, head, number, start, stop)
            self.prepare(lower, block)
            with emit.loop(tiles.count, hint="tile") as tile:
                self._tile(lower, block, top, *tiles.span(emit, tile))
        with emit.loop(rows, hint="row") as row:
            m, weight = self._query(lower, top + row), emit.load(weights, row)

            def finish(e: Dim, mask: Mask) -> None:
                self.problem.finish(lower, head, m, e, emit.load(weighted, row * self.o_stride + e), weight, mask)

            Sweep(self.e, lanes).each(emit, finish)

    def _keys(self, lower: Lowering, head: Dim, top: Dim, rows: Dim) -> tuple[Dim, Dim]:
        """The range of keys that some queries may see."""
        if not self.problem.is_ranged:
            return 0, self.n
        emit = lower.emit
        start, stop = emit.variable(emit.value(self.n)), emit.variable(emit.value(0))
        with emit.when(emit.below(0, self.n)), emit.loop(rows, hint="row") as row:
            first, end, _ = self.problem.key_range(lower, head, self._query(lower, top + row))
            emit.assign(start, emit("min", emit.read(start), first))
            emit.assign(stop, emit("max", emit.read(stop), end))
        return emit.define("start", emit.read(start)), emit.define("stop", emit.read(stop))

    def _block(self, lower: Lowering, head: Dim, number: Dim, start: Dim, stop: Dim) -> _Block:
        """A block, without the whole panels and vectors that lie outside the keys `start:stop`."""
        first, step = number * _KEYS, math.lcm(self.wide, self.panel.width)
        if not self.problem.is_ranged:
            return _Block(head, number, named(lower.emit, "keys", sym.clamp(stop - first, 0, _KEYS)), follows=number)
        stop = sym.minimum(first + sym.round_up(stop - first, step), self.n)
        skipped = step * named(lower.emit, "steps", sym.clamp(start - first, 0, _KEYS) // step)
        count = named(lower.emit, "keys", sym.clamp(sym.minimum(stop - first, _KEYS) - skipped, 0, _KEYS))
        return _Block(head, number, count, follows=1, skipped=skipped)

    def _tile(self, lower: Lowering, block: _Block, top: Dim, first: Dim, height: Dim) -> None:
        """Take a block's keys into account for `height` queries, from row `first` of the band on."""
        emit, wanted = lower.emit, None
        if self.problem.is_ranged:
            start, stop = self._keys(lower, block.head, top + first, height)
            block = self._block(lower, block.head, block.number, start, stop)
            wanted = emit.below(0, block.count)
        with emit.when(wanted):
            self.multiply_keys(lower, block, first, height)
            with emit.loop(height, hint="row") as row:
                self._score(lower, block, self._query(lower, top + first + row), first + row, row)
            with emit.loop(height, hint="row") as row:
                self._weigh(lower, block, first + row, row)
            self.multiply_values(lower, block, first, height)

    def _query(self, lower: Lowering, m: Dim) -> Dim:
        return 0 if self.m == 1 else named(lower.emit, "m", m, self.m)

    def _score(self, lower: Lowering, block: _Block, m: Dim, row: Dim, slot: Dim) -> None:
        """Turn a row's products into scores, and find its running max. A NaN passes it, and reaches the sum."""
        emit, scores = lower.emit, self.scores.pointer(lower)
        running_max = emit.variable(emit.load(self.maxima.pointer(lower), row), self.wide)

        def visit(n: Dim, mask: Mask) -> None:
            at = slot * _KEYS + n - block.first
            emit.store(scores, at, score := self.problem.score(lower, block.head, m, n, emit.load(scores, at), mask))
            emit.assign(running_max, emit("where", emit("lt", old := emit.read(running_max), score), score, old))

        first = block.first // self.wide
        Sweep(self.n, self.wide).each(emit, visit, first, first + sym.ceildiv(block.count, self.wide))
        emit.store(self.new_maxima.pointer(lower), slot, emit.combine("max", emit.read(running_max)))

    def _weigh(self, lower: Lowering, block: _Block, row: Dim, slot: Dim) -> None:
        """Turn a row's scores into weights, and bring what the earlier blocks left to the new running max's scale."""
        emit, lanes = lower.emit, self.lanes
        scores, maxima, weights, weighted = (
            x.pointer(lower) for x in (self.scores, self.maxima, self.weights, self.weighted)
        )
        running_max = emit.load(self.new_maxima.pointer(lower), slot)
        shift = emit("where", emit("eq", running_max, -math.inf), 0, running_max)
        with emit.when(emit.below(0, block.follows)):
            scale = exp_of_nonpositive(emit, emit("sub", emit.load(maxima, row), shift))
            emit.store(weights, row, emit("mul", emit.load(weights, row), scale))
            with emit.loop(self.o_stride // lanes) as step:
                at = row * self.o_stride + step * lanes + lane(lanes)
                emit.store(weighted, at, emit("mul", emit.load(weighted, at), scale))
        emit.store(maxima, row, running_max)
        total = emit.variable(emit.value(0, self.dtype), self.wide)
        with emit.loop(sym.ceildiv(block.count, self.wide)) as step:
            at = slot * _KEYS + step * self.wide + lane(self.wide)
            emit.store(scores, at, weight := exp_of_nonpositive(emit, emit("sub", emit.load(scores, at), shift)))
            emit.assign(total, emit("add", emit.read(total), weight))
        emit.store(weights, row, emit("add", emit.load(weights, row), emit.combine("add", emit.read(total))))


class _Tiled(_Flash):
    """Copies each block's keys and values into panels, and multiplies with the micro-kernel."""

    def __init__(self, group: Group, machine: Machine) -> None:
        super().__init__(group, machine, _BAND * HEIGHT)
        self.micro = MicroKernel(self.panel, tuple(range(HEIGHT, 0, -1)))
        self.k_copier = PanelCopier(self.problem.k, self.panel)
        self.v_copier = PanelCopier.of_transposed(self.problem.v, self.panel)
        self.keys = self.space.reserve(self.dtype, _KEYS * self.q_stride)
        self.values = self.space.reserve(self.dtype, _KEYS * self.o_stride)

    def schedule(self) -> Schedule:
        tiles = sym.ceildiv(self.m, HEIGHT)
        enough = sym.minimum(sym.ceildiv(4 * UNITS, sym.maximum(self.heads, 1)), tiles // 4)
        bands = sym.maximum(sym.ceildiv(tiles, _BAND), enough, 1)
        size = sym.maximum(sym.ceildiv(tiles, bands), 1) * HEIGHT
        bands = sym.ceildiv(self.m, size)

        def write(lower: Lowering, task: Dim) -> None:
            count, rows = named(lower.emit, "bands", bands), named(lower.emit, "size", size)
            head, top = (
                named(lower.emit, "head", task // count, self.heads),
                named(lower.emit, "top", task % count * rows),
            )
            self.band(lower, head, top, named(lower.emit, "rows", sym.minimum(self.m - top, rows)))

        time = self.heads * (self.m + 8) * (self.n + 8) * (self.d + self.e + 16) // 40
        prelude = self.k_copier.prelude or self.v_copier.prelude
        return Schedule(
            [Phase(self.heads * bands, time, write)], self.space.size, [self.micro.function()], prelude, cost=1
        )

    def prepare(self, lower: Lowering, block: _Block) -> None:
        emit, width = lower.emit, self.panel.width
        with emit.loop(sym.ceildiv(block.count, width), hint="panel") as p:
            number = block.first // width + p
            at = (block.skipped + p * width) * self.q_stride
            self.k_copier.copy(lower, block.head, number, 0, self.d, self.keys.pointer(lower), at)
        with emit.loop(self.o_stride // width, hint="panel") as p:
            at = (p * _KEYS + block.skipped) * width
            self.v_copier.copy(lower, block.head, p, block.first, block.count, self.values.pointer(lower), at)

    def multiply_keys(self, lower: Lowering, block: _Block, row: Dim, rows: Dim) -> None:
        emit, width = lower.emit, self.panel.width
        a = self.queries.pointer(lower), row * self.q_stride, self.q_stride
        with emit.loop(sym.ceildiv(block.count, width), hint="panel") as p:
            b = emit.address(self.keys.pointer(lower), (block.skipped + p * width) * self.q_stride)
            self.micro.call(emit, rows, self.d, a, b, (self.scores.pointer(lower), p * width, _KEYS))

    def multiply_values(self, lower: Lowering, block: _Block, row: Dim, rows: Dim) -> None:
        emit, width = lower.emit, self.panel.width
        with emit.loop(self.o_stride // width, hint="panel") as p:
            b = emit.address(self.values.pointer(lower), (p * _KEYS + block.skipped) * width)
            c = self.weighted.pointer(lower), row * self.o_stride + p * width, self.o_stride
            self.micro.call(emit, rows, block.count, (self.scores.pointer(lower), 0, _KEYS), b, c, block.follows)


class _Streamed(_Flash):
    """One query a task, as in decoding. It reads the keys and values once, where they lie."""

    def __init__(self, group: Group, machine: Machine) -> None:
        super().__init__(group, machine, 1)

    def schedule(self, valid: Dim) -> Schedule:
        def write(lower: Lowering, task: Dim) -> None:
            self.band(lower, named(lower.emit, "head", task // self.m, self.heads), task % self.m, 1)

        time = self.heads * self.m * (self.n + 8) * (self.d + self.e + 16) // 10
        return Schedule([Phase(self.heads * self.m, time, write)], self.space.size, suffix="_decode", valid=valid)

    def prepare(self, lower: Lowering, block: _Block) -> None:
        pass

    def multiply_keys(self, lower: Lowering, block: _Block, row: Dim, rows: Dim) -> None:
        emit, queries = lower.emit, self.queries.pointer(lower)
        with emit.loop(block.count, hint="key") as n:
            total = emit.variable(emit.value(0, self.dtype), self.lanes)

            def visit(d: Dim, mask: Mask) -> None:
                k = emit.cast(self.problem.k.load(lower, block.head, block.first + n, d, mask), self.dtype)
                emit.assign(total, emit("fma", emit.load(queries, d), k, emit.read(total)))

            self._features(self.d).each(emit, visit)
            emit.store(self.scores.pointer(lower), n, emit.combine("add", emit.read(total)))

    def multiply_values(self, lower: Lowering, block: _Block, row: Dim, rows: Dim) -> None:
        emit, weighted = lower.emit, self.weighted.pointer(lower)

        def visit(es: list[Dim], mask: Mask) -> None:
            totals = [emit.variable(emit.load(weighted, e, emit.below(0, block.follows))) for e in es]
            with emit.loop(block.count, hint="key") as n:
                weight = emit.load(self.scores.pointer(lower), n)
                for e, total in zip(es, totals):
                    v = emit.cast(self.problem.v.load(lower, block.head, block.first + n, e, mask), self.dtype)
                    emit.assign(total, emit("fma", weight, v, emit.read(total)))
            for e, total in zip(es, totals):
                emit.store(weighted, e, emit.read(total))

        self._features(self.e).run(emit, visit)

    def _features(self, count: Dim) -> Sweep:
        return Sweep(
            count, self.lanes, next(n for n in range(8, 0, -1) if n == 1 or sym.divides(n * self.lanes, count))
        )


def attention(group: Group, machine: Machine) -> list[Schedule]:
    few = _FEW_QUERIES - Attention(group).q.rows
    if sym.provably_nonnegative(few):
        return [_Streamed(group, machine).schedule(0)]
    return [
        _Tiled(group, machine).schedule(),
        *([_Streamed(group, machine).schedule(few)] if sym.upper(few) >= 0 else []),
    ]
