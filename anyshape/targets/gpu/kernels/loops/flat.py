"""Pointwise groups whose time would go on their indices: shuffles, narrow joins, pads and resizes.

Threads walk the results in the order in which those are stored, whatever the length of their rows, and their index
arithmetic has 32 bits. Where a gather's indices stay the same along an axis, a thread uses them several times.
"""

from __future__ import annotations

from dataclasses import replace

from anyshape import ops
from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.ir import Instruction
from anyshape.compiler.shape import Index
from anyshape.compiler.symbolic import Dim
from anyshape.passes.shared.stores import scattering_views
from anyshape.targets.base import Kernel
from anyshape.targets.codegen import ir
from anyshape.targets.codegen.domain import Domain
from anyshape.targets.codegen.emitter import Emitter
from anyshape.targets.codegen.group import UNITS, Group
from anyshape.targets.gpu.codegen.offsets32 import MOST_ELEMENTS, Source32
from anyshape.targets.gpu.codegen.source import Grid
from anyshape.targets.gpu.kernels.families import Declined, Request, Tier, family
from anyshape.targets.gpu.kernels.loops.gathers import Unmasked, has_tables, indexed_axes
from anyshape.targets.gpu.kernels.loops.teams import LAUNCH, UNWANTED, Team, regret, teams
from anyshape.targets.gpu.kernels.loops.walks import Walk

_MOST_LANES = 8
_LONG = 32  # elements along both sides of a transpose, from which lanes that load apart waste their sectors
_FEWEST = 1 << 13  # elements. With fewer, a kernel is all latency, which the plain walk hides better


def _stored(group: Group) -> list[Instruction]:
    return [x.inputs[1] if isinstance(x.op, ops.Fill) else x for x in group.body.outputs]


def _write(group: Group, walk: Walk) -> ir.Block:
    emit = Emitter(DType.i32)

    def compute(indices: list[Index]) -> None:
        """All loads come before any store, so that they are under way together."""
        lower = Unmasked(emit, group)
        with lower.reporting_once():
            values = [(at, index, lower.value(x, index)) for index in indices for at, x in enumerate(_stored(group))]
            for position, index, value in values:
                lower.store(position, index, value)

    emit.do("wait_for_inputs")
    walk.write(emit, emit.define("block", emit.call("block_x", DType.i32), MOST_ELEMENTS // walk.threads), compute)
    return emit.body


def _misfit(domain: Domain, team: Team, lanes: int) -> Dim:
    """Positive where the plain walk, along the domain's last axis, moves less than a vector at a time."""
    group, dims = domain.group, domain.dims
    if team.transposed is not None:
        return _LONG - sym.minimum(dims[team.transposed], dims[-1])
    if len(dims) > 1 and (team.lanes < lanes or domain.source_axis is not None):
        return 1
    if any(scattering_views(x) for x in _stored(group)):
        return 1
    if len(dims) == 1 or (not sym.divides(lanes, dims[-1]) and any(isinstance(x.op, ops.Pad) for x in group.body)):
        return 0  # a mask and an address for each lane cost as much as the narrow accesses do
    parts = (part for x in group.body if isinstance(x.op, ops.Concat) for part in x.inputs)
    return sym.total({length % lanes for length in (dims[-1], *(part.dims[-1] for part in parts))})


def _has_short_runs(group: Group, lanes: int) -> bool:
    """Whether a vector is pieced together from several rows of a source, so that each lane divides its own index."""
    reshapes = (x for x in group.body if isinstance(x.op, ops.Reshape) and x.dims and x.inputs[0].dims)
    return any(sym.upper(x.inputs[0].dims[-1]) < min(lanes, sym.lower(x.dims[-1])) for x in reshapes)


@family("pointwise", tier=Tier.SPECIAL)
def flat(request: Request) -> list[Kernel]:
    group, domain, stored = request.group, Domain(request.group), _stored(request.group)
    dims, team = stored[0].dims, teams(domain, request.card)[0]
    if domain.has_updates or any(x.dims != dims for x in stored) or sym.upper(sym.product(dims)) < _FEWEST:
        raise Declined("needs large, whole results of the same dims")
    if any(isinstance(x.op, ops.Dequantize) for x in group.body):
        raise Declined("needs operands that are not compressed")
    lanes, indexed = min(16 // min(x.dtype.size for x in stored), _MOST_LANES), indexed_axes(group, stored)
    walk = Walk(dims, lanes).sharing(indexed) if indexed else Walk(dims, lanes)
    if walk.axis is None or any(isinstance(x.op, ops.Concat) and x.dims == domain.dims for x in group.body):
        misfit = _misfit(domain, team, lanes)  # a join is better made part by part
    else:
        misfit = 2 * walk.vectors[walk.axis] + 1 - walk.steps  # or else most steps repeat others
    if not indexed and _has_short_runs(group, lanes):
        walk = walk.by_rows()
    divides = team.transposed is None and sym.divides(lanes, dims[-1]) and sym.symbols(*domain.dims[1:])
    if sym.upper(misfit) <= 0 and not divides:
        raise Declined("needs indices that the plain walk is slow at")
    rounds = sym.ceildiv(sym.product(dims), 128 * lanes * UNITS)
    otherwise = 24 + 5 * rounds if divides else UNWANTED  # beside a team's: more for a few blocks, and less for many
    cost = LAUNCH + 20 + otherwise * sym.is_nonnegative(-sym.minimum(misfit, sym.product(dims) + 1 - _FEWEST))
    source = Source32(f"{request.name}_flat", group, request.card)
    draft = source.draft_of(_write(group, walk), Grid(walk.blocks, walk.threads), has_tables(group), cost)
    return [replace(draft, regret=regret(domain) * (1 if misfit == 0 else 4))]
