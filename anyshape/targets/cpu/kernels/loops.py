"""Cutting a domain's rows into tasks, which is all the schedule that a pointwise group needs."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise

from anyshape import ops
from anyshape.compiler import symbolic as sym
from anyshape.compiler.ir import Instruction, Module
from anyshape.compiler.shape import Index, unflatten
from anyshape.compiler.symbolic import Dim
from anyshape.ops.views import replaced
from anyshape.targets.codegen.domain import Domain
from anyshape.targets.codegen.emitter import Emitter, Mask
from anyshape.targets.codegen.group import UNITS, Group
from anyshape.targets.codegen.lowering import Lowering
from anyshape.targets.cpu.codegen.schedule import Phase, Schedule
from anyshape.targets.cpu.codegen.vectors import Registers, Sweep, named, share
from anyshape.targets.cpu.codegen.walks import Walk, innermost

_TASK = 4096  # elements, at the least
_TASKS_EACH, _LONGEST_TASK = 32, 16  # claiming a task waits for all stores, so they grow with a large tensor
_SHARERS = 8  # rows that share the work on indices. Each is a stream that the caches must follow
_MOST_SEAMS, _SHORTEST_STRETCH = 9, 16
_STRIP = 64  # elements along the vectors in a task that transposes, so that the lines which it gathers from stay cached


def weight(group: Group) -> int:
    """Roughly the instructions that an element takes."""
    costly = sum(isinstance(ins.op, ops.Pointwise) and ins.op.scalar.is_costly for ins in group.body)
    return 10 * costly + sum(not isinstance(ins.op, ops.View | ops.Constant) for ins in group.body)


def duration(domain: Domain) -> Dim:
    return sym.product(domain.dims) * (weight(domain.group) + 8) // 64


def is_read_in_step(body: Module, x: Instruction) -> bool:
    """Whether only the element at hand of `x` is ever wanted: no view stands between it and a reduction or a store."""
    pending, seen = [x], {x}
    while pending:
        for user in body.users[source := pending.pop()]:
            stored = isinstance(user.op, ops.Reshape | ops.Transpose) and user in body.returned
            if not (stored or isinstance(user.op, ops.Elementwise | ops.Reduce)) or isinstance(source.op, ops.View):
                return False
            if user not in seen and not isinstance(user.op, ops.Reduce):
                seen.add(user)
                pending.append(user)
    return True


def widened(lanes: int, extent: Dim, times: int = 2) -> int:
    """Vectors of several registers hide a formula's latency and share the work on indices, if the axis fills them."""
    while times > 1 and isinstance(extent, int) and extent % (times * lanes) and extent < 8 * times * lanes:
        times //= 2
    return times * lanes


def _seams(domain: Domain, axis: int) -> list[int]:
    """The ends of the stretches of an axis within which each concat reads one part."""
    if domain.axes or not domain.dims or not isinstance(extent := domain.dims[axis], int):
        return []
    seams = {0, extent}
    for ins in domain.group.body:
        if ins.op == ops.Concat(axis) and ins.dims == domain.dims:
            ends = accumulate(x.dims[axis] for x in ins.inputs)
            seams.update(end for end in ends if isinstance(end, int))  # the parts of a fixed whole may still vary
    worthwhile = 2 < len(seams) <= _MOST_SEAMS and min(b - a for a, b in pairwise(sorted(seams))) >= _SHORTEST_STRETCH
    return sorted(seams) if worthwhile and max(seams) == extent else []


