"""Scans and top-k by a block for each row, with loads that coalesce. See scan.hpp and top_k.hpp."""

from __future__ import annotations

from anyshape import ops
from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.shape import Index, unflatten
from anyshape.compiler.symbolic import Dim
from anyshape.ops.reduction import identity
from anyshape.targets.base import Kernel
from anyshape.targets.codegen.emitter import Emitter
from anyshape.targets.codegen.group import UNITS
from anyshape.targets.gpu.codegen import hooks
from anyshape.targets.gpu.codegen.source import CHUNKS, PHASE, Grid, Source
from anyshape.targets.gpu.kernels.families import Declined, Request, Tier, family

_THREADS, _TILE = 256, 1024
_RESIDENT = 4  # blocks that a multiprocessor runs at once
_MOST_BEST = 2048


def _add_hooks(source: Source, loaded: DType, nothing: float, stored: DType, lanes: int) -> None:
    """`load_x` gives four lanes of the operand, and `nothing` past its end. `finish` stores `lanes` of the result."""
    anchor = source.group.anchor
    (x,), rows = anchor.inputs, sym.product(anchor.dims[:-1])
    source.sizes(n=x.dims[-1])
    emit = hooks.Hook(source, (1, rows, x.dims[-1]), 4, in_range=False)

    def place(_: Dim, row: Dim, column: Dim) -> Index:
        return (*unflatten(row, x.dims[:-1]), column)

    value = emit.cast(emit.lower.value(x, place(*emit.index), emit.mask), loaded)
    source.hook(emit.function("load_x", emit.parameters, emit.returned(emit.masked(emit.mask, value, nothing))))
    hooks.add_epilogue(source, (1, rows, anchor.dims[-1]), place, stored, lanes)


@family("cumulative", tier=Tier.TUNED)
def scan(request: Request) -> list[Kernel]:
    group = request.group
    op, dims, dtype = group.anchor.op, group.anchor.dims, group.anchor.dtype.arithmetic
    assert isinstance(op, ops.Cumulative)
    rows, tiles, nothing = sym.product(dims[:-1]), sym.ceildiv(dims[-1], _TILE), identity(op.combiner, dtype)

    def variant(suffix: str, chunks: Dim, phases: tuple[int, ...]) -> Kernel:
        source, emit = request.source(suffix, "kernels/scan/scan"), Emitter()
        source.define(T=dtype, Combine=op.combiner.title())
        emit.leave(start := emit.value(nothing, dtype))
        source.hook(emit.function("nothing", [], start))
        _add_hooks(source, dtype, nothing, dtype, 4)
        grids = [Grid(rows, _THREADS, chunks, arguments={PHASE: phase, CHUNKS: chunks}) for phase in phases]
        cost = len(phases) * (1000 + 700 * sym.ceildiv(rows * chunks, _RESIDENT * UNITS) * sym.ceildiv(tiles, chunks))
        workspace = 8 * rows * chunks * (len(phases) - 1)
        return source.draft("scan", *grids, valid=hooks.fit(dims[-1]), cost=cost, workspace=workspace)

    chunks = sym.clamp(sym.minimum(tiles, _RESIDENT * UNITS // sym.maximum(rows, 1)), 1, int(CHUNKS.hi))
    split = [variant("split", chunks, (0, 1))] if sym.upper(tiles) > 4 else []
    return [variant("block", 1, (1,)), *split]


@family("top_k", tier=Tier.TUNED, is_total=lambda request: sym.upper(request.group.anchor.dims[-1]) <= _MOST_BEST)
def top_k(request: Request) -> list[Kernel]:
    op, (x,) = request.group.anchor.op, request.group.anchor.inputs
    assert isinstance(op, ops.TopK)
    if x.dtype.size > 4 or sym.lower(op.count) > _MOST_BEST:
        raise Declined(f"needs a type of up to 32 bits, and a k of up to {_MOST_BEST}")
    source, rows = request.source("radix", "kernels/scan/top_k"), sym.product(x.dims[:-1])
    source.define(MOST=int(max(min(sym.upper(op.count), _MOST_BEST), 1)), LARGEST=op.largest)
    source.sizes(k=op.count)
    _add_hooks(
        source, DType.f32 if x.dtype.is_float else DType.i32 if x.dtype.is_signed else DType.u32, 0, DType.i64, 1
    )
    sweeps = 3000 + 1000 * sym.ceildiv(x.dims[-1], _TILE) + 10 * op.count * sym.ceildiv(op.count, _THREADS)
    valid = sym.minimum(hooks.fit(x.dims[-1]), _MOST_BEST - op.count)
    cost = sym.ceildiv(rows, _RESIDENT * UNITS) * sweeps
    return [source.draft("top_k", Grid(rows, _THREADS), valid=valid, cost=cost)]
