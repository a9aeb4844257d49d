"""The variants of flash attention on mma.sync. See device/attention_mma.hpp."""

from __future__ import annotations

from dataclasses import dataclass

from anyshape.compiler import symbolic as sym
from anyshape.compiler.symbolic import Dim, Symbol
from anyshape.targets.codegen.group import UNITS
from anyshape.targets.codegen.problems import Attention, Operand
from anyshape.targets.gpu import hooks
from anyshape.targets.gpu.cards import Card
from anyshape.targets.gpu.source import INT_MAX, Draft, Grid, Source


@dataclass(frozen=True)
class Block:
    warps_m: int
    warps_n: int
    slabs: int
    keys: int
    resident: int

    def __str__(self) -> str:
        return f"{self.queries}x{self.keys * self.warps_n}"

    @property
    def queries(self) -> int:
        return 16 * self.slabs * self.warps_m

    def shared_bytes(self, d: int, e: int) -> int:
        """For head sizes that are padded to whole 16s."""
        tiles = 2 * (2 * self.keys * self.warps_n * (d + e + 16) + self.queries * (d + 8))
        return max(tiles, 4 * self.warps_n * self.queries * (e + 8))

    def cost(self, batch: Dim, m: Dim, n: Dim, width: int) -> Dim:
        """Nanoseconds: the longer of one block's path and of all blocks' work."""
        blocks, tiles = batch * sym.ceildiv(m, self.queries), sym.ceildiv(n, self.keys * self.warps_n)
        scores = self.queries * self.keys * self.warps_n
        work = round(scores * (width + 64) / 2400 + self.keys * self.warps_n * width / 90)
        path = 250 + round(self.slabs * self.keys * (width + 64) / 30)
        return 1500 + sym.maximum(tiles * path, sym.ceildiv(blocks, UNITS) * (tiles * work + 200))


BLOCKS = [Block(1, 4, 1, 32, 2), Block(1, 8, 1, 32, 1), Block(4, 1, 1, 64, 3), Block(4, 1, 2, 64, 2)]


def _copyable(x: Operand, batch: Symbol) -> bool:
    layout = x.layout
    return bool(
        layout
        and layout.column_stride == 1
        and all(sym.divides(8, size) for size in (x.columns, layout.row_stride, layout.start(batch)))
    )


def variants(name: str, problem: Attention, card: Card) -> list[Draft]:
    batch, m, n, d, e = problem.sizes
    number = Symbol("batch'", 0, INT_MAX, extent=batch)
    if (
        card.matrix not in ("mma", "wgmma")
        or not problem.q.dtype.is_half
        or not (isinstance(d, int) and isinstance(e, int))
    ):
        return []
    if not (_copyable(problem.k, number) and _copyable(problem.v, number)):
        return []
    padded = (d + -d % 16, e + -e % 16)
    drafts: list[Draft] = []
    for block in BLOCKS:
        if block.shared_bytes(*padded) > card.shared or (block.slabs > 1 and sum(padded) > 128):
            continue
        if drafts and sym.upper(m) <= block.queries // 2 and block.warps_n == 1:
            continue
        source = Source(f"{name}_{block}", problem.group, card, ["ampere", "attention_mma"])
        source.define(
            T=problem.q.dtype,
            D=d,
            E=e,
            WARPS_M=block.warps_m,
            WARPS_N=block.warps_n,
            SLABS=block.slabs,
            KEYS=block.keys,
        )
        source.sizes(m=m, n=n)
        for word, x in (("key", problem.k), ("value", problem.v)):
            assert x.layout
            printer, pointer = source.printer, problem.group.inputs[x.layout.input]
            start = f"{printer.name(pointer)} + ({printer.dim(x.layout.start(number))})"
            source.member(f"DEVICE const T* {word}s({printer.declaration(number)}) const {{ return {start}; }}")
            source.member(f"DEVICE i64 {word}_stride() const {{ return {printer.dim(x.layout.row_stride)}; }}")
        source.hook(hooks.load("load_q", problem.q, 8))
        source.hook(hooks.score_in_range(problem))
        source.hook(hooks.finish_attention(problem, 8))
        threads, resident = 32 * block.warps_m * block.warps_n, block.resident if sum(padded) <= 128 else 1
        grid = Grid(
            batch * sym.ceildiv(m, block.queries), threads, shared=block.shared_bytes(*padded), resident=resident
        )
        drafts.append(
            source.draft("attention_mma", grid, valid=hooks.fit(m, n), cost=block.cost(batch, m, n, sum(padded)))
        )
    return drafts
