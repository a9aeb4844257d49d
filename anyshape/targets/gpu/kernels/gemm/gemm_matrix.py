"""GEMM and convolution on matrix cores: MFMA, WMMA and mma.sync, through one main loop."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from anyshape import ops
from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.symbolic import Dim
from anyshape.ops.scalar import SCALARS
from anyshape.targets.base import Kernel
from anyshape.targets.codegen.group import UNITS, Group
from anyshape.targets.codegen.problems import Matmul, MatrixBatch
from anyshape.targets.gpu.cards import Card
from anyshape.targets.gpu.codegen import costs, hooks
from anyshape.targets.gpu.codegen.copies import Copy
from anyshape.targets.gpu.codegen.source import CHUNKS, PHASE, Grid
from anyshape.targets.gpu.kernels.families import Declined, Request, Tier, family

CHUNK, SLAB = 16, 64  # in bytes; tiles.hpp explains them
_LONGEST_RUN = 8  # of adjacent accumulators in a thread
_LONGEST_EPILOGUE = 48  # a longer one takes too long to compile once for each of a thread's 64 sums
_MOST_VARIANTS, _MOST_SHARES = 4, 16
_LOAD_LATENCY = 400  # nanoseconds, which each step takes at least


@dataclass(frozen=True)
class _Work:
    """What the choice of a tiling depends on. `slabs` is K's length in them."""

    batch: Dim
    m: Dim
    n: Dim
    slabs: Dim
    slowness: int  # of a slab, beside one of 16-bit floats on an AMD card


