"""Attention on AMD's matrix cores."""

from __future__ import annotations

from anyshape.compiler import symbolic as sym
from anyshape.targets.base import Cost, Kernel
from anyshape.targets.codegen.group import UNITS
from anyshape.targets.codegen.problems import Attention
from anyshape.targets.gpu.codegen import hooks
from anyshape.targets.gpu.codegen.source import Grid
from anyshape.targets.gpu.kernels.attention.softmax import add_softmax, add_unmasked, reads_for_score
from anyshape.targets.gpu.kernels.families import Declined, Foreign, Request, Tier, family
from anyshape.targets.gpu.kernels.gemm.gemm_matrix import CHUNK, SLAB, atom_header

_LARGEST_HEAD = 128  # beyond it, a wave's queries and accumulators no longer fit in its registers
_THREADS = 256
# Estimates for a start, and for 2 KiB of keys and values: a wave's latency, and the work of 64 queries on one unit.
_RATES = {1: (3000, 60, 85), 2: (3500, 100, 55)}


@family("attention", tier=Tier.TUNED)
def attention_matrix(request: Request) -> list[Kernel]:
    problem, card = Attention(request.group), request.card
    dtype, (_, m, _, d, e) = problem.q.dtype, problem.sizes
    atom = atom_header(request, dtype)
    if card.matrix == "mma":
        raise Foreign("needs an atom in which a lane's accumulators all belong to one query")
    if not (isinstance(d, int) and isinstance(e, int) and 0 < min(d, e) <= max(d, e) <= _LARGEST_HEAD):
        raise Declined(f"needs static heads of up to {_LARGEST_HEAD}")
    roomy = max(d, e) * dtype.size <= 4 * card.wave and sym.upper(m) > 64  # for the accumulators of 32 queries
    return [_variant(request, problem, atom, down, max(d, e)) for down in (1, 2)[: 1 + roomy]]


def _variant(request: Request, problem: Attention, atom: str, down: int, head: int) -> Kernel:
    card, dtype, (batch, m, n, d, e) = request.card, problem.q.dtype, problem.sizes
    lanes, slab, waves = CHUNK // dtype.size, SLAB // dtype.size, _THREADS // card.wave if down == 1 else 4
    has_room = max(head, 32 * down) <= card.wave  # in 32 KiB of LDS, and in the registers for a lane's scores
    key_slabs = 2 if has_room and sym.upper(n) > slab else 1
    k_transposed, v_transposed = hooks.lies_along_rows(problem.k), not hooks.lies_along_rows(problem.v)
    source = request.source(f"{card.matrix}_q{16 * down}", atom, "kernels/attention/attention_matrix")
    source.define(D=d, E=e, WAVES=waves, DOWN=down, KEY_SLABS=key_slabs)
    source.define(K_TRANSPOSED=k_transposed, V_TRANSPOSED=v_transposed, HAS_UNMASKED=not reads_for_score(problem))
    hooks.add_load(source, "load_q", problem.q, lanes)
    hooks.add_load(source, "load_k", problem.k, lanes, k_transposed)
    hooks.add_load(source, "load_v", problem.v, lanes, not v_transposed)
    hooks.add_score(source, problem, lanes)
    if not reads_for_score(problem):
        add_unmasked(source, problem.unmasked)
    add_softmax(source, problem, lanes)
    blocks, sweep = batch * sym.ceildiv(m, 16 * down * waves), sym.ceildiv(n * (d + e) * dtype.size, 2048)
    products = 16 * sym.ceildiv(blocks, UNITS) * sweep * (down * waves // 4)
    cost = Cost((16, 16 * sweep, products), _RATES[down])
    grid = Grid(blocks, waves * card.wave, resident=2)
    return source.draft("attention_matrix", grid, valid=hooks.fit(m, n), cost=cost)
