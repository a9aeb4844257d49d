"""The pass manager."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

from anyshape.compiler.ir import Instruction, Module, Parameter, Program
from anyshape.errors import ModelError

ModulePass: TypeAlias = Callable[[Module], Module]


@dataclass(frozen=True)
class Pass:
    """A named transformation of a program that keeps its meaning."""

    name: str
    run: Callable[[Program], Program]

    def __call__(self, program: Program) -> Program:
        return self.run(program)


@dataclass(frozen=True)
class Stage:
    """The program after a pass, and how long the pass took."""

    name: str
    program: Program
    seconds: float


def stages(program: Program, passes: Iterable[Pass], *, check: bool = False) -> Iterator[Stage]:
    """Run passes one at a time. `check` validates the IR after each."""
    for step in passes:
        start = time.perf_counter()
        program = step(program)
        seconds = time.perf_counter() - start
        if check:
            try:
                validate(program.main)
            except ModelError as error:
                raise ModelError(f"the IR is invalid after {step.name}: {error}") from error
        yield Stage(step.name, program, seconds)


def run_passes(program: Program, passes: Iterable[Pass], *, check: bool = False) -> Program:
    for stage in stages(program, passes, check=check):
        program = stage.program
    return program


def validate(module: Module) -> None:
    """Check that values and late symbols are defined before they are used, and that shapes follow from the rules."""
    unbound = {symbol for ins in module.instructions for symbol in ins.op.binds}
    defined: set[Instruction] = set()
    for ins in module:
        unbound.difference_update(ins.op.binds)
        if ins in defined or isinstance(ins.op, Parameter) != (len(defined) < len(module.parameters)):
            raise ModelError(f"{ins} is out of place")
        if not defined.issuperset(ins.inputs):
            raise ModelError(f"{ins} reads a value that is not defined before it")
        if early := unbound & ins.shape.symbols:
            raise ModelError(f"{ins} uses {min(map(str, early))} before it is bound")
        if Instruction(ins.op, ins.inputs).shapes != ins.shapes:
            raise ModelError(f"{ins} does not have the shape that its inputs give it")
        for inner in ins.op.modules:
            validate(inner)
        defined.add(ins)
    if not defined.issuperset(module.outputs):
        raise ModelError("an output is not defined")
