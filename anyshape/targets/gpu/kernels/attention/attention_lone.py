"""Attention for one query or a few, on every card. See attention_lone.hpp."""

from __future__ import annotations

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.symbolic import Symbol
from anyshape.targets.codegen import ir
from anyshape.targets.codegen.emitter import Emitter
from anyshape.targets.codegen.group import UNITS
from anyshape.targets.codegen.lowering import Lowering
from anyshape.targets.codegen.problems import Attention
from anyshape.targets.gpu.cards import Card
from anyshape.targets.gpu.codegen import costs, hooks
from anyshape.targets.gpu.codegen.hoisting import fetch_hook
from anyshape.targets.gpu.codegen.source import INT_MAX, Draft, Grid, Source

_THREADS = 256
_VALUE_LANES = 2


def _add_score_hooks(source: Source, problem: Attention) -> None:
    emit, product = Emitter(), ir.Value(DType.f32, 1, "product")
    batch = Symbol("batch'", 0, INT_MAX, extent=problem.q.batch)
    row, key = Symbol("row'", 0, INT_MAX), Symbol("column'", 0, INT_MAX)
    emit.leave(result := problem.score(Lowering(emit, problem.group), batch, row, key, product))
    body, _ = fetch_hook(source, emit.body, "pair", [batch, row, key], {product})
    source.hook(ir.Function("score", [batch, row, key, product], body, result), "const PerPair& pair")
    emit = Emitter()  # the printer chooses between the exact and the fast exponential
    emit.leave(result := emit("exp", product))
    source.hook(emit.function("exp", [product], result))


def variants(name: str, problem: Attention, card: Card) -> list[Draft]:
    """Self-attention gets none, since its only lone query has a lone key."""
    (batch, m, n, d, e), dtype = problem.sizes, problem.q.dtype
    if not (isinstance(d, int) and isinstance(e, int) and dtype.accumulator == DType.f32):
        return []
    lanes = 16 // dtype.size
    team = 1 << (-(-max(d, e, 1) // lanes) - 1).bit_length()
    if m == n or costs.fewest(m) > 1 or team > 32:
        return []
    source = Source(f"{name}_lone", problem.group, card, ["kernels/attention/attention_lone"])
    depth = 8 if card.is_nvidia else 4
    slices = max(-(-e // (team * _VALUE_LANES)), 1)
    source.define(T=dtype, THREADS=_THREADS, TEAM=team, DEPTH=depth, SLICES=slices)
    source.define(LANES_D=lanes, LANES_E=_VALUE_LANES)
    source.sizes(m=m, n=n)
    source.hook(hooks.load("load_q", problem.q, lanes))
    source.hook(hooks.load("load_k", problem.k, lanes))
    source.hook(hooks.load("load_v", problem.v, _VALUE_LANES))
    _add_score_hooks(source, problem)
    source.hook(hooks.finish_attention(problem, 1))
    blocks, iterations = batch * m * slices, sym.ceildiv(n, _THREADS // team * depth)
    cost = 900 + 300 * iterations + sym.ceildiv(blocks, UNITS) * (200 + 75 * depth * iterations)
    return [source.draft("attention_lone", Grid(blocks, _THREADS), valid=hooks.fit(m, n), cost=cost)]
