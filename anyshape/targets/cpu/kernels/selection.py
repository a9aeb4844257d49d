"""TopK and suppression for one thread a row, which tests a vector of candidates at a time."""

from __future__ import annotations

from anyshape import ops
from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.shape import unflatten
from anyshape.compiler.symbolic import Dim
from anyshape.targets.codegen.emitter import Emitter, Mask
from anyshape.targets.codegen.group import Group
from anyshape.targets.codegen.ir import Pointer, Value, lane
from anyshape.targets.codegen.lowering import Lowering
from anyshape.targets.codegen.sequential import Tasks, area, overlaps
from anyshape.targets.cpu.codegen.schedule import Schedule, Workspace
from anyshape.targets.cpu.codegen.vectors import Registers, Sweep, first_lanes, named, provided
from anyshape.targets.cpu.kernels.sequential import in_runs

_LAST = (1 << 32) - 1  # the last position that fits beside a key
_SHORT_ROW, _FEW_LOOKS = 2048, 1 << 15  # up to which a round over the row for each result beats a heap


def _key(emit: Emitter, x: Value, largest: bool) -> Value:
    """An i32 that is greater for an element that comes earlier in the result, and equal for equal elements."""
    if x.dtype.is_float:
        x = emit.cast(x, DType.f32)
        size = emit.bitcast(emit("abs", x), DType.i32)
        key = emit(
            "where", emit("isnan", x), DType.i32.highest, emit("where", emit("lt", x, 0), emit("neg", size), size)
        )
    elif x.dtype == DType.u32:
        key = emit("xor", emit.bitcast(x, DType.i32), DType.i32.lowest)
    else:
        key = emit.cast(x, DType.i32)
    return key if largest else emit("not", key)


def _sink(emit: Emitter, heap: Pointer, size: Dim, start: Dim, item: Value) -> None:
    """Put `item` at `start` or below it, in a heap whose top is its least."""
    hole = emit.variable(emit.value(start), hint="hole")
    with emit.forever():
        at = emit.define("hole", emit.read(hole))
        emit.break_if(emit("le", size, 2 * at + 1))
        a, b = emit.load(heap, 2 * at + 1), emit.load(heap, sym.minimum(2 * at + 2, size - 1))
        emit.break_if(emit("lt", item, child := emit("min", a, b)))
        emit.store(heap, at, child)
        emit.assign(hole, emit("add", emit.cast(emit("lt", b, a), DType.i64), 2 * at + 1))
    emit.store(heap, emit.define("hole", emit.read(hole)), item)


class _Row:
    """One row of a TopK. An item is a key and its position in one integer, so that one comparison orders two."""

    def __init__(self, lower: Lowering, task: Dim, lanes: int) -> None:
        op, (self.x,) = lower.group.anchor.op, lower.group.anchor.inputs
        assert isinstance(op, ops.TopK)
        self.lower, self.emit, self.lanes, self.largest = lower, lower.emit, lanes, op.largest
        self.row, self.length = unflatten(task, self.x.dims[:-1]), self.x.dims[-1]
        self.count = named(self.emit, "count", op.count)
        self.result = self.emit.locate(self.emit.address(lower.group.outputs[0], task * self.count), DType.i64)

    def key(self, i: Dim, mask: Mask = None) -> Value:
        return _key(self.emit, self.lower.value(self.x, (*self.row, i), mask), self.largest)

    def item(self, i: Dim, mask: Mask = None) -> Value:
        return self.emit("or", self.emit("shl", self.emit.cast(self.key(i, mask), DType.i64), 32), _LAST - i)

    def place(self, rank: Dim, item: Value) -> None:
        self.emit.store(self.result, rank, self.emit("sub", _LAST, self.emit("and", item, _LAST)))

    def by_rounds(self) -> None:
        """Each round finds the best item below the last one found. It has no branch to mispredict."""
        emit, lanes, worst = self.emit, self.lanes, DType.i64.lowest
        items = emit.allocate("items", DType.i64, _SHORT_ROW)
        Sweep(self.length, lanes).each(
            emit, lambda i, mask: emit.store(items, i, emit.masked(mask, self.item(i, mask), worst))
        )
        bound = emit.variable(emit.value(DType.i64.highest), hint="bound")
        with emit.loop(self.count, hint="rank") as rank:
            best = emit.variable(emit.value(worst), lanes, "best")
            with emit.loop(sym.ceildiv(self.length, lanes), hint="step") as step:
                x, old = emit.load(items, step * lanes + lane(lanes)), emit.read(best)
                emit.assign(best, emit("where", emit("le", x, emit.read(bound)), emit("max", x, old), old))
            self.place(rank, found := emit.combine("max", emit.read(best)))
            emit.assign(bound, emit("sub", found, 1))

    def by_heap(self) -> None:
        """The result is the heap of the best so far. Most vectors hold nothing that beats its top."""
        emit, lanes, heap, count = self.emit, self.lanes, self.result, self.count

        def consider(i: Dim, mask: Mask) -> None:
            least, first = emit.cast(emit("shr", emit.load(heap, 0), 32), DType.i32), count + i - lane(lanes)
            better = emit("lt", least, self.key(count + i, mask))
            with (
                emit.when(emit.combine("max", emit.both(mask, better) or better)),
                emit.loop(sym.minimum(self.length, first + lanes), first) as j,
                emit.when(emit("lt", emit.load(heap, 0), candidate := self.item(j))),
            ):
                _sink(emit, heap, count, 0, candidate)

        with emit.loop(count) as i:
            _sink(emit, heap, count, count - 1 - i, self.item(count - 1 - i))
        with emit.when(emit.below(0, count)):
            Sweep(named(emit, "rest", sym.maximum(self.length - count, 0)), lanes).each(emit, consider)
        with emit.loop(count) as i:
            last, top = emit.load(heap, count - 1 - i), emit.load(heap, 0)
            _sink(emit, heap, count - 1 - i, 0, last)
            self.place(count - 1 - i, top)


