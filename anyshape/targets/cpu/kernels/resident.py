"""A row times packed weights within a loop, as in a step of a recurrent layer. The weights stay in the caches.

Each thread takes the same panels in every round, and takes them forwards and backwards in turn. A cache evicts what
was used longest ago, so a sweep that always ran one way would miss every line of weights that just fail to fit.
"""

from __future__ import annotations

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.symbolic import Dim
from anyshape.targets.codegen.emitter import Mask
from anyshape.targets.codegen.group import UNITS
from anyshape.targets.codegen.ir import lane
from anyshape.targets.codegen.lowering import Lowering
from anyshape.targets.codegen.problems import Matmul
from anyshape.targets.cpu.codegen.schedule import WORTH_A_THREAD, Phase, Schedule
from anyshape.targets.cpu.codegen.vectors import named
from anyshape.targets.cpu.kernels.copies import Packed
from anyshape.targets.cpu.kernels.tiles import Panel

_MOST_BYTES = 16 << 20  # of weights. More come from main memory, where fetching ahead matters instead
_BYTES_A_NANOSECOND = 48  # from the second-level cache
_ROWS = 2  # of a panel at once, each into sums of its own, to hide the multiplier's latency

# Gives a task 0 and 1 in turn. No result depends on that, so calls that overlap may share the words.
_DIRECTION = """@directions = internal global [64 x [16 x i64]] zeroinitializer, align 128
define internal i64 @direction(i64 %task) alwaysinline {
  %slot = and i64 %task, 63
  %p = getelementptr [16 x i64], ptr @directions, i64 %slot
  %old = load atomic i64, ptr %p monotonic, align 8
  %new = xor i64 %old, 1
  store atomic i64 %new, ptr %p monotonic, align 8
  ret i64 %old
}"""


def resident_product(problem: Matmul, panel: Panel) -> list[Schedule]:
    """The variant, if some sizes may call for it."""
    (batch, m, n, k), dtype = problem.sizes, problem.group.anchor.dtype
    if not (problem.group.looped and dtype.is_float and batch == 1 and sym.lower(m) <= 1 <= sym.upper(m)):
        return []
    size = n * k * problem.b.dtype.size
    if not (packed := Packed.of(problem.b, panel)) or sym.upper(size) > _MOST_BYTES:
        return []
    panels, time = sym.ceildiv(n, panel.width), size // _BYTES_A_NANOSECOND
    tasks = sym.clamp(time // WORTH_A_THREAD, 1, sym.minimum(UNITS, panels))
    columns = [v * panel.lanes + lane(panel.lanes) for v in range(panel.vectors)]

    def multiply(lower: Lowering, number: Dim) -> None:
        emit, sums = lower.emit, lower.emit.allocate("sums", dtype, panel.width)
        weights = emit.locate(packed.address(lower, 0, number, 0), panel.cell, writable=False)
        totals = [[emit.variable(emit.value(0, dtype), panel.lanes) for _ in columns] for _ in range(_ROWS)]

        def add_rows(rows: list[Dim]) -> None:
            for part, (row, own) in enumerate(zip(rows, totals)):  # the first is even, so it starts a lane's pair
                x = emit.cast(problem.a.load(lower, 0, 0, row), dtype)
                for column, total in zip(columns, own):
                    y = panel.factor(emit, emit.load(weights, row // panel.pairing * panel.width + column), part)
                    emit.assign(total, emit("fma", x, y, emit.read(total)))

        def finish(_: Dim, column: Dim, mask: Mask) -> None:
            problem.finish(lower, 0, 0, number * panel.width + column, emit.load(sums, column), mask)

        with emit.loop(k // _ROWS, hint="k") as step:
            add_rows([step * _ROWS + i for i in range(_ROWS)])
        with emit.loop(k, k // _ROWS * _ROWS, hint="k") as row:
            add_rows([row])
        for column, even, odd in zip(columns, *totals):
            emit.store(sums, column, emit("add", emit.read(even), emit.read(odd)))
        panel.visit_tile(emit, 1, n, number, finish)

    def write(lower: Lowering, task: Dim) -> None:
        emit = lower.emit
        first, stop = (named(emit, "panel", panels * (task + i) // tasks) for i in (0, 1))
        backwards = emit.define("backwards", emit.call("direction", DType.i64, task), 2)
        with emit.loop(stop, first) as i:
            multiply(lower, named(emit, "panel", i + backwards * (first + stop - 1 - 2 * i), panels))

    valid = sym.minimum(m - 1, 1 - m)
    return [Schedule([Phase(tasks, time, write)], prelude=_DIRECTION, suffix="_resident", valid=valid)]
