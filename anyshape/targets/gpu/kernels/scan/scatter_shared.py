"""A scatter of single elements into short rows, which blocks keep in shared memory. See scatter_shared.hpp."""

from __future__ import annotations

from anyshape import ops
from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.ir import Instruction
from anyshape.compiler.shape import Index, flatten, unflatten
from anyshape.compiler.symbolic import Dim
from anyshape.targets.base import Kernel
from anyshape.targets.codegen.group import UNITS
from anyshape.targets.codegen.sequential import own_axes
from anyshape.targets.gpu.codegen import hooks
from anyshape.targets.gpu.codegen.source import Grid
from anyshape.targets.gpu.kernels.families import Declined, Request, Tier, family

_THREADS = 256
_RESIDENT = 6  # blocks that a multiprocessor runs at once
_MOST_SHARED = 32 * 1024  # bytes, for a row and a word beside each element
_MOST_UPDATES = 1 << 22  # of a row, so that a round's tickets are ints
_LOAD, _ROUND = 700, 100  # nanoseconds


@family("scatter", tier=Tier.SPECIAL)
def scatter_shared(request: Request) -> list[Kernel]:
    op, (data, updates, *indices) = request.group.anchor.op, request.group.anchor.inputs
    assert isinstance(op, ops.Scatter)
    start, dtype = op.axis + own_axes(request.group.anchor, op.axis), data.dtype.arithmetic
    rows, places, count = (sym.product(dims) for dims in (data.dims[:start], data.dims[start:], updates.dims[start:]))
    most = int(min(_MOST_SHARED // (dtype.size + 4) // 4 * 4, sym.upper(sym.round_up(sym.maximum(places, 1), 4))))
    if op.axis + len(indices) < data.shape.rank or sym.lower(places) > most:
        raise Declined("needs updates of single elements, in rows that fit shared memory")
    source = request.source("shared", "kernels/scan/scatter_shared")
    source.define(T=dtype, Combine=(op.combiner or "replace").title(), MOST=most)
    source.sizes(places=places, updates=count)

    def element(x: Instruction, row: Dim, column: Dim) -> Index:
        return (*unflatten(row, x.dims[:start]), *unflatten(column, x.dims[start:]))

    for name, x, columns, lanes in (("load_data", data, places, 4), ("load_update", updates, count, 1)):
        emit = hooks.Hook(source, (1, rows, columns), lanes, in_range=True)
        value = emit.cast(emit.lower.value(x, element(x, *emit.index[1:]), emit.mask), dtype)
        source.hook(emit.function(name, emit.parameters, emit.returned(value)))
    emit = hooks.Hook(source, (1, rows, count), 1, in_range=True)
    found, _ = emit.lower.indexed(op.axis, data, indices, element(updates, *emit.index[1:]), None)
    place = emit.returned(emit.value(flatten(found[start:], data.dims[start:]), DType.i32))
    source.hook(emit.function("place_of", emit.parameters[1:], place))
    hooks.add_epilogue(source, (1, rows, places), lambda _, row, column: element(data, row, column), dtype, 4)

    rounds = 4 + sym.minimum(count, _THREADS) // sym.maximum(places, 1)
    row_time = _LOAD * (1 + sym.ceildiv(places, 4 * _THREADS)) + sym.ceildiv(count, _THREADS) * (
        _LOAD + _ROUND * rounds
    )
    cost = 1000 + sym.ceildiv(rows, _RESIDENT * UNITS) * row_time
    valid = sym.minimum(most - places, _MOST_UPDATES - count)
    return [source.draft("scatter_shared", Grid(rows, _THREADS), valid=valid, cost=cost)]
