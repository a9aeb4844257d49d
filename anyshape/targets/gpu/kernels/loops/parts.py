"""Pointwise groups that join large parts, as a key-value cache or a dense block does.

Each block lies within one part, so it tests no index and computes nothing for the others: a plain part is a plain copy.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import accumulate

from anyshape import ops
from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.ir import Module
from anyshape.compiler.shape import Dims, Index
from anyshape.compiler.symbolic import Dim
from anyshape.ops.views import replaced
from anyshape.targets.base import Kernel
from anyshape.targets.codegen.domain import Domain
from anyshape.targets.codegen.emitter import Emitter
from anyshape.targets.codegen.group import UNITS
from anyshape.targets.gpu.cards import Card
from anyshape.targets.gpu.codegen.hoisting import around_the_wait
from anyshape.targets.gpu.codegen.offsets32 import MOST_ELEMENTS, Source32
from anyshape.targets.gpu.codegen.source import Grid
from anyshape.targets.gpu.kernels.families import Declined, Request, Tier, family
from anyshape.targets.gpu.kernels.loops.gathers import Unmasked, has_tables, indexed_axes
from anyshape.targets.gpu.kernels.loops.teams import LAUNCH, regret, teams
from anyshape.targets.gpu.kernels.loops.walks import Walk

_THREADS = 128
_STEPS = 2  # vectors that a thread takes, whose loads are under way together
_MOST_PARTS = 8
_MOST_BLOCKS = MOST_ELEMENTS // _THREADS + _MOST_PARTS
_SECTOR = 32  # bytes; two blocks that shared one would each write half of it
_LINE = 128  # bytes


def _cut(domain: Domain) -> tuple[int, Dims]:
    """The axis along which the group's results are joined, and the parts' sizes."""
    joins = [(x.op.axis, x) for x in domain.group.body if isinstance(x.op, ops.Concat) and x.dims == domain.dims]
    if not joins or len(joins[-1][1].inputs) > _MOST_PARTS:
        raise Declined("needs a join of a few parts that spans its results")
    axis, join = joins[-1]
    return axis, tuple(part.dims[axis] for part in join.inputs)


def _reads_beside_the_join(body: Module) -> bool:
    wanted = set(body.outputs)
    for ins in reversed(body.instructions):
        if ins in wanted and not isinstance(ins.op, ops.Concat):
            wanted.update(ins.inputs[1:] if isinstance(ins.op, ops.Fill) else ins.inputs)
    return not wanted.isdisjoint(body.parameters)


def _write_part(emit: Emitter, domain: Domain, card: Card, walk: Walk, offset: Dims, block: Dim) -> None:
    def compute(indices: list[Index]) -> None:
        lower, opening = Unmasked(emit, domain.group), len(emit.block)
        with lower.reporting_once():
            for index in indices:
                domain.store_row(lower, tuple(at + start for at, start in zip(index, offset)), None)
        emit.block[opening:] = around_the_wait(emit.block[opening:], domain.group, card, touches=False)

    walk.write(emit, block, compute)


@family("pointwise", tier=Tier.SPECIAL)
def parts(request: Request) -> list[Kernel]:
    domain, emit = Domain(request.group), Emitter(DType.i32)
    (axis, sizes), team = _cut(domain), teams(domain, request.card)[0]
    shapes, lanes = [replaced(domain.dims, axis, size) for size in sizes], team.lanes
    element = min(x.dtype.size for x in request.group.body.outputs)
    runs = [element * sym.product(dims[axis:]) for dims in shapes]
    if domain.source_axis is not None or not all(sym.divides(lanes, dims[-1]) for dims in shapes):
        raise Declined("needs parts of whole vectors, which lie as the results do")
    if not all(sym.divides(_SECTOR, run) for run in runs):
        raise Declined("needs parts of whole sectors")
    if min(map(sym.upper, runs)) < _LINE and _reads_beside_the_join(request.group.body):
        raise Declined("needs parts of whole lines, or nothing else to read")  # a rotary embedding would read all twice
    indexed = indexed_axes(request.group, [x for x, _ in domain.outputs if x.dims == domain.dims])
    walks = [Walk(dims, lanes, _STEPS, threads=_THREADS) for dims in shapes]
    walks = [x.sharing(indexed) if indexed and len(domain.dims) - 1 not in indexed else x for x in walks]
    counts = [x.blocks for x in walks]
    block = emit.define("block", emit.call("block_x", DType.i32), _MOST_BLOCKS)
    for walk, start, first, count in zip(walks, accumulate(sizes, initial=0), accumulate(counts, initial=0), counts):
        with emit.when(emit.below(block, first + count)):
            own = emit.define("block", emit.value(block - first, DType.i32), _MOST_BLOCKS)
            _write_part(emit, domain, request.card, walk, replaced((0,) * len(domain.dims), axis, start), own)
            emit.leave()
    blocks = sym.total(counts)
    cost = LAUNCH + 60 + 4 * sym.ceildiv(blocks, UNITS)  # beside a team's: more for a few blocks, and less for many
    source = Source32(f"{request.name}_parts", request.group, request.card)
    draft = source.draft_of(emit.body, Grid(blocks, _THREADS), has_tables(request.group), cost)
    return [replace(draft, regret=regret(domain))]
