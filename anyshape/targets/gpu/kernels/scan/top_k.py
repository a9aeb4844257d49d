"""Top-k: by a radix selection with a block for each row (top_k.hpp), or by a sort (top_k_sort.hpp)."""

from __future__ import annotations

from anyshape import ops
from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.targets.base import Kernel
from anyshape.targets.codegen.group import UNITS
from anyshape.targets.gpu.codegen import hooks
from anyshape.targets.gpu.codegen.source import Grid
from anyshape.targets.gpu.kernels.families import Declined, Request, Tier, family
from anyshape.targets.gpu.kernels.scan.scan import add_row_load, add_row_store
from anyshape.targets.gpu.kernels.scan.sort import Sort, phase_grids

_THREADS, _TILE = 256, 1024
_RESIDENT = 4  # blocks that a multiprocessor runs at once
_MOST_BEST = 2048


def _ranked_as(dtype: DType) -> DType:
    """A type for which ranks.hpp has a rank."""
    return dtype if dtype.size == 8 else DType.f32 if dtype.is_float else DType.i32 if dtype.is_signed else DType.u32


@family("top_k", tier=Tier.SPECIAL)
def top_k(request: Request) -> list[Kernel]:
    """It does the least work, and so is the best for many long rows."""
    op, (x,) = request.group.anchor.op, request.group.anchor.inputs
    assert isinstance(op, ops.TopK)
    if x.dtype.size > 4 or sym.lower(op.count) > _MOST_BEST:
        raise Declined(f"needs a type of up to 32 bits, and a k of up to {_MOST_BEST}")
    source, rows = request.source("radix", "kernels/scan/top_k"), sym.product(x.dims[:-1])
    source.define(MOST=int(max(min(sym.upper(op.count), _MOST_BEST), 1)), LARGEST=op.largest)
    source.sizes(k=op.count)
    add_row_load(source, _ranked_as(x.dtype), 0, 4)
    add_row_store(source, DType.i64, 1)
    sweeps = 3000 + 1000 * sym.ceildiv(x.dims[-1], _TILE) + 10 * op.count * sym.ceildiv(op.count, _THREADS)
    valid = sym.minimum(hooks.fit(x.dims[-1]), _MOST_BEST - op.count)
    cost = sym.ceildiv(rows, _RESIDENT * UNITS) * sweeps
    return [source.draft("top_k", Grid(rows, _THREADS), valid=valid, cost=cost)]


@family("top_k", tier=Tier.PORTABLE)
def top_k_sort(request: Request) -> list[Kernel]:
    op, (x,) = request.group.anchor.op, request.group.anchor.inputs
    assert isinstance(op, ops.TopK)
    source, dtype = request.source("sorted", "kernels/scan/top_k_sort"), _ranked_as(x.dtype)
    sort = Sort(sym.product(x.dims[:-1]), x.dims[-1], op.count, 2 * dtype.size)
    source.define(LARGEST=op.largest)
    source.sizes(rows=sort.rows, k=op.count)
    add_row_load(source, dtype, 0, 1)
    add_row_store(source, DType.i64, 1)
    grids = phase_grids(sort.blocks)
    return [source.draft("top_k_sort", *grids, valid=sort.valid, cost=sort.cost, workspace=sort.workspace)]
