"""Attention without matrix cores, on every card. See attention_fma.hpp."""

from __future__ import annotations

from dataclasses import dataclass

from anyshape.compiler import symbolic as sym
from anyshape.compiler.symbolic import Dim
from anyshape.targets.base import Kernel
from anyshape.targets.codegen.group import UNITS
from anyshape.targets.codegen.problems import Attention
from anyshape.targets.gpu.codegen import hooks
from anyshape.targets.gpu.codegen.source import Grid
from anyshape.targets.gpu.kernels.attention.softmax import add_softmax
from anyshape.targets.gpu.kernels.families import Request, Tier, family

_STATIC_SHARED = 48 << 10  # bytes that a kernel may declare, on every card
_MOST_ACCUMULATORS = 48  # of a thread


@dataclass(frozen=True)
class _Tile:
    """The fields are explained in attention_fma.hpp."""

    teams: int
    members: int
    rows: int
    keys: int
    rate: int  # picoseconds of a unit for each number of K and V that a block sweeps, as measured on an H200

    @property
    def queries(self) -> int:
        return self.teams * self.rows

    def fits(self, d: int, e: int) -> bool:
        q, weights, operand = (-(-size // 4) | 1 for size in (d, self.keys, max(d, e)))
        shared = 16 * (self.queries * (q + weights) + self.keys * operand)
        return shared <= _STATIC_SHARED and self.rows * e <= _MOST_ACCUMULATORS * self.members

    def cost(self, blocks: Dim, sweep: Dim) -> Dim:
        """The first of a unit's blocks takes a quarter longer, as no other hides its latency."""
        return 3000 + (4 * sym.ceildiv(blocks, UNITS) + 1) * sweep * self.rate // 4000


# Of each list, the first that fits is offered. A low tile spreads few queries over the card.
_LOW = [_Tile(16, 16, 1, keys, 235) for keys in (64, 32, 16)]
_TALL = [_Tile(16, 8, 4, 32, 520), _Tile(8, 16, 4, 32, 290), _Tile(8, 16, 3, 16, 275)]


@family("attention", tier=Tier.PORTABLE, slow="no matrix cores")
def attention_fma(request: Request) -> list[Kernel]:
    problem, drafts = Attention(request.group), []
    batch, m, n, d, e = problem.sizes
    assert isinstance(d, int) and isinstance(e, int)
    for tiles in (_LOW, _TALL) if sym.upper(m) > _LOW[0].queries else (_LOW,):
        tile = next(x for x in tiles if x.fits(d, e))
        source = request.source(f"fma{tile.queries}", "kernels/attention/attention_fma")
        source.define(D=d, E=e, TEAMS=tile.teams, MEMBERS=tile.members, ROWS=tile.rows, KEYS=tile.keys)
        for hook, operand in (("load_q", problem.q), ("load_k", problem.k), ("load_v", problem.v)):
            hooks.add_load(source, hook, operand, 4)
        hooks.add_score(source, problem, 1)
        add_softmax(source, problem, 4)
        blocks = batch * sym.ceildiv(m, tile.queries)
        grid, cost = Grid(blocks, tile.teams * tile.members), tile.cost(blocks, n * (d + e))
        drafts.append(source.draft("attention_fma", grid, valid=hooks.fit(m, n), cost=cost))
    return drafts
