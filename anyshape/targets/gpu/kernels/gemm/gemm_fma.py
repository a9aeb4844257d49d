"""The templates that need no matrix cores, and so run on every card."""

from __future__ import annotations

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.targets.codegen.group import UNITS
from anyshape.targets.codegen.problems import Attention, Matmul
from anyshape.targets.gpu.cards import Card
from anyshape.targets.gpu.codegen import hooks
from anyshape.targets.gpu.codegen.source import Draft, Grid, Source

_LONG = 1 << 15


def gemm(name: str, problem: Matmul, card: Card) -> list[Draft]:
    batch, m, n, k = problem.sizes
    total = problem.a.dtype.accumulator
    large = total == DType.f32 and min(sym.upper(m), sym.upper(n)) > 64
    drafts = []
    for tile in (64, 128) if large else (64,):
        source = Source(f"{name}_fma{tile}", problem.group, card, ["kernels/gemm/gemm_fma"])
        transposed = [hooks.lies_along_rows(x) for x in (problem.a, problem.b)]
        source.define(
            Sum=total,
            A=problem.a.dtype,
            B=problem.b.dtype,
            TILE=tile,
            A_TRANSPOSED=transposed[0],
            B_TRANSPOSED=transposed[1],
        )
        source.sizes(m=m, n=n, k=k)
        source.hook(hooks.load("load_a", problem.a, 4, transposed[0]))
        source.hook(hooks.load("load_b", problem.b, 4, transposed[1]))
        source.hook(hooks.finish_matmul(problem, 4))
        blocks = batch * sym.ceildiv(m, tile) * sym.ceildiv(n, tile)
        cost = 3000 + sym.ceildiv(blocks, UNITS) * k * (30 if tile == 64 else 90)
        drafts.append(source.draft("gemm_fma", Grid(blocks, 256), valid=hooks.fit(m, n, k), cost=cost))
    return drafts


def long_gemm(name: str, problem: Matmul, card: Card) -> list[Draft]:
    """For a K that may be too long for one tile's threads, beside an M and an N that may be small."""
    batch, m, n, k = problem.sizes
    if sym.upper(k) < _LONG or sym.lower(m * n) > 4096 or problem.group.kind == "conv":
        return []
    source = Source(f"{name}_long", problem.group, card, ["kernels/gemm/gemm_long"])
    source.define(Sum=problem.a.dtype.accumulator)
    source.sizes(m=m, n=n, k=k)
    source.hook(hooks.load("load_a", problem.a, 1))
    source.hook(hooks.load("load_b", problem.b, 1))
    source.hook(hooks.finish_matmul(problem, 1))
    scattered = sum(not x.layout or x.layout.column_stride != 1 for x in (problem.a, problem.b))
    cost = 3000 + sym.ceildiv(batch * m * n, UNITS) * (300 + k * (1 + 2 * scattered) // 4)
    return [source.draft("gemm_long", Grid(batch * m * n, 256), valid=hooks.fit(m, n, k), cost=cost)]


def attention(name: str, problem: Attention, card: Card) -> list[Draft]:
    batch, m, n, d, e = problem.sizes
    source = Source(f"{name}_fma", problem.group, card, ["kernels/attention/attention_fma"])
    source.define(D=d, E=e)
    source.sizes(m=m, n=n)
    for hook, operand in (("load_q", problem.q), ("load_k", problem.k), ("load_v", problem.v)):
        source.hook(hooks.load(hook, operand, 4))
    source.hook(hooks.score(problem, 1))
    source.hook(hooks.finish_attention(problem, 4))
    blocks = batch * sym.ceildiv(m, 16)
    cost = 3000 + sym.ceildiv(blocks, UNITS) * n * (d + e) // 4
    return [source.draft("attention_fma", Grid(blocks, 256), valid=hooks.fit(m, n), cost=cost)]
