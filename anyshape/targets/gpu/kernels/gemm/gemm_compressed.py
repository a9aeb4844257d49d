"""The variants of a product of some rows with integer weights, on NVIDIA's matrix cores. See gemm_compressed.hpp."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from itertools import pairwise

from anyshape import ops
from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.ir import Instruction
from anyshape.compiler.symbolic import Dim
from anyshape.ops.storage import Integer
from anyshape.targets.base import Kernel
from anyshape.targets.codegen.group import UNITS
from anyshape.targets.codegen.problems import Matmul, MatrixBatch, matrices
from anyshape.targets.gpu.cards import Card
from anyshape.targets.gpu.codegen import copies, costs, hooks
from anyshape.targets.gpu.codegen.source import Grid, Source
from anyshape.targets.gpu.kernels.families import Declined, Request, Tier, family
from anyshape.targets.gpu.kernels.gemm.gemv_compressed import KIND, Runs

_ROWS = (4, 16, 32)  # that a block takes, for each variant
_PRODUCERS = 4  # warps
_BANDWIDTH = 22  # bytes a nanosecond for one unit
_MOST_ROWS = 128  # each pass of a block's rows reads the weights again


@dataclass(frozen=True)
class _Work:
    batch: Dim
    m: Dim
    n: Dim
    op: ops.Dequantize

    @property
    def share(self) -> int:
        """The codes of a column that a warp takes in a step."""
        return 512 // self.op.type.bits

    @property
    def span(self) -> int:
        """So many adjacent codes have one scale."""
        return math.gcd(self.op.block, self.share) if self.op.blocks > 1 else self.share


@dataclass(frozen=True)
class _Tiling:
    """The fields are explained in gemm_compressed.hpp."""

    rows: int
    columns: int
    consumers: int
    stages: int = 2

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns}"

    @property
    def rates(self) -> tuple[int, ...]:
        return 1300, 16

    def steps(self, work: _Work) -> int:
        return -(-work.op.columns // (self.consumers * work.share))

    def blocks(self, work: _Work) -> Dim:
        return work.batch * sym.ceildiv(work.n, self.columns) * sym.ceildiv(work.m, self.rows)

    def per_unit(self, work: _Work, card: Card) -> float:
        """The blocks of one pass."""
        return sym.upper(self.blocks(replace(work, m=1))) / card.units

    def shared_bytes(self, work: _Work) -> int:
        depth = self.consumers * work.share
        stage = 64 * self.consumers * self.columns + 2 * self.rows * (depth + work.share // 4)
        tables = 24 * self.columns * (-(-self.steps(work) * depth // work.span // 8) | 1)
        return max(self.stages * stage + tables, 4 * self.consumers * self.rows * (self.columns + 4))

    def counts(self, work: _Work, units: Dim) -> list[Dim]:
        """A start; then nanoseconds, of streaming the weights or else of decoding them, and of copying the rows."""
        k, fragments, busiest = work.op.columns, -(-self.rows // 8), sym.ceildiv(self.blocks(work), units)
        streaming = work.batch * work.n * (k * work.op.type.bits // 8 + 3 * work.op.blocks) // _BANDWIDTH // units
        decoding = busiest * (self.columns * k * (10 + 5 * fragments) // 1024)
        return [16, sym.maximum(streaming, decoding) + busiest * (self.rows * k // 48)]


def _with_stages(tiling: _Tiling, work: _Work, room: int) -> _Tiling | None:
    """With as many as gain anything and fit."""
    steps = tiling.steps(work)
    counts = range(min(steps, 8 if tiling.rows == _ROWS[0] else 3), min(steps, 2) - 1, -1)
    return next((x for count in counts if (x := replace(tiling, stages=count)).shared_bytes(work) <= room), None)


def _tiling(rows: int, work: _Work, card: Card) -> _Tiling | None:
    """Wider blocks read A less often, but most units must have one, or two if A is small. Then two should fit."""
    wide = {_Tiling(rows, 64, 4): 1.4 if rows == _ROWS[0] else 0.7, _Tiling(rows, 32, 8): 0.7}
    filling = [x for x, least in wide.items() if x.per_unit(work, card) >= least]
    for tiling in [*filling, _Tiling(rows, 16, 8), _Tiling(rows, 16, 2)]:
        halved = _with_stages(tiling, work, card.shared // 2 - 512) if tiling.per_unit(work, card) > 1 else None
        if found := halved or _with_stages(tiling, work, card.shared):
            return found
    return None


def _tilings(work: _Work, card: Card) -> list[_Tiling]:
    """For each class of the rows that a run may have."""
    classes = (x for below, x in pairwise((0, *_ROWS)) if sym.upper(work.m) > below and sym.lower(work.m) <= 4 * x)
    return [tiling for rows in classes if (tiling := _tiling(rows, work, card))]


def _grid(tiling: _Tiling, work: _Work, card: Card) -> Grid:
    shared, is_crowded = tiling.shared_bytes(work), tiling.per_unit(work, card) > 1
    pairs = is_crowded and 2 * (shared + 512) <= card.shared and tiling.rows < _ROWS[-1]  # the most need the registers
    return Grid(tiling.blocks(work), 32 * (tiling.consumers + _PRODUCERS), shared=shared, resident=1 + pairs)


def _add_table(source: Source, name: str, work: _Work, table: Instruction, dtype: DType) -> None:
    """A load hook with a lane for each span."""
    count = -(-work.op.columns // work.span)
    spans = MatrixBatch(source.group, table, 1, work.n, count, lambda _, i, j: (i, work.op.block_of(j * work.span)))
    emit = hooks.Hook(source, (1, work.n, count), 8, in_range=False)
    result = emit.returned(emit.cast(spans.load(emit.lower, *emit.index, emit.mask), dtype))
    source.hook(emit.function(name, emit.parameters, result))


@family(KIND, tier=Tier.SPECIAL)
def gemm_compressed(request: Request) -> list[Kernel]:
    problem, card = Matmul.of(request.group), request.card
    (batch, m, n, _), dtype = problem.sizes, problem.a.dtype
    if card.matrix != "mma" or dtype not in card.matrix_types:
        raise Declined("needs mma.sync and 16-bit floats")
    runs, bits = Runs.of(problem), (4, 8) if dtype == DType.f16 else (4,)
    if not (runs and isinstance(storage := runs.op.type, Integer) and storage.bits in bits):
        raise Declined("needs integers that run along K, of 4 bits or, beside fp16, of 8")
    cells, scales, zeros = runs.source.inputs
    if not zeros.dtype.is_byte:
        raise Declined("needs zero points that are integers")
    work, drafts = _Work(batch, m, n, runs.op), []
    for tiling in _tilings(work, card):
        steps, grid = tiling.steps(work), _grid(tiling, work, card)
        # Many early copies would hold up the kernel before, unless they are all that a small matrix needs.
        early = steps if tiling.stages == steps and tiling.per_unit(work, card) <= 1 else 1
        source = request.source(f"decoding_mma_{tiling}", "kernels/gemm/gemm_compressed")
        source.define(A=dtype, Cell=cells.dtype, BITS=storage.bits, SIGNED=storage.signed, SPAN=work.span)
        source.define(ROWS=tiling.rows, TILES=tiling.columns // 16, CONSUMERS=tiling.consumers, PRODUCERS=_PRODUCERS)
        source.define(STEPS=steps, STAGES=tiling.stages, EARLY=early, SHARED_BYTES=grid.shared)
        source.define(B_IS_WEIGHT=runs.is_constant(request.group))
        copies.add_copy(source, "copy_a", problem.a)
        copies.add_copy(source, "copy_cells", matrices(request.group, cells))
        _add_table(source, "load_scales", work, scales, dtype)
        _add_table(source, "load_zeros", work, zeros, zeros.dtype)
        source.add_look_ahead()
        hooks.add_product_epilogue(source, problem, 4)
        valid = sym.minimum(hooks.fit(m, n), _MOST_ROWS - m)
        drafts.append(source.draft("gemm_compressed", grid, valid=valid, cost=costs.cost(tiling, work, UNITS)))
    return drafts
