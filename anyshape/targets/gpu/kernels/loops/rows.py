"""The GPU schedule of pointwise and reduce groups.

A team of threads takes each row, and a thread takes a vector at a time: along the row, or across adjacent rows.
A row that fits in its team's registers is unrolled, so each element is loaded once however many stages read it.
"""

from __future__ import annotations

from collections.abc import Iterator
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
from anyshape.targets.gpu.codegen.hoisting import around_the_wait
from anyshape.targets.gpu.codegen.source import INT_MAX, Grid
from anyshape.targets.gpu.kernels.families import Request, Tier, family
from anyshape.targets.gpu.kernels.loops.teams import SPREAD, Team, decoding_time, regret, teams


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
        grid, cost = Grid(writer.blocks, team.threads), team.cost(writer.blocks, writer.columns.count)
        draft = source.draft(writer.write(card), grid, valid=writer.valid, cost=cost + decoding_time(request.group))
        drafts.append(replace(draft, regret=regret(domain)))
    return drafts


def combiner(reduction: Instruction) -> str:
    assert isinstance(reduction.op, ops.Reduce)
    return reduction.op.combiner


class RowWriter:
    """Writes a team's work. Of a row's iterations, it takes one in every `chunks`, from iteration `chunk` on."""

    def __init__(self, domain: Domain, team: Team, emit: Emitter) -> None:
        self.domain, self.team, self.emit = domain, team, emit
        dims = domain.row_dims
        dims = replaced(dims, len(dims) - 2, sym.ceildiv(dims[-2], team.coarsening)) if team.coarsening > 1 else dims
        dims = dims if team.spread is None else replaced(dims, team.spread, dims[team.spread] // SPREAD)
        self.rows = _Vectors(dims, 1 if team.along else team.lanes, transposed=team.transposed)
        self.columns = _Vectors(domain.column_dims, team.lanes if team.along else 1, bool(team.multiples))
        self.chunk: Dim = 0
        self.chunks: Dim = 1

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
        valid += [self.domain.row_dims[-2] - team.coarsening] if team.coarsening > 1 else []
        return sym.minimum(0, *valid)

    def write(self, card: Card) -> ir.Block:
        emit, group = self.emit, self.domain.group
        number, member, live = self.begin()
        first, row_mask = self.rows.at(emit, number)
        opening = len(emit.body)
        rows = {Lowering(emit, group): row for row in self._coarsened(first)}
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
            if domain.has_element_outputs:
                for column, mask in self._columns(member):
                    domain.store_element(lower, row, column, emit.both(row_mask, mask))
            if domain.has_row_outputs:
                with emit.when(emit.below(member + self.chunk, 1)):
                    domain.store_row(lower, row, row_mask)

    def _coarsened(self, row: Index) -> list[Index]:
        """The rows that a thread takes together. At the end of a line they overlap those before, and need no mask."""
        if (axis := self.team.spread) is not None:
            return [replaced(row, axis, row[axis] + part * self.rows.dims[axis]) for part in range(SPREAD)]
        if (count := self.team.coarsening) == 1:
            return [row]
        starts = self.domain.row_dims[-2] - count + 1
        start = self.emit.define("start", self.emit("min", row[-2] * count, starts - 1), starts)
        return [replaced(row, len(row) - 2, start + step) for step in range(count)]

    def reduce(self, rows: dict[Lowering, Index], row_mask: Mask, member: Dim) -> None:
        """Give each lowering the values of all the reductions at its row."""
        for stage in self.domain.stages:
            self.reduce_stage(stage, rows, row_mask, member)

    def reduce_stage(self, stage: list[Instruction], rows: dict[Lowering, Index], row_mask: Mask, member: Dim) -> None:
        emit, team = self.emit, self.team
        totals = {(lower, ins): emit.variable(self.nothing(ins), team.lanes) for lower in rows for ins in stage}
        for column, mask in self._columns(member):
            for (lower, ins), total in totals.items():
                x = self.domain.operand(lower, ins, rows[lower], column, emit.both(row_mask, mask))
                emit.assign(total, emit(combiner(ins), emit.read(total), emit.masked(mask, x, self.nothing(ins))))
        for (lower, ins), total in totals.items():
            x = emit.read(total)
            lower.given[ins] = self.over_team(ins, emit.combine(combiner(ins), x) if team.along else x)

    def nothing(self, reduction: Instruction) -> ir.Value:
        return self.emit.value(identity(combiner(reduction), reduction.dtype), reduction.dtype.arithmetic)

    def over_team(self, reduction: Instruction, x: ir.Value) -> ir.Value:
        if (team := self.team).size == 1:
            return x
        stride = 1 if team.along else team.threads // team.size
        callee = f"team_reduce<{combiner(reduction).title()}, {team.size}, {stride}, {team.threads}>"
        self.emit.emit(ir.Call(shared := ir.Value(x.dtype, x.lanes), callee, (x,)))
        return shared

    def _columns(self, member: Dim) -> Iterator[tuple[Index, Mask]]:
        """Each vector of the row that this thread takes. The caller's loop body lands inside the emitted loop."""
        emit, team, count = self.emit, self.team, self.columns.count
        span = team.size * team.steps
        with emit.loop(self.iterations, self.chunk, self.chunks, "iteration") as iteration:
            for step in range(team.steps):
                number = iteration * span + step * team.size + member
                column, tail = self.columns.at(emit, number)
                yield column, emit.both(emit.below(number, count), tail)
