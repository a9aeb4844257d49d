"""The launches of the merge sort in sort.hpp, on which top-k and the scatters that combine are built."""

from __future__ import annotations

from dataclasses import dataclass

from anyshape.compiler import symbolic as sym
from anyshape.compiler.symbolic import Dim
from anyshape.targets.codegen.group import UNITS
from anyshape.targets.gpu.codegen import hooks
from anyshape.targets.gpu.codegen.source import PHASE, Grid

THREADS = 256
_TILE_BITS, _MERGES = 10, 10
_TILE = 1 << _TILE_BITS
_LONGEST = _TILE * 4**_MERGES
SORT_PHASES = 1 + _MERGES

# Nanoseconds, on an H100.
_PHASE = 4000
_STAGE = 50  # of the bitonic network, on one tile
_SEARCH = 800  # of one block of a merge


def exceeds(size: Dim, limit: int) -> Dim:
    """1 or 0."""
    return sym.is_nonnegative(size - limit - 1)


def phase_grids(blocks: dict[int, Dim]) -> list[Grid]:
    """A grid for each phase that may have blocks, by its number. One that has none at a run's sizes is not launched."""
    return [Grid(x, THREADS, arguments={PHASE: phase}) for phase, x in blocks.items() if phase == 0 or x != 0]


@dataclass(frozen=True)
class Sort:
    """Of `rows` of `n` keys, each of `key_bytes`, the least `k` are kept."""

    rows: Dim
    n: Dim
    k: Dim
    key_bytes: int

    def _room(self, span: int) -> Dim:
        return sym.minimum(self.n, sym.ceildiv(self.n, span) * sym.minimum(self.k, span))

    @property
    def _runs(self) -> Dim:
        return self.rows * sym.ceildiv(self.n, _TILE)

    @property
    def blocks(self) -> dict[int, Dim]:
        """Of each phase."""
        in_a_tile = _TILE - sym.total((_TILE >> bit + 1) * exceeds(self.n, 1 << bit) for bit in range(_TILE_BITS))
        spans = (_TILE * 4**merge for merge in range(_MERGES))
        merges = (exceeds(self.n, span) * self.rows * sym.ceildiv(self._room(span), THREADS) for span in spans)
        return dict(enumerate([sym.ceildiv(self._runs, in_a_tile), *merges]))

    @property
    def workspace(self) -> Dim:
        return 2 * self.key_bytes * exceeds(self.n, _TILE) * self.rows * self._room(_TILE)

    @property
    def valid(self) -> Dim:
        return sym.minimum(_LONGEST - self.n, hooks.fit(self._runs))

    @property
    def cost(self) -> Dim:
        tiles, *merges = self.blocks.values()
        stages = sym.total((bit + 1) * exceeds(self.n, 1 << bit) for bit in range(_TILE_BITS))
        phases = 1 + sym.total(sym.minimum(blocks, 1) for blocks in merges)
        sorting = _STAGE * sym.maximum(stages, 1) * sym.ceildiv(tiles, UNITS)
        return _PHASE * phases + sorting + _SEARCH * sym.ceildiv(sym.total(merges), UNITS)
