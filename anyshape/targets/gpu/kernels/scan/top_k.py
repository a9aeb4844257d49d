"""Top-k, in four ways that suit different sizes. Each has a template of its own name."""

from __future__ import annotations

from dataclasses import replace

from anyshape import ops
from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.symbolic import Dim, Symbol
from anyshape.targets.base import Kernel
from anyshape.targets.codegen.group import UNITS
from anyshape.targets.gpu.codegen import hooks
from anyshape.targets.gpu.codegen.source import CHUNKS, INT_MAX, PHASE, Grid, Source
from anyshape.targets.gpu.kernels.families import Declined, Request, Tier, family
from anyshape.targets.gpu.kernels.scan.scan import add_row_load, add_row_store
from anyshape.targets.gpu.kernels.scan.sort import SORT_PHASES, Sort, phase_grids

_THREADS, _TILE = 256, 1024
_RESIDENT = 4  # blocks that a multiprocessor runs at once
_MOST_BEST = 2048
_TEAMS, _HELD = (8, 32, 128), 8  # the threads that hold a short row, and the elements of each
_MOST_ROUNDS = 32
_MOST_CHUNKS = 16  # that a row is cut in only to fill the card, since one block goes through the best of each thread
_SHORTEST_FILTERED = 4096
_ROOM = Symbol("room'", 0, INT_MAX)


def _ranked_as(dtype: DType) -> DType:
    """A type for which ranks.hpp has a rank."""
    return dtype if dtype.size == 8 else DType.f32 if dtype.is_float else DType.i32 if dtype.is_signed else DType.u32


def _sizes(request: Request) -> tuple[Dim, Dim, Dim]:
    """The rows, their length, and k."""
    (x,), k = request.group.anchor.inputs, request.group.anchor.dims[-1]
    return sym.product(x.dims[:-1]), x.dims[-1], k


def _selection(request: Request, suffix: str, template: str) -> Source:
    """A source with what select.hpp needs."""
    op, (x,) = request.group.anchor.op, request.group.anchor.inputs
    assert isinstance(op, ops.TopK)
    if x.dtype.size > 4:
        raise Declined("needs a type of up to 32 bits")
    source = request.source(suffix, f"kernels/scan/{template}")
    source.define(LARGEST=op.largest)
    source.sizes(rows=sym.product(x.dims[:-1]), k=op.count)
    add_row_load(source, _ranked_as(x.dtype), 0, 4)
    add_row_store(source, DType.i64, 1)
    return source


@family("top_k", tier=Tier.SPECIAL)
def top_k(request: Request) -> list[Kernel]:
    """It takes one launch, and so is the best for rows of a few thousand."""
    rows, n, k = _sizes(request)
    if sym.lower(k) > _MOST_BEST:
        raise Declined(f"needs a k of up to {_MOST_BEST}")
    source = _selection(request, "radix", "top_k")
    source.define(MOST=int(max(min(sym.upper(k), _MOST_BEST), 1)))
    sweeps = 6000 + 2000 * sym.ceildiv(n, _TILE) + 15 * k * sym.ceildiv(k, _THREADS)
    valid, cost = sym.minimum(hooks.fit(n), _MOST_BEST - k), sym.ceildiv(rows, _RESIDENT * UNITS) * sweeps
    return [source.draft("top_k", Grid(rows, _THREADS), valid=valid, cost=cost)]


@family("top_k", tier=Tier.SPECIAL)
def top_k_rounds(request: Request) -> list[Kernel]:
    rows, n, k = _sizes(request)
    teams = [x for x in _TEAMS if x * _HELD >= sym.lower(n)]
    if not teams or sym.lower(k) > _MOST_ROUNDS:
        raise Declined(f"needs short rows, and a k of up to {_MOST_ROUNDS}")
    drafts = []
    for team in teams:
        source, blocks = _selection(request, f"rounds{team}", "top_k_rounds"), sym.ceildiv(rows, _THREADS // team)
        source.define(TEAM=team)
        valid, cost = (
            sym.minimum(hooks.fit(rows), team * _HELD - n),
            2000 + k * (team + 170 * sym.ceildiv(blocks, UNITS)),
        )
        drafts.append(source.draft("top_k_rounds", Grid(blocks, _THREADS), valid=valid, cost=cost))
        if team * _HELD >= sym.upper(n):
            break
    return drafts


@family("top_k", tier=Tier.SPECIAL)
def top_k_filter(request: Request) -> list[Kernel]:
    rows, n, k = _sizes(request)
    if sym.upper(n) < _SHORTEST_FILTERED or n == k:
        raise Declined("needs long rows, of which little is kept")
    source, sort, tiles = _selection(request, "filtered", "top_k_filter"), Sort(rows, k, k, 8), sym.ceildiv(n, _TILE)
    source.define(FIRST_PHASE=SORT_PHASES)
    source.member(f"DEVICE i64 sort_bytes() const {{ return {source.printer.dim(sort.workspace)}; }}")
    filling = sym.minimum(tiles // 4, 2 * _RESIDENT * UNITS // sym.maximum(rows, 1), _MOST_CHUNKS)
    chunks = sym.clamp(sym.maximum(filling, sym.ceildiv(2 * k, _THREADS)), 1, int(CHUNKS.hi))  # twice k threads
    grids = [Grid(rows, _THREADS, x, arguments={PHASE: at}) for at, x in enumerate((chunks, 1, chunks, 1), SORT_PHASES)]
    room = sym.maximum(_THREADS, 4 * sym.ceildiv(tiles, chunks) * sym.minimum(k, _THREADS))  # all that k threads see
    grids = [
        replace(x, arguments={**x.arguments, CHUNKS: chunks, _ROOM: room}) for x in (*grids, *phase_grids(sort.blocks))
    ]
    valid = sym.minimum(
        sort.valid, hooks.fit(rows, n + (1 << 21)), n - _SHORTEST_FILTERED, n - 4 * k, _THREADS * chunks - k
    )
    selecting = sym.ceildiv(rows, _RESIDENT * UNITS) * (6000 + 300 * chunks + 2 * k)
    cost = sort.cost + 6000 + selecting + 400 * rows * tiles // UNITS
    workspace = sort.workspace + 8 * rows * (1 + k + chunks * (1 + room))
    return [source.draft("top_k_filter", *grids, valid=valid, cost=cost, workspace=workspace)]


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
