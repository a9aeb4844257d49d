"""The variants of flash attention on NVIDIA's matrix cores. See attention_mma.hpp."""

from __future__ import annotations

from dataclasses import dataclass, replace

from anyshape.compiler import symbolic as sym
from anyshape.compiler.symbolic import Dim, Symbol
from anyshape.targets.base import Kernel
from anyshape.targets.codegen.group import UNITS
from anyshape.targets.codegen.problems import Attention, MatrixBatch
from anyshape.targets.gpu.cards import Card
from anyshape.targets.gpu.codegen import copies, costs, hooks
from anyshape.targets.gpu.codegen.source import INT_MAX, Grid, Source
from anyshape.targets.gpu.kernels.attention.softmax import add_fragment_score, add_softmax, keys_swept, reads_for_score
from anyshape.targets.gpu.kernels.families import Declined, Foreign, Request, Tier, family
from anyshape.targets.gpu.nvidia import instructions
from anyshape.targets.gpu.nvidia.rates import RATES

_PARTIAL_BYTES = 48
_MOST_VARIANTS = 7


@dataclass(frozen=True)
class AttentionWork:
    """What the choice of a block depends on. The head sizes `d` and `e` are padded to whole 16s."""

    batch: Dim
    m: Dim
    n: Dim
    d: int
    e: int
    per_key: int  # the most bytes that the score function reads for a key, and for a query and a key
    per_pair: int
    sloped: bool
    folded: int  # heads, whose queries `m` counts together
    window: int | None


