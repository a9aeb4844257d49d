"""Scans, with loads that coalesce: a block takes a row, or adjacent rows that lie side by side. See scan.hpp."""

from __future__ import annotations

from anyshape import ops
from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.shape import Index, unflatten
from anyshape.compiler.symbolic import Dim
from anyshape.ops.reduction import identity
from anyshape.targets.base import Kernel
from anyshape.targets.codegen.emitter import Emitter
from anyshape.targets.codegen.group import UNITS, Group
from anyshape.targets.gpu.codegen import hooks
from anyshape.targets.gpu.codegen.source import CHUNKS, PHASE, Grid, Source
from anyshape.targets.gpu.kernels.families import Request, Tier, family

_THREADS = 256
_RESIDENT = 4  # blocks that a multiprocessor runs at once
_ALONG, _ACROSS = (1, 1024), (32, 64)  # the rows and columns of a block's tile
_TILE_TIME = 700  # nanoseconds
_SECTOR = 8  # elements, roughly: a load or a store that skips along a row moves as many for each one that it wants


def _stored_order(group: Group) -> tuple[int, ...]:
    """The anchor's axes as they lie in the result, which `scan_in_place` may have transposed."""
    stored = group.body.outputs[0].op
    return stored.order if isinstance(stored, ops.Transpose) else tuple(range(group.anchor.shape.rank))


def _element(group: Group, row: Dim, column: Dim) -> Index:
    """Rows are numbered in the order in which they are stored."""
    dims = group.anchor.dims
    axes = [axis for axis in _stored_order(group) if axis != len(dims) - 1]
    place = dict(zip(axes, unflatten(row, tuple(dims[axis] for axis in axes))))
    return (*(place[axis] for axis in sorted(axes)), column)


def add_row_load(source: Source, dtype: DType, nothing: float, lanes: int) -> None:
    """`n()` is the length of the operand's rows. `load_x` gives `lanes` of one, and `nothing` where there is none."""
    (x,) = source.group.anchor.inputs
    source.sizes(n=x.dims[-1])
    emit = hooks.Hook(source, (1, sym.product(x.dims[:-1]), x.dims[-1]), lanes, in_range=False)
    value = emit.cast(emit.lower.value(x, _element(source.group, *emit.index[1:]), emit.mask), dtype)
    source.hook(emit.function("load_x", emit.parameters, emit.returned(emit.masked(emit.mask, value, nothing))))


def add_row_store(source: Source, dtype: DType, lanes: int) -> None:
    """`finish` stores `lanes` of a row of the result."""
    *outer, length = source.group.anchor.dims
    sizes = (1, sym.product(outer), length)
    hooks.add_epilogue(source, sizes, lambda _, row, column: _element(source.group, row, column), dtype, lanes)


def _variants(request: Request, across: bool, slowness: Dim) -> list[Kernel]:
    """One with whole rows for each block, and one in which blocks share them."""
    op, dims, dtype = request.group.anchor.op, request.group.anchor.dims, request.group.anchor.dtype.arithmetic
    assert isinstance(op, ops.Cumulative)
    (height, width), lanes = (_ACROSS, 1) if across else (_ALONG, 4)
    rows, nothing = sym.product(dims[:-1]), identity(op.combiner, dtype)
    blocks, tiles = sym.ceildiv(rows, height), sym.ceildiv(dims[-1], width)

    def variant(suffix: str, chunks: Dim, phases: tuple[int, ...]) -> Kernel:
        source, emit = request.source("across_" * across + suffix, "kernels/scan/scan"), Emitter()
        source.define(T=dtype, Combine=op.combiner.title())
        source.sizes(rows=rows)
        emit.leave(start := emit.value(nothing, dtype))
        source.hook(emit.function("nothing", [], start))
        add_row_load(source, dtype, nothing, lanes)
        add_row_store(source, dtype, lanes)
        grids = [Grid(blocks, _THREADS, chunks, arguments={PHASE: phase, CHUNKS: chunks}) for phase in phases]
        rounds = sym.ceildiv(blocks * chunks * slowness, _RESIDENT * UNITS) * sym.ceildiv(tiles, chunks)
        cost, workspace = len(phases) * (1000 + _TILE_TIME * rounds), 8 * rows * chunks * (len(phases) - 1)
        valid = hooks.fit(dims[-1], rows if across else 0)
        return source.draft("scan" + "_across" * across, *grids, valid=valid, cost=cost, workspace=workspace)

    chunks = sym.clamp(sym.minimum(tiles, _RESIDENT * UNITS // sym.maximum(blocks, 1)), 1, int(CHUNKS.hi))
    split = [variant("split", chunks, (0, 1))] if sym.upper(tiles) > 4 else []
    return [variant("block", 1, (1,)), *split]


@family("cumulative", tier=Tier.TUNED)
def scan(request: Request) -> list[Kernel]:
    dims, order = request.group.anchor.dims, _stored_order(request.group)
    side_by_side = sym.product(dims[axis] for axis in order[order.index(len(dims) - 1) + 1 :])
    drafts = []
    if sym.lower(side_by_side) < _ACROSS[0]:
        drafts += _variants(request, False, sym.clamp(side_by_side, 1, _SECTOR))
    if sym.upper(side_by_side) > 1:
        drafts += _variants(request, True, 2 * sym.ceildiv(_SECTOR, sym.clamp(side_by_side, 1, _SECTOR)))
    return drafts
