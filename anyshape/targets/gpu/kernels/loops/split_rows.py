"""Reductions over a few long rows, as in a group norm or a global pooling, which several blocks must share.

The kernel runs in phases. In phase i, each block reduces its chunk of the row for stage i, and leaves that in the
workspace. From the next phase on, each block combines those parts for itself. The last phase stores the results.
A variance takes no phase of its own, since each chunk leaves its moments too.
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
from anyshape.targets.codegen.emitter import Emitter, Mask
from anyshape.targets.codegen.group import UNITS
from anyshape.targets.codegen.lowering import Lowering
from anyshape.targets.gpu.codegen import costs
from anyshape.targets.gpu.codegen.source import CHUNKS, PHASE, Grid
from anyshape.targets.gpu.kernels.families import Declined, Request, Tier, family
from anyshape.targets.gpu.kernels.loops.moments import Moments, Running, average
from anyshape.targets.gpu.kernels.loops.rows import RowWriter, combiner, nothing
from anyshape.targets.gpu.kernels.loops.teams import LAUNCH, UNWANTED, Team, regret, splitting_teams

_RESIDENT = 4  # blocks of each multiprocessor that keep the memory busy. Moments leave registers for half as many
_LONG_ALONG, _LONG_ACROSS = 12 * 1024, 384  # vectors, from which one block takes longer than the further phases
_PHASE = 1800  # nanoseconds, of a further launch and of combining the parts
_LANE = 250  # nanoseconds, of combining the moments of each lane beyond four
_PART_BYTES = 8  # enough for any type


def _wanted(writer: RowWriter, units: Dim) -> tuple[Dim, Dim]:
    """Nonnegative where the rows are long enough, and where they are few enough."""
    along = writer.team.along
    long = writer.columns.count - (_LONG_ALONG if along else _LONG_ACROSS)
    return long, (units if along else 16 * _RESIDENT * units) - writer.rows.count


class _Parts:
    """One value for each chunk of each row, in the workspace."""

    def __init__(self, writer: RowWriter, slot: int, dtype: DType, number: Dim) -> None:
        self._emit, self._lanes, self._rows, self._number = writer.emit, writer.rows.lanes, writer.rows.count, number
        start = self._emit.address(writer.domain.group.workspace, slot * _slot_bytes(writer, CHUNKS))
        self._pointer = self._emit.locate(start, dtype.arithmetic, alignment=_PART_BYTES * self._lanes)

    def _place(self, chunk: Dim) -> Dim:
        return (chunk * self._rows + self._number) * self._lanes

    def store(self, chunk: Dim, x: ir.Value, mask: Mask) -> None:
        self._emit.store(self._pointer, self._place(chunk) + ir.lane(self._lanes), x, mask)

    def load(self, chunk: Dim, uniform: bool = False) -> ir.Value:
        return self._emit.load(self._pointer, self._place(chunk) + (0 if uniform else ir.lane(self._lanes)))


def _slot_bytes(writer: RowWriter, chunks: Dim) -> Dim:
    return _PART_BYTES * writer.rows.lanes * chunks * writer.rows.count


def _slots(writer: RowWriter) -> list[Instruction]:
    """The reductions, and then the sums of deviations again, for their counts."""
    return [*(ins for stage in writer.domain.stages for ins in stage), *writer.deviations]


def _write(writer: RowWriter) -> ir.Block:
    emit, lanes = writer.emit, writer.rows.lanes
    number, member, live = writer.begin()
    writer.chunk, writer.chunks = emit.define("chunk", emit.call("block_y", DType.i32), int(CHUNKS.hi)), CHUNKS
    row, row_mask = writer.rows.at(emit, number)
    lower, leads = Lowering(emit, writer.domain.group), emit.both(live, emit.below(member, 1))
    slots = [(ins, _Parts(writer, at, ins.dtype, number)) for at, ins in enumerate(_slots(writer))]
    parts, counts = dict(slots[::-1]), dict(slots)

    emit.do("wait_for_inputs")
    for phase, stage in enumerate(writer.walks):
        with emit.when(emit("eq", PHASE, phase)):
            for (_, ins), own in writer.reduce_stage(stage, {lower: row}, row_mask, member).items():
                count = emit("mul", writer.over_team(ins, own.count), writer.columns.lanes)
                mean = average(emit, lower.given[writer.deviations[ins].total], count)
                counts[ins].store(writer.chunk, count, leads)
                parts[ins].store(writer.chunk, writer.over_team(ins, own.about(emit, mean)), leads)
            for ins in stage:
                parts[ins].store(writer.chunk, lower.given[ins], leads)
            emit.leave()
        totals = {ins: emit.variable(nothing(emit, ins), lanes) for ins in stage}
        running = {ins: Running(emit, nothing(emit, ins), lanes) for ins in writer.deviations if phase == 0}
        with emit.loop(CHUNKS, member, writer.team.size, "other") as other:
            loaded = {ins: parts[ins].load(other) for ins in (*stage, *running)}
            for ins, moments in running.items():
                count = counts[ins].load(other, uniform=True)
                moments.add(Moments(count, average(emit, loaded[writer.deviations[ins].total], count), loaded[ins]))
            for ins, total in totals.items():
                emit.assign(total, emit(combiner(ins), emit.read(total), loaded[ins]))
        for ins, total in totals.items():
            lower.given[ins] = writer.over_team(ins, emit.read(total))
        for ins, moments in running.items():
            writer.finish_deviations(lower, ins, row, row_mask, moments.read())
    with emit.when(live):
        writer.store({lower: row}, row_mask, member)
    return emit.body


def _variant(request: Request, suffix: str, domain: Domain, team: Team) -> list[Kernel]:
    writer = RowWriter(domain, team, Emitter())
    long, few = _wanted(writer, 2 * request.card.units)
    if (sym.upper(long) < 0 or costs.fewest(few) < 0) and not request.options.all_variants:
        return []
    source = request.source(suffix)
    source.printer.multiples = team.multiples
    room = (_RESIDENT // 2 if writer.deviations else _RESIDENT) * UNITS // sym.maximum(writer.blocks, 1)
    chunks = sym.clamp(sym.minimum(room, writer.iterations), 1, int(CHUNKS.hi))
    heights = [chunks] * len(writer.walks) + [chunks if domain.has_element_outputs else 1]
    grids = [
        Grid(writer.blocks, team.threads, height, arguments={PHASE: phase, CHUNKS: chunks})
        for phase, height in enumerate(heights)
    ]
    workspace = len(_slots(writer)) * _slot_bytes(writer, chunks)
    if team.along:  # there a cost is only a rank, so these are the best wherever they are wanted
        cost = LAUNCH - team.lanes + UNWANTED * (1 - sym.is_nonnegative(sym.minimum(*_wanted(writer, UNITS))))
    else:
        cost = writer.cost(chunks) + _PHASE * len(writer.walks) + _LANE * (team.lanes - 4) * bool(writer.deviations)
    draft = source.draft(_write(writer), *grids, valid=writer.valid, cost=cost, workspace=workspace)
    return [replace(draft, regret=regret(domain))]


@family("reduce", tier=Tier.SPECIAL)
def split_rows(request: Request) -> list[Kernel]:
    domain = Domain(request.group)
    length, rows = sym.product(domain.column_dims), sym.product(domain.row_dims)
    if not domain.stages or (not isinstance(length, int) and sym.divides(length, rows)):
        raise Declined("needs rows that can be both long and few")
    teams = splitting_teams(domain, request.card)
    return [x for at, team in enumerate(teams) for x in _variant(request, f"split{at}", domain, team)]
