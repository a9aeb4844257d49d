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
from anyshape.compiler.shape import Dims, Index, unflatten
from anyshape.compiler.symbolic import Dim
from anyshape.ops.reduction import identity
from anyshape.targets.codegen import ir
from anyshape.targets.codegen.emitter import Emitter, Mask
from anyshape.targets.codegen.frame import Frame
from anyshape.targets.codegen.group import UNITS, Group
from anyshape.targets.codegen.lowering import Lowering
from anyshape.targets.gpu.cards import Card
from anyshape.targets.gpu.source import INT_MAX, Draft, Grid, Source

_BLOCK = 128  # threads, unless a team is larger
_REGISTER_VECTORS = 4  # how much of a row one thread holds


@dataclass(frozen=True)
class _Vectors:
    """Dims, cut into vectors along the last."""

    dims: Dims
    lanes: int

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
        return (*index[:-1], last), None if sym.divides(self.lanes, self.dims[-1]) else emit.below(last, self.dims[-1])


def _lanes(group: Group, dims: Dims) -> int:
    """Enough for 16-byte accesses to the narrowest floats, or fewer where that makes a static size come out even."""
    sizes = [x.dtype.size for x in (*group.body.parameters, *group.body.outputs) if x.dtype.is_float]
    lanes = 16 // min(sizes, default=4)
    last = dims[-1] if dims else 1
    while isinstance(last, int) and last % lanes and (len(dims) > 1 or last < lanes):
        lanes //= 2
    return lanes


def _power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def variants(name: str, group: Group, card: Card) -> list[Draft]:
    frame = Frame(group)
    along = frame.reduces_innermost
    rows = _Vectors(frame.row_dims, 1 if along else _lanes(group, frame.row_dims))
    columns = _Vectors(frame.column_dims, _lanes(group, frame.column_dims) if along else 1)
    count, most = columns.count, 1024 if card.is_nvidia else 256
    choices: list[tuple[int, int | None]]  # the team's size, and the vectors that each member unrolls
    if not along:
        small = isinstance(count, int) and count <= 16
        choices = [(1, int(sym.upper(count)))] if small else [(1, None), (16, None)]
    elif isinstance(count, int):
        team = min(max(_power_of_two(-(-count // _REGISTER_VECTORS)), min(_power_of_two(count), 16)), most)
        choices = [(team, -(-count // team) if count <= 2 * _REGISTER_VECTORS * team else None)]
    else:
        # Each element has a mask, which at wave 64 takes two of the hundred scalar registers.
        held = min(_REGISTER_VECTORS, 16 // columns.lanes) if card.wave == 64 else _REGISTER_VECTORS
        choices = [(16, min(held, 2)), (card.wave, held), (256, held), (most, None)]
    drafts = []
    for rank, (team, unrolled) in enumerate(choices):
        source = Source(name if len(choices) == 1 else f"{name}_v{rank}", group, card)
        threads = max(team, _BLOCK) if along or team == 1 else 256
        blocks = sym.ceildiv(rows.count, threads // team)
        body = _Schedule(frame, rows, columns, team, unrolled, threads).write()
        cost = rank if along else sym.ceildiv(blocks, 8 * UNITS) * (sym.ceildiv(count, team) + team // 2)
        valid = 0 if unrolled is None else team * unrolled - count
        drafts.append(source.draft(body, Grid(blocks, threads), valid=valid, cost=cost))
    return drafts


@dataclass
class _Schedule:
    frame: Frame
    rows: _Vectors
    columns: _Vectors
    team: int
    unrolled: int | None
    threads: int

    def write(self) -> ir.Block:
        emit, frame, teams = Emitter(), self.frame, self.threads // self.team
        lower, along = Lowering(emit, frame.group), frame.reduces_innermost
        thread = emit.define("thread", emit.call("thread_id", DType.i32), self.threads)
        block = emit.define("block", emit.call("block_x", DType.i32), INT_MAX)
        member, slot = (thread % self.team, thread // self.team) if along else (thread // teams, thread % teams)
        number = emit.value(block * teams + slot)
        emit.do("wait_for_inputs")
        live: Mask = emit("lt", number, self.rows.count)
        if self.team == 1:
            with emit.when(emit("not", live or number)):
                emit.leave()
            live = None
        else:  # spare teams repeat the last row, since every thread must reach the reductions
            number = emit("min", number, self.rows.count - 1)
        row, row_mask = self.rows.at(emit, emit.define("row", number, self.rows.count))
        for stage in frame.stages:
            lanes = max(self.rows.lanes, self.columns.lanes)
            combiners = [ins.op.combiner for ins in stage if isinstance(ins.op, ops.Reduce)]
            starts = [emit.value(identity(c, ins.dtype), ins.dtype.arithmetic) for c, ins in zip(combiners, stage)]
            totals = [emit.variable(start, lanes) for start in starts]
            for column, mask in self._columns(emit, member):
                for ins, combiner, start, total in zip(stage, combiners, starts, totals):
                    x = emit.masked(mask, frame.operand(lower, ins, row, column, emit.both(row_mask, mask)), start)
                    emit.assign(total, emit(combiner, emit.read(total), x))
            for ins, combiner, total in zip(stage, combiners, totals):
                x = emit.combine(combiner, emit.read(total)) if along else emit.read(total)
                if self.team > 1:
                    callee = f"team_reduce<{combiner.title()}, {self.team}, {1 if along else teams}, {self.threads}>"
                    emit.emit(ir.Call(shared := ir.Value(x.dtype, x.lanes), callee, (x,)))
                    x = shared
                lower.given[ins] = x
        with emit.when(live):
            if frame.has_element_outputs:
                for column, mask in self._columns(emit, member):
                    frame.store_element(lower, row, column, emit.both(row_mask, mask))
            if frame.has_row_outputs:
                with emit.when(emit.below(member, 1)):
                    frame.store_row(lower, row, row_mask)
        return emit.body

    def _columns(self, emit: Emitter, member: Dim) -> Iterator[tuple[Index, Mask]]:
        """Each vector of the row that this thread takes. The caller's loop body lands inside the emitted loop."""
        if self.unrolled is None:
            with emit.loop(self.columns.count, member, self.team, "column") as number:
                yield self.columns.at(emit, number)
            return
        for step in range(self.unrolled):
            number = member + step * self.team
            column, tail = self.columns.at(emit, number)
            yield column, emit.both(emit.below(number, self.columns.count), tail)
