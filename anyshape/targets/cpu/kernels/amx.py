"""The micro-kernel for Intel's AMX, which multiplies bf16 and bytes in tile registers of 16 rows by 64 bytes.

Four registers are accumulators, two hold A and two hold B. All have their full size, so there is one configuration and
the edges are padding: B has zeros past K, and so has an A of floats. What lies past M or N reaches only sums that
nobody reads. Tiles are loaded only from packed weights and the workspace, which have room for whole ones.

A row of a B tile is 16 columns, each with four bytes along K. That is a panel's own layout, so the vector micro-kernel
reads the same packed weights where the rows are too few for tiles.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import product

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.symbolic import Dim, Symbol
from anyshape.targets.codegen import ir
from anyshape.targets.codegen.emitter import Emitter
from anyshape.targets.codegen.native import AMX, Machine
from anyshape.targets.cpu.codegen import intrinsics
from anyshape.targets.cpu.codegen.vectors import CACHE_LINE, Registers
from anyshape.targets.cpu.kernels.tiles import TILE, Blocking, MicroKernel, Panel, RowTiles, vectors_for

FEW_ROWS = 3  # for so many, vectors multiply the weights as fast as the second-level cache gives them

_ROW_BYTES = 64
_WIDEST = 4  # tiles across a panel, as there are vectors across one with AVX-512
_SUMS, _A, _B = ((0, 1), (2, 3)), (4, 5), (6, 7)  # the tile registers
_PRODUCTS = {
    (DType.bf16, DType.bf16): "tdpbf16ps",
    (DType.i8, DType.i8): "tdpbssd",
    (DType.i8, DType.u8): "tdpbsud",
    (DType.u8, DType.i8): "tdpbusd",
    (DType.u8, DType.u8): "tdpbuud",
}

_CONFIGURATION = struct.pack("<B15x8H16x8B8x", 1, *[_ROW_BYTES] * 8, *[TILE] * 8)  # palette 1, and each tile's shape
_CONFIGURE = f"""@tiles = private constant [64 x i8] [{", ".join(f"i8 {x}" for x in _CONFIGURATION)}], align 64
define internal void @configure_tiles() alwaysinline {{
  call void @llvm.x86.ldtilecfg(ptr @tiles)
  ret void
}}"""


def suits(a: DType, b: DType, depth: Dim) -> bool:
    """Whether AMX has the product, and K can fill half a tile."""
    return (a, b) in _PRODUCTS and sym.upper(depth) * a.size >= _ROW_BYTES // 2


def tiled_panel(a: DType, b: DType, columns: Dim, depth: Dim, machine: Machine) -> Panel | None:
    """The form in which AMX takes B, if it is to."""
    if not (machine.features >= AMX and suits(a, b, depth)):
        return None
    lanes = Registers.of(machine).lanes()
    return Panel(b, a, lanes, vectors_for(columns, TILE, _WIDEST) * TILE // lanes, tiled=True)


def for_vectors(panel: Panel, machine: Machine) -> Panel | None:
    """The same panel as the vector micro-kernel takes it, if that has the instructions."""
    if panel.total.is_float:
        return replace(panel, a=panel.total)
    return panel if panel.a != panel.source and intrinsics.multiplies_bytes(machine) else None


class _FullTiles(RowTiles):
    """A register takes as long for one row as for 16, so only the last tile is low."""

    def start(self, tile: Dim) -> Dim:
        return sym.minimum(tile * AmxKernel.blocking.height, self.rows)


def _do(emit: Emitter, name: str, *tiles: int) -> None:
    emit.do(f"llvm.x86.{name}", *(emit.value(tile, DType.i8) for tile in tiles))


def _move(emit: Emitter, name: str, tile: int, address: Dim, stride: Dim) -> None:
    """Load or store a tile register. The stride of its rows is in bytes."""
    emit.do(f"llvm.x86.{name}64", emit.value(tile, DType.i8), emit.locate(address, DType.u8), stride)


@dataclass(frozen=True)
class AmxKernel(MicroKernel):
    """It reads whole tiles of A and B, and writes whole ones of C, whatever the rows and the depth."""

    # A band of A and two panels of B fit the 2 MiB of second-level cache that these cores have.
    blocking = Blocking(
        height=2 * TILE, steps=TILE, depth=6144, band=8, band_bytes=800 << 10, lowest_band=4, copying_tasks=2, speed=4
    )
    reads_in_place = False  # a row that straddles two cache lines takes twice as long to load
    suffix = "_amx"

    @classmethod
    def row_tiles(cls, rows: Dim) -> RowTiles:
        return _FullTiles(rows, sym.ceildiv(rows, cls.blocking.height))

    def prelude(self, machine: Machine) -> str:
        return _CONFIGURE

    @contextmanager
    def ready(self, emit: Emitter) -> Iterator[None]:
        """Other libraries configure a thread's tiles too. Released ones cost a context switch nothing."""
        emit.do("configure_tiles")
        yield
        _do(emit, "tilerelease")

    def function(self) -> ir.Function:
        emit, panel = Emitter(), self.panel
        parameters = list(map(Symbol, ("rows", "depth", "a", "lda", "b", "c", "ldc", "resume", "ahead", "pace")))
        rows, depth, a, lda, b, c, ldc, resume, ahead, pace = parameters
        a_stride, b_stride, c_stride = lda * panel.a.size, panel.width * panel.cell.size, ldc * panel.total.size
        steps, across = sym.ceildiv(depth, TILE), min(panel.width // TILE, len(_B))
        multiply = _PRODUCTS[panel.a, panel.source]

        def block(down: int, strip: Dim) -> None:
            """Multiply `down` tiles of A by one strip of the panel, which is `across` tiles wide."""
            places, left = [(i, j) for j, i in product(range(across), range(down))], strip * across * _ROW_BYTES
            sums = {_SUMS[i][j]: c + i * TILE * c_stride + left + j * _ROW_BYTES for i, j in places}
            with emit.when(emit("lt", 0, resume)):
                for tile, address in sums.items():
                    _move(emit, "tileloadd", tile, address, c_stride)
            with emit.otherwise():
                for tile in sums:
                    _do(emit, "tilezero", tile)
            with emit.loop(steps, hint="k") as k:
                for i, j in places:  # each load comes just before its first use, and overlaps the product before it
                    if i == 0:  # with the hint not to keep it, since the next strip reads A again
                        _move(emit, "tileloaddt1", _B[j], b + k * TILE * b_stride + left + j * _ROW_BYTES, b_stride)
                    if j == 0:
                        _move(emit, "tileloadd", _A[i], a + i * TILE * a_stride + k * _ROW_BYTES, a_stride)
                    _do(emit, multiply, _SUMS[i][j], _A[i], _B[j])
                if self.prefetches:
                    size = across * TILE * pace
                    with emit.loop(size, step=CACHE_LINE, hint="line") as at:
                        emit.do("prefetch", ahead + (strip * steps + k) * size + at)
            for tile, address in sums.items():
                _move(emit, "tilestored", tile, address, c_stride)

        with emit.loop(panel.width // (across * TILE), hint="strip") as strip:
            with emit.when(emit("lt", TILE, rows)):
                block(2, strip)
            with emit.otherwise():
                block(1, strip)
        return emit.function("multiply", parameters if self.prefetches else parameters[:-2])
