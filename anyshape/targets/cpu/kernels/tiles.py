"""The register-blocked micro-kernel that every matrix product runs on.

It multiplies a few rows of A by a panel of B. A panel is a few vectors wide, and its rows follow each other in memory.
8-bit integers are taken several along K at a time and summed into 32 bits: two, widened to 16 bits, or four where
the machine multiplies such bytes exactly. `amx.py` has a second micro-kernel for the same panels.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from itertools import product
from typing import ClassVar, TypeAlias

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.shape import Dims
from anyshape.compiler.symbolic import Dim, Symbol
from anyshape.targets.codegen import ir
from anyshape.targets.codegen.emitter import Emitter, Mask, ValueLike
from anyshape.targets.codegen.group import UNITS
from anyshape.targets.codegen.ir import Pointer, Value, lane
from anyshape.targets.codegen.native import Machine
from anyshape.targets.cpu.codegen import intrinsics
from anyshape.targets.cpu.codegen.vectors import CACHE_LINE, Registers, first_lanes, named, provided

HEIGHT = 6  # with two vectors of 16 registers, or four of 32, the sums fill three quarters of them
TILE = 16  # the rows of an AMX register, and its columns of four bytes
_UNROLL = 4
_SPEEDS = {4: 1, 3: 0.96, 2: 0.85}  # of a tile of so many vectors
_SELDOM = 8  # cache lines of B to each prefetch

Strided: TypeAlias = tuple[Pointer, Dim, Dim]  # a buffer, the offset of a tile in it, and the stride of its rows


def vectors_for(columns: Dim, lanes: int, most: int, odd: bool = False) -> int:
    """How many lie across a panel. Only with `odd` may that be three."""
    vectors = most
    while vectors > 1 and sym.upper(columns) <= lanes * vectors // 2:
        vectors //= 2
    if vectors > 2 and isinstance(columns, int):  # a narrower tile is slower, but may leave less padding
        counts = (4, 3, 2) if odd else (4, 2)
        return min(counts, key=lambda count: -(-columns // (count * lanes)) * count / _SPEEDS[count])
    return vectors


@dataclass(frozen=True)
class Panel:
    """The form in which the micro-kernel takes a matrix B of type `source`."""

    source: DType
    a: DType  # the type in which it takes A
    lanes: int
    vectors: int
    tiled: bool = False  # for AMX: a lane holds four bytes along K, and zeros make the rows a multiple of `TILE`

    @staticmethod
    def of(a: DType, b: DType, columns: Dim, machine: Machine, small: bool = False, odd: bool = True) -> Panel:
        """`small` says that B `is_small`. Without `odd`, the width is a power of two."""
        registers = Registers.of(machine)
        lanes = registers.lanes(b.accumulator)
        vectors = vectors_for(columns, lanes, registers.count // 8, odd)
        if b.size > 1 or b.is_float:
            return Panel(b, b.accumulator, lanes, vectors)
        exact = intrinsics.multiplies_bytes(machine) or (small and intrinsics.multiplies_small_bytes(machine))
        return Panel(b, a if a != b and exact else DType.i16, lanes, vectors)

    @property
    def width(self) -> int:
        return self.lanes * self.vectors

    @property
    def pairing(self) -> int:
        """How many neighbours along K share a lane."""
        return self.total.size // (self.source if self.tiled else self.a).size

    @property
    def a_pairing(self) -> int:
        """How many neighbours along K one multiplication takes."""
        return self.total.size // self.a.size

    @property
    def a_lanes(self) -> int:
        """The elements of A that fill a register."""
        return self.lanes * self.a_pairing

    @property
    def total(self) -> DType:
        return self.source.accumulator

    @property
    def cell(self) -> DType:
        """The type of what a lane loads from the panel."""
        return DType[f"u{8 * self.source.size * self.pairing}"] if self.pairing > 1 else self.source

    def factor(self, emit: Emitter, cell: Value, part: int) -> Value:
        """What a multiplication takes of a cell: all its integers, or one of its floats."""
        if self.pairing == 1:
            return emit.cast(cell, self.total)
        if not self.total.is_float:
            return cell
        return emit.bitcast(emit("shl", cell, 16) if part == 0 else emit("and", cell, 0xFFFF0000), self.total)  # bf16

    def rows(self, depth: Dim) -> Dim:
        """How many hold so much of K."""
        return sym.round_up(sym.ceildiv(depth, self.pairing), TILE if self.tiled else 1)

    def packed_dims(self, columns: Dim, depth: Dim) -> Dims:
        """The dims of a whole matrix in panels."""
        return sym.ceildiv(columns, self.width), self.rows(depth), self.width, self.pairing

    @property
    def lines(self) -> int:
        """The cache lines in one row."""
        return max(self.width * self.cell.size // CACHE_LINE, 1)

    def pace(self, calls: Dim) -> Dim:
        """The bytes between two prefetches, if so many calls of the micro-kernel are to fetch a panel between them."""
        return sym.ceildiv(self.width * self.cell.size // self.lines, calls)

    def visit_tile(
        self, emit: Emitter, rows: Dim, columns: Dim, number: Dim, visit: Callable[[Dim, Dim, Mask], None]
    ) -> None:
        """Visit each row, and each vector of columns within it, of one panel of a matrix with so many columns."""
        lanes, wide = self.lanes, self.lanes * min(self.vectors, 2)  # two registers at once hide a formula's latency
        whole = number + 1 if sym.divides(self.width, columns) else columns // self.width
        for _ in provided(emit, number, whole):
            with emit.loop(rows, hint="row") as row:
                for start in range(0, self.width, wide):
                    visit(row, start + lane(min(wide, self.width - start)), None)
        for _ in provided(emit, whole, number + 1):
            rest = named(emit, "rest", columns % self.width)
            with emit.loop(rows, hint="row") as row, emit.loop(sym.ceildiv(rest, lanes)) as v:
                mask = None if sym.divides(lanes, columns) else first_lanes(emit, lanes, rest - v * lanes)
                visit(row, v * lanes + lane(lanes), mask)


@dataclass(frozen=True)
class RowTiles:
    """Rows cut into tiles of nearly equal height, so that none is too low to keep the multipliers busy."""

    rows: Dim
    count: Dim

    @staticmethod
    def of(rows: Dim, band: int | None = None) -> RowTiles:
        """With `band`, the tiles also share out evenly among the fewest bands of at most so many."""
        count = sym.ceildiv(rows, HEIGHT)
        bands = sym.maximum(sym.ceildiv(count, band), 1) if band else 1
        return RowTiles(rows, sym.ceildiv(count, bands) * bands)

    def named(self, emit: Emitter) -> RowTiles:
        return replace(self, rows=named(emit, "rows", self.rows), count=named(emit, "tiles", self.count))

    def start(self, tile: Dim) -> Dim:
        return tile * self.rows // sym.maximum(self.count, 1)

    def span(self, emit: Emitter, tile: Dim) -> tuple[Dim, Dim]:
        """A tile's first row and height."""
        first = named(emit, "row", self.start(tile))
        return first, named(emit, "height", self.start(tile + 1) - first)

    @property
    def heights(self) -> tuple[int, ...]:
        if isinstance(self.rows, int) and isinstance(self.count, int) and self.count:
            least, taller = divmod(self.rows, self.count)
            return (least + 1, least) if taller else (least,)
        return tuple(range(HEIGHT, 0, -1))


