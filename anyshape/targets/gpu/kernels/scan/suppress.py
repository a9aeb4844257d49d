"""Non-maximum suppression, with a block for each row of boxes. See suppress.hpp."""

from __future__ import annotations

from anyshape import ops
from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.ir import Instruction
from anyshape.compiler.shape import Index, unflatten
from anyshape.compiler.symbolic import Symbol
from anyshape.targets.base import Kernel
from anyshape.targets.codegen import ir
from anyshape.targets.codegen.emitter import Emitter
from anyshape.targets.codegen.group import UNITS
from anyshape.targets.codegen.lowering import Lowering
from anyshape.targets.codegen.sequential import area, overlaps
from anyshape.targets.gpu.codegen import hooks
from anyshape.targets.gpu.codegen.source import INT_MAX, Grid, Source
from anyshape.targets.gpu.kernels.families import Request, Tier, family

_THREADS = 256
_BOX_BYTES = 16
_RESIDENT = 4  # blocks that a multiprocessor runs at once


def _add_load(source: Source, name: str, x: Instruction, tail: Index, lanes: int) -> None:
    """`name(row, at)`, for a box that exists."""
    emit, (*outer, count) = Emitter(), source.group.anchor.dims
    row, at = Symbol("row'", 0, INT_MAX, extent=sym.product(outer)), Symbol("at'", 0, INT_MAX, extent=count)
    value = Lowering(emit, source.group).value(x, (*unflatten(row, tuple(outer)), at, *tail))
    emit.leave(result := emit.read(emit.variable(value, lanes, "result")))
    source.hook(emit.function(name, [row, at], result))


def _add_strikes(source: Source, threshold: Instruction) -> None:
    emit = Emitter()
    a, b = ([ir.Value(DType.f32, hint=f"{box}{k}") for k in range(4)] for box in ("kept", "other"))
    least = Lowering(emit, source.group).value(threshold, ())
    emit.leave(result := overlaps(emit, [*a, area(emit, a)], [*b, area(emit, b)], least))
    source.hook(emit.function("strikes", [*a, *b], result))


@family("suppress", tier=Tier.PORTABLE)
def suppress(request: Request) -> list[Kernel]:
    op, (boxes, eligible, threshold) = request.group.anchor.op, request.group.anchor.inputs
    assert isinstance(op, ops.Suppress)
    outer, count = eligible.dims[:-1], eligible.dims[-1]
    rows, limit = sym.product(outer), sym.clamp(op.limit, 0, count)
    source = request.source("tiles", "kernels/scan/suppress")
    source.sizes(n=count, limit=limit)
    _add_load(source, "load_box", boxes, (ir.lane(4),), 4)
    _add_load(source, "load_eligible", eligible, (), 1)
    _add_strikes(source, threshold)
    hooks.add_epilogue(source, (1, rows, count), lambda _, row, at: (*unflatten(row, outer), at), DType.bool, 1)
    cost = sym.ceildiv(rows, _RESIDENT * UNITS) * (2000 + limit * (100 + 30 * sym.ceildiv(count, _THREADS)))
    valid, workspace = hooks.fit(rows, count), _BOX_BYTES * rows * limit
    return [source.draft("suppress", Grid(rows, _THREADS), valid=valid, cost=cost, workspace=workspace)]
