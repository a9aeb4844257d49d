"""The kernels of the ops whose elements depend on one another, written once for every target.

Each is a number of independent tasks. A task is run by a team: one thread, or a GPU's block of them. No result
depends on the order in which tasks or members run, so there are no atomics and every run gives the same bits.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

from anyshape import ops
from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.shape import Index, flatten, unflatten
from anyshape.compiler.symbolic import Dim
from anyshape.ops.reduction import identity
from anyshape.targets.codegen.emitter import Emitter
from anyshape.targets.codegen.group import Group
from anyshape.targets.codegen.ir import Pointer, Value, lane
from anyshape.targets.codegen.lowering import Lowering, output_offset


@dataclass(frozen=True)
class Team:
    """How a target runs a task: with `size` threads, a power of two, each worth giving about `grain` elements.

    `run` is how many adjacent elements a thread should take. It is 1 where neighbouring threads share their loads.
    It takes them `lanes` at a time.
    """

    size: int
    grain: int
    run: int = 1
    lanes: int = 1


@dataclass(frozen=True)
class Member:
    """One thread of a team, as its code is written."""

    lower: Lowering
    team: int
    number: Dim = 0

    def share(self, stop: Dim, start: Dim = 0, hint: str = "i") -> AbstractContextManager[Dim]:
        """A loop over this member's part of a range."""
        return self.lower.emit.loop(stop, start + self.number, self.team, hint)

    def meet(self) -> None:
        """Wait for the others, and see what they wrote. Every member must come."""
        if self.team > 1:
            self.lower.emit.do("barrier")


@dataclass(frozen=True)
class Tasks:
    count: Dim
    steps: Dim  # that one member takes in one task, roughly
    write: Callable[[Member, Dim], None]  # emits the task of a given number
    workspace: Dim = 0


def _named(emit: Emitter, hint: str, x: Dim) -> Dim:
    """A nonnegative size as one symbol, so that what is computed from it stays short."""
    return x if isinstance(x, int) else emit.define(hint, emit.value(x))


def cumulative(group: Group, team: Team) -> Tasks:
    """One thread scans a row."""
    op, (x,) = group.anchor.op, group.anchor.inputs
    assert isinstance(op, ops.Cumulative) and team.size == 1
    length, dtype = x.dims[-1], x.dtype.arithmetic

    def write(member: Member, task: Dim) -> None:
        lower, emit, row = member.lower, member.lower.emit, unflatten(task, x.dims[:-1])
        total = emit.variable(emit.value(identity(op.combiner, dtype), dtype))
        with emit.loop(length) as i:
            emit.assign(total, emit(op.combiner, emit.read(total), lower.value(x, (*row, i))))
            lower.store(0, (*row, i), emit.read(total))

    return Tasks(sym.product(x.dims[:-1]), length, write)


