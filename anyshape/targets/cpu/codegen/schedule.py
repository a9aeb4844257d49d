"""A CPU kernel as phases of independent tasks, and its assembly into one native function.

That function is `void kernel(int64 *arguments, int64 phase, int64 task, int64 previous, int64 thread)`. The
geometry of each of its launches is the phase's number, its tasks, and the threads that are worth waking.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.symbolic import Dim, Symbol
from anyshape.targets.base import Cost, Kernel
from anyshape.targets.codegen import ir
from anyshape.targets.codegen.emitter import Emitter, ValueLike
from anyshape.targets.codegen.group import UNITS, Group
from anyshape.targets.codegen.llvm_math import sigmoid
from anyshape.targets.codegen.lowering import Lowering
from anyshape.targets.codegen.native import Machine, compile_unit
from anyshape.targets.cpu.codegen.vectors import CACHE_LINE

THREAD = Symbol("thread'", extent=UNITS)
PREVIOUS = Symbol("previous'", -1)  # the task whose scratch memory this thread still holds, or -1
WORTH_A_THREAD = 3000  # nanoseconds of work


class _Emitter(Emitter):
    """Has a shorter sigmoid than the scalar table's formula gives."""

    def __call__(self, name: str, *operands: ValueLike) -> ir.Value:
        if name == "sigmoid" and isinstance(x := operands[0], ir.Value) and x.dtype.arithmetic == DType.f32:
            return sigmoid(self, self.cast(x, DType.f32))
        return super().__call__(name, *operands)


@dataclass(frozen=True)
class Phase:
    """Tasks that may run in any order and at once. All of them end before the next phase starts."""

    tasks: Dim
    time: Dim  # of them all on one thread, in nanoseconds, roughly
    write: Callable[[Lowering, Dim], None]  # emits the task of a given number

    @property
    def threads(self) -> Dim:
        return sym.clamp(self.time // WORTH_A_THREAD, 1, UNITS)


@dataclass(frozen=True)
class Buffer:
    """A part of the workspace, which the threads share or of which each has a copy `stride` bytes on."""

    dtype: DType
    start: Dim
    stride: Dim

    def pointer(self, lower: Lowering, *, writable: bool = True) -> ir.Pointer:
        address = lower.emit.address(lower.group.workspace, self.start + THREAD * self.stride)
        return lower.emit.locate(address, self.dtype, writable=writable)


class Workspace:
    """Lays out a kernel's scratch memory."""

    def __init__(self) -> None:
        self.size: Dim = 0

    def reserve(self, dtype: DType, count: Dim, *, shared: bool = False) -> Buffer:
        size = sym.round_up(count * dtype.size, CACHE_LINE)
        buffer = Buffer(dtype, self.size, 0 if shared else size)
        self.size = self.size + size * (1 if shared else UNITS)
        return buffer


@dataclass(frozen=True)
class Schedule:
    """One variant of a group's kernel. `valid` is as in `Kernel`, and `cost` in nanoseconds."""

    phases: Sequence[Phase]
    workspace: Dim = 0
    functions: Sequence[ir.Function] = ()  # that the phases call
    prelude: str = ""
    suffix: str = ""
    valid: Dim = 0
    cost: Dim = 0
    notes: tuple[str, ...] = ()

    def compile(self, group: Group, name: str, machine: Machine) -> Kernel:
        emit, words = _Emitter(), ir.Pointer(DType.i64, "arguments")
        for position, x in enumerate(group.parameters):
            word = emit.load(words, position)
            emit.emit(ir.Define(x, word) if isinstance(x, Symbol) else ir.Locate(x, word))
        current, task = Symbol("phase'"), ir.Value(DType.i64, hint="task")
        for number, phase in enumerate(self.phases):
            if sym.upper(phase.tasks) > 0:
                with emit.when(emit("eq", current, number)):
                    phase.write(Lowering(emit, group), 0 if phase.tasks == 1 else emit.define("task", task))
        entry = emit.function(name + self.suffix, [words, current, task, PREVIOUS, THREAD])
        unit = compile_unit([entry, *self.functions], prelude=self.prelude, machine=machine)
        phases = tuple((number, phase.tasks, phase.threads) for number, phase in enumerate(self.phases))
        cost, variant = Cost.of(self.cost), group.kind + self.suffix
        return Kernel(
            entry.name, unit.source, unit.binary, phases, self.valid, cost, self.workspace, variant, notes=self.notes
        )
