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


def _tiles(problem: Matmul) -> list[tuple[int, int, int]]:
    """The rows and columns of each, and its nanoseconds for each element of K."""
    m, n = map(sym.upper, problem.sizes[1:3])
    if n <= 32 and m > 256:
        return [(64, 64, 30), (256, 16, 45) if n <= 16 else (128, 32, 35)]
    large = problem.a.dtype.accumulator == DType.f32 and min(m, n) > 64
    return [(64, 64, 30), (128, 128, 90)][: 1 + large]


@family("dot", "conv", tier=Tier.PORTABLE, slow="no matrix cores")
def gemm_fma(request: Request) -> list[Kernel]:
    problem, drafts = Matmul.of(request.group), []
    batch, m, n, k = problem.sizes
    for rows, columns, rate in _tiles(problem):
        source = request.source(f"fma{rows}" + f"x{columns}" * (rows != columns), "kernels/gemm/gemm_fma")
        transposed = [hooks.lies_along_rows(x) for x in (problem.a, problem.b)]
        source.define(Sum=problem.a.dtype.accumulator, A=problem.a.dtype, B=problem.b.dtype)
        source.define(TILE_M=rows, TILE_N=columns, A_TRANSPOSED=transposed[0], B_TRANSPOSED=transposed[1])
        source.sizes(m=m, n=n, k=k)
        hooks.add_load(source, "load_a", problem.a, 4, transposed[0])
        hooks.add_load(source, "load_b", problem.b, 4, transposed[1])
        hooks.add_product_epilogue(source, problem, 4)
        blocks = batch * sym.ceildiv(m, rows) * sym.ceildiv(n, columns)
        cost = 3000 + sym.ceildiv(blocks, UNITS) * k * rate
        drafts.append(source.draft("gemm_fma", Grid(blocks, 256), valid=hooks.fit(m, n, k), cost=cost))
    return drafts