@dataclass(frozen=True)
class Block:
    """The fields are explained in attention_mma.hpp. Warps that are `grouped` multiply by wgmma."""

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

    @property
    def rates(self) -> tuple[int, ...]:
        return RATES[f"attention_mma/{self}"]

    def inbox(self, work: AttentionWork) -> int:
        """The bytes of shared memory that come before the inbox."""
        d, e = (size + (8 if size % 32 and not self.grouped else 0) for size in (work.d, work.e))
        sweep = self.stages * self.tile * (2 * (d + e) + work.per_key) + 2 * self.queries * d
        return max(sweep, 4 * self.warps_n * self.queries * (work.e + 8))

    def shared_bytes(self, work: AttentionWork) -> int:
        return self.inbox(work) + (self.queries * work.e // 8 * _PARTIAL_BYTES + 8) * (self.split > 1)

    def count(self, work: AttentionWork) -> Dim:
        return work.batch * sym.ceildiv(work.m, self.queries) * self.split

    def suits(self, work: AttentionWork, card: Card) -> bool:
        if (self.grouped or self.split > 1) and not card.wgmma:
            return False
        if self.warps_n == 1 and self.keys < 64:  # for a few keys, or for heads whose accumulators crowd out all else
            is_wanted = sym.upper(work.n) <= 2 * self.keys or (work.d + work.e > 128 and self.warps_m > 1)
            return is_wanted and self.shared_bytes(work) <= card.shared
        registers = self.slabs * (work.e // 2 + self.keys // 2 * (1 + bool(work.per_pair)))
        return registers <= (128 if self.warps_n == 1 else 256) and self.shared_bytes(work) <= card.shared

    def counts(self, work: AttentionWork, units: Dim) -> list[Dim]:
        """A start, and one block's tiles; then the busiest unit's blocks, tiles, products and fetched pairs."""
        most, mean = keys_swept(work.m // work.folded, work.n, work.sloped, work.window, self.queries)
        tiles, seen = (sym.ceildiv(keys, self.tile * self.split) for keys in (most, mean))
        width = (work.d + work.e) // 32
        busiest = 16 * sym.ceildiv(self.count(work), units)
        swept = busiest * seen * (2 if width <= 4 else 3) // 2  # a wide head leaves room for fewer blocks
        swept *= 2 if work.d % 32 else 1  # a tile of such heads takes twice as long, as measured at 40 and 80
        swept = sym.maximum(swept, 36 * work.batch * mean // self.tile // units)  # memory is 2.25 times as slow
        return [16, 16 * tiles, busiest * width, swept, swept * width, swept * bool(work.per_pair)]


BLOCKS = [
    Block(1, 4, 32, 2),
    Block(1, 8, 32, 1, stages=3),
    Block(1, 4, 32, 2, split=4),
    Block(1, 4, 32, 2, split=8),
    Block(1, 4, 32, 2, stages=3, split=2),
    Block(2, 4, 32, 2),
    Block(2, 2, 64, 2),
    Block(4, 2, 64, 1),
    Block(1, 1, 16, 16),
    Block(2, 1, 16, 2),
    Block(4, 1, 16, 2),
    Block(4, 1, 32, 2),
    Block(4, 1, 64, 3),
    Block(4, 1, 64, 2, slabs=2),
    Block(4, 1, 64, 4, grouped=True),
    Block(4, 1, 128, 3, grouped=True),
    Block(8, 1, 64, 2, stages=3, grouped=True),
]


def has_aligned_rows(x: MatrixBatch) -> bool:
    """Whether its rows are runs of whole 16 bytes, as cp.async and TMA need."""
    layout, batch = x.layout, Symbol("batch'", 0, INT_MAX, extent=x.batch)
    return bool(
        layout
        and layout.column_stride == 1
        and all(sym.divides(8, size) for size in (x.columns, layout.row_stride, layout.start(batch)))
    )


def shortlist(work: AttentionWork, card: Card) -> list[Block]:
    cases = {
        replace(work, batch=batch, m=work.folded * m, n=n): None
        for batch in costs.samples(work.batch, [heads // work.folded for heads in (12, 48, 384)])
        for n in costs.samples(work.n, [16, 64, 128, 256, 512, 2048])
        for m in ([n] if work.m == work.folded * work.n else costs.samples(work.m // work.folded, [1, n]))
    }
    return costs.shortlist(
        [block for block in BLOCKS if block.suits(work, card)], list(cases), _MOST_VARIANTS, card.units
    )


def _add_hooks(source: Source, problem: Attention) -> AttentionWork:
    """They are the same for every block."""
    count, m, n, d, e = problem.sizes
    assert isinstance(d, int) and isinstance(e, int)
    source.define(D=d, E=e, ALIGNED=(aligned := has_aligned_rows(problem.k) and has_aligned_rows(problem.v)))
    printer, batch = source.printer, Symbol("batch'", 0, INT_MAX, extent=count)
    for word, x in (("key", problem.k), ("value", problem.v)):
        if not (aligned and x.layout):
            copies.add_copy(source, f"copy_{word}", x)
            continue
        start = f"{printer.name(problem.group.inputs[x.layout.input])} + ({printer.dim(x.layout.start(batch))})"
        source.member(f"DEVICE const {x.dtype}* {word}s({printer.declaration(batch)}) const {{ return {start}; }}")
        source.member(f"DEVICE i64 {word}_stride() const {{ return {printer.dim(x.layout.row_stride)}; }}")
    hooks.add_load_in_parts(source, "load_q", "query", problem.q, 8)
    per_key, per_pair = add_fragment_score(source, problem)
    add_softmax(source, problem, 8)
    d, e = d + -d % 16, e + -e % 16
    return AttentionWork(count, m, n, d, e, per_key, per_pair, problem.is_sloped, problem.folded, problem.op.window)


@family("attention", tier=Tier.ASYNCHRONOUS)
def attention_mma(request: Request) -> list[Kernel]:
    problem, card = Attention(request.group).with_heads_folded(), request.card
    (_, m, n, d, e), dtype = problem.sizes, problem.q.dtype
    if card.matrix != "mma":
        raise Foreign("needs mma.sync")
    if not (dtype in card.matrix_types and isinstance(d, int) and isinstance(e, int)):
        raise Declined("needs 16-bit floats and static heads")
    drafts, work = [], _add_hooks(request.source(), problem)
    for block in [x for x in BLOCKS if x.suits(work, card)] if request.options.all_variants else shortlist(work, card):
        products = "warpgroup_products" if block.grouped else "warp_products"
        source = request.source(str(block), f"kernels/attention/{products}", "kernels/attention/attention_mma")
        _add_hooks(source, problem)
        source.define(WARPS_M=block.warps_m, WARPS_N=block.warps_n, SLABS=block.slabs, KEYS=block.keys)
        source.define(STAGES=block.stages, SPLIT=block.split, HAS_PER_KEY=work.per_key > 0, INBOX=block.inbox(work))
        if block.grouped:
            source.member(instructions.from_shared("multiply_keys", dtype, block.keys))
            source.member(instructions.from_registers("multiply_values", dtype, work.e))
        shared, roomy = block.shared_bytes(work), work.d + work.e <= 128
        resident = min(block.resident if roomy else -(-block.resident // 2), card.shared // shared)
        if problem.is_ranged and reads_for_score(problem) and work.per_pair:  # a fourth block would make it spill
            resident = min(resident, 3)
        grid = Grid(block.count(work), 32 * block.warps_m * block.warps_n, 1, shared, block.split, resident)
        template = f"attention_mma<{'Group' if block.grouped else 'Warp'}Products>"
        drafts.append(source.draft(template, grid, valid=hooks.fit(m, n), cost=costs.cost(block, work, UNITS)))
    if not drafts:
        raise Declined(f"has no tile for heads of {max(d, e)}")
    return drafts
