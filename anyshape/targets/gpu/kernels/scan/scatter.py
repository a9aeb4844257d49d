"""A scatter in which one of the updates to a place wins: the last, or the largest or smallest of single elements.

Phase 0 copies the data, and clears the word that each addressed place has in the workspace. In phase 1, each update
raises that word to its own rank. In phase 2, the updates that find their rank there are applied.
"""

from __future__ import annotations

import math

from anyshape import ops
from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.shape import Index, flatten, unflatten
from anyshape.compiler.symbolic import Dim
from anyshape.targets.base import Kernel
from anyshape.targets.codegen import ir
from anyshape.targets.codegen.emitter import Emitter
from anyshape.targets.codegen.group import UNITS
from anyshape.targets.codegen.lowering import Lowering
from anyshape.targets.gpu.codegen.source import INT_MAX, PHASE, Grid
from anyshape.targets.gpu.kernels.families import Foreign, Request, Tier, family

_THREADS = 256


def _rank(emit: Emitter, x: ir.Value, combiner: str) -> ir.Value:
    """An i32 that is the greater for the number that wins, and greatest for NaN."""
    if x.dtype.is_float:
        bits = emit.bitcast(emit.cast(x, DType.f32), DType.i32)
        rank = emit("xor", bits, emit("and", emit("shr", bits, 31), INT_MAX))
    else:
        rank = emit.cast(emit("sub", emit.cast(x, DType.i64), (INT_MAX + 1) * (x.dtype == DType.u32)), DType.i32)
    rank = rank if combiner == "max" else emit("not", rank)
    return emit("where", emit("isnan", x), INT_MAX, rank) if x.dtype.is_float else rank


def _copy(lower: Lowering, thread: Dim, lanes: int) -> None:
    emit, scatter = lower.emit, lower.group.anchor
    with emit.when(emit("lt", thread * lanes, scatter.shape.elements)):
        position = emit.define("vector", emit.value(thread)) * lanes + ir.lane(lanes)
        index, mask = unflatten(position, scatter.dims), emit.below(position, scatter.shape.elements)
        lower.push(scatter, index, lower.value(scatter.inputs[0], index, mask), mask)


@family("scatter", tier=Tier.TUNED)
def scatter_claims(request: Request) -> list[Kernel]:
    group = request.group
    op, (data, updates, *indices) = group.anchor.op, group.anchor.inputs
    assert isinstance(op, ops.Scatter)
    end, leading = op.axis + len(indices), updates.dims[: op.axis + indices[0].shape.rank]
    if op.combiner and not (op.combiner in ("max", "min") and end == data.shape.rank and data.dtype.size <= 4):
        raise Foreign("is for a scatter in which one update wins")
    lanes = 4 if end < data.shape.rank and sym.divides(4, data.dims[-1]) else 1
    copied = min(16 // group.outputs[0].dtype.size, 8)  # elements of the data, by a thread
    count, copies, stores = (
        sym.product(leading),
        sym.ceildiv(data.shape.elements, copied),
        updates.shape.elements // lanes,
    )
    emit = Emitter()
    lower, owners = Lowering(emit, group), emit.locate(emit.address(group.workspace), DType.i32)
    thread = emit.define("thread", emit.call("thread_id", DType.i32), _THREADS)
    own = emit.define("block", emit.call("block_x", DType.i32), INT_MAX) * _THREADS + thread

    def claim(index: Index) -> tuple[Index, Dim, ir.Value | None]:
        """The element of the data that an update goes to, the word of its place, and whether there is one."""
        found, exists = lower.indexed(op.axis, data, indices, index, None)
        return found, flatten(found[:end], data.dims[:end]), exists

    def rank(index: Index) -> ir.Value:
        if op.combiner:
            return _rank(emit, lower.value(updates, index), op.combiner)
        return emit.value(flatten(index[: len(leading)], leading), DType.i32)

    emit.do("wait_for_inputs")
    with emit.when(emit("eq", PHASE, 0)):
        _copy(lower, own, copied)
    with emit.when(emit("and", emit("lt", PHASE, 2), emit("lt", own, count))):
        number = emit.define("update", emit.value(count - 1 - own), count)  # the last go first, and few others contend
        _, word, exists = claim(index := unflatten(number, leading))
        with emit.when(exists):
            with emit.when(emit("eq", PHASE, 0)):
                emit.store(owners, word, DType.i32.lowest)
            with emit.otherwise(), emit.when(emit("lt", emit.load(owners, word), rank(index))):
                emit.do("atomic_max", emit.locate(emit.address(owners, word), DType.i32), rank(index))
    with emit.when(emit("and", emit("eq", PHASE, 2), emit("lt", own, stores))):
        vector = emit.define("vector", emit.value(own), stores)
        found, word, exists = claim(index := unflatten(vector * lanes + ir.lane(lanes), updates.dims))
        with emit.when(exists), emit.when(emit("eq", emit.load(owners, word), rank(index))):
            value = lower.value(updates, index)
            if op.combiner:  # NaNs share a rank, so they must all store the same bits
                value = emit("where", emit("isnan", value), math.nan, value) if value.dtype.is_float else value
                value = emit(op.combiner, lower.value(data, found), value)
            lower.push(group.anchor, found, value)
    sizes = (sym.maximum(copies, count), count, stores)
    grids = [
        Grid(sym.maximum(sym.ceildiv(x, _THREADS), 1), _THREADS, arguments={PHASE: at}) for at, x in enumerate(sizes)
    ]
    cost, workspace = 3000 + sym.total(sizes) // UNITS, 4 * sym.product(data.dims[:end])
    source = request.source("claims")
    return [source.draft(emit.body, *grids, valid=INT_MAX - count, cost=cost, workspace=workspace)]
