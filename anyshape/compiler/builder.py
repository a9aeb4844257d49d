"""Making modules."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from anyshape.compiler.dtype import DType
from anyshape.compiler.ir import Constant, Guard, Instruction, Module, Op, Parameter, Result, with_notes
from anyshape.compiler.shape import Shape


class Builder:
    """Appends instructions to a new module. Equal instructions are made once, and dead ones are dropped at the end."""

    def __init__(self, guards: Iterable[Guard] = ()) -> None:
        self.parameters: list[Instruction] = []
        self.guards = dict.fromkeys(guards)
        self.nodes: tuple[str, ...] = ()  # the ONNX nodes that new instructions are credited to
        self._made: dict[tuple[Op, tuple[Instruction, ...]], Instruction] = {}

    @staticmethod
    def continuing(module: Module) -> Builder:
        """One that holds a module's very instructions, so that more can follow them."""
        build = Builder(module.guards)
        build.parameters = list(module.parameters)
        for ins in module.instructions:
            build.add(ins)
        return build

    def __call__(self, op: Op, *inputs: Instruction) -> Instruction:
        return self._made.get((op, inputs)) or self.add(Instruction(op, inputs, self.nodes))

    def add(self, ins: Instruction) -> Instruction:
        """Append an instruction whose inputs are already here."""
        return self._made.setdefault((ins.op, ins.inputs), ins)

    def copy(self, ins: Instruction, inputs: Sequence[Instruction], op: Op | None = None) -> Instruction:
        """Append the like of an instruction from another module."""
        op, inputs = op or ins.op, tuple(inputs)
        if (known := self._made.get((op, inputs))) is not None:
            return known
        return self.add(ins if op is ins.op and inputs == ins.inputs else Instruction(op, inputs, ins.nodes))

    def note(self, *notes: str) -> None:
        """Have the instructions that are made from here on, until `nodes` is next set, carry these notes."""
        self.nodes = with_notes(self.nodes, *notes)

    def parameter(self, name: str, shape: Shape) -> Instruction:
        self.parameters.append(Instruction(Parameter(name, shape)))
        return self.parameters[-1]

    def constant(self, value: object, dtype: DType | None = None) -> Instruction:
        return self(Constant(np.asarray(value, dtype and dtype.numpy)))

    def results(self, ins: Instruction) -> list[Instruction]:
        return [ins, *(self(Result(position), ins) for position in range(1, len(ins.shapes)))]

    def inline(self, module: Module, inputs: Sequence[Instruction]) -> list[Instruction]:
        """Append a module's instructions, applied to `inputs`, and return its outputs."""
        new = dict(zip(module.parameters, inputs, strict=True))
        for ins in module.instructions:
            new[ins] = self.copy(ins, [new[x] for x in ins.inputs])
        self.guards.update(dict.fromkeys(module.guards))
        return [new[x] for x in module.outputs]

    def finish(self, outputs: Iterable[Instruction]) -> Module:
        outputs = tuple(outputs)
        live, kept = set(outputs), []
        for ins in reversed(self._made.values()):
            if ins in live or ins.op.binds:
                live.update(ins.inputs)
                kept.append(ins)
        return Module(tuple(self.parameters), tuple(reversed(kept)), outputs, tuple(self.guards))