def bands_to_occupy(most: Dim, panels: Dim) -> Dim:
    """How many bands give every thread a few tasks, where the panels alone are too few. Each reads all of B."""
    return sym.minimum(most, sym.ceildiv(3 * (UNITS - 1), sym.maximum(panels, 1)))


@dataclass(frozen=True)
class Blocking:
    """The sizes in which a micro-kernel does best to get its work from `Gemm`."""

    height: int  # of a tile, in rows
    steps: int  # rows of a panel that it takes at once
    depth: int  # bytes of each row of A in a block
    band: int  # tiles, at most
    band_bytes: int  # of a band's block of A, at most
    lowest_band: int  # tiles, below which bands are not cut to make more tasks
    copying_tasks: int  # for a thread, where each has to copy A anew
    speed: int  # over that of vectors, roughly


@dataclass(frozen=True)
class MicroKernel:
    """`c[rows, width] (+)= a[rows, depth] @ b[depth, width]`, for any number of rows among `heights`.

    It can also fetch the next panel into the cache, each of the calls that share a panel doing its part.
    """

    panel: Panel
    heights: tuple[int, ...]
    lda: int | None = None  # the stride of A's rows, if every call has the same
    multiple: int = 1  # of which every depth is one
    prefetches: bool = False
    name: str = "multiply"

    blocking: ClassVar = Blocking(
        height=HEIGHT, steps=1, depth=1536, band=24, band_bytes=256 << 10, lowest_band=8, copying_tasks=4, speed=1
    )
    reads_in_place: ClassVar[bool] = True  # an A whose rows are dense
    suffix: ClassVar[str] = ""

    @classmethod
    def row_tiles(cls, rows: Dim) -> RowTiles:
        return RowTiles.of(rows, cls.blocking.band)

    def ready(self, emit: Emitter) -> AbstractContextManager[None]:
        """Encloses a task's calls."""
        return nullcontext()

    def call(
        self, emit: Emitter, rows: Dim, depth: Dim, a: Strided, b: ValueLike, c: Strided, resume: Dim = 0, *fetch: Dim
    ) -> None:
        """`b` is an address, and `fetch` comes from `Packed.fetch`. With `resume` 0, `c` is not read."""
        a_start, c_start = emit.address(*a[:2]), emit.address(*c[:2])
        emit.do(
            self.name, rows, sym.ceildiv(depth, self.panel.pairing), a_start, a[2], b, c_start, c[2], resume, *fetch
        )

    def prelude(self, machine: Machine) -> str:
        """What it calls, apart from `intrinsics.PREFETCH`."""
        panel = self.panel
        return intrinsics.add_products(machine, panel.lanes, panel.a, panel.source) if panel.a_pairing > 1 else ""

    def function(self) -> ir.Function:
        emit, panel = Emitter(), self.panel
        rows, depth, ldc, resume, ahead, pace = map(Symbol, ("rows", "depth", "ldc", "resume", "ahead", "pace"))
        lda, starts = Symbol("lda", -math.inf), [Value(DType.i64, hint=name) for name in "abc"]
        a, b, c = (emit.locate(x, dtype) for x, dtype in zip(starts, (panel.total, panel.cell, panel.total)))
        stride, parts = (lda if self.lda is None else self.lda) // panel.a_pairing, panel.pairing // panel.a_pairing

        def tile(height: int) -> None:
            places = [(r, v * panel.lanes + lane(panel.lanes)) for r in range(height) for v in range(panel.vectors)]
            sums = [emit.variable(emit.value(0, panel.total), panel.lanes) for _ in places]
            with emit.when(emit("lt", 0, resume)):
                for total, (r, n) in zip(sums, places):
                    emit.assign(total, emit.load(c, r * ldc + n))

            def steps(ks: list[Dim], every: int) -> None:
                values = [emit.read(total) for total in sums]
                for line in range(0, len(ks) * panel.lines * self.prefetches, every):
                    emit.do("prefetch", ahead + (ks[0] * panel.lines + line) * pace)
                for k in ks:
                    cells = [emit.load(b, k * panel.width + n) for _, n in places[: panel.vectors]]
                    for part, r in product(range(parts), range(height)):
                        x = emit.load(a, r * stride + k * parts + part)
                        for at, cell in enumerate(cells, r * panel.vectors):
                            values[at] = self._multiply(emit, x, panel.factor(emit, cell, part), values[at])
                for total, value in zip(sums, values):
                    emit.assign(total, value)

            common = height >= HEIGHT - 1 or len(self.heights) <= 2
            unroll = _UNROLL if common and panel.total.is_float else 1  # LLVM would regroup integer sums, and spill
            iterations = depth // unroll if unroll > 1 else 0
            if self.prefetches:  # fetching seldom keeps the front end free, and is enough if many calls share a panel
                iterations = named(emit, "iterations", iterations * sym.is_nonnegative(CACHE_LINE - _SELDOM * pace))
            if unroll > 1:
                with emit.loop(iterations, hint="k") as k:
                    steps([k * unroll + u for u in range(unroll)], _SELDOM)
            if unroll == 1 or self.prefetches or self.multiple % (unroll * panel.pairing):
                with emit.loop(depth, iterations * unroll, hint="k") as k:
                    steps([k], 1)
            for total, (r, n) in zip(sums, places):
                emit.store(c, r * ldc + n, emit.read(total))

        for height in self.heights:
            with emit.when(emit("eq", rows, height) if height != self.heights[-1] else None):
                tile(height)
                emit.leave()
        fetch = [ahead, pace] * self.prefetches
        return emit.function(self.name, [rows, depth, starts[0], lda, *starts[1:], ldc, resume, *fetch])

    def _multiply(self, emit: Emitter, x: Value, y: Value, total: Value) -> Value:
        if self.panel.a_pairing == 1:
            return emit("fma", x, y, total)
        return intrinsics.added_products(emit, total, x, y)
