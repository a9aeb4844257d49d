"""Making a target's pipeline from a list of functions on modules."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from anyshape.compiler.ir import Instruction, Module
from anyshape.compiler.pipeline import ModulePass, Pass
from anyshape.compiler.rewrite import transform
from anyshape.ops.control import Control

Step: TypeAlias = "Pass | ModulePass | None"


def everywhere(function: ModulePass, name: str | None = None) -> Pass:
    """A pass that applies `function` to the branches and loop bodies, and then to the main module."""

    def is_control(ins: Instruction) -> bool:
        return isinstance(ins.op, Control)

    def visit(module: Module) -> Module:
        if any(map(is_control, module.instructions)):
            module = transform(
                module, lambda ins, xs, build: build(ins.op.mapped(Module, visit), *xs) if is_control(ins) else None
            )
        return function(module)

    return Pass(name or function.__name__, lambda program: program.with_main(visit(program.main)))


def pipeline(steps: Sequence[Step]) -> list[Pass]:
    """A function on modules runs `everywhere`. None stands for a pass that the options leave out."""
    return [step if isinstance(step, Pass) else everywhere(step) for step in steps if step]
