"""Convolution that reads its input where it lies. Where few outputs share a window, copying it would cost the most.

A tile is a few neighbours along the last spatial axis, times a vector of output channels. A neighbour's tap is
loaded once for all the windows that hold it. Only a tile at an edge has masks.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import product

from anyshape import ops
from anyshape.compiler import symbolic as sym
from anyshape.compiler.ir import Instruction
from anyshape.compiler.shape import Index, unflatten
from anyshape.compiler.symbolic import Dim
from anyshape.ops.views import concrete
from anyshape.targets.codegen.emitter import Emitter, Mask
from anyshape.targets.codegen.group import Group
from anyshape.targets.codegen.ir import Pointer, Value, lane
from anyshape.targets.codegen.lowering import Lowering
from anyshape.targets.codegen.problems import loaded
from anyshape.targets.cpu.codegen.schedule import Phase, Schedule
from anyshape.targets.cpu.codegen.vectors import Registers, Sweep, first_lanes, named, share

_TASK = 1 << 18  # products
_MOST_UNROLLED = 7  # taps along the last axis
_FEW_OUTPUTS, _FEW_WEIGHTS = 16, 10_240  # of a group. So many weights stay near the first-level cache
_HEAD = 4  # outputs
_NARROW = 8  # outputs of a group. With fewer, a vector runs across several groups


def has_narrow_groups(conv: Instruction) -> bool:
    """Whether there are several groups, of which each would leave most of a matrix product's vectors empty."""
    assert isinstance(conv.op, ops.Conv)
    return conv.op.groups > 1 and sym.divides(conv.dims[-1] // conv.op.groups, _NARROW)


def is_thin(conv: Instruction) -> bool:
    """Whether it does best here, if its weights lie with the outputs innermost."""
    assert isinstance(conv.op, ops.Conv)
    outputs, depth = conv.dims[-1] // conv.op.groups, sym.product(conv.inputs[1].dims[1:])
    return conv.dtype.is_float and (sym.upper(outputs) <= _FEW_OUTPUTS or sym.upper(outputs * depth) <= _FEW_WEIGHTS)


def is_head(conv: Instruction) -> bool:
    """Whether it makes only a few channels out of many, as the last layer of an image network does."""
    assert isinstance(conv.op, ops.Conv)
    outputs, *_, inputs = conv.inputs[1].dims
    few = isinstance(outputs, int) and 0 < outputs <= _HEAD
    return few and conv.op.groups == 1 and conv.dtype.is_float and sym.lower(inputs) >= 4 * _HEAD


def direct(group: Group, registers: Registers) -> Schedule | None:
    """The schedule, if the convolution suits one."""
    conv = group.anchor
    if is_head(conv):
        return _Head(group, registers).schedule()
    if has_narrow_groups(conv) or (is_thin(conv) and conv.inputs[1].shape.strides[0] in (0, 1)):
        return _Direct(group, registers).schedule()
    return None


def _unrolled(emit: Emitter, count: Dim) -> Iterator[Dim]:
    if isinstance(count, int) and count <= _MOST_UNROLLED:
        yield from range(count)
    else:
        with emit.loop(count, hint="tap") as index:
            yield index


def _within(emit: Emitter, index: Dim, extent: Dim) -> Mask:
    return emit.both(emit.below(-index, 1), emit.below(index, extent))


class _Direct:
    def __init__(self, group: Group, registers: Registers) -> None:
        self.anchor = anchor = group.anchor
        assert isinstance(anchor.op, ops.Conv)
        self.conv, (self.x, self.w) = anchor.op, anchor.inputs
        *self.rows, self.width, self.channels = anchor.dims
        self.outputs, self.inputs = self.channels // self.conv.groups, self.w.dims[-1]
        self.across = has_narrow_groups(anchor) and self.outputs != _NARROW  # whether a vector spans several groups
        self.run = self.channels if self.across else self.outputs  # the channels along which vectors go
        lanes = registers.lanes(anchor.dtype)
        if self.across:
            self.lanes = max(lanes, _NARROW // 2)
        else:
            self.lanes = 2 * lanes if sym.upper(self.run) > lanes else _NARROW if self.run == _NARROW else lanes
        self.pixels = int(max(min(registers.count // 8 + 4, sym.upper(self.width)), 1))

    def schedule(self) -> Schedule:
        rows, tiles = sym.product(self.rows), sym.ceildiv(self.width, self.pixels)
        work = sym.maximum(self.pixels * self.channels * (sym.product(self.w.dims[1:]) + 8), 1)
        size = sym.maximum(_TASK // work, 1)
        strips, height = sym.ceildiv(tiles, size), sym.maximum(size // sym.maximum(tiles, 1), 1)

        def write(lower: Lowering, task: Dim) -> None:
            emit = lower.emit
            sums = emit.allocate("sums", self.anchor.dtype, self.pixels * self.lanes)
            count = named(emit, "strips", strips)
            with share(emit, rows, named(emit, "height", height), task // count, "row") as number:
                row = tuple(named(emit, "at", i, n) for i, n in zip(unflatten(number, self.rows), self.rows))
                with share(emit, tiles, named(emit, "size", size), named(emit, "strip", task % count), "tile") as tile:
                    self._tile(lower, sums, row, tile * self.pixels)

        return Schedule([Phase(sym.ceildiv(rows, height) * strips, rows * tiles * work // 32, write)], suffix="_direct")

    def _tile(self, lower: Lowering, sums: Pointer, row: Index, first: Dim) -> None:
        emit, lanes = lower.emit, self.lanes
        left = self.conv.source(-1, first, 0)
        right = self.conv.source(-1, first + self.pixels - 1, self.w.dims[-2] - 1)
        inside = emit.both(emit.below(-left, 1), emit.below(right, self.x.dims[-2]))
        with (
            emit.loop(1 if self.across else self.conv.groups, hint="group") as group,
            emit.loop(sym.ceildiv(self.run, lanes), hint="step") as step,
        ):
            live = None if sym.divides(lanes, self.run) else first_lanes(emit, lanes, self.run - step * lanes)
            channel = group * self.run + step * lanes + lane(lanes)
            source = (channel // self.outputs if self.across else group) * self.inputs
            multiply = partial(self._multiply, lower, sums, row, first, source, channel, live)
            with emit.when(inside):
                multiply(edge=False)
            if inside:
                with emit.otherwise():
                    multiply(edge=True)
            with emit.loop(sym.minimum(self.width, first + self.pixels), first, hint="pixel") as pixel:
                total = emit.load(sums, (pixel - first) * lanes + lane(lanes))
                lower.push(self.anchor, (*row, pixel, channel), total, live)

    @contextmanager
    def _lines(self, emit: Emitter, row: Index) -> Iterator[tuple[Index, Index]]:
        """Loop over the taps of the other axes, and give them with their line of the input. Padding is skipped."""
        with ExitStack() as stack:
            taps, line = [], [row[0]]
            for axis, position in enumerate(row[1:]):
                taps.append(stack.enter_context(emit.loop(self.w.dims[axis + 1], hint="tap")))
                line.append(self.conv.source(axis, position, taps[-1]))
                stack.enter_context(emit.when(_within(emit, line[-1], self.x.dims[axis + 1])))
            yield tuple(taps), tuple(line)

    def _input(self, lower: Lowering, line: Index, pixel: Dim, tap: Dim, channel: Dim, live: Mask, edge: bool) -> Value:
        emit, i = lower.emit, self.conv.source(-1, pixel, tap)
        mask = emit.both(live, _within(emit, i, self.x.dims[-2]) if edge else None)
        return emit.cast(loaded(lower, self.x, (*line, i, channel), mask), self.anchor.dtype)

    def _multiply(
        self, lower: Lowering, sums: Pointer, row: Index, first: Dim, source: Dim, channel: Dim, live: Mask, edge: bool
    ) -> None:
        """Leave a tile's sums in `sums`. `source` is the first input channel of each output's group."""
        emit, dtype = lower.emit, self.anchor.dtype
        totals = [emit.variable(emit.value(0, dtype), self.lanes) for _ in range(self.pixels)]
        with self._lines(emit, row) as (taps, line), emit.loop(self.inputs, hint="k") as k:
            for tap in _unrolled(emit, self.w.dims[-2]):
                weight = emit.cast(lower.value(self.w, (channel, *taps, tap, k), live), dtype)
                for pixel, total in enumerate(totals):
                    x = self._input(lower, line, first + pixel, tap, source + k, live if self.across else None, edge)
                    emit.assign(total, emit("fma", x, weight, emit.read(total)))
        for pixel, total in enumerate(totals):
            emit.store(sums, pixel * self.lanes + lane(self.lanes), emit.read(total))


class _Head(_Direct):
    """The outputs cannot fill a vector, so the products' vectors run along the input channels, and are summed last."""

    def __init__(self, group: Group, registers: Registers) -> None:
        super().__init__(group, registers)
        self.lanes, self.pixels = _HEAD, min(self.pixels, (registers.count - 7) // concrete(self.outputs))
        self._sweep = Sweep(self.inputs, registers.lanes(self.anchor.dtype))

    def _multiply(
        self, lower: Lowering, sums: Pointer, row: Index, first: Dim, source: Dim, channel: Dim, live: Mask, edge: bool
    ) -> None:
        emit, dtype = lower.emit, self.anchor.dtype
        places = product(range(self.pixels), range(concrete(self.outputs)))
        totals = {place: emit.variable(emit.value(0, dtype), self._sweep.lanes) for place in places}

        def visit(k: Dim, mask: Mask) -> None:
            for (pixel, output), total in totals.items():
                weight = emit.cast(loaded(lower, self.w, (output, *taps, tap, k), mask), dtype)
                x = self._input(lower, line, first + pixel, tap, k, mask, edge)
                emit.assign(total, emit("fma", x, weight, emit.read(total)))

        with self._lines(emit, row) as (taps, line), emit.loop(self.w.dims[-2], hint="tap") as tap:
            self._sweep.each(emit, visit)
        for (pixel, output), total in totals.items():
            emit.store(sums, pixel * self.lanes + output, emit.combine("add", emit.read(total)))
