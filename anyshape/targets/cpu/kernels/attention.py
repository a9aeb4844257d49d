"""Attention that never builds the whole matrix of scores.

A task is a band of one head's queries. It takes the keys a block at a time, and keeps each query's running maximum,
sum of weights and weighted sum of values. Keys outside the queries' ranges are skipped.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import partial

from anyshape.compiler import symbolic as sym
from anyshape.compiler.symbolic import Dim
from anyshape.ops.views import concrete
from anyshape.targets.codegen.emitter import Mask
from anyshape.targets.codegen.group import UNITS, Group
from anyshape.targets.codegen.ir import Value, lane
from anyshape.targets.codegen.llvm_math import exp_of_nonpositive
from anyshape.targets.codegen.lowering import Lowering
from anyshape.targets.codegen.native import Machine
from anyshape.targets.codegen.problems import Attention, MatrixBatch
from anyshape.targets.cpu.codegen import intrinsics
from anyshape.targets.cpu.codegen.prefetch import fetch_for
from anyshape.targets.cpu.codegen.schedule import Phase, Schedule, Workspace
from anyshape.targets.cpu.codegen.vectors import CACHE_LINE, Sweep, first_lanes, named
from anyshape.targets.cpu.kernels.copies import PanelCopier, copy_row
from anyshape.targets.cpu.kernels.tiles import HEIGHT, MicroKernel, Panel, RowTiles

_KEYS = 256  # in a block
_BAND_FEATURES = 96 << 10  # of a task's queries and results together, which are to stay in the second-level cache
_MOST_TILES = 128  # in a task, however narrow its heads
_ROW_LANES = 8  # of a vector with a number for each of a tile's rows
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
        self.k_panel = Panel.of(self.dtype, self.dtype, self.n, machine, odd=False)  # so that it divides a block
        self.v_panel = Panel.of(self.dtype, self.dtype, self.e, machine)
        self.lanes, self.tallest = self.k_panel.lanes, min(most_rows, HEIGHT)
        self.wide = 2 * self.lanes  # two registers at once hide the latency of a score
        self.q_stride, self.o_stride = sym.round_up(self.d, self.lanes), sym.round_up(self.e, self.v_panel.width)
        self.queries = self.space.reserve(self.dtype, most_rows * self.q_stride)
        self.scores = self.space.reserve(self.dtype, HEIGHT * _KEYS)
        self.weighted = self.space.reserve(self.dtype, most_rows * self.o_stride)
        self.maxima = self.space.reserve(self.dtype, most_rows)
        self.weights = self.space.reserve(self.dtype, most_rows * self.lanes)  # a row's sum, in a part for each lane
        self.new_maxima, self.scales = (self.space.reserve(self.dtype, _ROW_LANES) for _ in range(2))

    @abstractmethod
    def prepare(self, lower: Lowering, block: _Block) -> None: ...

    @abstractmethod
    def multiply_keys(self, lower: Lowering, block: _Block, row: Dim, rows: Dim) -> None:
        """Fill `scores` for a tile of the band's queries."""

    @abstractmethod
    def multiply_values(self, lower: Lowering, block: _Block, row: Dim, rows: Dim) -> None:
        """Add to a tile of `weighted`, or only write it unless the block `follows`."""

    @abstractmethod
    def fetch_ahead(self, lower: Lowering, block: _Block, m: Dim, row: Dim) -> None:
        """Do a query's part in bringing what comes next into the cache. It is that `row` of its band."""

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
            emit.store(weights, row * lanes + lane(lanes), 0)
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
            m = self._query(lower, top + row)
            weight = emit.combine("add", emit.load(weights, row * lanes + lane(lanes)))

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
        first, step = number * _KEYS, math.lcm(self.wide, self.k_panel.width)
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
                self._score(lower, block, m := self._query(lower, top + first + row), first + row, row)
                self.fetch_ahead(lower, block, m, first + row)
            self._follow_max(lower, block, first, height)
            self._weigh(lower, block, first, height)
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

    def _follow_max(self, lower: Lowering, block: _Block, first: Dim, height: Dim) -> None:
        """Bring what the earlier blocks left to the scale of each row's new running max, and leave its shift."""
        emit, lanes, rows = lower.emit, self.lanes, lane(_ROW_LANES)
        maxima, shifts, scales = (x.pointer(lower) for x in (self.maxima, self.new_maxima, self.scales))
        running_max, live = emit.load(shifts, rows), first_lanes(emit, _ROW_LANES, height)
        emit.store(shifts, rows, shift := emit("where", emit("eq", running_max, -math.inf), 0, running_max))
        with emit.when(emit.below(0, block.follows)):
            rise = emit("sub", emit.load(maxima, first + rows, live), shift)
            emit.store(scales, rows, exp_of_nonpositive(emit, rise))
            with emit.loop(height, hint="row") as row:
                for area, stride in ((self.weights, lanes), (self.weighted, self.o_stride)):
                    with emit.loop(stride // lanes) as step:
                        at = area.pointer(lower), (first + row) * stride + step * lanes + lane(lanes)
                        emit.store(*at, emit("mul", emit.load(*at), emit.load(scales, row)))
        emit.store(maxima, first + rows, running_max, live)

    def _weigh(self, lower: Lowering, block: _Block, first: Dim, height: Dim) -> None:
        """Turn scores into weights. All of a tile's rows go together, spare ones too, to hide the latency of exp."""
        emit, lanes, scores, weights = lower.emit, self.lanes, self.scores.pointer(lower), self.weights.pointer(lower)
        shifts = [emit.load(self.new_maxima.pointer(lower), row) for row in range(self.tallest)]
        totals = [emit.variable(emit.value(0, self.dtype), lanes) for _ in shifts]
        with emit.loop(sym.ceildiv(block.count, lanes)) as step:
            places = [row * _KEYS + step * lanes + lane(lanes) for row in range(self.tallest)]
            exponents = [emit("sub", emit.load(scores, at), shift) for at, shift in zip(places, shifts)]
            for at, exponent, total in zip(places, exponents, totals):
                emit.store(scores, at, weight := exp_of_nonpositive(emit, exponent))
                emit.assign(total, emit("add", emit.read(total), weight))
        for row, total in enumerate(totals):
            with emit.when(emit.below(row, height)):
                at = (first + row) * lanes + lane(lanes)
                emit.store(weights, at, emit("add", emit.load(weights, at), emit.read(total)))


class _Tiled(_Flash):
    """Copies each block's keys and values into panels, and multiplies with the micro-kernel."""

    def __init__(self, group: Group, machine: Machine) -> None:
        features = sum(x.dims[-1] for x in group.anchor.inputs[1:3])
        self.most_tiles = min(_BAND_FEATURES // (HEIGHT * concrete(features)), _MOST_TILES)
        super().__init__(group, machine, self.most_tiles * HEIGHT)
        self.k_micro, self.v_micro = (
            MicroKernel(x, tuple(range(HEIGHT, 0, -1)), name=f"multiply{x.width}") for x in (self.k_panel, self.v_panel)
        )
        self.k_copier = PanelCopier(self.problem.k, self.k_panel)
        self.v_copier = PanelCopier.of_transposed(self.problem.v, self.v_panel)
        self.keys = self.space.reserve(self.dtype, _KEYS * self.q_stride)
        self.values = self.space.reserve(self.dtype, _KEYS * self.o_stride)

    def schedule(self) -> Schedule:
        tiles = sym.ceildiv(self.m, HEIGHT)
        enough = sym.minimum(sym.ceildiv(6 * UNITS - 4, sym.maximum(self.heads, 1)), tiles // 4)
        bands = sym.maximum(sym.ceildiv(tiles, self.most_tiles), enough, 1)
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
        prelude = "\n".join([intrinsics.PREFETCH, self.k_copier.prelude or self.v_copier.prelude])
        functions = [x.function() for x in dict.fromkeys((self.k_micro, self.v_micro))]
        return Schedule([Phase(self.heads * bands, time, write)], self.space.size, functions, prelude, cost=1)

    def prepare(self, lower: Lowering, block: _Block) -> None:
        emit, width = lower.emit, self.k_panel.width
        with emit.loop(sym.ceildiv(block.count, width), hint="panel") as p:
            number = block.first // width + p
            at = (block.skipped + p * width) * self.q_stride
            self.k_copier.copy(lower, block.head, number, 0, self.d, self.keys.pointer(lower), at)
        width = self.v_panel.width
        with emit.loop(self.o_stride // width, hint="panel") as p:
            at = (p * _KEYS + block.skipped) * width
            self.v_copier.copy(lower, block.head, p, block.first, block.count, self.values.pointer(lower), at)

    def fetch_ahead(self, lower: Lowering, block: _Block, m: Dim, row: Dim) -> None:
        """A head's rows are short and lie far apart, so the hardware does not guess them."""
        emit, problem, line = lower.emit, self.problem, CACHE_LINE // self.dtype.size
        is_last = named(emit, "is_last", sym.is_nonnegative((block.number + 1) * _KEYS - self.n))
        head = named(emit, "head", sym.minimum(block.head + is_last, self.heads - 1), self.heads)
        key = named(emit, "key", sym.minimum((1 - is_last) * (block.number + 1) * _KEYS + row, self.n - 1), self.n)

        def fetch(x: MatrixBatch, at: Dim) -> None:
            for column in range(0, concrete(x.columns), line):
                fetch_for(lower, partial(x.load, batch=head, row=at, column=column), at)

        fetch(problem.k, key)
        fetch(problem.v, key)
        with emit.when(emit.below(0, is_last)):
            fetch(problem.q, m)
            stand_in = Value(self.dtype)
            finish = partial(problem.finish, batch=block.head, m=m, weighted=stand_in, weight=stand_in, mask=None)
            for e in range(0, concrete(self.e), line):
                fetch_for(lower, partial(finish, e=e), m)

    def multiply_keys(self, lower: Lowering, block: _Block, row: Dim, rows: Dim) -> None:
        emit, width = lower.emit, self.k_panel.width
        a = self.queries.pointer(lower), row * self.q_stride, self.q_stride
        with emit.loop(sym.ceildiv(block.count, width), hint="panel") as p:
            b = emit.address(self.keys.pointer(lower), (block.skipped + p * width) * self.q_stride)
            self.k_micro.call(emit, rows, self.d, a, b, (self.scores.pointer(lower), p * width, _KEYS))

    def multiply_values(self, lower: Lowering, block: _Block, row: Dim, rows: Dim) -> None:
        emit, width = lower.emit, self.v_panel.width
        with emit.loop(self.o_stride // width, hint="panel") as p:
            b = emit.address(self.values.pointer(lower), (p * _KEYS + block.skipped) * width)
            c = self.weighted.pointer(lower), row * self.o_stride + p * width, self.o_stride
            self.v_micro.call(emit, rows, block.count, (self.scores.pointer(lower), 0, _KEYS), b, c, block.follows)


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

    def fetch_ahead(self, lower: Lowering, block: _Block, m: Dim, row: Dim) -> None:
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
