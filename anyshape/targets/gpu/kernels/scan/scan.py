"""Scans and top-k by a block for each row, with loads that coalesce. See scan.hpp and top_k.hpp."""

from __future__ import annotations

from anyshape import ops
from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.shape import unflatten
from anyshape.compiler.symbolic import Dim
from anyshape.ops.reduction import identity
from anyshape.targets.codegen import ir
from anyshape.targets.codegen.emitter import Emitter
from anyshape.targets.codegen.group import UNITS, Group
from anyshape.targets.gpu.cards import Card
from anyshape.targets.gpu.codegen import hooks
from anyshape.targets.gpu.codegen.source import CHUNKS, PHASE, Draft, Grid, Source

_THREADS, _TILE = 256, 1024
_RESIDENT = 4  # blocks that a multiprocessor runs at once
MOST_BEST = 2048


def _add_hooks(source: Source, loaded: DType, nothing: float, stored: DType, lanes: int) -> None:
    """`load_x` gives four lanes of the operand, and `nothing` past its end. `finish` stores `lanes` of the result."""
    anchor = source.group.anchor
    (x,), rows = anchor.inputs, sym.product(anchor.dims[:-1])
    source.sizes(n=x.dims[-1])
    emit = hooks.Hook(source.group, (1, rows, x.dims[-1]), 4)
    value = emit.lower.value(x, (*unflatten(emit.index[1], x.dims[:-1]), emit.index[2]), emit.mask)
    source.hook(emit.returning("load_x", emit.masked(emit.mask, emit.cast(value, loaded), nothing)))
    emit, result = hooks.Hook(source.group, (1, rows, anchor.dims[-1]), lanes), ir.Value(stored, lanes, "result")
    emit.lower.store(0, (*unflatten(emit.index[1], x.dims[:-1]), emit.index[2]), result, emit.mask)
    source.hook(emit.function("finish", [*emit.parameters, result]))


def cumulative(name: str, group: Group, card: Card) -> list[Draft]:
    op, dims, dtype = group.anchor.op, group.anchor.dims, group.anchor.dtype.arithmetic
    assert isinstance(op, ops.Cumulative)
    rows, tiles, nothing = sym.product(dims[:-1]), sym.ceildiv(dims[-1], _TILE), identity(op.combiner, dtype)

    def variant(name: str, chunks: Dim, phases: tuple[int, ...]) -> Draft:
        source, emit = Source(name, group, card, ["kernels/scan/scan"]), Emitter()
        source.define(T=dtype, Combine=op.combiner.title())
        emit.leave(start := emit.value(nothing, dtype))
        source.hook(emit.function("nothing", [], start))
        _add_hooks(source, dtype, nothing, dtype, 4)
        grids = [Grid(rows, _THREADS, chunks, arguments={PHASE: phase, CHUNKS: chunks}) for phase in phases]
        cost = len(phases) * (1000 + 700 * sym.ceildiv(rows * chunks, _RESIDENT * UNITS) * sym.ceildiv(tiles, chunks))
        workspace = 8 * rows * chunks * (len(phases) - 1)
        return source.draft("scan", *grids, valid=hooks.fit(dims[-1]), cost=cost, workspace=workspace)

    chunks = sym.clamp(sym.minimum(tiles, _RESIDENT * UNITS // sym.maximum(rows, 1)), 1, int(CHUNKS.hi))
    split = [variant(f"{name}_split", chunks, (0, 1))] if sym.upper(tiles) > 4 else []
    return [variant(f"{name}_block", 1, (1,)), *split]


def top_k(name: str, group: Group, card: Card) -> list[Draft]:
    op, (x,) = group.anchor.op, group.anchor.inputs
    assert isinstance(op, ops.TopK)
    if x.dtype.size > 4 or sym.lower(op.count) > MOST_BEST:
        return []
    source, rows = (
        Source(f"{name}_radix", group, card, ["kernels/scan/scan", "kernels/scan/top_k"]),
        sym.product(x.dims[:-1]),
    )
    source.define(MOST=int(max(min(sym.upper(op.count), MOST_BEST), 1)), LARGEST=op.largest)
    source.sizes(k=op.count)
    _add_hooks(
        source, DType.f32 if x.dtype.is_float else DType.i32 if x.dtype.is_signed else DType.u32, 0, DType.i64, 1
    )
    sweeps = 3000 + 1000 * sym.ceildiv(x.dims[-1], _TILE) + 10 * op.count * sym.ceildiv(op.count, _THREADS)
    valid = sym.minimum(hooks.fit(x.dims[-1]), MOST_BEST - op.count)
    cost = sym.ceildiv(rows, _RESIDENT * UNITS) * sweeps
    return [source.draft("top_k", Grid(rows, _THREADS), valid=valid, cost=cost)]
