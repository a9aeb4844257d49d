"""The GPU schedule of pointwise and reduce groups.

A team of threads takes each row, and a thread takes a vector at a time: along the row, or across adjacent rows.
A row that fits in its team's registers is unrolled, so each element is loaded once however many stages read it.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from anyshape import ops
from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.ir import Instruction
from anyshape.compiler.shape import Dims, Index, unflatten
from anyshape.compiler.symbolic import Dim
from anyshape.ops.reduction import identity
from anyshape.ops.views import replaced
from anyshape.targets.codegen import ir
from anyshape.targets.codegen.emitter import Emitter, Mask
from anyshape.targets.codegen.frame import Frame
from anyshape.targets.codegen.group import Group
from anyshape.targets.codegen.lowering import Lowering
from anyshape.targets.gpu.cards import Card
from anyshape.targets.gpu.hoisting import around_the_wait
from anyshape.targets.gpu.source import INT_MAX, Draft, Grid, Source
from anyshape.targets.gpu.teams import Team, teams


@dataclass(frozen=True)
class _Vectors:
    """Dims, cut into vectors along the last. If they are `whole`, the variant runs only where no tail is left."""

    dims: Dims
    lanes: int
    whole: bool = False

    @property
    def grid(self) -> Dims:
        return (*self.dims[:-1], sym.ceildiv(self.dims[-1], self.lanes)) if self.dims else ()

    @property
    def count(self) -> Dim:
        return sym.product(self.grid)

    def at(self, emit: Emitter, number: Dim) -> tuple[Index, Mask]:
        """The index of each lane in the vector of that number, and the mask that hides a tail."""
        index = unflatten(number, self.grid)
        if self.lanes == 1:
            return index, None
        last = index[-1] * self.lanes + ir.lane(self.lanes)
        even = self.whole or sym.divides(self.lanes, self.dims[-1])
        return (*index[:-1], last), None if even else emit.below(last, self.dims[-1])


def variants(name: str, group: Group, card: Card) -> list[Draft]:
    frame, drafts = Frame(group), []
    choices = teams(frame, card)
    for number, team in enumerate(choices):
        source = Source(name if len(choices) == 1 else f"{name}_v{number}", group, card)
        source.printer.multiples = team.multiples
        schedule = Schedule(frame, team, Emitter())
        blocks = sym.ceildiv(schedule.rows.count, team.threads // team.size)
        valid = [-(symbol % step) for symbol, step in team.multiples.items()]
        valid += [] if team.loops else [team.size * team.steps - schedule.columns.count]
        valid += [frame.row_dims[-2] - team.abreast] if team.abreast > 1 else []
        cost = team.cost(blocks, schedule.columns.count)
        drafts.append(
            source.draft(schedule.write(card), Grid(blocks, team.threads), valid=sym.minimum(0, *valid), cost=cost)
        )
    return drafts


class Schedule:
    def __init__(self, frame: Frame, team: Team, emit: Emitter) -> None:
        self.frame, self.team, self.emit = frame, team, emit
        dims = frame.row_dims
        dims = replaced(dims, len(dims) - 2, sym.ceildiv(dims[-2], team.abreast)) if team.abreast > 1 else dims
        self.rows = _Vectors(dims, 1 if team.along else team.lanes)
        self.columns = _Vectors(frame.column_dims, team.lanes if team.along else 1, bool(team.multiples))

    def write(self, card: Card) -> ir.Block:
        emit, frame, team = self.emit, self.frame, self.team
        slots = team.threads // team.size
        thread = emit.define("thread", emit.call("thread_id", DType.i32), team.threads)
        block = emit.define("block", emit.call("block_x", DType.i32), INT_MAX)
        member, slot = (thread % team.size, thread // team.size) if team.along else (thread // slots, thread % slots)
        number = emit.value(block * slots + slot)
        live: Mask = emit("lt", number, self.rows.count)
        if team.size == 1:
            with emit.when(emit("not", live or number)):
                emit.leave()
            live = None
        else:  # spare teams repeat the last row, since every thread must reach the reductions
            number = emit("min", number, self.rows.count - 1)
        first, row_mask = self.rows.at(emit, emit.define("row", number, self.rows.count))
        opening = len(emit.body)
        rows = {Lowering(emit, frame.group): row for row in self._abreast(first)}
        self.reduce(rows, row_mask, member)
        with emit.when(live):
            for lower, row in rows.items():
                if frame.has_element_outputs:
                    for column, mask in self._columns(member):
                        frame.store_element(lower, row, column, emit.both(row_mask, mask))
                if frame.has_row_outputs:
                    with emit.when(emit.below(member, 1)):
                        frame.store_row(lower, row, row_mask)
        return [*emit.body[:opening], *around_the_wait(emit.body[opening:], frame.group, card, team.early_weights)]

    def _abreast(self, row: Index) -> list[Index]:
        """The rows that a thread takes together. At the end of a line they overlap those before, and need no mask."""
        if (count := self.team.abreast) == 1:
            return [row]
        starts = self.frame.row_dims[-2] - count + 1
        start = self.emit.define("start", self.emit("min", row[-2] * count, starts - 1), starts)
        return [replaced(row, len(row) - 2, start + step) for step in range(count)]

    def reduce(self, rows: dict[Lowering, Index], row_mask: Mask, member: Dim) -> None:
        """Give each lowering the values of all the reductions at its row."""
        for stage in self.frame.stages:
            self._stage(stage, rows, row_mask, member)

    def _stage(self, stage: list[Instruction], rows: dict[Lowering, Index], row_mask: Mask, member: Dim) -> None:
        emit, team = self.emit, self.team
        combiners = {ins: ins.op.combiner for ins in stage if isinstance(ins.op, ops.Reduce)}
        starts = {ins: emit.value(identity(combiners[ins], ins.dtype), ins.dtype.arithmetic) for ins in stage}
        totals = {(lower, ins): emit.variable(starts[ins], team.lanes) for lower in rows for ins in stage}
        for column, mask in self._columns(member):
            for (lower, ins), total in totals.items():
                x = self.frame.operand(lower, ins, rows[lower], column, emit.both(row_mask, mask))
                emit.assign(total, emit(combiners[ins], emit.read(total), emit.masked(mask, x, starts[ins])))
        for (lower, ins), total in totals.items():
            x = emit.combine(combiners[ins], emit.read(total)) if team.along else emit.read(total)
            if team.size > 1:
                stride = 1 if team.along else team.threads // team.size
                callee = f"team_reduce<{combiners[ins].title()}, {team.size}, {stride}, {team.threads}>"
                emit.emit(ir.Call(shared := ir.Value(x.dtype, x.lanes), callee, (x,)))
                x = shared
            lower.given[ins] = x

    def _columns(self, member: Dim) -> Iterator[tuple[Index, Mask]]:
        """Each vector of the row that this thread takes. The caller's loop body lands inside the emitted loop."""
        emit, team, count = self.emit, self.team, self.columns.count
        span = team.size * team.steps
        with emit.loop(sym.ceildiv(count, span) if team.loops else 1, hint="lap") as lap:
            for step in range(team.steps):
                number = lap * span + step * team.size + member
                column, tail = self.columns.at(emit, number)
                yield column, emit.both(emit.below(number, count), tail)
