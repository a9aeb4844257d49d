"""GEMM with a K that may be too long for one tile's threads, beside a small M and N. See gemm_long.hpp."""

from __future__ import annotations

from anyshape.compiler import symbolic as sym
from anyshape.targets.base import Kernel
from anyshape.targets.codegen.group import UNITS
from anyshape.targets.codegen.problems import Matmul
from anyshape.targets.gpu.codegen import hooks
from anyshape.targets.gpu.codegen.source import Grid
from anyshape.targets.gpu.kernels.families import Declined, Request, Tier, family

_LONG = 1 << 15


@family("dot", tier=Tier.SPECIAL)
def gemm_long(request: Request) -> list[Kernel]:
    problem = Matmul.of(request.group)
    batch, m, n, k = problem.sizes
    if sym.upper(k) < _LONG or sym.lower(m * n) > 4096 or problem.gates:
        raise Declined("needs a long K, few results and no gate")
    source = request.source("long", "kernels/gemm/gemm_long")
    source.define(Sum=problem.a.dtype.accumulator)
    source.sizes(m=m, n=n, k=k)
    hooks.add_load(source, "load_a", problem.a, 1)
    hooks.add_load(source, "load_b", problem.b, 1)
    hooks.add_product_epilogue(source, problem, 1)
    scattered = sum(not x.layout or x.layout.column_stride != 1 for x in (problem.a, problem.b))
    cost = 3000 + sym.ceildiv(batch * m * n, UNITS) * (300 + k * (1 + 2 * scattered) // 4)
    return [source.draft("gemm_long", Grid(batch * m * n, 256), valid=hooks.fit(m, n, k), cost=cost)]
