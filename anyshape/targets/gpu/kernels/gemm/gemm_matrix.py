"""GEMM and convolution on matrix cores: MFMA, WMMA and mma.sync, through one main loop."""

from __future__ import annotations

from dataclasses import dataclass

from anyshape import ops
from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.symbolic import Dim
from anyshape.ops.scalar import SCALARS
from anyshape.targets.base import Kernel
from anyshape.targets.codegen.group import UNITS, Group
from anyshape.targets.codegen.problems import Matmul
from anyshape.targets.gpu.codegen import hooks
from anyshape.targets.gpu.codegen.source import Grid
from anyshape.targets.gpu.kernels.families import Declined, Request, Tier, family

CHUNK, SLAB = 16, 64  # in bytes; tiles.hpp explains them
_FEW_BLOCKS = 24  # a larger tile that gives no more than this would leave most of any card idle
_LONGEST_EPILOGUE = 48  # a longer one takes too long to compile once for each of a thread's 64 sums


@dataclass(frozen=True)
class _Tiling:
    """A square tile. It needs at most 32 KiB of shared memory, so two blocks fit on a unit of every card."""

    side: int
    slabs: int
    waves: tuple[int, int]
    slab_time: int  # nanoseconds for a slab, on a unit that has other blocks to hide the loads behind

    def blocks(self, problem: Matmul) -> Dim:
        batch, m, n, _ = problem.sizes
        return batch * sym.ceildiv(m, self.side) * sym.ceildiv(n, self.side)


_TILINGS = {
    64: [_Tiling(32, 4, (2, 1), 40), _Tiling(64, 2, (2, 2), 100), _Tiling(128, 1, (2, 2), 280)],
    32: [_Tiling(32, 2, (2, 1), 40), _Tiling(64, 2, (2, 2), 100), _Tiling(128, 1, (4, 2), 280)],
}
_LOAD_LATENCY = 400  # nanoseconds, which each step takes at least


def atom_header(request: Request, dtype: DType) -> str:
    """The header that defines `Atom<T>`, if the card's matrix cores keep the type's arithmetic."""
    card = request.card
    as_tf32 = dtype == DType.f32 and card.tf32 and request.options.precision == "tf32"
    if not (dtype in card.matrix_types or as_tf32):
        raise Declined(f"needs matrix cores for {dtype}")
    return f"{card.platform}/atom_{card.matrix}"


def _length(group: Group) -> int:
    """A rough measure of the code for one element."""
    names = [ins.op.name for ins in group.body.instructions if isinstance(ins.op, ops.Pointwise)]
    return sum(8 if SCALARS[name].libm else 1 for name in names)


def _is_useful(tiling: _Tiling, problem: Matmul) -> bool:
    _, m, n, _ = problem.sizes
    if tiling.side > 64 and _length(problem.group) > _LONGEST_EPILOGUE:
        return False
    return min(sym.upper(m), sym.upper(n)) > tiling.side // 2 and sym.upper(tiling.blocks(problem)) > _FEW_BLOCKS


@family("dot", "conv", tier=Tier.TUNED)
def gemm_matrix(request: Request) -> list[Kernel]:
    problem, card = Matmul.of(request.group), request.card
    dtype, (_, m, n, k) = problem.a.dtype, problem.sizes
    atom = atom_header(request, dtype)
    lanes, depth = CHUNK // dtype.size, sym.ceildiv(k, SLAB // dtype.size)
    transposed = [hooks.lies_along_rows(x) for x in (problem.a, problem.b)]
    smallest, *larger = _TILINGS[card.wave]
    drafts = []
    for tiling in [smallest, *(x for x in larger if _is_useful(x, problem))]:
        slabs, (waves_m, waves_n) = tiling.slabs, tiling.waves
        if not (problem.a.layout and problem.b.layout):  # each load then needs registers for indices and masks
            slabs = min(slabs, 2)
        while slabs > 1 and sym.upper(depth) <= slabs // 2:
            slabs //= 2
        source = request.source(f"{card.matrix}_{tiling.side}", atom, "kernels/gemm/gemm_matrix")
        source.define(T=dtype, TILE_M=tiling.side, TILE_N=tiling.side, SLABS=slabs, WAVES_M=waves_m, WAVES_N=waves_n)
        source.define(A_TRANSPOSED=transposed[0], B_TRANSPOSED=transposed[1])
        source.sizes(m=m, n=n, k=k)
        hooks.add_load(source, "load_a", problem.a, lanes, transposed[0])
        hooks.add_load(source, "load_b", problem.b, lanes, transposed[1])
        hooks.add_product_epilogue(source, problem, lanes)
        blocks = tiling.blocks(problem)
        step = sym.ceildiv(blocks, UNITS) * slabs * tiling.slab_time * (dtype.size // 2) + _LOAD_LATENCY
        grid = Grid(blocks, waves_m * waves_n * card.wave, resident=2)
        cost = 2000 + sym.ceildiv(depth, slabs) * step
        drafts.append(source.draft("gemm_matrix", grid, valid=hooks.fit(m, n, k), cost=cost))
    return drafts
