"""The GPU schedule of pointwise and reduce groups.

A team of threads takes each row, and a thread takes a vector at a time: along the row, or across adjacent rows.
A row that fits in its team's registers is unrolled, so each element is loaded once however many stages read it.
"""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass, replace

from anyshape import ops
from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.ir import Instruction
from anyshape.compiler.shape import Dims, Index, unflatten
from anyshape.compiler.symbolic import Dim
from anyshape.ops.reduction import identity
from anyshape.ops.views import replaced
from anyshape.targets.base import Kernel
from anyshape.targets.codegen import ir
from anyshape.targets.codegen.domain import Domain
from anyshape.targets.codegen.emitter import Emitter, Mask
from anyshape.targets.codegen.lowering import Lowering
from anyshape.targets.gpu.cards import Card
from anyshape.targets.gpu.codegen.hoisting import around_the_wait, inputs_first
from anyshape.targets.gpu.codegen.source import INT_MAX, Grid
from anyshape.targets.gpu.kernels.families import Request, Tier, family
from anyshape.targets.gpu.kernels.loops.moments import Moments, Running, deviations
from anyshape.targets.gpu.kernels.loops.teams import LAUNCH, SPREAD, Team, decoding_time, regret, teams


@dataclass(frozen=True)
class _Vectors:
    """Dims, cut into vectors along the last. If they are `whole`, the variant runs only where no tail is left.

    They are numbered in row-major order, or else in pairs along the `transposed` axis. Neighbouring threads then read
    adjacent elements of a transposed input, and a pair of them still writes a whole sector.
    """

    dims: Dims
    lanes: int
    whole: bool = False
    transposed: int | None = None

    @property
    def grid(self) -> Dims:
        if (axis := self.transposed) is not None:
            others = (dim for at, dim in enumerate(self.dims[:-1]) if at != axis)
            return (*others, sym.ceildiv(self.dims[-1], 2 * self.lanes), self.dims[axis], 2)
        return (*self.dims[:-1], sym.ceildiv(self.dims[-1], self.lanes)) if self.dims else ()

    @property
    def count(self) -> Dim:
        return sym.product(self.grid)

    def at(self, emit: Emitter, number: Dim) -> tuple[Index, Mask]:
        """The index of each lane in the vector of that number, and the mask that hides a tail."""
        index, together = unflatten(number, self.grid), self.lanes
        if (axis := self.transposed) is not None:
            *others, pair, along, half = index
            index, together = (*others[:axis], along, *others[axis:], 2 * pair + half), 2 * self.lanes
        if self.lanes == 1:
            return index, None
        last = index[-1] * self.lanes + ir.lane(self.lanes)
        even = self.whole or sym.divides(together, self.dims[-1])
        return (*index[:-1], last), None if even else emit.below(last, self.dims[-1])


@family("pointwise", "reduce", tier=Tier.PORTABLE)
def rows(request: Request) -> list[Kernel]:
    domain, card, drafts = Domain(request.group), request.card, []
    choices = teams(domain, card)
    for number, team in enumerate(choices):
        source = request.source("" if len(choices) == 1 else f"v{number}")
        source.printer.multiples = team.multiples
        writer = RowWriter(domain, team, Emitter())
        grid, cost = Grid(writer.blocks, team.threads), writer.cost(1)
        draft = source.draft(writer.write(card), grid, valid=writer.valid, cost=cost + decoding_time(request.group))
        spares = LAUNCH * (team.spread is None and choices[-1].spread is not None)  # a spread thread's longer way
        drafts.append(replace(draft, regret=regret(domain) + spares))
    return drafts


def combiner(reduction: Instruction) -> str:
    assert isinstance(reduction.op, ops.Reduce)
    return reduction.op.combiner


def nothing(emit: Emitter, reduction: Instruction) -> ir.Value:
    return emit.value(identity(combiner(reduction), reduction.dtype), reduction.dtype.arithmetic)


