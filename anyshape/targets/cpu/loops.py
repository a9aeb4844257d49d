"""The schedules of pointwise and reduce groups."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

from anyshape import ops
from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.ir import Instruction
from anyshape.compiler.shape import Dims, Index, unflatten
from anyshape.compiler.symbolic import Dim
from anyshape.ops.reduction import identity
from anyshape.ops.views import replaced
from anyshape.targets.codegen.emitter import Emitter, Mask
from anyshape.targets.codegen.frame import Frame
from anyshape.targets.codegen.group import Group
from anyshape.targets.codegen.ir import Value, lane
from anyshape.targets.codegen.lowering import Lowering
from anyshape.targets.cpu.schedule import Phase, Schedule, Workspace
from anyshape.targets.cpu.vectors import Registers, Sweep, named, share

_TASK = 4096  # elements
_STRIP = 64  # elements along the vectors in a task that transposes, so that the lines which it gathers from stay cached
_EXACT_ENOUGH = 64  # the most terms that one lane adds up in fp32; longer sums go through fp64
_LONG_ROW, _FEW_ROWS, _PARTS = 1 << 14, 32, 32  # threads share a row if it is so long, and there are fewer rows


def _weight(group: Group) -> int:
    """Roughly the instructions that an element takes."""
    costly = sum(isinstance(ins.op, ops.Pointwise) and ins.op.scalar.is_costly for ins in group.body)
    return 10 * costly + sum(not isinstance(ins.op, ops.View | ops.Constant) for ins in group.body)


def _time(frame: Frame) -> Dim:
    return sym.product(frame.dims) * (_weight(frame.group) + 8) // 64


def _innermost(dims: Dims) -> int:
    return max((axis for axis, dim in enumerate(dims) if dim != 1), default=len(dims) - 1)


class _Rows:
    """A frame's rows, cut into tasks. With several `lanes`, vectors run across the rows, along their innermost axis."""

    def __init__(self, frame: Frame, lanes: int, unroll: int = 1) -> None:
        self._dims = frame.row_dims
        self._axis = _innermost(self._dims)
        extent = self._dims[self._axis] if self._dims and lanes > 1 else 1
        self._sweep = Sweep(extent, 1 if extent == 1 else lanes, unroll if extent != 1 else 1)
        self.lanes = self._sweep.lanes
        self._outer = self._dims if extent == 1 else replaced(self._dims, self._axis, 1)
        self.count = sym.product(self._outer) * sym.ceildiv(extent, self.lanes)

        step = self.lanes * self._sweep.unroll * sym.maximum(sym.product(frame.column_dims), 1)
        transposes = not frame.axes and extent != 1 and self._gathers(frame)
        self._steps = sym.maximum((_STRIP if transposes else _TASK) // step, 1)
        self._strips = sym.ceildiv(self._sweep.steps, self._steps)
        self._height = sym.maximum(_TASK // (step * sym.clamp(self._sweep.steps, 1, self._steps)), 1)
        self.tasks = sym.ceildiv(sym.product(self._outer), self._height) * self._strips

    def _gathers(self, frame: Frame) -> bool:
        strides = [x.shape.strides for x in frame.group.body.parameters if x.dims == frame.dims]
        turned = any(
            isinstance(ins.op, ops.Transpose) and ins.op.order[-1] < len(ins.dims) - 1 for ins in frame.group.body
        )
        return turned or any(1 in s and s[self._axis] not in (0, 1) for s in strides)

    def run(self, emit: Emitter, task: Dim, visit: Callable[[Index, Mask], None]) -> None:
        strips, height, steps = (named(emit, "size", x) for x in (self._strips, self._height, self._steps))
        band, first = named(emit, "band", task // strips), named(emit, "strip", task % strips) * steps
        with share(emit, sym.product(self._outer), height, band, "row") as position:
            row = unflatten(position, self._outer)
            if self.lanes == 1:
                visit(row, None)
            else:
                stop = None if strips == 1 else first + steps
                self._sweep.each(emit, lambda i, mask: visit(replaced(row, self._axis, i), mask), first, stop)

    def one(self, emit: Emitter, number: Dim, visit: Callable[[Index, Mask], None]) -> None:
        """Visit one of the `count` rows, or vectors of rows."""
        sweep = Sweep(self._sweep.extent, self.lanes)
        row, step = unflatten(number // sweep.steps, self._outer), named(emit, "step", number % sweep.steps)
        if self.lanes == 1:
            visit(row, None)
        else:
            sweep.each(emit, lambda i, mask: visit(replaced(row, self._axis, i), mask), step, step + 1)


def pointwise(group: Group, registers: Registers) -> list[Schedule]:
    frame = Frame(group)
    rows = _Rows(frame, registers.lanes(), 2 if _weight(group) < 8 else 1)

    def write(lower: Lowering, task: Dim) -> None:
        rows.run(lower.emit, task, partial(frame.store_row, lower))

    return [Schedule([Phase(rows.tasks, _time(frame), write)])]


class _Reduction:
    """The walks over one row of a frame, or over one of the `_PARTS` of a row."""

    def __init__(self, frame: Frame, registers: Registers) -> None:
        self.frame, lanes = frame, registers.lanes()
        self._columns = frame.column_dims
        self._axis = _innermost(self._columns)
        extent, across = self._columns[self._axis], sym.lower(frame.row_dims[-1]) if frame.kept else 1
        if frame.reduces_innermost and sym.upper(extent) > 1:
            self.rows = _Rows(frame, 1)
            self._sweep = Sweep(extent, lanes, 4 if _weight(frame.group) < 32 else 2)
        else:  # wide vectors use whole cache lines, and share the work on a window's indices
            self.rows = _Rows(frame, lanes * next((n for n in (4, 2) if across >= n * lanes), 1))
            self._sweep = Sweep(extent, 1)
        self._lanes = self.rows.lanes * self._sweep.lanes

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

    def totals(
        self, lower: Lowering, stage: Sequence[Instruction], row: Index, live: Mask, part: Dim | None
    ) -> list[Value]:
        emit = lower.emit
        totals = [emit.variable(_identity(emit, x, self.carrier(x)), self._lanes) for x in stage]

        def visit(columns: list[Index], mask: Mask) -> None:
            for reduction, total in zip(stage, totals):
                terms = [self.frame.operand(lower, reduction, row, at, emit.both(live, mask)) for at in columns]
                while len(terms) > 1:
                    terms = [*terms[2:], emit(_combiner(reduction), *terms[:2])]
                term = emit.masked(mask, terms[0], _identity(emit, reduction, terms[0].dtype))
                emit.assign(total, emit(_combiner(reduction), emit.read(total), emit.cast(term, total.dtype)))

        self._walk(emit, part, visit)
        values = [emit.read(total) for total in totals]
        return values if self.rows.lanes > 1 else [emit.combine(_combiner(x), y) for x, y in zip(stage, values)]

    def store(self, lower: Lowering, row: Index, live: Mask, part: Dim | None) -> None:
        def visit(columns: list[Index], mask: Mask) -> None:
            for column in columns:
                self.frame.store_element(lower, row, column, lower.emit.both(live, mask))

        with lower.emit.when(None if part is None else lower.emit.below(part, 1)):
            self.frame.store_row(lower, row, live)
        if self.frame.has_element_outputs:
            self._walk(lower.emit, part, visit)


def _combiner(reduction: Instruction) -> str:
    assert isinstance(reduction.op, ops.Reduce)
    return reduction.op.combiner


def _identity(emit: Emitter, reduction: Instruction, dtype: DType) -> Value:
    return emit.value(identity(_combiner(reduction), dtype), dtype)


def _whole_rows(plan: _Reduction) -> Schedule:
    def visit(lower: Lowering, row: Index, live: Mask) -> None:
        lower.given.clear()
        for stage in plan.frame.stages:
            for reduction, total in zip(stage, plan.totals(lower, stage, row, live, None)):
                lower.given[reduction] = lower.emit.cast(total, reduction.dtype.arithmetic)
        plan.store(lower, row, live, None)

    def write(lower: Lowering, task: Dim) -> None:
        plan.rows.run(lower.emit, task, partial(visit, lower))

    return Schedule([Phase(plan.rows.tasks, _time(plan.frame), write)], cost=1)


def _shared_rows(plan: _Reduction, valid: Dim) -> Schedule:
    """A phase for each stage leaves the total of each part in the workspace, where the later phases combine them.

    The parts do not depend on the number of threads, so neither does the result.
    """
    frame, lanes, space = plan.frame, plan.rows.lanes, Workspace()
    size = _FEW_ROWS * _PARTS * lanes
    partials = {x: space.reserve(plan.carrier(x), size, shared=True) for stage in frame.stages for x in stage}

    def write(done: int, parts: int, lower: Lowering, task: Dim) -> None:
        emit, number, part = lower.emit, task // parts, task % parts

        def visit(row: Index, live: Mask) -> None:
            for reduction in (x for stage in frame.stages[:done] for x in stage):
                pointer = partials[reduction].pointer(lower)
                total = emit.variable(_identity(emit, reduction, pointer.dtype), lanes)
                with emit.loop(_PARTS) as other:
                    term = emit.load(pointer, (number * _PARTS + other) * lanes + lane(lanes))
                    emit.assign(total, emit(_combiner(reduction), emit.read(total), term))
                lower.given[reduction] = emit.cast(emit.read(total), reduction.dtype.arithmetic)
            if done == len(frame.stages):
                plan.store(lower, row, live, part)
                return
            for reduction, value in zip(frame.stages[done], plan.totals(lower, frame.stages[done], row, live, part)):
                emit.store(partials[reduction].pointer(lower), task * lanes + lane(lanes), value)

        plan.rows.one(emit, number, visit)

    phases = []
    for done in range(len(frame.stages) + 1):
        walks = done < len(frame.stages) or frame.has_element_outputs
        parts = _PARTS if walks else 1
        phases.append(Phase(plan.rows.count * parts, _time(frame) if walks else 0, partial(write, done, parts)))
    return Schedule(phases, space.size, suffix="_split", valid=valid)


def reduce(group: Group, registers: Registers) -> list[Schedule]:
    frame = Frame(group)
    if not frame.axes:
        return pointwise(group, registers)
    plan = _Reduction(frame, registers)
    shared = sym.minimum(sym.product(frame.column_dims) * plan.rows.lanes - _LONG_ROW, _FEW_ROWS - plan.rows.count)
    if sym.provably_nonnegative(shared):
        return [_shared_rows(plan, 0)]
    return [_whole_rows(plan), *([_shared_rows(plan, shared)] if sym.upper(shared) >= 0 else [])]
