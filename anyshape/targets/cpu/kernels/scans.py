"""A scan along an axis that does not lie innermost. Vectors run across its rows, and their totals stay in the cache."""

from __future__ import annotations

from anyshape import ops
from anyshape.compiler import symbolic as sym
from anyshape.compiler.shape import unflatten
from anyshape.compiler.symbolic import Dim
from anyshape.ops.reduction import identity
from anyshape.ops.views import replaced
from anyshape.targets.codegen.emitter import Mask
from anyshape.targets.codegen.group import Group
from anyshape.targets.codegen.ir import lane
from anyshape.targets.codegen.lowering import Lowering
from anyshape.targets.cpu.codegen.schedule import Phase, Schedule
from anyshape.targets.cpu.codegen.vectors import Registers, Sweep, named
from anyshape.targets.cpu.codegen.walks import innermost

_STRIP = 1024  # rows in a task: long stretches of memory, which the hardware fetches ahead


def scan_across(group: Group, registers: Registers) -> Schedule | None:
    """The schedule, if `scan_in_place` has made the group."""
    scan, (stored,) = group.anchor, group.body.outputs
    if not isinstance(stored.op, ops.Transpose):
        return None
    assert isinstance(scan.op, ops.Cumulative)
    (x,), combiner, axis = scan.inputs, scan.op.combiner, stored.op.order[innermost(stored.dims)]
    dtype, lanes = x.dtype.arithmetic, registers.lanes()
    sweep, steps = Sweep(x.dims[axis], lanes), _STRIP // lanes
    grid = replaced(x.dims[:-1], axis, sym.ceildiv(sweep.steps, steps))

    def write(lower: Lowering, task: Dim) -> None:
        emit, totals = lower.emit, lower.emit.allocate("totals", dtype, _STRIP)
        row = tuple(named(emit, "at", i, extent) for i, extent in zip(unflatten(task, grid), grid))
        first = row[axis] * steps

        def visit(i: Dim, mask: Mask) -> None:
            index, at = (*replaced(row, axis, i), position), i - first * lanes
            emit.store(totals, at, total := emit(combiner, emit.load(totals, at), lower.value(x, index, mask)))
            lower.push(scan, index, total, mask)

        with emit.loop(steps) as step:
            emit.store(totals, step * lanes + lane(lanes), identity(combiner, dtype))
        with emit.loop(x.dims[-1]) as position:
            sweep.each(emit, visit, first, first + steps)

    return Schedule([Phase(sym.product(grid), x.shape.elements // 4, write)], suffix="_across")