class Rows:
    """A domain's rows, cut into tasks. With several `lanes`, vectors run across the rows, as `walk` says."""

    def __init__(self, domain: Domain, lanes: int, walk: Walk | None = None) -> None:
        self._dims = domain.row_dims
        walk = walk or Walk(innermost(self._dims))
        self._axis, self._shared = walk.axis, walk.shared
        extent = self._dims[self._axis] if self._dims and lanes > 1 else 1
        self._sweep = Sweep(extent, 1 if extent == 1 else lanes)
        self.lanes = self._sweep.lanes
        self._outer = self._dims if extent == 1 else replaced(self._dims, self._axis, 1)
        if walk.shared is not None:
            self._outer = replaced(self._outer, walk.shared, sym.ceildiv(self._dims[walk.shared], _SHARERS))
        self.count = sym.product(self._outer) * sym.ceildiv(extent, self.lanes)

        step = self.lanes * sym.maximum(sym.product(domain.column_dims), 1) * (1 if walk.shared is None else _SHARERS)
        transposes = not domain.axes and extent != 1 and walk.shared is None and self._gathers(domain)
        task = _TASK * sym.clamp(sym.product(domain.dims) // (_TASKS_EACH * _TASK * UNITS), 1, _LONGEST_TASK)
        longest = _STRIP if transposes else _TASK if sym.upper(extent) <= _TASK else task
        self._steps = sym.maximum(longest // step, 1)
        self._strips = sym.ceildiv(self._sweep.steps, self._steps)
        self._height = sym.maximum(task // (step * sym.clamp(self._sweep.steps, 1, self._steps)), 1)
        self._seams = _seams(domain, self._axis) if self._strips == 1 else []
        self.tasks = sym.ceildiv(sym.product(self._outer), self._height) * self._strips

    def _gathers(self, domain: Domain) -> bool:
        strides = [x.shape.strides for x in domain.group.body.parameters if x.dims == domain.dims]
        transposed = any(
            isinstance(ins.op, ops.Transpose) and ins.op.order[-1] < len(ins.dims) - 1 for ins in domain.group.body
        )
        return transposed or any(1 in s and s[self._axis] not in (0, 1) for s in strides)

    def run(self, emit: Emitter, task: Dim, visit: Callable[[Index, Mask], None]) -> None:
        strips, height, steps = (named(emit, "size", x) for x in (self._strips, self._height, self._steps))
        band, first = named(emit, "band", task // strips), named(emit, "strip", task % strips) * steps
        with share(emit, sym.product(self._outer), height, band, "row") as position:
            row = unflatten(position, self._outer)

            def visit_from(start: int, i: Dim, mask: Mask) -> None:
                index, shared = replaced(row, self._axis, start + i), self._shared
                if shared is None:
                    visit(index, mask)
                    return
                with share(emit, self._dims[shared], _SHARERS, index[shared], "sharer") as sharer:
                    visit(replaced(index, shared, sharer), mask)

            if self.lanes == 1:
                visit(row, None)
            elif self._seams:
                for start, end in pairwise(self._seams):
                    Sweep(end - start, self.lanes).each(emit, partial(visit_from, start))
            else:
                stop = None if strips == 1 else first + steps
                self._sweep.each(emit, partial(visit_from, 0), first, stop)

    def one(self, emit: Emitter, number: Dim, visit: Callable[[Index, Mask], None]) -> None:
        """Visit one of the `count` rows, or vectors of rows."""
        sweep = self._sweep
        row, step = unflatten(number // sweep.steps, self._outer), named(emit, "step", number % sweep.steps)
        if self.lanes == 1:
            visit(row, None)
        else:
            sweep.each(emit, lambda i, mask: visit(replaced(row, self._axis, i), mask), step, step + 1)


def pointwise(domain: Domain, walk: Walk, registers: Registers) -> list[Schedule]:
    extent, lanes = domain.dims[walk.axis] if domain.dims else 1, registers.lanes()
    if not walk.is_scattered:
        lanes = widened(lanes, extent)
    elif isinstance(extent, int) and 0 < extent < lanes:  # a mask would turn its loads into gathers
        lanes = extent
    rows = Rows(domain, lanes, walk)

    def write(lower: Lowering, task: Dim) -> None:
        rows.run(lower.emit, task, partial(domain.store_row, lower))

    return [Schedule([Phase(rows.tasks, duration(domain), write)])]
