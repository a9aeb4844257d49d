"""The schedules of reduce groups."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from anyshape import ops
from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.ir import Instruction
from anyshape.compiler.shape import Index, flatten
from anyshape.compiler.symbolic import Dim
from anyshape.ops.reduction import identity
from anyshape.ops.views import concrete, replaced
from anyshape.targets.codegen.domain import Domain
from anyshape.targets.codegen.emitter import Emitter, Mask
from anyshape.targets.codegen.group import Group
from anyshape.targets.codegen.ir import Value, lane
from anyshape.targets.codegen.lowering import Lowering
from anyshape.targets.cpu.codegen import intrinsics
from anyshape.targets.cpu.codegen.prefetch import fetch_for
from anyshape.targets.cpu.codegen.schedule import Buffer, Phase, Schedule, Workspace
from anyshape.targets.cpu.codegen.vectors import CACHE_LINE, Registers, Sweep, named
from anyshape.targets.cpu.codegen.walks import Walk, innermost
from anyshape.targets.cpu.kernels.loops import Rows, duration, is_read_in_step, pointwise, weight, widened
from anyshape.targets.cpu.kernels.softmax import SoftmaxLowering, softmax_parts

_MOST_UNROLLED = 4  # taps of a window, along its last axis
_EXACT_ENOUGH = 64  # the most terms that one lane adds up in fp32; longer sums go through fp64
_AHEAD = 16  # steps along a strided row
_LONG_ROW, _FEW_ROWS, _PARTS = 1 << 14, 32, 32  # threads share a row if it is so long, and there are fewer rows


class _Reduction:
    """The walks over one row of a domain, or over one of the `_PARTS` of a row."""

    def __init__(self, domain: Domain, registers: Registers) -> None:
        self.domain, lanes = domain, registers.lanes()
        self._columns = domain.column_dims
        self._axis = innermost(self._columns)
        extent = self._columns[self._axis]
        across = domain.row_dims[innermost(domain.row_dims)] if domain.kept else 1
        too_short = sym.upper(extent) < min(lanes, sym.upper(across))
        if domain.reduces_innermost and sym.upper(extent) > 1 and not too_short:
            self.rows = Rows(domain, 1)
            self._sweep = Sweep(extent, widened(lanes, extent), 2 if weight(domain.group) < 32 else 1)
        else:
            short = isinstance(extent, int) and 0 < extent <= _MOST_UNROLLED
            narrow = domain.reduces_innermost or (short and not isinstance(across, int))
            self.rows = Rows(domain, lanes if narrow else widened(lanes, across, 4))
            self._sweep = Sweep(extent, 1, concrete(extent) if short else 1)
        self._lanes = self.rows.lanes * self._sweep.lanes
        self._kept: dict[Instruction, Buffer] = {}
        self.softmax = softmax_parts(domain.group.body)

    def keep_costly_operands(self, space: Workspace) -> None:
        """Have each thread keep a row of those operands, such as a softmax's exponentials, that are needed again."""
        body, size = self.domain.group.body, sym.product(self._columns) + self._lanes
        for x in (reduction.inputs[0] for stage in self.domain.stages for reduction in stage):
            costly = isinstance(x.op, ops.Pointwise) and x.op.scalar.is_costly and x.dims == self.domain.dims
            if (
                costly
                and self.rows.lanes == 1
                and self._sweep.extent == sym.product(self._columns)
                and body.uses(x) > 1
                and is_read_in_step(body, x)
            ):
                self._kept[x] = space.reserve(x.dtype.arithmetic, size)

    def _recall(self, lower: Lowering, column: Index, done: int) -> None:
        """Supply what the first `done` stages have kept of an element."""
        for x in (reduction.inputs[0] for stage in self.domain.stages[:done] for reduction in stage):
            if x in self._kept:
                lower.given[x] = lower.emit.load(self._kept[x].pointer(lower), flatten(column, self._columns))

    def _fetch(self, lower: Lowering, row: Index, columns: list[Index], walk: int, whole: bool) -> None:
        """Keep the memory busy: the last stage fetches the outputs, and the walk that stores them the next row."""
        domain, axis, lanes = self.domain, innermost(self.domain.row_dims), self._sweep.lanes
        if lanes == 1:
            self._fetch_down(lower, row, columns[0], walk)
        if lanes == 1 or not whole or not row or row[axis] == 0:
            return
        following = replaced(row, axis, sym.minimum(row[axis] + 1, domain.row_dims[axis] - 1))
        for column in columns[:: max(CACHE_LINE // (4 * lanes), 1)]:
            first = replaced(column, self._axis, column[self._axis] - lane(lanes))
            if walk == len(domain.stages):
                read = partial(domain.operand, reduction=domain.stages[0][0], row=following, column=first, mask=None)
                fetch_for(lower, read, row[axis])
            if walk == len(domain.stages) - 1:
                write = partial(domain.store_element, row=row, column=first, mask=None)
                fetch_for(lower, write, row[axis], stores_only=True)

    def _fetch_down(self, lower: Lowering, row: Index, column: Index, walk: int) -> None:
        """Where vectors run across the rows, a walk strides too far for the hardware to fetch ahead of it."""
        domain, lanes, moving = self.domain, self.rows.lanes, column[self._axis]
        if domain.reduces_innermost or sym.upper(sym.product(self._columns)) < 4 * _AHEAD or isinstance(moving, int):
            return
        stores, ahead = walk == len(domain.stages), replaced(column, self._axis, moving + _AHEAD)
        visit = partial(domain.store_element) if stores else partial(domain.operand, reduction=domain.stages[walk][0])
        for first in range(0, lanes, CACHE_LINE // 4):
            at = tuple(sym.substitute(i, dict.fromkeys(sym.symbols(lane(lanes)), first)) for i in row)
            fetch_for(lower, partial(visit, row=at, column=ahead, mask=None), moving)

    def carrier(self, reduction: Instruction) -> DType:
        """The type of the running total."""
        dtype, terms = reduction.dtype.arithmetic, sym.upper(sym.product(self._columns))
        long = terms > _EXACT_ENOUGH * self._sweep.lanes * self._sweep.unroll
        return DType.f64 if dtype == DType.f32 and _combiner(reduction) == "add" and long else dtype

    @contextmanager
    def _outer(self, emit: Emitter, part: Dim | None) -> Iterator[tuple[Index, Dim | None]]:
        """Loop over all axes of the row but the innermost. The first of them is cut into parts, if there is one."""
        column: list[Dim] = []
        with ExitStack() as stack:
            for axis, dim in enumerate(self._columns):
                if axis == self._axis or dim == 1:
                    column.append(0)
                elif part is None:
                    column.append(stack.enter_context(emit.loop(dim, hint="column")))
                else:
                    size = named(emit, "size", sym.ceildiv(dim, _PARTS))
                    column.append(stack.enter_context(emit.loop(sym.minimum(dim, (part + 1) * size), part * size)))
                    part = None
            yield tuple(column), part

    def _walk(self, emit: Emitter, part: Dim | None, visit: Callable[[list[Index], Mask], None]) -> None:
        with self._outer(emit, part) as (column, part):

            def step(indices: list[Dim], mask: Mask) -> None:
                visit([replaced(column, self._axis, i) for i in indices], mask)

            if part is None:
                self._sweep.run(emit, step)
                return
            size = named(emit, "size", sym.ceildiv(self._sweep.steps, _PARTS))
            with emit.when(emit.below(part * size, self._sweep.steps)):
                self._sweep.run(emit, step, part * size, (part + 1) * size)

    def totals(self, lower: Lowering, done: int, row: Index, live: Mask, part: Dim | None) -> list[Value]:
        """The totals of the stage that follows the first `done`."""
        emit, stage = lower.emit, self.domain.stages[done]
        totals = [emit.variable(_identity(emit, x, self.carrier(x)), self._lanes) for x in stage]

        def operand(reduction: Instruction, column: Index, mask: Mask) -> Value:
            self._recall(lower, column, done)
            value = self.domain.operand(lower, reduction, row, column, emit.both(live, mask))
            if buffer := self._kept.get(reduction.inputs[0]):
                emit.store(buffer.pointer(lower), flatten(column, self._columns), value)
            return value

        def combined(reduction: Instruction, a: Value, b: Value) -> Value:
            return (
                emit("where", emit("lt", a, b), b, a) if reduction in self.softmax else emit(_combiner(reduction), a, b)
            )

        def visit(columns: list[Index], mask: Mask) -> None:
            if mask is None:
                self._fetch(lower, row, columns, done, part is None)
            for reduction, total in zip(stage, totals):
                terms = [operand(reduction, column, mask) for column in columns]
                while len(terms) > 1:
                    terms = [*terms[2:], combined(reduction, *terms[:2])]
                term = emit.masked(mask, terms[0], _identity(emit, reduction, terms[0].dtype))
                emit.assign(total, combined(reduction, emit.read(total), emit.cast(term, total.dtype)))

        self._walk(emit, part, visit)
        values = [emit.read(total) for total in totals]
        return values if self.rows.lanes > 1 else [emit.combine(_combiner(x), y) for x, y in zip(stage, values)]

    def store(self, lower: Lowering, row: Index, live: Mask, part: Dim | None) -> None:
        def visit(columns: list[Index], mask: Mask) -> None:
            if mask is None:
                self._fetch(lower, row, columns, len(self.domain.stages), part is None)
            for column in columns:
                self._recall(lower, column, len(self.domain.stages))
                self.domain.store_element(lower, row, column, lower.emit.both(live, mask))

        with lower.emit.when(None if part is None else lower.emit.below(part, 1)):
            self.domain.store_row(lower, row, live)
        if self.domain.has_element_outputs:
            self._walk(lower.emit, part, visit)


def _combiner(reduction: Instruction) -> str:
    assert isinstance(reduction.op, ops.Reduce)
    return reduction.op.combiner


def _identity(emit: Emitter, reduction: Instruction, dtype: DType) -> Value:
    return emit.value(identity(_combiner(reduction), dtype), dtype)


def _whole_rows(plan: _Reduction) -> Schedule:
    plan.keep_costly_operands(space := Workspace())

    def visit(lower: Lowering, row: Index, live: Mask) -> None:
        lower.given.clear()
        for done, stage in enumerate(plan.domain.stages):
            for reduction, total in zip(stage, plan.totals(lower, done, row, live, None)):
                lower.given[reduction] = lower.emit.cast(total, reduction.dtype.arithmetic)
        plan.store(lower, row, live, None)

    def write(lower: Lowering, task: Dim) -> None:
        plan.rows.run(lower.emit, task, partial(visit, SoftmaxLowering(lower, plan.softmax)))

    return Schedule(
        [Phase(plan.rows.tasks, duration(plan.domain), write)], space.size, prelude=intrinsics.PREFETCH, cost=1
    )


def _shared_rows(plan: _Reduction, valid: Dim) -> Schedule:
    """A phase for each stage leaves the total of each part in the workspace, where the later phases combine them.

    The parts do not depend on the number of threads, so neither does the result.
    """
    domain, lanes, space = plan.domain, plan.rows.lanes, Workspace()
    size = _FEW_ROWS * _PARTS * lanes
    partials = {x: space.reserve(plan.carrier(x), size, shared=True) for stage in domain.stages for x in stage}

    def write(done: int, parts: int, lower: Lowering, task: Dim) -> None:
        emit, number, part = lower.emit, task // parts, task % parts
        lower = SoftmaxLowering(lower, plan.softmax)

        def visit(row: Index, live: Mask) -> None:
            for reduction in (x for stage in domain.stages[:done] for x in stage):
                pointer = partials[reduction].pointer(lower)
                total = emit.variable(_identity(emit, reduction, pointer.dtype), lanes)
                with emit.loop(_PARTS) as other:
                    term = emit.load(pointer, (number * _PARTS + other) * lanes + lane(lanes))
                    emit.assign(total, emit(_combiner(reduction), emit.read(total), term))
                lower.given[reduction] = emit.cast(emit.read(total), reduction.dtype.arithmetic)
            if done == len(domain.stages):
                plan.store(lower, row, live, part)
                return
            for reduction, value in zip(domain.stages[done], plan.totals(lower, done, row, live, part)):
                emit.store(partials[reduction].pointer(lower), task * lanes + lane(lanes), value)

        plan.rows.one(emit, number, visit)

    phases = []
    for done in range(len(domain.stages) + 1):
        walks = done < len(domain.stages) or domain.has_element_outputs
        parts = _PARTS if walks else 1
        phases.append(Phase(plan.rows.count * parts, duration(domain) if walks else 0, partial(write, done, parts)))
    return Schedule(phases, space.size, prelude=intrinsics.PREFETCH, suffix="_split", valid=valid)


def reduce(group: Group, registers: Registers) -> list[Schedule]:
    domain = Domain(group)
    if not domain.axes:
        return pointwise(domain, Walk.of(domain, registers.lanes()), registers)
    plan = _Reduction(domain, registers)
    shared = sym.minimum(sym.product(domain.column_dims) * plan.rows.lanes - _LONG_ROW, _FEW_ROWS - plan.rows.count)
    if sym.provably_nonnegative(shared):
        return [_shared_rows(plan, 0)]
    return [
        _whole_rows(_Reduction(domain, registers)),
        *([_shared_rows(plan, shared)] if sym.upper(shared) >= 0 else []),
    ]