@dataclass(frozen=True)
class _Tiling:
    """The fields are explained in gemm_matrix.hpp, and `staged` in gemm_staged.hpp.

    Each tiling leaves room for two waves on a SIMD of every card.
    """

    rows: int
    columns: int
    slabs: int
    waves: tuple[int, int]
    buffers: int = 2
    split: bool = False
    staged: bool = False

    def __str__(self) -> str:
        shape = str(self.rows) + f"x{self.columns}" * (self.columns != self.rows)
        return shape + "_staged" * self.staged + "_split" * self.split

    @property
    def rates(self) -> tuple[int, ...]:
        """Estimates: a slab takes a time for its products and one for its loads. `anyshape tune` measures them."""
        area, edge, start = self.rows * self.columns, self.rows + self.columns, 2000 * (1 + self.split)
        if self.staged:
            return start, _LOAD_LATENCY // 8, area // 160 + edge // 7, area // 16
        return start, _LOAD_LATENCY, area // 100 + edge // 2, area // 16

    def tiles(self, work: _Work) -> Dim:
        return work.batch * sym.ceildiv(work.m, self.rows) * sym.ceildiv(work.n, self.columns)

    def shares(self, work: _Work, units: Dim) -> Dim:
        """Of K: enough for two blocks on each unit, if each gets a few steps."""
        wanted = sym.minimum(2 * units // sym.maximum(self.tiles(work), 1), work.slabs // (2 * self.slabs))
        return sym.clamp(wanted, 1, _MOST_SHARES) if self.split else 1

    def counts(self, work: _Work, units: Dim) -> list[Dim]:
        """A start, and one block's steps; then the busiest unit's slabs and epilogues."""
        shares = self.shares(work, units)
        steps = sym.ceildiv(sym.ceildiv(work.slabs, self.slabs), shares)
        busiest = 16 * sym.ceildiv(self.tiles(work) * shares, units)
        return [16, 16 * steps, busiest * steps * self.slabs * work.slowness, busiest * (1 + self.split)]


def _tilings(wave: int, plain: bool) -> list[_Tiling]:
    """An operand that is not `plain` needs registers for indices and masks, or for transposing, at each load."""
    deep = wave == 64  # with twice the threads for a tile, a step can hold twice as much
    small = [
        _Tiling(32, 32, 4 if deep and plain else 2, (2, 1)),
        _Tiling(64, 64, 2, (2, 2)),
        _Tiling(64, 64, 2, (2, 2), split=True),
    ]
    if not plain:
        return [*small, _Tiling(128, 64, 1, (4, 1)), _Tiling(128, 128, 1, (2, 2) if deep else (4, 2))]
    large = [(128, 64, (2, 2)), (128, 128, (2, 2)), (256, 128, (4, 2))]
    return small + [_Tiling(rows, columns, 1 + deep, waves, 2 - deep) for rows, columns, waves in large]


_STAGED = [  # each fits the least shared memory of a card that has cp.async
    _Tiling(64, 64, 2, (2, 2), 3, staged=True),
    _Tiling(64, 64, 2, (2, 2), 3, split=True, staged=True),
    _Tiling(64, 128, 1, (2, 2), 4, staged=True),
    _Tiling(128, 128, 1, (2, 2), 4, staged=True),
    _Tiling(128, 256, 1, (2, 4), 3, staged=True),
]


def atom_header(request: Request, dtype: DType) -> str:
    """The header that defines `Atom`, if the card's matrix cores keep the type's arithmetic."""
    card = request.card
    as_tf32 = dtype == DType.f32 and card.tf32 and request.options.precision == "tf32"
    if not (dtype in card.matrix_types or as_tf32 or dtype in card.matrix_bytes):
        unasked = "; a precision of tf32, fp16 or bf16 would use them" * (dtype == DType.f32 and card.tf32)
        raise Declined(f"has none for {dtype} on {card.name}{unasked}")
    return f"{card.platform}/atom_{card.matrix}"


def _piece(problem: Matmul, operand: MatrixBatch) -> int:
    """The lanes of a load. A chunk of bytes comes in pieces where it would need a mask or an index for each lane."""
    if not operand.dtype.is_byte:
        return CHUNK // operand.dtype.size
    unfolded = problem.group.kind == "conv" and not operand.layout
    line = operand.rows if hooks.lies_along_rows(operand) else operand.columns
    run = problem.group.anchor.inputs[1].dims[-1] if unfolded else line
    lanes = next((lanes for lanes in (16, 8, 4) if sym.divides(lanes, run)), 0)
    if unfolded and not lanes:
        raise Declined("needs bytes in a multiple of four channels")
    return lanes or 8


def _length(group: Group) -> int:
    """A rough measure of the code for one element."""
    names = [ins.op.name for ins in group.body.instructions if isinstance(ins.op, ops.Pointwise)]
    return sum(8 if SCALARS[name].libm else 1 for name in names)


def _suits(tiling: _Tiling, work: _Work, group: Group) -> bool:
    if tiling.rows * tiling.columns > 64 * 64 and _length(group) > _LONGEST_EPILOGUE:
        return False
    return not tiling.split or sym.upper(work.slabs) >= 4 * tiling.slabs


def _shortlist(tilings: list[_Tiling], work: _Work, card: Card, most: int) -> list[_Tiling]:
    cases = [
        replace(work, batch=batch, m=m, n=n, slabs=slabs)
        for batch in costs.samples(work.batch, [1, 16])
        for m in costs.samples(work.m, [20, 64, 200, 1000, 5000, 30000])
        for n in costs.samples(work.n, [64, 2048])
        for slabs in costs.samples(work.slabs, [4, 64])
    ]
    return costs.shortlist(tilings, cases, most, card.units)


def _copies(problem: Matmul, card: Card) -> list[Copy]:
    """Of both operands, if the staged main loop takes them. ldmatrix transposes only 16-bit elements."""
    dtype = problem.a.dtype
    found = [Copy.of(x, hooks.lies_along_rows(x)) for x in (problem.a, problem.b)] if card.async_copies else []
    usable = [x for x in found if x and (dtype.is_half or (dtype.is_byte and not x.transposed))]
    return usable if len(usable) == 2 else []


def _offered(request: Request, problem: Matmul, work: _Work, copies: list[Copy]) -> list[_Tiling]:
    """Where copies are aligned only at some sizes, tilings that load through registers take the others."""
    card, dtype, operands = request.card, problem.a.dtype, (problem.a, problem.b)
    lanes = CHUNK // dtype.size
    plain = all(x.layout and x.layout.column_stride == 1 for x in operands) and sym.divides(lanes, problem.a.columns)
    roomy = plain and not (dtype.is_fp8 and card.matrix == "mma")  # that atom holds each result until it is added
    loading = _tilings(card.wave, roomy)
    if min(_piece(problem, x) for x in operands) < lanes:  # the largest tiles have no registers to spare for that
        loading = [x for x in loading if x.columns <= 64]
    if not copies:
        lists = [(loading, _MOST_VARIANTS)]
    elif all(x.valid == 0 for x in copies):
        lists = [([x for x in loading if x.rows < 64] + _STAGED, _MOST_VARIANTS)]
    else:
        lists = [(loading, _MOST_VARIANTS - 1), (_STAGED, _MOST_VARIANTS - 1)]
    offered = []
    for tilings, most in lists:
        suited = [x for x in tilings if _suits(x, work, problem.group)]
        offered += suited if request.options.all_variants else _shortlist(suited, work, card, most)
    return offered


def _grids(tiling: _Tiling, work: _Work, card: Card, dtype: DType) -> list[Grid]:
    waves = math.prod(tiling.waves)
    shared = tiling.staged * tiling.buffers * tiling.slabs * SLAB * (tiling.rows + tiling.columns)
    alone = tiling.rows * tiling.columns > 128 * 128 or (waves > 4 and dtype.is_byte)  # two on a unit would spill
    grid = Grid(tiling.tiles(work), waves * card.wave, shared=shared, resident=1 if alone else 2)
    if not tiling.split:
        return [grid]
    shares = tiling.shares(work, UNITS)
    return [replace(grid, blocks_y=y, arguments={PHASE: at, CHUNKS: shares}) for at, y in enumerate((shares, 1))]


@family("dot", "conv", tier=Tier.TUNED)
def gemm_matrix(request: Request) -> list[Kernel]:
    problem, card = Matmul.of(request.group), request.card
    dtype, (batch, m, n, k) = problem.a.dtype, problem.sizes
    atom, copies, drafts = atom_header(request, dtype), _copies(problem, card), []
    slowness = 2 if card.matrix == "mma" else max(dtype.size // 2, 1)
    work = _Work(batch, m, n, sym.ceildiv(k, SLAB // dtype.size), slowness)
    for tiling in _offered(request, problem, work, copies):
        while tiling.slabs > 1 and sym.upper(work.slabs) <= tiling.slabs // 2:
            tiling = replace(tiling, slabs=tiling.slabs // 2)
        header, loop = ("gemm_staged", "StagedGemm") if tiling.staged else ("gemm_matrix", "MatrixGemm")
        source, valid = request.source(f"{card.matrix}_{tiling}", atom, f"kernels/gemm/{header}"), hooks.fit(m, n, k)
        source.define(A=dtype, B=problem.b.dtype)
        source.define(TILE_M=tiling.rows, TILE_N=tiling.columns, SLABS=tiling.slabs, BUFFERS=tiling.buffers)
        source.define(WAVES_M=tiling.waves[0], WAVES_N=tiling.waves[1], DIES=card.dies)
        source.define(A_TRANSPOSED=hooks.lies_along_rows(problem.a), B_TRANSPOSED=hooks.lies_along_rows(problem.b))
        source.sizes(m=m, n=n, k=k)
        for at, (name, x) in enumerate((("a", problem.a), ("b", problem.b))):
            if tiling.staged:
                copies[at].add_to(source, f"copy_{name}")
                valid = sym.minimum(valid, copies[at].valid)
            else:
                hooks.add_load(source, f"load_{name}", x, _piece(problem, x), hooks.lies_along_rows(x))
        hooks.add_product_epilogue(source, problem, min(CHUNK // dtype.size, _LONGEST_RUN))
        workspace = 4 * tiling.rows * tiling.columns * tiling.tiles(work) * tiling.shares(work, UNITS) * tiling.split
        grids, cost = _grids(tiling, work, card, dtype), costs.cost(tiling, work, UNITS)
        drafts.append(source.draft(f"gemm_matrix<{loop}>", *grids, valid=valid, cost=cost, workspace=workspace))
    return drafts
