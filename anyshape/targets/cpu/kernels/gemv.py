"""Products with a vector, where the matrix is no packed weight. It is read once, in the order in which it lies."""

from __future__ import annotations

from anyshape.compiler import symbolic as sym
from anyshape.compiler.shape import unflatten
from anyshape.compiler.symbolic import Dim
from anyshape.targets.codegen.emitter import Mask
from anyshape.targets.codegen.group import UNITS
from anyshape.targets.codegen.ir import lane
from anyshape.targets.codegen.lowering import Lowering
from anyshape.targets.codegen.problems import Matmul
from anyshape.targets.cpu.codegen.schedule import Phase, Schedule, Workspace
from anyshape.targets.cpu.codegen.vectors import Registers, Sweep, named, share

_TASK = 1 << 14  # products
_SHORTEST = 32  # K, below which summing across the lanes costs more than it saves
_WIDEST = 1024  # columns in a task, whose sums stay in the first-level cache
_UNROLL = 4


def vector_products(problem: Matmul, registers: Registers) -> list[Schedule]:
    """The variants that some sizes may call for."""
    (_, m, n, k), a, b = problem.sizes, problem.a.layout, problem.b.layout
    lanes, found = registers.lanes(problem.group.anchor.dtype), []
    if a and b and a.column_stride == 1:
        thin = 1 - sym.minimum(m, n) if b.column_stride == 1 else 1 - n
        found.append(_along_depth(problem, lanes, sym.minimum(thin, k - _SHORTEST)))
    if b and b.row_stride == 1:
        found.append(_along_columns(problem, lanes, sym.minimum(1 - m, n - _SHORTEST)))
    return [schedule for schedule in found if sym.upper(schedule.valid) >= 0]


def _along_depth(problem: Matmul, lanes: int, valid: Dim) -> Schedule:
    *dims, depth = problem.sizes
    dtype, count, size = problem.group.anchor.dtype, sym.product(dims), sym.ceildiv(_TASK, depth + 1)

    def write(lower: Lowering, task: Dim) -> None:
        emit = lower.emit
        with share(emit, count, named(emit, "size", size), task, "output") as position:
            batch, m, n = unflatten(position, dims)
            totals = [emit.variable(emit.value(0, dtype), lanes) for _ in range(_UNROLL)]

            def visit(ks: list[Dim], mask: Mask) -> None:
                for k, total in zip(ks, totals):
                    x, y = problem.a.load(lower, batch, m, k, mask), problem.b.load(lower, batch, n, k, mask)
                    emit.assign(total, emit("fma", emit.cast(x, dtype), emit.cast(y, dtype), emit.read(total)))

            Sweep(depth, lanes, _UNROLL).run(emit, visit)
            for total in totals[1:]:
                emit.assign(totals[0], emit("add", emit.read(totals[0]), emit.read(total)))
            problem.finish(lower, batch, m, n, emit.combine("add", emit.read(totals[0])))

    return Schedule([Phase(sym.ceildiv(count, size), count * depth // 8, write)], suffix="_dots", valid=valid)


def _along_columns(problem: Matmul, lanes: int, valid: Dim) -> Schedule:
    """For one row of A."""
    (batches, m, columns, depth), dtype, space = problem.sizes, problem.group.anchor.dtype, Workspace()
    sweep, buffer = Sweep(columns, lanes), space.reserve(dtype, _WIDEST)
    size = sym.clamp(sym.ceildiv(sweep.steps * batches, 2 * UNITS) // 2 * 2, 16, _WIDEST // lanes)
    strips = sym.ceildiv(sweep.steps, size)

    def write(lower: Lowering, task: Dim) -> None:
        emit, sums = lower.emit, buffer.pointer(lower)
        count, steps = named(emit, "strips", strips), named(emit, "size", size)
        batch, first = named(emit, "batch", task // count, batches), named(emit, "first", task % count * steps)
        with emit.loop(steps) as step:
            emit.store(sums, step * lanes + lane(lanes), 0)

        def add_rows(ks: list[Dim]) -> None:
            factors = [emit.cast(problem.a.load(lower, batch, 0, k), dtype) for k in ks]

            def visit(n: Dim, mask: Mask) -> None:
                total = emit.load(sums, n - first * lanes)
                for k, x in zip(ks, factors):
                    total = emit("fma", x, emit.cast(problem.b.load(lower, batch, n, k, mask), dtype), total)
                emit.store(sums, n - first * lanes, total)

            sweep.each(emit, visit, first, first + steps)

        def finish(n: Dim, mask: Mask) -> None:
            problem.finish(lower, batch, 0, n, emit.load(sums, n - first * lanes), mask)

        with emit.loop(depth // _UNROLL, hint="k") as k:
            add_rows([k * _UNROLL + u for u in range(_UNROLL)])
        with emit.loop(depth, depth // _UNROLL * _UNROLL, hint="k") as k:
            add_rows([k])
        sweep.each(emit, finish, first, first + steps)

    phase = Phase(batches * m * strips, batches * columns * depth // 8, write)
    return Schedule([phase], space.size, suffix="_rows", valid=valid)