class RowWriter:
    """Writes a team's work. Of a row's iterations, it takes one in every `chunks`, from iteration `chunk` on."""

    def __init__(self, domain: Domain, team: Team, emit: Emitter) -> None:
        self.domain, self.team, self.emit = domain, team, emit
        dims = domain.row_dims
        dims = dims if team.spread is None else replaced(dims, team.spread, sym.ceildiv(dims[team.spread], SPREAD))
        self.rows = _Vectors(dims, 1 if team.along else team.lanes, transposed=team.transposed)
        self.columns = _Vectors(domain.column_dims, team.lanes if team.along else 1, bool(team.multiples))
        self.chunk: Dim = 0
        self.chunks: Dim = 1
        self.deviations = deviations(domain) if team.loops else {}  # these need no walk of their own

    @property
    def blocks(self) -> Dim:
        return sym.ceildiv(self.rows.count, self.team.threads // self.team.size)

    @property
    def iterations(self) -> Dim:
        return sym.ceildiv(self.columns.count, self.team.size * self.team.steps) if self.team.loops else 1

    @property
    def valid(self) -> Dim:
        team = self.team
        valid = [-(symbol % step) for symbol, step in team.multiples.items()]
        valid += [] if team.loops else [team.size * team.steps - self.columns.count]
        return sym.minimum(0, *valid)

    def cost(self, chunks: Dim) -> Dim:
        walks = len(self.walks) + self.domain.has_element_outputs
        vectors = sym.ceildiv(self.columns.count, chunks)
        return self.team.cost(self.rows.count * chunks, vectors, walks)

    def write(self, card: Card) -> ir.Block:
        emit, group = self.emit, self.domain.group
        number, member, live = self.begin()
        first, row_mask = self.rows.at(emit, number)
        opening = len(emit.body)
        rows = {Lowering(emit, group): row for row in self._spread(first)}
        self.reduce(rows, row_mask, member)
        with emit.when(live):
            self.store(rows, row_mask, member)
        return [*emit.body[:opening], *around_the_wait(emit.body[opening:], group, card, self.team.early_weights)]

    def begin(self) -> tuple[Dim, Dim, Mask]:
        """This thread's row, or vector of rows; its number in its team; and whether the row is its own."""
        emit, team = self.emit, self.team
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
        return emit.define("row", number, self.rows.count), member, live

    def store(self, rows: dict[Lowering, Index], row_mask: Mask, member: Dim) -> None:
        emit, domain = self.emit, self.domain
        for lower, row in rows.items():
            if domain.has_element_outputs and self.team.loops:
                self._store_backwards(lower, row, row_mask, member)
            elif domain.has_element_outputs:
                with lower.reporting_once():
                    for column, mask in self._columns(0, member):
                        domain.store_element(lower, row, column, emit.both(row_mask, mask))
            if domain.has_row_outputs:
                with emit.when(emit.below(member + self.chunk, 1)):
                    domain.store_row(lower, row, row_mask)

    def _store_backwards(self, lower: Lowering, row: Index, row_mask: Mask, member: Dim) -> None:
        """The cache still holds the row's end. Spare threads load its last vector, so that no load needs a mask."""
        emit, count, iterations = self.emit, self.columns.count, self.iterations
        with emit.loop(iterations, self.chunk, self.chunks, "iteration") as iteration:
            opening = len(emit.block)
            with lower.reporting_once():
                for number in self._numbers(iterations - 1 - iteration, member):
                    column, tail = self.columns.at(emit, emit.define("vector", emit("min", number, count - 1), count))
                    self.domain.store_element(lower, row, column, emit.both(row_mask, tail), emit.below(number, count))
            emit.block[opening:] = inputs_first(emit.block[opening:], self.domain.group)

    def _spread(self, row: Index) -> list[Index]:
        """The rows that a thread takes together. Any beyond the end repeat the last, and need no mask."""
        if (axis := self.team.spread) is None:
            return [row]
        places, extent = [row[axis] + part * self.rows.dims[axis] for part in range(SPREAD)], self.domain.row_dims[axis]
        if not sym.divides(SPREAD, extent):
            places = [self.emit.define("at", self.emit("min", at, extent - 1), extent) for at in places]
        return [replaced(row, axis, at) for at in places]

    def reduce(self, rows: dict[Lowering, Index], row_mask: Mask, member: Dim) -> None:
        """Give each lowering the values of all the reductions at its row."""
        for stage in self.walks:
            for (lower, ins), moments in self.reduce_stage(stage, rows, row_mask, member).items():
                self.finish_deviations(lower, ins, rows[lower], row_mask, moments)

    @property
    def walks(self) -> list[list[Instruction]]:
        """The stages that go along the row."""
        return [stage for stage in self.domain.stages if stage[0] not in self.deviations]

    def reduce_stage(
        self, stage: list[Instruction], rows: dict[Lowering, Index], row_mask: Mask, member: Dim
    ) -> dict[tuple[Lowering, Instruction], Moments]:
        """Returns this thread's moments for the sums of deviations that follow from the stage."""
        emit, lanes = self.emit, self.team.lanes
        totals = {(lower, ins): emit.variable(nothing(emit, ins), lanes) for lower in rows for ins in stage}
        running = {
            (lower, ins): Running(emit, nothing(emit, ins), lanes)
            for lower in rows
            for ins, own in self.deviations.items()
            if own.total in stage
        }

        def operand(lower: Lowering, ins: Instruction, column: Index, mask: Mask) -> ir.Value:
            return self.domain.operand(lower, ins, rows[lower], column, emit.both(row_mask, mask))

        with emit.loop(self.iterations, self.chunk, self.chunks, "iteration") as iteration, ExitStack() as watches:
            for lower in rows:
                watches.enter_context(lower.reporting_once())
            columns = self._columns(iteration, member)
            for column, mask in columns:
                for (lower, ins), total in totals.items():
                    x = emit.masked(mask, operand(lower, ins, column, mask), nothing(emit, ins))
                    emit.assign(total, emit(combiner(ins), emit.read(total), x))
            for (lower, ins), moments in running.items():
                summed = self.deviations[ins].total
                moments.add(Moments.of(emit, [(operand(lower, summed, *at), at[1]) for at in columns]))
        for (lower, ins), total in totals.items():
            lower.given[ins] = self.over_team(ins, emit.read(total))
        return {key: moments.read() for key, moments in running.items()}

    def finish_deviations(self, lower: Lowering, ins: Instruction, row: Index, mask: Mask, moments: Moments) -> None:
        centre = lower.value(self.deviations[ins].centre, self.domain.index(row, (0,) * len(self.domain.axes)), mask)
        lower.given[ins] = self.over_team(ins, moments.about(self.emit, centre))

    def over_team(self, reduction: Instruction, x: ir.Value) -> ir.Value:
        team = self.team
        x = self.emit.combine(combiner(reduction), x) if team.along else x
        if team.size == 1:
            return x
        stride = 1 if team.along else team.threads // team.size
        callee = f"team_reduce<{combiner(reduction).title()}, {team.size}, {stride}, {team.threads}>"
        self.emit.emit(ir.Call(shared := ir.Value(x.dtype, x.lanes), callee, (x,)))
        return shared

    def _numbers(self, iteration: Dim, member: Dim) -> list[Dim]:
        """Those of the row's vectors that this thread takes in an iteration."""
        return [(iteration * self.team.steps + step) * self.team.size + member for step in range(self.team.steps)]

    def _columns(self, iteration: Dim, member: Dim) -> list[tuple[Index, Mask]]:
        emit, count = self.emit, self.columns.count
        vectors = [(number, *self.columns.at(emit, number)) for number in self._numbers(iteration, member)]
        return [(column, emit.both(emit.below(number, count), tail)) for number, column, tail in vectors]
