"""The kernels of the ops whose elements depend on one another, written once for every target.

Each is a number of independent tasks, and one thread runs a task. No result depends on the order in which tasks
run, so there are no atomics and every run gives the same bits.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from anyshape import ops
from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.ir import Instruction
from anyshape.compiler.shape import Index, flatten, unflatten
from anyshape.compiler.symbolic import Dim, Symbol
from anyshape.ops.positions import symbolic_element
from anyshape.ops.reduction import identity
from anyshape.targets.codegen.emitter import Emitter
from anyshape.targets.codegen.group import Group
from anyshape.targets.codegen.ir import Pointer, Value, lane
from anyshape.targets.codegen.lowering import Lowering, output_offset


@dataclass(frozen=True)
class Portion:
    """A target's thread is worth giving about `grain` elements.

    `run` is how many adjacent elements it should take. It is 1 where neighbouring threads share their loads.
    It takes them `lanes` at a time.
    """

    grain: int
    run: int = 1
    lanes: int = 1


@dataclass(frozen=True)
class Tasks:
    count: Dim
    steps: Dim  # in one task, roughly
    write: Callable[[Lowering, Dim], None]  # emits the task of a given number


def _named(emit: Emitter, hint: str, x: Dim) -> Dim:
    """A nonnegative size as one symbol, so that what is computed from it stays short."""
    return x if isinstance(x, int) else emit.define(hint, emit.value(x))


def cumulative(group: Group, portion: Portion) -> Tasks:
    """One thread scans a row."""
    op, (x,) = group.anchor.op, group.anchor.inputs
    assert isinstance(op, ops.Cumulative)
    length, dtype = x.dims[-1], x.dtype.arithmetic

    def write(lower: Lowering, task: Dim) -> None:
        emit, row = lower.emit, unflatten(task, x.dims[:-1])
        total = emit.variable(emit.value(identity(op.combiner, dtype), dtype))
        with emit.loop(length) as i:
            emit.assign(total, emit(op.combiner, emit.read(total), lower.value(x, (*row, i))))
            lower.push(group.anchor, (*row, i), emit.read(total))

    return Tasks(sym.product(x.dims[:-1]), length, write)


def own_axes(scatter: Instruction, axis: int) -> int:
    """Along how many of the addressed axes each update stays where it is, as in the rows of a ScatterElements."""
    data, _, *indices = scatter.inputs
    dims = indices[0].dims
    index = tuple(Symbol(f"i{at}'", extent=dim) for at, dim in enumerate(dims))

    @cache
    def element(x: Instruction, index: Index) -> Dim | None:
        return symbolic_element(x, index, element)

    stay = [element(x, index) == i and a == b for x, i, a, b in zip(indices[:-1], index, dims, data.dims[axis:])]
    return [*stay, False].index(False)


def scatter(group: Group, portion: Portion) -> Tasks:
    """A task owns a band of the places that indices address. It copies them, and applies the updates that go there.

    Every task reads all the indices, so a band is made long enough for its copy to outweigh that.
    """
    op, (data, updates, *indices) = group.anchor.op, group.anchor.inputs
    assert isinstance(op, ops.Scatter)
    start, end = op.axis + (own := own_axes(group.anchor, op.axis)), op.axis + len(indices)
    outer, addressed, inner, listed = data.dims[:start], data.dims[start:end], data.dims[end:], indices[0].dims[own:]
    places, slab, count = sym.product(addressed), sym.product(inner), sym.product(listed)
    run = sym.clamp(slab, 1, portion.run)
    band = sym.maximum(8 * count, portion.grain // run, 1)
    grid = (sym.product(outer), sym.ceildiv(places, band), sym.ceildiv(slab, run))

    def write(lower: Lowering, task: Dim) -> None:
        emit, result = lower.emit, group.outputs[0]
        batch, band_number, piece = unflatten(task, tuple(_named(emit, "count", x) for x in grid))
        head, height = unflatten(batch, outer), _named(emit, "band", band)
        first = _named(emit, "first", band_number * height)
        last = _named(emit, "last", sym.minimum(places, first + height))
        left = _named(emit, "left", piece * run)

        def each_element(visit: Callable[[Index], None]) -> None:
            length = 1 if run == 1 else sym.minimum(run, slab - left)
            vectors = length // portion.lanes if portion.lanes > 1 else 0
            if vectors != 0:
                with emit.loop(vectors, hint="step") as step:
                    visit(unflatten(left + step * portion.lanes + lane(portion.lanes), inner))
            with emit.loop(length, vectors * portion.lanes, hint="element") as element:
                visit(unflatten(left + element, inner))

        def apply(number: Dim, place: Dim, tail: Index) -> None:
            offset = output_offset(group, 0, (*head, *unflatten(place, addressed), *tail))
            update = lower.value(updates, (*head, *unflatten(number, listed), *tail))
            emit.store(result, offset, emit(op.combiner, emit.load(result, offset), update) if op.combiner else update)

        def copy(index: Index) -> None:
            lower.store(0, index, lower.value(data, index))

        with emit.loop(last, first, hint="place") as place:
            each_element(lambda tail: copy((*head, *unflatten(place, addressed), *tail)))
        with emit.loop(count, hint="update") as number:
            found, exists = lower.indexed(op.axis, data, indices, (*head, *unflatten(number, listed)), None)
            place = flatten(found[start:], addressed)
            with emit.when(emit.both(exists, emit("le", first, place), emit("lt", place, last))):
                each_element(lambda tail: apply(number, place, tail))

    return Tasks(sym.product(grid), (sym.minimum(band, places) + 2 * count) * run, write)


class _Ranking:
    """Sorting the positions of one row of a TopK's operand."""

    def __init__(self, lower: Lowering, row: Index) -> None:
        self.lower, self.emit, self.row = lower, lower.emit, row
        op, (self.x,) = self.lower.group.anchor.op, self.lower.group.anchor.inputs
        assert isinstance(op, ops.TopK)
        self.largest = op.largest

    def _less(self, a: Value, b: Value) -> Value:
        emit = self.emit
        less = emit("lt", a, b)
        return emit("or", less, emit("and", emit("isnan", b), emit("eq", a, a))) if a.dtype.is_float else less

    def precedes(self, a: Value, b: Value) -> Value:
        emit = self.emit
        dtype = DType.u8 if self.x.dtype == DType.bool else self.x.dtype.arithmetic
        u, v = (emit.cast(self.lower.value(self.x, (*self.row, emit.define("at", i))), dtype) for i in (a, b))
        better, worse = self._less(u, v), self._less(v, u)
        if self.largest:
            better, worse = worse, better
        return emit("or", better, emit("and", emit("not", worse), emit("lt", a, b)))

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

    def select(self, heap: Pointer, size: Dim, stop: Dim) -> None:
        """Leave in `heap`, in order, the best `size` of the positions below `stop`."""
        emit = self.emit
        with emit.loop(size) as i:
            self._sink(heap, size, size - 1 - i, emit.value(size - 1 - i))
        with emit.loop(stop, size) as i, emit.when(self.precedes(emit.value(i), emit.load(heap, 0))):
            self._sink(heap, size, 0, emit.value(i))
        with emit.loop(size - 1) as i:
            item = emit.load(heap, size - 1 - i)
            emit.store(heap, size - 1 - i, emit.load(heap, 0))
            self._sink(heap, size - 1 - i, 0, item)


