"""GEMM and convolution without matrix cores, for every type and card. See gemm_fma.hpp."""

from __future__ import annotations

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.targets.base import Kernel
from anyshape.targets.codegen.group import UNITS
from anyshape.targets.codegen.problems import Matmul
from anyshape.targets.gpu.codegen import hooks
from anyshape.targets.gpu.codegen.source import Grid
from anyshape.targets.gpu.kernels.families import Request, Tier, family


@family("dot", "conv", tier=Tier.PORTABLE, slow="no matrix cores")
def gemm_fma(request: Request) -> list[Kernel]:
    problem = Matmul.of(request.group)
    batch, m, n, k = problem.sizes
    total = problem.a.dtype.accumulator
    large = total == DType.f32 and min(sym.upper(m), sym.upper(n)) > 64
    drafts = []
    for tile in (64, 128) if large else (64,):
        source = request.source(f"fma{tile}", "kernels/gemm/gemm_fma")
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
        hooks.add_load(source, "load_a", problem.a, 4, transposed[0])
        hooks.add_load(source, "load_b", problem.b, 4, transposed[1])
        hooks.add_product_epilogue(source, problem, 4)
        blocks = batch * sym.ceildiv(m, tile) * sym.ceildiv(n, tile)
        cost = 3000 + sym.ceildiv(blocks, UNITS) * k * (30 if tile == 64 else 90)
        drafts.append(source.draft("gemm_fma", Grid(blocks, 256), valid=hooks.fit(m, n, k), cost=cost))
    return drafts
