"""Attention without matrix cores, on every card. See attention_fma.hpp."""

from __future__ import annotations

from anyshape.compiler import symbolic as sym
from anyshape.targets.base import Kernel
from anyshape.targets.codegen.group import UNITS
from anyshape.targets.codegen.problems import Attention
from anyshape.targets.gpu.codegen import hooks
from anyshape.targets.gpu.codegen.source import Grid
from anyshape.targets.gpu.kernels.attention.softmax import add_softmax
from anyshape.targets.gpu.kernels.families import Request, Tier, family


@family("attention", tier=Tier.PORTABLE, slow="no matrix cores")
def attention_fma(request: Request) -> list[Kernel]:
    problem, source = Attention(request.group), request.source("fma", "kernels/attention/attention_fma")
    batch, m, n, d, e = problem.sizes
    source.define(D=d, E=e)
    for hook, operand in (("load_q", problem.q), ("load_k", problem.k), ("load_v", problem.v)):
        hooks.add_load(source, hook, operand, 4)
    hooks.add_score(source, problem, 1)
    add_softmax(source, problem, 4)
    blocks = batch * sym.ceildiv(m, 16)
    cost = 3000 + sym.ceildiv(blocks, UNITS) * n * (d + e) // 4
    return [source.draft("attention_fma", Grid(blocks, 256), valid=hooks.fit(m, n), cost=cost)]
