"""Attention on AMD's matrix cores."""

from __future__ import annotations

from anyshape.compiler import symbolic as sym
from anyshape.targets.base import Kernel
from anyshape.targets.codegen.group import UNITS
from anyshape.targets.codegen.problems import Attention
from anyshape.targets.gpu.codegen import hooks
from anyshape.targets.gpu.codegen.source import Grid
from anyshape.targets.gpu.kernels.attention.softmax import add_softmax
from anyshape.targets.gpu.kernels.families import Declined, Request, Tier, family
from anyshape.targets.gpu.kernels.gemm.gemm_matrix import CHUNK, SLAB, atom_header

_LARGEST_HEAD = 128  # beyond it, a wave's queries and accumulators no longer fit in its registers
_THREADS = 256


@family("attention", tier=Tier.TUNED)
def attention_matrix(request: Request) -> list[Kernel]:
    problem, card = Attention(request.group), request.card
    dtype, (batch, m, n, d, e) = problem.q.dtype, problem.sizes
    atom = atom_header(request, dtype)
    if card.matrix == "mma":
        raise Declined("needs an atom in which a lane's accumulators all belong to one query")
    if not (isinstance(d, int) and isinstance(e, int) and 0 < min(d, e) <= max(d, e) <= _LARGEST_HEAD):
        raise Declined(f"needs static heads of up to {_LARGEST_HEAD}")
    lanes, slab, waves = CHUNK // dtype.size, SLAB // dtype.size, _THREADS // card.wave
    key_slabs = 2 if max(d, e) <= card.wave and sym.upper(n) > slab else 1  # as registers and 32 KiB of LDS allow
    k_transposed, v_transposed = hooks.lies_along_rows(problem.k), not hooks.lies_along_rows(problem.v)
    source = request.source(f"{card.matrix}", atom, "kernels/attention/attention_matrix")
    source.define(D=d, E=e, WAVES=waves, KEY_SLABS=key_slabs, K_TRANSPOSED=k_transposed, V_TRANSPOSED=v_transposed)
    hooks.add_load(source, "load_q", problem.q, lanes)
    hooks.add_load(source, "load_k", problem.k, lanes, k_transposed)
    hooks.add_load(source, "load_v", problem.v, lanes, not v_transposed)
    hooks.add_score(source, problem, lanes)
    add_softmax(source, problem, lanes)
    blocks = batch * sym.ceildiv(m, 16 * waves)
    cost = 3000 + sym.ceildiv(blocks, UNITS) * n * (d + e) * dtype.size // 24
    return [source.draft("attention_matrix", Grid(blocks, _THREADS), valid=hooks.fit(m, n), cost=cost)]
