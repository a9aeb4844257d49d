"""Writing IR text. parser.py reads it back, and docs/ir.md gives the grammar."""

from __future__ import annotations

import dataclasses
import json
import math

import numpy as np

from anyshape.compiler.dtype import Array, DType
from anyshape.compiler.ir import Constant, Instruction, Module, Op, Program, parameter_name
from anyshape.compiler.notation import Notation, quoted
from anyshape.compiler.shape import Shape
from anyshape.compiler.symbolic import Expr, Symbol

INLINE_ELEMENTS = 16  # a larger constant is only named in the text


class Printer:
    """Prints modules, and gathers the large constants, the symbols and the long expressions that they mention.

    `origins` adds the ONNX nodes and notes of the main module's instructions. `stored` is the form for files, which no
    person reads: it has those of every instruction, and leaves out the shapes that follow from the rules.
    """

    def __init__(self, *, origins: bool = True, stored: bool = False) -> None:
        self.origins, self.stored = origins, stored
        self.symbols: set[Symbol] = set()
        self._constants: dict[Constant, str] = {}
        self._dim = Notation()

    @property
    def constants(self) -> dict[str, Array]:
        return {name: op.value for op, name in self._constants.items()}

    @property
    def definitions(self) -> list[str]:
        return [f"let {name} = {text}" for name, text in self._dim.definitions.items()]

    def program(self, program: Program) -> str:
        lines = []
        for x, dims in zip(program.main.parameters, program.input_dims):
            if dims != x.dims:
                lines.append(f"declare {quoted(parameter_name(x))}{self._attribute(dims, '')}")
        lines.append(f"main{self.module(program.main, '', program.output_names)}")
        bounded = sorted((s for s in self.symbols if (s.lo, s.hi) != (0, math.inf)), key=lambda s: s.name)
        return "\n".join([*(f"symbol {s} in {s.lo}:{s.hi}" for s in bounded), *self.definitions, *lines]) + "\n"

    def module(self, module: Module, indent: str = "", output_names: tuple[str, ...] = ()) -> str:
        names = {x: quoted(parameter_name(x)) for x in module.parameters}
        inner = indent + "  "
        lines = [f"({', '.join(f'{names[x]}: {self._attribute(x.shape, inner)}' for x in module.parameters)}) {{"]
        for guard in module.guards:
            self.symbols |= guard.symbols
            reason = f" for {json.dumps(guard.reason)}" if guard.reason else ""
            lines.append(f"{inner}guard {self._dim(guard.left)} {guard.relation} {self._dim(guard.right)}{reason}")
        for number, ins in enumerate(module.instructions):
            names[ins] = f"%{number}"
            lines.append(f"{inner}{names[ins]} = {self._instruction(ins, names, inner)}")
        results = [names[x] for x in module.outputs]
        if output_names:
            results = [f"{value} as {quoted(name)}" for value, name in zip(results, output_names)]
        return "\n".join([*lines, f"{inner}return {', '.join(results)}".rstrip(), f"{indent}}}"])

    def _instruction(self, ins: Instruction, names: dict[Instruction, str], indent: str) -> str:
        text = f"{self._op(ins.op, indent)}({', '.join(names[x] for x in ins.inputs)})"
        if not self.stored or isinstance(ins.op, Constant):
            text += f": {', '.join(self._attribute(shape, indent) for shape in ins.shapes)}"
        if self.stored or (self.origins and not indent[2:]):
            for word, texts in (("from", ins.nodes), ("note", ins.notes)):
                text += f" {word} {', '.join(map(json.dumps, texts))}" if texts else ""
        return text

    def _op(self, op: Op, indent: str) -> str:
        """Attributes are positional, except that those with defaults are named, and left out at the default."""
        if isinstance(op, Constant):
            return f"constant[{self._constant(op)}]"
        parts = []
        for field in dataclasses.fields(op):
            value = getattr(op, field.name)
            if field.default is dataclasses.MISSING:
                parts.append(self._attribute(value, indent))
            elif value != field.default:
                parts.append(f"{field.name}={self._attribute(value, indent)}")
        return f"{op.mnemonic}[{', '.join(parts)}]" if parts else op.mnemonic

    def _constant(self, op: Constant) -> str:
        if op.value.size > INLINE_ELEMENTS:
            return "@" + self._constants.setdefault(op, f"c{len(self._constants)}")
        values = op.value.astype(np.float32) if DType.of(op.value.dtype).is_short_float else op.value
        return ", ".join(str(x).lower() for x in values.flat)

    def _attribute(self, value: object, indent: str) -> str:
        match value:
            case Module():
                return self.module(value, indent)
            case tuple():
                return f"[{', '.join(self._attribute(x, indent) for x in value)}]"
            case str():
                return '"none"' if value == "none" else quoted(value)
            case bool() | None:
                return str(value).lower()
            case Expr() | Shape():
                self.symbols |= value.symbols
                return value.text(self._dim) if isinstance(value, Shape) else self._dim(value)
        return str(value)


def module_text(module: Module) -> str:
    printer = Printer(origins=False)
    text = printer.module(module)
    return "\n".join([*printer.definitions, text])


def program_text(program: Program) -> str:
    return Printer().program(program)
