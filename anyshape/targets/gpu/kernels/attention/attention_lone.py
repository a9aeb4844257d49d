"""Attention for one query or a few, on every card. See attention_lone.hpp."""

from __future__ import annotations

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.targets.base import Kernel
from anyshape.targets.codegen.group import UNITS
from anyshape.targets.codegen.problems import Attention
from anyshape.targets.gpu.codegen import costs, hooks
from anyshape.targets.gpu.codegen.source import Grid
from anyshape.targets.gpu.kernels.attention.softmax import add_softmax
from anyshape.targets.gpu.kernels.families import Declined, Request, Tier, family

_THREADS = 256
_VALUE_LANES = 2


@family("attention", tier=Tier.SPECIAL)
def attention_lone(request: Request) -> list[Kernel]:
    problem = Attention(request.group)
    (batch, m, n, d, e), dtype = problem.sizes, problem.q.dtype
    if not (isinstance(d, int) and isinstance(e, int) and dtype.accumulator == DType.f32):
        raise Declined("needs static heads")
    lanes = 16 // dtype.size
    team = 1 << (-(-max(d, e, 1) // lanes) - 1).bit_length()
    if m == n or costs.fewest(m) > 1 or team > 32:  # in self-attention, a lone query has a lone key
        raise Declined("needs a lone query for many keys, with a head of up to 512 bytes")
    source = request.source("lone", "kernels/attention/attention_lone")
    depth = 8 if request.card.deep_unrolling else 4
    slices = max(-(-e // (team * _VALUE_LANES)), 1)
    source.define(THREADS=_THREADS, TEAM=team, DEPTH=depth, SLICES=slices, LANES_D=lanes, LANES_E=_VALUE_LANES)
    hooks.add_load(source, "load_q", problem.q, lanes)
    hooks.add_load(source, "load_k", problem.k, lanes)
    hooks.add_load(source, "load_v", problem.v, _VALUE_LANES)
    hooks.add_score(source, problem, 1)
    add_softmax(source, problem, 1)
    blocks, steps = batch * m * slices, sym.ceildiv(n, _THREADS // team * depth)
    cost = 1050 + 100 * depth * steps + sym.ceildiv(blocks, UNITS) * (550 + 100 * depth * steps)
    return [source.draft("attention_lone", Grid(blocks, _THREADS), valid=hooks.fit(m, n), cost=cost)]
