"""The variants of warp-specialised flash attention on Hopper. See attention_wgmma.hpp."""

from __future__ import annotations

from dataclasses import dataclass, replace

from anyshape.compiler import symbolic as sym
from anyshape.compiler.shape import Dims
from anyshape.compiler.symbolic import Dim
from anyshape.targets.base import Kernel
from anyshape.targets.codegen.group import UNITS
from anyshape.targets.codegen.problems import Attention, MatrixBatch
from anyshape.targets.gpu.cards import Card
from anyshape.targets.gpu.codegen import costs, hooks
from anyshape.targets.gpu.codegen.source import Grid, Source
from anyshape.targets.gpu.kernels.attention.attention_mma import has_aligned_rows
from anyshape.targets.gpu.kernels.attention.softmax import add_fragment_score, add_softmax, keys_swept, reads_for_score
from anyshape.targets.gpu.kernels.families import Declined, Request, Tier, family
from anyshape.targets.gpu.kernels.gemm.tma_operands import TmaMatrices
from anyshape.targets.gpu.nvidia import instructions
from anyshape.targets.gpu.nvidia.rates import RATES

_MOST_VARIANTS = 2
_MOST_STAGES, _MOST_Q_STAGES, _PLANS = 4, 2, 4
_OTHER_REGISTERS = 32  # of a consumer, beside its scores, weights and accumulators
_RANGE_BYTES, _MBARRIER_BYTES = 16, 8


@dataclass(frozen=True)
class SweepWork:
    """What the choice of a tile depends on."""

    batch: Dim
    m: Dim
    n: Dim
    d: int
    e: int
    ranged: bool
    sloped: bool  # the ranges differ from query to query
    q_by_tma: bool
    window: int | None


