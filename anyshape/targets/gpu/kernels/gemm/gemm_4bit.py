"""The variant of a product of some rows with 4-bit weights, on NVIDIA's matrix cores. See gemm_4bit.hpp."""

from __future__ import annotations

from anyshape.compiler import symbolic as sym
from anyshape.ops.storage import Integer
from anyshape.targets.base import Kernel
from anyshape.targets.codegen.group import UNITS
from anyshape.targets.codegen.problems import Matmul
from anyshape.targets.gpu.codegen import costs, hooks
from anyshape.targets.gpu.codegen.source import Grid
from anyshape.targets.gpu.kernels.families import Declined, Request, Tier, family
from anyshape.targets.gpu.kernels.gemm.gemv_compressed import KIND, Runs, add_code_loads

_WARPS = 8
_MOST_ROWS = 64  # each 16 read the weights again


@family(KIND, tier=Tier.SPECIAL)
def gemm_4bit(request: Request) -> list[Kernel]:
    problem, card = Matmul.of(request.group), request.card
    (batch, m, n, k), dtype = problem.sizes, problem.a.dtype
    if card.matrix != "mma" or dtype not in card.matrix_types or m == 1:
        raise Declined("needs mma.sync, and several rows of 16-bit floats")
    runs = Runs.of(problem)
    if not (runs and isinstance(storage := runs.op.type, Integer) and storage.bits == 4):
        raise Declined("needs 4-bit integers that run along K")
    if not runs.source.inputs[2].dtype.is_byte:
        raise Declined("needs zero points that are integers")
    # Wider blocks load A less often, but most units must have one.
    tiles = next((x for x in (4, 2) if 4 * sym.upper(n) >= 3 * card.units * 16 * x), 1)
    fragments, count = 1 if sym.upper(m) <= 8 else 2, -(-runs.op.columns // runs.length)
    source = request.source("4bit", "kernels/gemm/gemm_4bit")
    source.define(A=dtype, TILES=tiles, FRAGMENTS=fragments, WARPS=_WARPS, RUNS=count, SIGNED=storage.signed)
    hooks.add_load(source, "load_a", problem.a, 8)
    add_code_loads(source, runs)
    hooks.add_product_epilogue(source, problem, 4)
    blocks, passes = batch * sym.ceildiv(n, 16 * tiles), sym.ceildiv(m, 8 * fragments)
    # Estimates: the time to stream the codes and their scales, or that of the busiest unit's steps.
    streaming = batch * passes * n * k * 9 // (16 * costs.BANDWIDTH) // UNITS
    stepping = sym.ceildiv(blocks * passes, UNITS) * (500 + -(-count // (4 * _WARPS)) * (400 + 170 * tiles))
    grid, valid = Grid(blocks, 32 * _WARPS, passes, resident=1), sym.minimum(hooks.fit(m, n), _MOST_ROWS - m)
    return [source.draft("gemm_4bit", grid, valid=valid, cost=1500 + sym.maximum(streaming, stepping))]
