"""Products with compressed weights, which lie in panels as plain ones do: a lane's 32-bit word holds a run along K.

| The rows | Schedule |
|---|---|
| may be rounded to 8 bits | each block of codes is multiplied as bytes, and its sum is scaled |
| are few | each code is decoded in a register |
| are many | `Gemm`, to which a `PanelDecoder` gives a block of a panel at a time |

The first two begin with a phase that lays out the rows.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

from anyshape import ops
from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.ir import Instruction
from anyshape.compiler.symbolic import Dim
from anyshape.ops.dequantize import WHOLE_CELLS, along_depth
from anyshape.ops.folding import uniform_value
from anyshape.ops.storage import Integer
from anyshape.ops.views import concrete
from anyshape.targets.codegen import ir
from anyshape.targets.codegen.decoding import decode
from anyshape.targets.codegen.emitter import Emitter, Mask
from anyshape.targets.codegen.group import UNITS
from anyshape.targets.codegen.ir import Pointer, Value, lane
from anyshape.targets.codegen.lowering import Lowering
from anyshape.targets.codegen.native import Machine
from anyshape.targets.codegen.problems import Matmul, matrices
from anyshape.targets.cpu.codegen import intrinsics
from anyshape.targets.cpu.codegen.schedule import Phase, Schedule, Workspace
from anyshape.targets.cpu.codegen.vectors import CACHE_LINE, named, share
from anyshape.targets.cpu.kernels.copies import Packed
from anyshape.targets.cpu.kernels.tiles import HEIGHT, Panel, RowTiles

_BAND = 16  # tiles, whose rows stay in the second-level cache while the panels pass
_TASKS_EACH = 8  # for a thread
_AHEAD = 4096  # bytes between a load of codes and the prefetch beside it
_LARGEST = 127  # of the rows' codes
_ONES = 0x01010101


def panels_for(source: Instruction, machine: Machine) -> tuple[Panel, Panel]:
    """In which the cells of a `Dequantize` are packed, and in which its scales and zero points are."""
    plain, cell = Panel.of(DType.f32, DType.f32, source.dims[0], machine), source.inputs[0].dtype
    return replace(plain, source=cell, a=cell), plain


@dataclass(frozen=True)
class PanelDecoder:
    """Reads packed weights. As the operand of a `Gemm`, it makes panels of floats."""

    op: ops.Dequantize
    cells: Packed
    parameters: tuple[Instruction, ...]
    panel: Panel
    prelude = ""

    @staticmethod
    def of(problem: Matmul, machine: Machine) -> PanelDecoder | None:
        if not (found := along_depth(problem.b.ins)):
            return None
        op, source = found
        (cells, *parameters), (words, plain) = source.inputs, panels_for(source, machine)
        others = (Packed.of(matrices(problem.group, x), plain) for x in parameters if uniform_value(x) is None)
        packed = Packed.of(matrices(problem.group, cells), words)
        return PanelDecoder(op, packed, tuple(parameters), plain) if packed and all(others) else None

    @property
    def per_word(self) -> int:
        return 32 // self.op.type.bits

    def words(self, lower: Lowering, number: Dim) -> Pointer:
        """Of one panel."""
        return lower.emit.locate(self.cells.address(lower, 0, number, 0), DType.i32, writable=False)

    def word(self, emit: Emitter, words: Pointer, row: Dim, vector: int) -> Value:
        """A row of a panel holds `per_word` codes of each column."""
        at, lanes = row * self.panel.width + vector * self.panel.lanes, self.panel.lanes
        if vector * lanes * 4 % CACHE_LINE == 0:
            emit.do("prefetch", emit.address(words, at + _AHEAD // 4))
        return emit.load(words, at + lane(lanes))

    def scale_and_zero(self, lower: Lowering, number: Dim, block: Dim, vector: int) -> tuple[Value, Value]:
        column = number * self.panel.width + vector * self.panel.lanes + lane(self.panel.lanes)
        scale, zero = (lower.value(x, (column, block)) for x in self.parameters)
        return lower.emit.cast(scale, DType.f32), zero

    def copy(self, lower: Lowering, batch: Dim, number: Dim, first: Dim, depth: Dim, to: Pointer) -> None:
        """`first` is a multiple of `WHOLE_CELLS`, and rows may be written up to one."""
        emit, words, count, panel = lower.emit, self.words(lower, number), self.per_word, self.panel
        with emit.loop(sym.ceildiv(depth, count), hint="word") as step:
            row = named(emit, "row", first // count + step)
            for vector in range(panel.vectors):
                word = self.word(emit, words, row, vector)
                scale, zero = self.scale_and_zero(lower, number, row // (self.op.block // count), vector)
                for at in range(count):
                    weight = emit("mul", decode(emit, self.op.type, word, at, zero), scale)
                    emit.store(to, (step * count + at) * panel.width + vector * panel.lanes + lane(panel.lanes), weight)


def in_registers(problem: Matmul, weights: PanelDecoder, machine: Machine) -> list[Schedule]:
    """The variant that never stores a decoded weight, if some sizes call for it."""
    storage = weights.op.type
    exact = intrinsics.multiplies_bytes(machine) or (storage.bits < 8 and intrinsics.multiplies_small_bytes(machine))
    rounds = weights.op.rounds_rows and isinstance(storage, Integer) and not storage.signed and exact
    chosen = (_RoundedRows if rounds else _FloatRows)(problem, weights, machine)
    return [chosen.schedule()] if sym.upper(chosen.valid) >= 0 else []


class _FloatRows:
    dtype, suffix = DType.f32, "_decoding"

    def __init__(self, problem: Matmul, weights: PanelDecoder, machine: Machine) -> None:
        self.problem, self.weights, self.machine, self.panel = problem, weights, machine, weights.panel
        self.batches, self.m, self.n, _ = problem.sizes
        self.block, self.blocks = weights.op.block, weights.op.blocks
        self.depth = concrete(sym.round_up(weights.op.columns, WHOLE_CELLS))
        self.stride = self.blocks * self.block + CACHE_LINE // self.dtype.size  # so that rows do not share cache sets
        self.space = Workspace()
        self.rows = self.space.reserve(self.dtype, self.batches * self.m * self.stride, shared=True)
        self.sums = self.space.reserve(DType.f32, HEIGHT * self.panel.width)

    @property
    def valid(self) -> Dim:
        return 2 * HEIGHT - self.m

    @property
    def prelude(self) -> str:
        return ""

    def schedule(self) -> Schedule:
        rows, tiles = self.batches * self.m, RowTiles.of(self.m, _BAND)
        bands, panels = sym.ceildiv(tiles.count, _BAND), sym.ceildiv(self.n, self.panel.width)
        span = sym.clamp(self.batches * bands * panels // (UNITS * _TASKS_EACH), 1, panels)
        spans = sym.ceildiv(panels, span)

        def lay_out(lower: Lowering, row: Dim) -> None:
            with lower.emit.loop(self.blocks, hint="block") as block:
                self._lay_out(lower, row, block)

        def multiply(lower: Lowering, task: Dim) -> None:
            emit, count = lower.emit, named(lower.emit, "spans", spans)
            band, height = named(emit, "band", task // count), named(emit, "height", tiles.count // bands)
            batch = 0 if self.batches == 1 else named(emit, "batch", band // bands, self.batches)
            with (
                share(emit, panels, named(emit, "span", span), task % count, "panel") as number,
                emit.loop(height, hint="tile") as tile,
            ):
                self._tile(lower, batch, number, tiles, *tiles.named(emit).span(emit, band % bands * height + tile))

        time = (rows + 2 * self.batches) * panels * self.depth * self.panel.vectors * self.dtype.size // 24
        phases = [Phase(rows, rows * self.depth // 2, lay_out), Phase(self.batches * bands * spans, time, multiply)]
        prelude = f"{intrinsics.PREFETCH}\n{self.prelude}"
        return Schedule(phases, self.space.size, prelude=prelude, suffix=self.suffix, valid=self.valid)

    def _load(self, lower: Lowering, row: Dim, k: Dim) -> Value:
        """Of all batches' rows. Past the end of one there are zeros."""
        batch, m = (0, row) if self.batches == 1 else (row // self.m, row % self.m)
        columns = self.weights.op.columns
        mask = None if columns % self.block == 0 else lower.emit.below(k, columns)
        return lower.emit.cast(self.problem.a.load(lower, batch, m, k, mask), DType.f32)

    def _vectors(self, emit: Emitter, block: Dim) -> Iterator[Dim]:
        """Loop over the starts of a block's vectors."""
        with emit.loop(self.block // WHOLE_CELLS, hint="step") as step:
            yield block * self.block + step * WHOLE_CELLS

    def _lay_out(self, lower: Lowering, row: Dim, block: Dim) -> None:
        for start in self._vectors(lower.emit, block):
            k = start + lane(WHOLE_CELLS)
            lower.emit.store(self.rows.pointer(lower), row * self.stride + k, self._load(lower, row, k))

    def _tile(self, lower: Lowering, batch: Dim, number: Dim, tiles: RowTiles, m: Dim, rows: Dim) -> None:
        emit, panel, sums = lower.emit, self.panel, self.sums.pointer(lower)
        with emit.loop(rows * panel.vectors) as step:
            emit.store(sums, step * panel.lanes + lane(panel.lanes), 0)
        first, words = named(emit, "first", batch * self.m + m), self.weights.words(lower, number)
        for height in tiles.heights:
            with emit.when(emit("eq", rows, height)), emit.loop(self.blocks, hint="block") as block:
                for (row, vector), total in self._block(lower, words, number, first, height, block).items():
                    at = row * panel.width + vector * panel.lanes + lane(panel.lanes)
                    scale, _ = self.weights.scale_and_zero(lower, number, block, vector)
                    emit.store(sums, at, emit("fma", total, scale, emit.load(sums, at)))

        def finish(row: Dim, column: Dim, mask: Mask) -> None:
            total = emit.load(sums, row * panel.width + column)
            self.problem.finish(lower, batch, m + row, number * panel.width + column, total, mask)

        panel.visit_tile(emit, rows, self.n, number, finish)

    def _words_of(self, emit: Emitter, block: Dim) -> Iterator[Dim]:
        """Loop over the rows of a panel that hold a block."""
        each, count = self.block // self.weights.per_word, -(-self.weights.op.columns // self.weights.per_word)
        with emit.loop(each if count % each == 0 else sym.minimum(each, count - block * each), hint="word") as step:
            yield block * each + step

    def _accumulators(self, emit: Emitter, dtype: DType, height: int) -> dict[tuple[int, int], ir.Variable]:
        places = product(range(height), range(self.panel.vectors))
        return {place: emit.variable(emit.value(0, dtype), self.panel.lanes) for place in places}

    def _block(
        self, lower: Lowering, words: Pointer, number: Dim, first: Dim, height: int, block: Dim
    ) -> dict[tuple[int, int], Value]:
        """For each row and vector of a tile, one block's sum before it is scaled."""
        emit, weights, rows = lower.emit, self.weights, self.rows.pointer(lower, writable=False)
        totals = self._accumulators(emit, DType.f32, height)
        zeros = [weights.scale_and_zero(lower, number, block, vector)[1] for vector in range(self.panel.vectors)]
        for step in self._words_of(emit, block):
            loaded = [weights.word(emit, words, step, vector) for vector in range(self.panel.vectors)]
            for at in range(weights.per_word) if height == 1 else _rolled(emit, weights.per_word):
                k = step * weights.per_word + at
                columns = [decode(emit, weights.op.type, x, at, z) for x, z in zip(loaded, zeros)]
                for (row, vector), total in totals.items():
                    x = emit.load(rows, (first + row) * self.stride + k)
                    emit.assign(total, emit("fma", x, columns[vector], emit.read(total)))
        return {place: emit.read(total) for place, total in totals.items()}


def _rolled(emit: Emitter, count: int) -> Iterator[Dim]:
    with emit.loop(count, hint="code") as index:
        yield index


class _RoundedRows(_FloatRows):
    """A row's block is bytes, a scale and the negated sum of its numbers, which a zero point multiplies.

    A mask takes a word's codes apart into *planes* of four bytes, and the rows' bytes are laid out to match.
    """

    dtype, suffix = DType.i8, "_rounded"

    def __init__(self, problem: Matmul, weights: PanelDecoder, machine: Machine) -> None:
        super().__init__(problem, weights, machine)
        self.planes = weights.per_word // 4
        self.factors = self.space.reserve(DType.f32, self.batches * self.m * self.blocks * 2, shared=True)

    @property
    def valid(self) -> Dim:
        return 0

    @property
    def prelude(self) -> str:
        return intrinsics.add_products(self.machine, self.panel.lanes, DType.i8, DType.u8)

    def _lay_out(self, lower: Lowering, row: Dim, block: Dim) -> None:
        emit, i, count = lower.emit, lane(WHOLE_CELLS), self.weights.per_word
        largest, total = (emit.variable(emit.value(0, DType.i32), WHOLE_CELLS) for _ in range(2))
        for start in self._vectors(emit, block):  # as integers, so that a NaN is the largest at no cost
            magnitude = emit.bitcast(emit("abs", self._load(lower, row, start + i)), DType.i32)
            emit.assign(largest, emit("max", emit.read(largest), magnitude))
        scale = emit("div", emit.bitcast(emit.combine("max", emit.read(largest)), DType.f32), _LARGEST)
        for start in self._vectors(emit, block):
            x = self._load(lower, row, start + i // count * count + i % 4 * self.planes + i % count // 4)
            code = emit.cast(emit("round", emit("div", x, scale)), DType.i8)
            emit.store(self.rows.pointer(lower), row * self.stride + start + i, code)
            emit.assign(total, emit("sub", emit.read(total), emit.cast(code, DType.i32)))
        negated_sum = emit("mul", emit.cast(emit.combine("add", emit.read(total)), DType.f32), scale)
        for at, x in enumerate((scale, negated_sum)):
            emit.store(self.factors.pointer(lower), (row * self.blocks + block) * 2 + at, x)

    def _block(
        self, lower: Lowering, words: Pointer, number: Dim, first: Dim, height: int, block: Dim
    ) -> dict[tuple[int, int], Value]:
        emit, weights, bits = lower.emit, self.weights, self.weights.op.type.bits
        rows, factors = (
            replace(self.rows, dtype=DType.i32).pointer(lower, writable=False),
            self.factors.pointer(lower, writable=False),
        )
        totals, mask = self._accumulators(emit, DType.i32, height), _ONES * ((1 << bits) - 1)
        for step in self._words_of(emit, block):
            for plane in range(self.planes):
                columns = [weights.word(emit, words, step, vector) for vector in range(self.panel.vectors)]
                columns = [emit("and", emit("shr", x, plane * bits), mask) if bits < 8 else x for x in columns]
                for (row, vector), total in totals.items():
                    x = emit.load(rows, (first + row) * (self.stride // 4) + step * self.planes + plane)
                    emit.assign(total, intrinsics.added_products(emit, emit.read(total), x, columns[vector]))
        sums = {}
        for (row, vector), total in totals.items():
            scale, negated_sum = (emit.load(factors, ((first + row) * self.blocks + block) * 2 + at) for at in (0, 1))
            _, zero = weights.scale_and_zero(lower, number, block, vector)
            offset = emit("mul", emit.cast(zero, DType.f32), negated_sum)
            sums[row, vector] = emit("fma", emit.cast(emit.read(total), DType.f32), scale, offset)
        return sums
