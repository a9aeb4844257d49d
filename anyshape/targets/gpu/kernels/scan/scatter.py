"""A scatter that replaces elements, with a thread for each vector. Of updates to one place, the last must win.

Phase 0 copies the data, and clears the word that each addressed place has in the workspace. In phase 1, each update
raises that word to its own number. In phase 2, the updates that find their number there are stored.
"""

from __future__ import annotations

from anyshape import ops
from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.shape import Dims, Index, flatten, unflatten
from anyshape.compiler.symbolic import Dim
from anyshape.targets.base import Kernel
from anyshape.targets.codegen import ir
from anyshape.targets.codegen.emitter import Emitter
from anyshape.targets.codegen.group import UNITS
from anyshape.targets.codegen.lowering import Lowering
from anyshape.targets.gpu.codegen.source import INT_MAX, PHASE, Grid
from anyshape.targets.gpu.kernels.families import Foreign, Request, Tier, family

_THREADS = 256


@family("scatter", tier=Tier.TUNED)
def scatter_claims(request: Request) -> list[Kernel]:
    group = request.group
    op, (data, updates, *indices) = group.anchor.op, group.anchor.inputs
    assert isinstance(op, ops.Scatter)
    if op.combiner:
        raise Foreign("is for a scatter that replaces")
    end, leading = op.axis + len(indices), updates.dims[: op.axis + indices[0].shape.rank]
    lanes = 4 if end < data.shape.rank and sym.divides(4, data.dims[-1]) else 1
    count, copies, stores = sym.product(leading), data.shape.elements // lanes, updates.shape.elements // lanes
    emit = Emitter()
    lower, owners = Lowering(emit, group), emit.locate(emit.address(group.workspace), DType.i32)
    thread = emit.define("thread", emit.call("thread_id", DType.i32), _THREADS)
    own = emit.define("block", emit.call("block_x", DType.i32), INT_MAX) * _THREADS + thread

    def element(dims: Dims) -> Index:
        return unflatten(
            emit.define("vector", emit.value(own), sym.product(dims) // lanes) * lanes + ir.lane(lanes), dims
        )

    def claim(index: Index) -> tuple[Index, Dim, ir.Value | None]:
        """The element of the data that an update goes to, the word of its place, and whether there is one."""
        found, exists = lower.indexed(op.axis, data, indices, index, None)
        return found, flatten(found[:end], data.dims[:end]), exists

    emit.do("wait_for_inputs")
    with emit.when(emit("and", emit("eq", PHASE, 0), emit("lt", own, copies))):
        lower.store(0, index := element(data.dims), lower.value(data, index))
    with emit.when(emit("and", emit("lt", PHASE, 2), emit("lt", own, count))):
        number = emit.define("update", emit.value(count - 1 - own), count)  # the last go first, and few others contend
        _, word, exists = claim(unflatten(number, leading))
        with emit.when(exists):
            with emit.when(emit("eq", PHASE, 0)):
                emit.store(owners, word, -1)
            with emit.otherwise(), emit.when(emit("lt", emit.load(owners, word), number)):
                emit.do("atomic_max", emit.locate(emit.address(owners, word), DType.i32), emit.value(number, DType.i32))
    with emit.when(emit("and", emit("eq", PHASE, 2), emit("lt", own, stores))):
        found, word, exists = claim(index := element(updates.dims))
        with emit.when(exists), emit.when(emit("eq", emit.load(owners, word), flatten(index[: len(leading)], leading))):
            lower.store(0, found, lower.value(updates, index))
    sizes = (sym.maximum(copies, count), count, stores)
    grids = [
        Grid(sym.maximum(sym.ceildiv(x, _THREADS), 1), _THREADS, arguments={PHASE: at}) for at, x in enumerate(sizes)
    ]
    cost, workspace = 3000 + sym.total(sizes) // UNITS, 4 * sym.product(data.dims[:end])
    source = request.source("claims")
    return [source.draft(emit.body, *grids, valid=INT_MAX - count, cost=cost, workspace=workspace)]
