"""The variants of flash attention on NVIDIA's matrix cores. See device/attention_mma.hpp."""

from __future__ import annotations

from dataclasses import dataclass

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.symbolic import Dim, Symbol
from anyshape.targets.codegen import ir
from anyshape.targets.codegen.emitter import Emitter
from anyshape.targets.codegen.group import UNITS
from anyshape.targets.codegen.lowering import Lowering
from anyshape.targets.codegen.problems import Attention, Operand
from anyshape.targets.gpu import hooks
from anyshape.targets.gpu.cards import Card
from anyshape.targets.gpu.hoisting import fetch_hook
from anyshape.targets.gpu.nvidia import instructions
from anyshape.targets.gpu.source import INT_MAX, Draft, Grid, Source

_PARTIAL_BYTES = 48


@dataclass(frozen=True)
class Block:
    """The fields are explained in device/attention_mma.hpp. Warps that are `grouped` multiply by wgmma."""

    warps_m: int
    warps_n: int
    keys: int
    resident: int
    slabs: int = 1
    stages: int = 2
    split: int = 1
    grouped: bool = False

    def __str__(self) -> str:
        marks = "_grouped" * self.grouped + f"_split{self.split}" * (self.split > 1)
        return f"{self.queries}x{self.tile}_w{self.warps_m * self.warps_n}{marks}"

    @property
    def queries(self) -> int:
        return 16 * self.slabs * self.warps_m

    @property
    def tile(self) -> int:
        return self.keys * self.warps_n

    def inbox(self, d: int, e: int, per_key: int) -> int:
        """The bytes of shared memory that come before the inbox, for head sizes that are padded to whole 16s."""
        d_pitch, e_pitch = (size + (0 if self.grouped else 8) for size in (d, e))
        sweep = self.stages * self.tile * (2 * (d_pitch + e_pitch) + per_key) + 2 * self.queries * d_pitch
        return max(sweep, 4 * self.warps_n * self.queries * (e + 8))

    def cost(self, batch: Dim, m: Dim, n: Dim, width: int) -> Dim:
        """Nanoseconds: the longer of one block's path and of all blocks' work."""
        blocks, tiles = batch * sym.ceildiv(m, self.queries) * self.split, sym.ceildiv(n, self.tile * self.split)
        work = round(self.queries * self.tile * (width + 64) / 2400 + self.tile * width / 90)
        path = 250 + round(self.slabs * self.keys * (width + 64) / 30)
        return 1500 + sym.maximum(tiles * path, sym.ceildiv(blocks, UNITS) * (tiles * work + 200))


BLOCKS = [
    Block(1, 4, 32, 2),
    Block(1, 8, 16, 2),
    Block(1, 8, 32, 1),
    Block(1, 4, 32, 2, split=4),
    Block(1, 4, 32, 2, split=8),
    Block(1, 8, 16, 2, split=2),
    Block(2, 2, 64, 2),
    Block(2, 4, 32, 2),
    Block(4, 2, 64, 1),
    Block(4, 1, 64, 3),
    Block(4, 1, 64, 2, slabs=2),
    Block(4, 1, 64, 4, grouped=True),
    Block(4, 1, 128, 3, grouped=True),
    Block(8, 1, 64, 2, stages=3, grouped=True),
    Block(12, 1, 128, 1, stages=3, grouped=True),
]


def _copyable(x: Operand, batch: Symbol) -> bool:
    layout = x.layout
    return bool(
        layout
        and layout.column_stride == 1
        and all(sym.divides(8, size) for size in (x.columns, layout.row_stride, layout.start(batch)))
    )


def _add_score_hooks(source: Source, problem: Attention, batch: Symbol) -> int:
    """Add fetch_key, fetch_pair and score, and return the most bytes that the first fetches."""
    emit, product = Emitter(), ir.Value(DType.f32, 1, "product")
    row, key = Symbol("row'", 0, INT_MAX), Symbol("column'")
    emit.leave(result := problem.score(Lowering(emit, problem.group), batch, row, key, product))
    body, per_key = fetch_hook(source, emit.body, "key", [batch, key], {row, product})
    body, _ = fetch_hook(source, body, "pair", [batch, row, key], {product})
    function = ir.Function("score", [batch, row, key, product], body, result)
    source.hook(function, "const PerKey& key", "const PerPair& pair")
    return per_key


def variants(name: str, problem: Attention, card: Card) -> list[Draft]:
    (batch, m, n, d, e), dtype = problem.sizes, problem.q.dtype
    number = Symbol("batch'", 0, INT_MAX, extent=batch)
    if card.matrix not in ("mma", "wgmma") or not (dtype.is_half and isinstance(d, int) and isinstance(e, int)):
        return []
    if not (_copyable(problem.k, number) and _copyable(problem.v, number)):
        return []
    padded = (d + -d % 16, e + -e % 16)
    drafts: list[Draft] = []
    for block in BLOCKS:
        if (card.matrix != "wgmma" and (block.grouped or block.split > 1)) or (block.grouped and padded[1] > 256):
            continue
        if block.slabs > 1 and sum(padded) > 128:
            continue
        if drafts and sym.upper(m) <= block.queries // 2 and block.warps_n == 1:
            continue
        products = ["swizzle", "attention_group"] if block.grouped else ["attention_warp"]
        source = Source(f"{name}_{block}", problem.group, card, ["ampere", "hopper", *products, "attention_mma"])
        source.define(T=dtype, D=d, E=e, WARPS_M=block.warps_m, WARPS_N=block.warps_n, SLABS=block.slabs)
        source.define(KEYS=block.keys, STAGES=block.stages, SPLIT=block.split)
        source.sizes(m=m, n=n)
        if block.grouped:
            source.member(instructions.from_shared("multiply_keys", dtype, block.keys))
            source.member(instructions.from_registers("multiply_values", dtype, padded[1]))
        for word, x in (("key", problem.k), ("value", problem.v)):
            assert x.layout
            printer, pointer = source.printer, problem.group.inputs[x.layout.input]
            start = f"{printer.name(pointer)} + ({printer.dim(x.layout.start(number))})"
            source.member(f"DEVICE const T* {word}s({printer.declaration(number)}) const {{ return {start}; }}")
            source.member(f"DEVICE i64 {word}_stride() const {{ return {printer.dim(x.layout.row_stride)}; }}")
        source.hook(hooks.load("load_q", problem.q, 8))
        per_key = _add_score_hooks(source, problem, number)
        source.hook(hooks.finish_attention(problem, 8))
        source.define(HAS_PER_KEY=per_key > 0, INBOX=(inbox := block.inbox(*padded, per_key)))
        shared = inbox + (block.queries * -(-e // 8) * _PARTIAL_BYTES + 8) * (block.split > 1)
        if shared > card.shared:
            continue
        grid = Grid(
            batch * sym.ceildiv(m, block.queries) * block.split,
            32 * block.warps_m * block.warps_n,
            shared=shared,
            cluster=block.split,
            resident=block.resident if sum(padded) <= 128 else 1,
        )
        template = f"attention_mma<{'Group' if block.grouped else 'Warp'}Products>"
        drafts.append(source.draft(template, grid, valid=hooks.fit(m, n), cost=block.cost(batch, m, n, sum(padded))))
    return drafts
