"""Reductions over a few long rows, as in a group norm or a global pooling, which several blocks must share.

The kernel runs in phases. In phase i, each block reduces its chunk of the row for stage i, and leaves that in the
workspace. From the next phase on, each block combines those parts for itself. The last phase stores the results.
"""

from __future__ import annotations

from dataclasses import replace

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.ir import Instruction
from anyshape.compiler.symbolic import Dim
from anyshape.targets.base import Kernel
from anyshape.targets.codegen import ir
from anyshape.targets.codegen.domain import Domain
from anyshape.targets.codegen.emitter import Emitter
from anyshape.targets.codegen.group import UNITS
from anyshape.targets.codegen.lowering import Lowering
from anyshape.targets.gpu.codegen import costs
from anyshape.targets.gpu.codegen.source import CHUNKS, PHASE, Grid
from anyshape.targets.gpu.kernels.families import Declined, Request, Tier, family
from anyshape.targets.gpu.kernels.loops.rows import RowWriter, combiner
from anyshape.targets.gpu.kernels.loops.teams import LAUNCH, UNWANTED, Team, regret, splitting_teams

_RESIDENT = 4  # blocks of each multiprocessor that keep the memory busy
_LONG_ALONG, _LONG_ACROSS = 12 * 1024, 384  # vectors, from which one block takes longer than the further phases
_PART_BYTES = 8  # enough for any type


def _wanted(writer: RowWriter, units: Dim) -> tuple[Dim, Dim]:
    """Nonnegative where the rows are long enough, and where they are few enough."""
    along = writer.team.along
    long = writer.columns.count - (_LONG_ALONG if along else _LONG_ACROSS)
    return long, (units if along else 16 * _RESIDENT * units) - writer.rows.count


def _write(writer: RowWriter, reductions: list[Instruction]) -> ir.Block:
    emit, domain, lanes = writer.emit, writer.domain, writer.rows.lanes
    number, member, live = writer.begin()
    writer.chunk, writer.chunks = emit.define("chunk", emit.call("block_y", DType.i32), int(CHUNKS.hi)), CHUNKS
    row, row_mask = writer.rows.at(emit, number)
    lower, region = Lowering(emit, domain.group), _PART_BYTES * lanes * CHUNKS * writer.rows.count
    starts = {ins: emit.address(domain.group.workspace, at * region) for at, ins in enumerate(reductions)}
    parts = {ins: emit.locate(at, ins.dtype.arithmetic, alignment=_PART_BYTES * lanes) for ins, at in starts.items()}

    def place(chunk: Dim) -> Dim:
        return (chunk * writer.rows.count + number) * lanes + ir.lane(lanes)

    emit.do("wait_for_inputs")
    for phase, stage in enumerate(domain.stages):
        with emit.when(emit("eq", PHASE, phase)):
            writer.reduce_stage(stage, {lower: row}, row_mask, member)
            for ins in stage:
                emit.store(parts[ins], place(writer.chunk), lower.given[ins], emit.both(live, emit.below(member, 1)))
            emit.leave()
        for ins in stage:
            total = emit.variable(writer.nothing(ins), lanes)
            with emit.loop(CHUNKS, member, writer.team.size, "other") as other:
                emit.assign(total, emit(combiner(ins), emit.read(total), emit.load(parts[ins], place(other))))
            lower.given[ins] = writer.over_team(ins, emit.read(total))
    with emit.when(live):
        writer.store({lower: row}, row_mask, member)
    return emit.body


def _variant(request: Request, suffix: str, domain: Domain, team: Team) -> list[Kernel]:
    writer, reductions = RowWriter(domain, team, Emitter()), [ins for stage in domain.stages for ins in stage]
    long, few = _wanted(writer, 2 * request.card.units)
    if (sym.upper(long) < 0 or costs.fewest(few) < 0) and not request.options.all_variants:
        return []
    source = request.source(suffix)
    source.printer.multiples = team.multiples
    room = sym.ceildiv(_RESIDENT * UNITS, sym.maximum(writer.blocks, 1))
    chunks = sym.clamp(sym.minimum(room, writer.iterations), 1, int(CHUNKS.hi))
    heights = [chunks] * len(domain.stages) + [chunks if domain.has_element_outputs else 1]
    grids = [
        Grid(writer.blocks, team.threads, height, arguments={PHASE: phase, CHUNKS: chunks})
        for phase, height in enumerate(heights)
    ]
    workspace = len(reductions) * _PART_BYTES * writer.rows.lanes * chunks * writer.rows.count
    cost = LAUNCH - team.lanes + UNWANTED * (1 - sym.is_nonnegative(sym.minimum(*_wanted(writer, UNITS))))
    draft = source.draft(_write(writer, reductions), *grids, valid=writer.valid, cost=cost, workspace=workspace)
    return [replace(draft, regret=regret(domain))]


@family("reduce", tier=Tier.SPECIAL)
def split_rows(request: Request) -> list[Kernel]:
    """Where these are wanted they are the best, so there they cost less than any of a group's other variants."""
    domain = Domain(request.group)
    length, rows = sym.product(domain.column_dims), sym.product(domain.row_dims)
    if not domain.stages or (not isinstance(length, int) and sym.divides(length, rows)):
        raise Declined("needs rows that can be both long and few")
    teams = splitting_teams(domain, request.card)
    return [x for at, team in enumerate(teams) for x in _variant(request, f"split{at}", domain, team)]