def top_k(group: Group, portion: Portion) -> Tasks:
    """One thread picks the best of a row, with a heap that lies in the result."""
    dims, count = group.anchor.inputs[0].dims, group.anchor.dims[-1]

    def write(lower: Lowering, task: Dim) -> None:
        result = lower.emit.locate(lower.emit.address(group.outputs[0], task * count), DType.i64)
        _Ranking(lower, unflatten(task, dims[:-1])).select(result, count, dims[-1])

    return Tasks(sym.product(dims[:-1]), 2 * dims[-1] + 32 * count, write)


def area(emit: Emitter, corners: list[Value]) -> Value:
    return emit("mul", *(emit("sub", corners[k + 2], corners[k]) for k in (0, 1)))


def overlaps(emit: Emitter, a: list[Value], b: list[Value], threshold: Value) -> Value:
    """Whether their intersection over union is above the threshold. A box is its four coordinates and its area."""
    shared = [emit("max" if k < 2 else "min", a[k], b[k]) for k in range(4)]
    union = emit("sub", emit("add", a[4], b[4]), area(emit, shared))
    meet = emit("and", emit("lt", shared[0], shared[2]), emit("lt", shared[1], shared[3]))
    return emit("and", meet, emit("lt", threshold, emit("div", area(emit, shared), union)))


KERNELS: dict[str, Callable[[Group, Portion], Tasks]] = {
    kernel.__name__: kernel for kernel in (cumulative, scatter, top_k)
}