def scatter(group: Group, team: Team) -> Tasks:
    """A task owns a band of the places that indices address. It copies them, and applies the updates that go there.

    Every task reads all the indices, so a band is made long enough for its copy to outweigh that.
    """
    op, (data, updates, *indices) = group.anchor.op, group.anchor.inputs
    assert isinstance(op, ops.Scatter)
    end = op.axis + len(indices)
    outer, addressed, inner = data.dims[: op.axis], data.dims[op.axis : end], data.dims[end:]
    places, slab, count = sym.product(addressed), sym.product(inner), indices[0].shape.elements
    rounds, run = sym.ceildiv(count, team.size), sym.clamp(slab, 1, team.run)
    band = sym.maximum(8 * rounds, team.size * team.grain // run, 1)
    grid = (sym.product(outer), sym.ceildiv(places, band), sym.ceildiv(slab, run))

    def write(member: Member, task: Dim) -> None:
        lower, emit, result = member.lower, member.lower.emit, group.outputs[0]
        batch, band_number, piece = unflatten(task, tuple(_named(emit, "count", x) for x in grid))
        head, height = unflatten(batch, outer), _named(emit, "band", band)
        first = _named(emit, "first", band_number * height)
        last = _named(emit, "last", sym.minimum(places, first + height))
        left = _named(emit, "left", piece * run)

        def each_element(visit: Callable[[Index], None]) -> None:
            length = 1 if run == 1 else sym.minimum(run, slab - left)
            vectors = length // team.lanes if team.lanes > 1 else 0
            if vectors != 0:
                with emit.loop(vectors, hint="step") as step:
                    visit(unflatten(left + step * team.lanes + lane(team.lanes), inner))
            with emit.loop(length, vectors * team.lanes, hint="element") as element:
                visit(unflatten(left + element, inner))

        def apply(number: Dim, place: Dim, tail: Index) -> None:
            offset = output_offset(group, 0, (*head, *unflatten(place, addressed), *tail))
            update = lower.value(updates, (*head, *unflatten(number, indices[0].dims), *tail))
            emit.store(result, offset, emit(op.combiner, emit.load(result, offset), update) if op.combiner else update)

        def copy(index: Index) -> None:
            lower.store(0, index, lower.value(data, index))

        with member.share(last, first, "place") as place:
            each_element(lambda tail: copy((*head, *unflatten(place, addressed), *tail)))
        wanted = emit.allocate("wanted", DType.i64, team.size) if team.size > 1 else None
        with emit.loop(rounds, hint="round") as turn:
            number = turn * team.size + member.number
            live = emit.below(number, count)
            found, exists = lower.indexed(op.axis, data, indices, (*head, *unflatten(number, indices[0].dims)), live)
            place = flatten(found[op.axis :], addressed)
            mine = emit.both(live, exists, emit("le", first, place), emit("lt", place, last))
            if wanted is None:
                with emit.when(mine):
                    each_element(lambda tail: apply(number, place, tail))
                return
            member.meet()
            emit.store(wanted, member.number, emit.masked(mine, emit.value(place), -1))
            member.meet()
            with emit.when(mine), emit.loop(team.size) as other, emit.when(emit("eq", emit.load(wanted, other), place)):
                emit.break_if(emit("lt", other, member.number))  # the first to want a place serves all who do
                each_element(lambda tail: apply(turn * team.size + other, place, tail))

    return Tasks(sym.product(grid), (sym.minimum(band, places) // team.size + 2 * rounds) * run + team.size // 8, write)


class _Ranking:
    """Sorting the positions of one row of a TopK's operand. Positions past the row's end come after all others."""

    def __init__(self, member: Member, row: Index) -> None:
        self.member, self.lower, self.emit, self.row = member, member.lower, member.lower.emit, row
        op, (self.x,) = self.lower.group.anchor.op, self.lower.group.anchor.inputs
        assert isinstance(op, ops.TopK)
        self.largest, self.count = op.largest, op.count

    def _less(self, a: Value, b: Value) -> Value:
        emit = self.emit
        less = emit("lt", a, b)
        return emit("or", less, emit("and", emit("isnan", b), emit("eq", a, a))) if a.dtype.is_float else less

    def precedes(self, a: Value, b: Value) -> Value:
        emit, length, padded = self.emit, self.x.dims[-1], self.member.team > 1
        real = emit("lt", emit("max", a, b), length) if padded else None
        dtype = DType.u8 if self.x.dtype == DType.bool else self.x.dtype.arithmetic
        u, v = (emit.cast(self.lower.value(self.x, (*self.row, emit.define("at", i)), real), dtype) for i in (a, b))
        better, worse = self._less(u, v), self._less(v, u)
        if self.largest:
            better, worse = worse, better
        earlier = emit("lt", a, b)
        return emit.masked(real, emit("or", better, emit("and", emit("not", worse), earlier)), earlier)

    def _sink(self, heap: Pointer, size: Dim, start: Dim, item: Value) -> None:
        """Put `item` at `start` or below it, in a heap whose top comes last in the order."""
        emit = self.emit
        hole = emit.variable(emit.value(start), hint="hole")
        with emit.forever():
            at = emit.define("hole", emit.read(hole))
            emit.break_if(emit("le", size, 2 * at + 1))
            right = sym.minimum(2 * at + 2, size - 1)
            a, b = emit.load(heap, 2 * at + 1), emit.load(heap, right)
            child = emit("where", turn := self.precedes(a, b), b, a)
            emit.break_if(self.precedes(child, item))
            emit.store(heap, at, child)
            emit.assign(hole, emit("where", turn, right, 2 * at + 1))
        emit.store(heap, emit.define("hole", emit.read(hole)), item)

    def select(self, heap: Pointer, size: Dim, first: Dim, stop: Dim) -> None:
        """Leave in `heap`, in order, the best `size` of the positions from `first` to `stop`."""
        emit = self.emit
        with emit.loop(size) as i:
            self._sink(heap, size, size - 1 - i, emit.value(first + size - 1 - i))
        with emit.loop(stop, first + size) as i, emit.when(self.precedes(emit.value(i), emit.load(heap, 0))):
            self._sink(heap, size, 0, emit.value(i))
        with emit.loop(size - 1) as i:
            item = emit.load(heap, size - 1 - i)
            emit.store(heap, size - 1 - i, emit.load(heap, 0))
            self._sink(heap, size - 1 - i, 0, item)

    def merge(self, source: Pointer, merged: Pointer, runs: Dim, stride: Dim) -> None:
        """Merge sorted runs in pairs, keeping the best. An item moves on by its rank in the other run."""
        emit = self.emit
        length = _named(emit, "length", sym.minimum(self.count, stride))
        with self.member.share(runs * length) as number:
            run, at = _named(emit, "run", number // length), _named(emit, "at", number % length)
            item, other = emit.load(source, run * stride + at), (run + 1 - 2 * (run % 2)) * stride
            low, high = emit.variable(emit.value(0), hint="low"), emit.variable(emit.value(length), hint="high")
            with emit.forever():
                lo, hi = emit.define("lo", emit.read(low)), emit.define("hi", emit.read(high))
                emit.break_if(emit("le", hi, lo))
                middle = (lo + hi) // 2
                ahead = self.precedes(emit.load(source, other + middle), item)
                emit.assign(low, emit("where", ahead, middle + 1, lo))
                emit.assign(high, emit("where", ahead, hi, middle))
            place = at + emit.define("rank", emit.read(low))
            emit.store(merged, run // 2 * 2 * stride + place, item, emit("lt", place, self.count))


def top_k(group: Group, team: Team) -> Tasks:
    """Each member picks the best of a stretch of the row with a heap, and the team then merges what they picked."""
    dims, count = group.anchor.inputs[0].dims, group.anchor.dims[-1]
    rows, stretch = sym.product(dims[:-1]), sym.ceildiv(dims[-1], team.size)
    kept = count if team.size == 1 else sym.minimum(count, stretch)
    rounds = team.size.bit_length() - 1

    def write(member: Member, task: Dim) -> None:
        emit, ranking = member.lower.emit, _Ranking(member, unflatten(task, dims[:-1]))
        result = emit.locate(emit.address(group.outputs[0], task * count), DType.i64)
        if team.size == 1:
            ranking.select(result, count, 0, stretch)
            return
        size, first = _named(emit, "size", kept), _named(emit, "first", member.number * stretch)

        def scratch(turn: Dim, at: Dim = 0) -> Pointer:
            start = (2 * task + turn % 2) * team.size * size + at
            return emit.locate(emit.address(group.workspace, 8 * start), DType.i64)

        ranking.select(scratch(0, member.number * size), size, first, first + stretch)
        with emit.loop(rounds, hint="round") as turn:
            width = emit.define("width", emit("shl", 1, turn), lo=1)
            member.meet()
            ranking.merge(scratch(turn), scratch(turn + 1), team.size // width, width * size)
        member.meet()
        with member.share(count) as i:
            emit.store(result, i, emit.load(scratch(rounds), i))

    workspace = 16 * rows * team.size * kept if team.size > 1 else 0
    return Tasks(rows, 2 * stretch + 32 * kept + 8 * rounds, write, workspace)


def area(emit: Emitter, corners: list[Value]) -> Value:
    return emit("mul", *(emit("sub", corners[k + 2], corners[k]) for k in (0, 1)))


def overlaps(emit: Emitter, a: list[Value], b: list[Value], threshold: Value) -> Value:
    """Whether their intersection over union is above the threshold. A box is its four coordinates and its area."""
    shared = [emit("max" if k < 2 else "min", a[k], b[k]) for k in range(4)]
    union = emit("sub", emit("add", a[4], b[4]), area(emit, shared))
    meet = emit("and", emit("lt", shared[0], shared[2]), emit("lt", shared[1], shared[3]))
    return emit("and", meet, emit("lt", threshold, emit("div", area(emit, shared), union)))


def suppress(group: Group, team: Team) -> Tasks:
    """The result marks the boxes that are still in the running. Each in turn strikes out later ones."""
    op, (boxes, eligible, threshold) = group.anchor.op, group.anchor.inputs
    assert isinstance(op, ops.Suppress)
    count = eligible.dims[-1]

    def write(member: Member, task: Dim) -> None:
        lower, emit, row, result = (
            member.lower,
            member.lower.emit,
            unflatten(task, eligible.dims[:-1]),
            group.outputs[0],
        )

        def strikes(i: Dim, j: Dim) -> Value:
            a, b = ([lower.value(boxes, (*row, box, k)) for k in range(4)] for box in (i, j))
            return overlaps(emit, [*a, area(emit, a)], [*b, area(emit, b)], lower.value(threshold, ()))

        with member.share(count) as i:
            lower.store(0, (*row, i), emit("and", lower.value(eligible, (*row, i)), emit("lt", 0, op.limit)))
        member.meet()
        chosen = emit.variable(emit.value(0), hint="chosen")
        with emit.loop(count, hint="box") as i, emit.when(emit.load(result, task * count + i)):
            emit.assign(chosen, emit("add", emit.read(chosen), 1))
            full = emit("le", op.limit, emit.read(chosen))
            with member.share(count, i + 1, "other") as j, emit.when(emit("or", full, strikes(i, j))):
                lower.store(0, (*row, j), emit.value(False, DType.bool))
            member.meet()

    return Tasks(sym.product(eligible.dims[:-1]), sym.minimum(op.limit, count) * sym.ceildiv(count, team.size), write)


KERNELS: dict[str, Callable[[Group, Team], Tasks]] = {
    kernel.__name__: kernel for kernel in (cumulative, scatter, top_k, suppress)
}
