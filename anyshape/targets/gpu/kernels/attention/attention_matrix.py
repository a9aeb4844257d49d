"""Attention on AMD's matrix cores."""

from __future__ import annotations

from anyshape.compiler import symbolic as sym
from anyshape.targets.base import Options
from anyshape.targets.codegen.group import UNITS
from anyshape.targets.codegen.problems import Attention
from anyshape.targets.gpu.cards import Card
from anyshape.targets.gpu.codegen import hooks
from anyshape.targets.gpu.codegen.source import Draft, Grid, Source
from anyshape.targets.gpu.kernels.gemm.gemm_matrix import CHUNK, SLAB, atom_headers

_LARGEST_HEAD = 128  # beyond it, a wave's queries and sums no longer fit in its registers
_THREADS = 256


def variants(name: str, problem: Attention, card: Card, options: Options) -> list[Draft]:
    dtype, (batch, m, n, d, e) = problem.q.dtype, problem.sizes
    headers = atom_headers(card, dtype, options)
    if card.is_nvidia or not headers or not dtype == problem.k.dtype == problem.v.dtype:
        return []
    if not (isinstance(d, int) and isinstance(e, int) and 0 < min(d, e) <= max(d, e) <= _LARGEST_HEAD):
        return []
    lanes, slab, waves = CHUNK // dtype.size, SLAB // dtype.size, _THREADS // card.wave
    key_slabs = 2 if max(d, e) <= card.wave and sym.upper(n) > slab else 1  # as registers and 32 KiB of LDS allow
    k_transposed, v_transposed = hooks.lies_along_rows(problem.k), not hooks.lies_along_rows(problem.v)
    source = Source(f"{name}_{card.matrix}", problem.group, card, [*headers, "kernels/attention/attention_matrix"])
    source.define(
        T=dtype, D=d, E=e, WAVES=waves, KEY_SLABS=key_slabs, K_TRANSPOSED=k_transposed, V_TRANSPOSED=v_transposed
    )
    source.sizes(m=m, n=n)
    source.hook(hooks.load("load_q", problem.q, lanes))
    source.hook(hooks.load("load_k", problem.k, lanes, k_transposed))
    source.hook(hooks.load("load_v", problem.v, lanes, not v_transposed))
    source.hook(hooks.score(problem, lanes))
    source.hook(hooks.finish_attention(problem, lanes))
    blocks = batch * sym.ceildiv(m, 16 * waves)
    cost = 3000 + sym.ceildiv(blocks, UNITS) * n * (d + e) * dtype.size // 24
    return [source.draft("attention_matrix", Grid(blocks, _THREADS), valid=hooks.fit(m, n), cost=cost)]
