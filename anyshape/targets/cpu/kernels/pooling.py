"""Pooling in two steps: the lines of a window are combined into one, and then the taps along that line.

A 5×5 window so takes 10 loads and not 25, and those along the line need no masks, since its padding is stored.
"""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial, reduce

from anyshape import ops
from anyshape.compiler import symbolic as sym
from anyshape.compiler.shape import Index, unflatten
from anyshape.compiler.symbolic import Dim
from anyshape.ops.reduction import identity
from anyshape.ops.views import concrete
from anyshape.targets.codegen.domain import Domain
from anyshape.targets.codegen.emitter import Mask
from anyshape.targets.codegen.ir import Pointer, Value
from anyshape.targets.codegen.lowering import Lowering
from anyshape.targets.cpu.codegen.schedule import Phase, Schedule
from anyshape.targets.cpu.codegen.vectors import Registers, Sweep, named, share
from anyshape.targets.cpu.kernels.loops import duration

_LONGEST = 16  # taps, stride or dilation. They bound the line's buffer, the code, and the terms of an fp32 sum
_STRIP, _PIXELS, _CHANNELS = 256, 32, 128  # of a line at once: positions, or pixels of so many channels
_TASK = 8192  # elements


def pooling(domain: Domain, registers: Registers) -> Schedule | None:
    """The schedule, if a group's one reduction is over small windows along adjacent axes, and it pays."""
    reductions = [x for stage in domain.stages for x in stage]
    if len(reductions) != 1 or domain.has_element_outputs:
        return None
    windows: list[ops.Window] = []
    x = reductions[0].inputs[0]
    while isinstance(x.op, ops.Window):
        windows, x = [x.op, *windows], x.inputs[0]
    rank = x.shape.rank
    numbers = [n for window in windows for n in (window.size, window.stride, window.dilation)]
    if len(windows) < 2 or domain.axes != tuple(range(rank, len(domain.dims))):
        return None
    if not all(isinstance(n, int) and 0 < n <= _LONGEST for n in numbers):
        return None
    *others, last = windows
    if max(window.axis for window in others) >= last.axis:
        return None
    overlaps = concrete(last.size) > 2 * concrete(last.stride)
    if last.axis == rank - 1 or (last.axis == rank - 2 and overlaps):
        return _Pooling(domain, windows, registers.lanes()).schedule()
    return None


class _Pooling:
    """Vectors run along the line, or along the channels if those come after it."""

    def __init__(self, domain: Domain, windows: list[ops.Window], lanes: int) -> None:
        self.domain, self.lanes, (*self.others, self.last) = domain, lanes, windows
        self.reduction = self.source = domain.stages[0][0]
        assert isinstance(self.reduction.op, ops.Reduce)
        self.combiner, self.dtype = self.reduction.op.combiner, self.reduction.dtype.arithmetic
        for _ in range(len(windows) + 1):
            self.source = self.source.inputs[0]
        self.axis, self.dims = self.last.axis, domain.row_dims
        self.has_channels = self.axis < len(self.dims) - 1
        self.strip, self.depth = (_PIXELS, _CHANNELS) if self.has_channels else (_STRIP, 1)
        self.taps, self.stride, self.dilation = concrete((self.last.size, self.last.stride, self.last.dilation))

    def _reach(self, count: Dim) -> Dim:
        """How much of the line so many windows cover."""
        return (count - 1) * self.last.stride + (self.last.size - 1) * self.last.dilation + 1

    def schedule(self) -> Schedule:
        *outer, height, width = self.dims[: self.axis + 1]
        size = sym.maximum(_TASK // sym.maximum(sym.product(self.dims[self.axis :]), 1), 1)
        grid = (*outer, sym.ceildiv(height, size), sym.ceildiv(width, self.strip))

        def write(lower: Lowering, task: Dim) -> None:
            emit = lower.emit
            line = emit.allocate("line", self.dtype, concrete(self._reach(self.strip)) * self.depth + self.lanes)
            *head, band, strip = (named(emit, "at", i, n) for i, n in zip(unflatten(task, grid), grid))
            count = named(emit, "count", sym.minimum(width - strip * self.strip, self.strip))
            with share(emit, height, named(emit, "size", size), band, "row") as y:
                walk = self._across if self.has_channels else self._along
                walk(lower, line, (*head, y), strip * self.strip, count)

        return Schedule([Phase(sym.product(grid), duration(self.domain), write)], suffix="_lines")

    def _combined(self, lower: Lowering, terms: Iterable[Value]) -> Value:
        return reduce(partial(lower.emit, self.combiner), (lower.emit.cast(x, self.dtype) for x in terms))

    def _lines(self, lower: Lowering, index: Index, mask: Mask) -> Value:
        """All the lines' elements at one place along them, combined. The last of their windows is unrolled."""
        emit, (*looped, unrolled) = lower.emit, self.others

        def moved(index: Index, window: ops.Window, tap: Dim) -> Index:
            return window.source_index((*index, tap), ())

        total = emit.variable(emit.value(identity(self.combiner, self.dtype), self.dtype), self.lanes)
        with ExitStack() as stack:
            for window in looped:
                index = moved(index, window, stack.enter_context(emit.loop(window.size, hint="tap")))
            places = (moved(index, unrolled, tap) for tap in range(concrete(unrolled.size)))
            term = self._combined(lower, (lower.value(self.source, place, mask) for place in places))
            emit.assign(total, emit(self.combiner, emit.read(total), term) if looped else term)
        return emit.read(total)

    def _finish(self, lower: Lowering, index: Index, terms: Iterable[Value], mask: Mask) -> None:
        lower.given[self.reduction] = self._combined(lower, terms)
        self.domain.store_row(lower, index, mask)

    def _along(self, lower: Lowering, line: Pointer, row: Index, first: Dim, count: Dim) -> None:
        emit = lower.emit

        def fill(i: Dim, mask: Mask) -> None:
            emit.store(line, i, self._lines(lower, (*row, first * self.stride + i), mask))

        def finish(i: Dim, mask: Mask) -> None:
            terms = (emit.load(line, i * self.stride + tap * self.dilation) for tap in range(self.taps))
            self._finish(lower, (*row, first + i), terms, mask)

        Sweep(named(emit, "reach", self._reach(count)), self.lanes).each(emit, fill)
        Sweep(count, self.lanes).each(emit, finish)

    def _across(self, lower: Lowering, line: Pointer, row: Index, first: Dim, count: Dim) -> None:
        emit, sweep, steps = lower.emit, Sweep(self.dims[-1], self.lanes), self.depth // self.lanes

        def fill(c: Dim, mask: Mask) -> None:
            total = self._lines(lower, (*row, first * self.stride + i, c), mask)
            emit.store(line, (i - piece) * self.depth + c, total)

        def finish(c: Dim, mask: Mask) -> None:
            places = (i * self.stride + tap * self.dilation for tap in range(self.taps))
            terms = (emit.load(line, (place - piece) * self.depth + c) for place in places)
            self._finish(lower, (*row, first + i, c), terms, mask)

        with emit.loop(sym.ceildiv(sweep.steps, steps), hint="piece") as piece:
            with emit.loop(self._reach(count)) as i:
                sweep.each(emit, fill, piece * steps, (piece + 1) * steps)
            with emit.loop(count) as i:
                sweep.each(emit, finish, piece * steps, (piece + 1) * steps)
