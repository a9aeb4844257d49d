"""The kernels of codegen/sequential.py on the CPU, where a thread takes a run of tasks at a time."""

from __future__ import annotations

from anyshape.compiler import symbolic as sym
from anyshape.compiler.symbolic import Dim
from anyshape.targets.codegen.group import Group
from anyshape.targets.codegen.lowering import Lowering
from anyshape.targets.codegen.sequential import KERNELS, Portion, Tasks
from anyshape.targets.cpu.codegen.schedule import Phase, Schedule
from anyshape.targets.cpu.codegen.vectors import Registers, named, share

_GRAIN = 8192  # steps, each about a nanosecond


def in_runs(tasks: Tasks) -> Phase:
    together = sym.maximum(_GRAIN // sym.maximum(tasks.steps, 1), 1)

    def write(lower: Lowering, run: Dim) -> None:
        with share(lower.emit, tasks.count, named(lower.emit, "size", together), run, "task") as task:
            tasks.write(lower, task)

    return Phase(sym.ceildiv(tasks.count, together), tasks.count * tasks.steps, write)


def sequential(group: Group, registers: Registers) -> Schedule:
    portion = Portion(_GRAIN, run=_GRAIN, lanes=registers.lanes())
    return Schedule([in_runs(KERNELS[group.kind](group, portion))], cost=1)
