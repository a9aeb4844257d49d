"""Pointwise groups that join large parts, as a key-value cache or a dense block does.

Each block lies within one part, so it tests no index and computes nothing for the others: a plain part is a plain copy.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import accumulate

from anyshape import ops
from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.shape import Dims, unflatten
from anyshape.compiler.symbolic import Dim
from anyshape.ops.views import replaced
from anyshape.targets.base import Kernel
from anyshape.targets.codegen import ir
from anyshape.targets.codegen.domain import Domain
from anyshape.targets.codegen.emitter import Emitter
from anyshape.targets.codegen.group import UNITS
from anyshape.targets.codegen.lowering import Lowering
from anyshape.targets.gpu.cards import Card
from anyshape.targets.gpu.codegen.hoisting import around_the_wait
from anyshape.targets.gpu.codegen.source import INT_MAX, Grid
from anyshape.targets.gpu.kernels.families import Declined, Request, Tier, family
from anyshape.targets.gpu.kernels.loops.teams import LAUNCH, regret, teams

_THREADS = 128
_STEPS = 2  # vectors that a thread takes, whose loads are under way together
_MOST_PARTS = 8
_SECTOR = 32  # bytes; two blocks that shared one would each write half of it


def _cut(domain: Domain) -> tuple[int, Dims]:
    """The axis along which the group's results are joined, and the parts' sizes."""
    joins = [(x.op.axis, x) for x in domain.group.body if isinstance(x.op, ops.Concat) and x.dims == domain.dims]
    if not joins or len(joins[-1][1].inputs) > _MOST_PARTS:
        raise Declined("needs a join of a few parts that spans its results")
    axis, join = joins[-1]
    return axis, tuple(part.dims[axis] for part in join.inputs)


def _write_part(emit: Emitter, domain: Domain, card: Card, grid: Dims, offset: Dims, lanes: int, block: Dim) -> None:
    """`grid` has the part's dims, with the last in vectors. Spare threads repeat its last vector, and need no mask."""
    thread, count = emit.define("thread", emit.call("thread_id", DType.i32), _THREADS), sym.product(grid)
    numbers = [(block * _STEPS + step) * _THREADS + thread for step in range(_STEPS)]
    vectors = [emit.define("vector", emit("min", number, count - 1), count) for number in numbers]
    opening = len(emit.block)
    for vector in vectors:
        *outer, last = (
            0 if dim == 1 else emit.define("at", emit.value(at), dim) for at, dim in zip(unflatten(vector, grid), grid)
        )
        index = tuple(at + start for at, start in zip((*outer, last * lanes + ir.lane(lanes)), offset))
        domain.store_row(Lowering(emit, domain.group), index, None)
    emit.block[opening:] = around_the_wait(emit.block[opening:], domain.group, card, touches=False)


@family("pointwise", tier=Tier.SPECIAL)
def parts(request: Request) -> list[Kernel]:
    domain, emit = Domain(request.group), Emitter()
    (axis, sizes), (team,) = _cut(domain), teams(domain, request.card)
    shapes, lanes = [replaced(domain.dims, axis, size) for size in sizes], team.lanes
    element = min(x.dtype.size for x in request.group.body.outputs)
    runs = (element * sym.product(dims[axis:]) for dims in shapes)
    if domain.source_axis is not None or not all(sym.divides(lanes, dims[-1]) for dims in shapes):
        raise Declined("needs parts of whole vectors, which lie as the results do")
    if not all(sym.divides(_SECTOR, run) for run in runs):
        raise Declined("needs parts of whole sectors")
    grids = [(*dims[:-1], dims[-1] // lanes) for dims in shapes]
    counts = [sym.ceildiv(sym.product(grid), _STEPS * _THREADS) for grid in grids]
    block = emit.define("block", emit.call("block_x", DType.i32), INT_MAX)
    for grid, start, first, count in zip(grids, accumulate(sizes, initial=0), accumulate(counts, initial=0), counts):
        with emit.when(emit("lt", block, first + count)):
            own = emit.define("block", emit.value(block - first), INT_MAX)
            _write_part(emit, domain, request.card, grid, replaced((0,) * len(grid), axis, start), lanes, own)
            emit.leave()
    blocks = sym.total(counts)
    cost = LAUNCH + 60 + 4 * sym.ceildiv(blocks, UNITS)  # beside a team's: more for a few blocks, and less for many
    draft = request.source("parts").draft(emit.body, Grid(blocks, _THREADS), cost=cost)
    return [replace(draft, regret=regret(domain))]