@dataclass(frozen=True)
class SweepTile:
    """The fields are explained in attention_wgmma.hpp."""

    groups: int
    keys: int
    ping_pong: bool = True

    def __str__(self) -> str:
        return f"{self.queries}x{self.keys}{'_pingpong' * self.ping_pong}"

    @property
    def queries(self) -> int:
        return 64 * self.groups

    @property
    def rates(self) -> tuple[int, ...]:
        return RATES[f"attention_wgmma/{self}"]

    @property
    def registers(self) -> tuple[int, int]:
        """Of a producer's thread and of a consumer's. Together they fill the register file."""
        return {2: (40, 232), 3: (32, 160)}[self.groups]

    def shared_bytes(self, work: SweepWork, q_stages: int, stages: int) -> int:
        d, e = (128 * -(-size // 64) for size in (work.d, work.e))
        plans = _PLANS * (2 + (self.queries if work.ranged else 1)) * _RANGE_BYTES
        mbarriers = 2 * (_PLANS + q_stages + 2 * stages) * _MBARRIER_BYTES
        return q_stages * self.queries * d + stages * self.keys * (d + e) + plans + mbarriers

    def stages(self, work: SweepWork, card: Card) -> tuple[int, int] | None:
        """Of Q, and of K and V. A second of Q hides its load, which matters more than a third of K and V."""
        choices = [
            (q, kv) for q in range(_MOST_Q_STAGES if work.q_by_tma else 1, 0, -1) for kv in range(_MOST_STAGES, 1, -1)
        ]
        return next((x for x in choices if self.shared_bytes(work, *x) <= card.shared), None)

    def suits(self, work: SweepWork, card: Card) -> bool:
        registers = 3 * self.keys // 4 + work.e // 2 + _OTHER_REGISTERS
        return registers <= self.registers[1] and self.stages(work, card) is not None

    def count(self, work: SweepWork) -> Dim:
        return work.batch * sym.ceildiv(work.m, self.queries)

    def counts(self, work: SweepWork, units: Dim) -> list[Dim]:
        """A start; then the busiest unit's tiles by the heads' width, its thousands of scores, and those by the width.

        A taller tile wastes more along the edge of a mask: half a step for each warpgroup after the first.
        """
        rounds, width = sym.ceildiv(self.count(work), units), work.d + work.e
        swept = keys_swept(work.m, work.n, work.sloped, work.window, self.queries)
        most, steps = (sym.ceildiv(keys, self.keys) for keys in swept)
        halves = sym.maximum(rounds * (2 * steps + work.sloped * (self.groups - 1)), 2 * most)
        scores = halves * (self.queries * self.keys // 128)
        return [16, rounds * width // 8, scores, scores * width // 128]


TILES = [SweepTile(2, 64, ping_pong=False), SweepTile(2, 128), SweepTile(2, 176), SweepTile(3, 128)]


def _tensor_map(source: Source, word: str, x: MatrixBatch, rows: int) -> tuple[Dims, Dim]:
    """The words of an operand's map, and its validity. It adds the hook `<word>_start`."""
    assert x.layout
    operand = TmaMatrices.uneven(x, x.layout.row_stride)
    operand.add_coordinate(source, f"{word}_start")
    valid = sym.minimum(x.rows - 1, x.layout.row_stride - 1, hooks.fit(operand.last_coordinate))
    return operand.tiled(rows).words, valid


def _shortlist(work: SweepWork, tiles: list[SweepTile], card: Card) -> list[SweepTile]:
    cases = {
        replace(work, batch=batch, m=m, n=n): None
        for batch in costs.samples(work.batch, [48, 384])
        for n in costs.samples(work.n, [200, 384, 512, 1500, 4096])
        for m in ([n] if work.m == work.n else costs.samples(work.m, [n]))
    }
    return costs.shortlist(tiles, list(cases), _MOST_VARIANTS, card.units)


@family("attention", tier=Tier.SPECIAL)
def attention_wgmma(request: Request) -> list[Kernel]:
    problem, card = Attention(request.group), request.card
    (batch, m, n, d, e), dtype = problem.sizes, problem.q.dtype
    if not (card.wgmma and dtype.is_half and isinstance(d, int) and isinstance(e, int)):
        raise Declined("needs wgmma, 16-bit floats and static heads")
    if not (has_aligned_rows(problem.k) and has_aligned_rows(problem.v)):
        raise Declined("needs keys and values in rows of whole 16 bytes")
    if reads_for_score(problem):
        raise Declined("reads nothing for a score but its mask")
    if sym.upper(m) <= 64 or sym.upper(n) <= 64:
        raise Declined("needs many queries and keys")
    by_tma, drafts = has_aligned_rows(problem.q), []
    work = SweepWork(batch, m, n, d, e, problem.is_ranged, problem.is_sloped, by_tma, problem.op.window)
    tiles = [tile for tile in TILES if tile.suits(work, card)]
    for tile in tiles if request.options.all_variants else _shortlist(work, tiles, card):
        source, stages = request.source(str(tile), "kernels/attention/attention_wgmma"), tile.stages(work, card)
        assert stages
        source.define(D=d, E=e, GROUPS=tile.groups, KEYS=tile.keys, PING_PONG=tile.ping_pong, Q_BY_TMA=by_tma)
        source.define(Q_STAGES=stages[0], PLANS=_PLANS, STAGES=stages[1], SLOPED=work.sloped)
        source.define(PRODUCER_REGISTERS=tile.registers[0], CONSUMER_REGISTERS=tile.registers[1])
        source.sizes(batches=batch)
        source.member(instructions.from_shared("multiply_keys", dtype, tile.keys))
        source.member(instructions.from_registers("multiply_values", dtype, e))
        maps = {"q": _tensor_map(source, "query", problem.q, tile.queries)} if by_tma else {}
        maps |= {
            word[0]: _tensor_map(source, word, x, tile.keys) for word, x in (("key", problem.k), ("value", problem.v))
        }
        if not by_tma:
            hooks.add_load_in_parts(source, "load_q", "query", problem.q, 8)
        add_fragment_score(source, problem)
        add_softmax(source, problem, 8, may_round=True)
        grid = Grid(
            sym.minimum(tile.count(work), UNITS),
            128 * (tile.groups + 1),
            shared=tile.shared_bytes(work, *stages),
            resident=1,
            maps={name: words for name, (words, _) in maps.items()},
        )
        valid = sym.minimum(hooks.fit(m, n, tile.count(work)), *(valid for _, valid in maps.values()))
        drafts.append(source.draft("attention_wgmma", grid, valid=valid, cost=costs.cost(tile, work, UNITS)))
    return drafts