def packed_top_k(group: Group, registers: Registers) -> list[Schedule]:
    """The variant, for elements of at most 32 bits."""
    (x,), count = group.anchor.inputs, group.anchor.dims[-1]
    *rows, length = x.dims

    def write(lower: Lowering, task: Dim) -> None:
        emit, row = lower.emit, _Row(lower, task, registers.lanes())
        excess = sym.maximum(length - _SHORT_ROW, count * length - _FEW_LOOKS)
        for _ in provided(emit, excess, 1):
            row.by_rounds()
        for _ in provided(emit, 0, excess):
            row.by_heap()

    phase = in_runs(Tasks(sym.product(rows), length // 2 + 64 * count, write))
    return [Schedule([phase], suffix="_packed", valid=_LAST - length)] if x.dtype.size <= 4 else []


def suppress_lazily(group: Group, registers: Registers) -> Schedule:
    """A box is tested only against those that were kept, and none is once the limit is reached."""
    op, (boxes, eligible, threshold) = group.anchor.op, group.anchor.inputs
    assert isinstance(op, ops.Suppress)
    (*rows, count), limit, lanes, space = eligible.dims, op.limit, registers.lanes(), Workspace()
    most = sym.clamp(limit, 0, count)
    columns = [space.reserve(DType.f32, most + lanes) for _ in range(5)]  # the kept boxes' corners and areas

    def write(lower: Lowering, task: Dim) -> None:
        emit, row = lower.emit, unflatten(task, rows)
        kept, chosen = [x.pointer(lower) for x in columns], emit.variable(emit.value(0), hint="chosen")

        def is_clear(box: list[Value], size: Dim) -> Value:
            clear = emit.variable(emit.value(True, DType.bool), hint="clear")
            with emit.loop(sym.ceildiv(size, lanes)) as step:
                others = [emit.load(x, step * lanes + lane(lanes)) for x in kept]
                hit = overlaps(emit, others, box, lower.value(threshold, ()))
                hit = emit.combine("max", emit.both(first_lanes(emit, lanes, size - step * lanes), hit) or hit)
                emit.assign(clear, emit("not", hit))
                emit.break_if(hit)
            return emit.read(clear)

        with emit.loop(count, hint="box") as i:
            lower.store(0, (*row, i), emit.value(False, DType.bool))
            size = emit.define("size", emit.read(chosen))
            with emit.when(emit("and", lower.value(eligible, (*row, i)), emit("lt", size, limit))):
                corners = [lower.value(boxes, (*row, i, k)) for k in range(4)]
                box = [*corners, area(emit, corners)]
                with emit.when(is_clear(box, size)):
                    for column, value in zip(kept, box):
                        emit.store(column, size, value)
                    lower.store(0, (*row, i), emit.value(True, DType.bool))
                    emit.assign(chosen, size + 1)

    return Schedule([in_runs(Tasks(sym.product(rows), count * (2 + most // lanes), write))], space.size)
