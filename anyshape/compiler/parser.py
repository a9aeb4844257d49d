"""Reading IR text. printer.py writes it, and docs/ir.md gives the grammar.

The parser knows no op. It finds each in `Op.registry`, and reads its attributes by the types of its fields.
"""

from __future__ import annotations

import inspect
import math
import types
import typing
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import numpy as np

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import Array, DType
from anyshape.compiler.ir import (
    RELATIONS,
    Constant,
    Guard,
    Instruction,
    Module,
    Op,
    Parameter,
    Program,
    Result,
    parameter_name,
    with_notes,
)
from anyshape.compiler.pipeline import validate
from anyshape.compiler.shape import Dims, Shape
from anyshape.compiler.symbolic import Expr, Symbol
from anyshape.compiler.tokens import Tokens
from anyshape.errors import ModelError

_DIM = int | Expr
_ALIASES = {"Dim": _DIM, "Dims": tuple[_DIM, ...], "Module": Module, "DType": DType, "Symbol": Symbol}


def parse_program(text: str, constants: Mapping[str, Array]) -> Program:
    """The program that `text` describes. `constants` has the value of each `@name` in it."""
    return Parser(text, constants).program()


@cache
def _attribute_types(maker: Callable[..., Op]) -> dict[str, Any]:
    hints = typing.get_type_hints(maker, localns=_ALIASES)
    return {name: hints[name] for name in inspect.signature(maker).parameters}


class Parser(Tokens):
    def __init__(self, text: str, constants: Mapping[str, Array]) -> None:
        super().__init__(text)
        self.constants = constants

    def program(self) -> Program:
        self.blank_lines()
        while self.accept("symbol"):
            self.bounds()
            self.end_of_statement()
        while self.accept("let"):
            self.definition()
            self.end_of_statement()
        declared: dict[str, Dims] = {}
        while self.accept("declare"):
            name = self.name()
            declared[name] = self.enclosed("[]", self.dim)
            self.end_of_statement()
        self.expect("main")
        main, output_names = self.module()
        self.end()
        input_dims = tuple(declared.pop(parameter_name(x), x.dims) for x in main.parameters)
        if declared:
            raise ModelError(f"the IR text declares '{next(iter(declared))}', which is not an input")
        program = Program(main, input_dims, output_names)
        _check(program, set(self.symbols.values()))
        return program

    def bounds(self) -> None:
        name = self.name()
        self.expect("in")
        lo = self.real() if self.peek(1) == "inf" else self.integer()
        self.expect(":")
        hi = self.real() if self.peek() == "inf" else self.integer()
        if name in self.symbols or lo > hi:
            self.fail(f"the symbol '{name}' is declared twice" if lo <= hi else f"{lo}:{hi} is empty")
        self.symbols[name] = Symbol(name, lo, hi)

    def module(self) -> tuple[Module, tuple[str, ...]]:
        """A module and the names of its outputs."""
        values: dict[str | tuple[str], Instruction] = {}  # a parameter's key is its name, and %x has ("x",)

        def define(key: str | tuple[str], ins: Instruction) -> Instruction:
            if values.setdefault(key, ins) is not ins:
                self.fail(f"{key if isinstance(key, str) else '%' + key[0]} is defined twice")
            return ins

        def parameter() -> Instruction:
            name = self.name()
            self.expect(":")
            return define(name, Instruction(Parameter(name, self.shape())))

        def value() -> Instruction:
            key = self.label() if self.peek() == "%" else self.name()
            return values.get(key) or self.fail(f"{key if isinstance(key, str) else '%' + key[0]} is not defined")

        with self.nested():
            parameters = self.enclosed("()", parameter)
            self.expect("{")
            self.blank_lines()
            guards, instructions = [], []
            while not self.accept("return"):
                if self.accept("guard"):
                    guards.append(self.guard())
                elif self.peek() == "%":
                    key = self.label()
                    self.expect("=")
                    instructions.append(define(key, self.instruction(value)))
                else:
                    self.unexpected("an instruction, a guard or 'return'")
                self.end_of_statement()
            returned = () if self.peek() in ("\n", "}") else self.separated(lambda: (value(), self.alias()))
            self.blank_lines()
            self.expect("}")
        names = tuple(f"output{i}" if name is None else name for i, (_, name) in enumerate(returned))
        return Module(parameters, tuple(instructions), tuple(x for x, _ in returned), tuple(guards)), names

    def label(self) -> tuple[str]:
        self.expect("%")
        return (self.take() if self.peek().isdigit() else self.name(),)

    def alias(self) -> str | None:
        return self.name() if self.accept("as") else None

    def guard(self) -> Guard:
        left = self.dim()
        if self.peek() not in RELATIONS:
            self.unexpected(f"a relation ({', '.join(RELATIONS)})")
        return Guard(left, self.take(), self.dim(), self.name() if self.accept("for") else "")

    def instruction(self, value: Callable[[], Instruction]) -> Instruction:
        literal = self.literal() if self.accept("constant") else None
        op = self.op() if literal is None else None
        inputs = self.enclosed("()", value)
        stated = self.separated(self.shape) if self.accept(":") else None
        nodes = self.separated(self.name) if self.accept("from") else ()
        nodes = with_notes(nodes, *(self.separated(self.name) if self.accept("note") else ()))
        op = op or Constant(self.constant(literal, stated))
        try:
            if isinstance(op, Result) and not (len(inputs) == 1 and 0 < op.position < len(inputs[0].shapes)):
                raise ModelError(f"there is no result {op.position}")
            ins = Instruction(op, inputs, nodes)
        except ModelError as error:
            self.fail(str(error))
        except (TypeError, ValueError, LookupError, ArithmeticError, NotImplementedError):
            # Shape rules take for granted what only text can get wrong, such as the number of operands.
            self.fail(f"{op.mnemonic} does not take ({', '.join(str(x.shape) for x in inputs)}) with these attributes")
        if stated is not None and stated != ins.shapes:
            self.fail(f"{op.mnemonic} gives {', '.join(map(str, ins.shapes))}, not {', '.join(map(str, stated))}")
        return ins

    def literal(self) -> Array | tuple[str, ...]:
        """A named constant's value, or the words of one that is written out, whose type is yet to come."""
        if self.peek(1) != "@":
            return self.enclosed("[]", lambda: "-" * self.accept("-") + self.take())
        self.expect("[")
        self.expect("@")
        if (name := self.name()) not in self.constants:
            self.fail(f"the value of @{name} was not given")
        self.expect("]")
        return np.asarray(self.constants[name])

    def constant(self, literal: Array | tuple[str, ...] | None, stated: tuple[Shape, ...] | None) -> Array:
        if isinstance(literal, np.ndarray):
            return literal
        if literal is None or stated is None:
            self.fail("a constant that is written out needs its shape, as in constant[1, 2](): f32[2]")
        dtype, dims = stated[0].dtype, [dim for dim in stated[0].dims if isinstance(dim, int) and dim >= 0]
        if len(dims) != stated[0].rank or math.prod(dims) != len(literal):
            self.fail(f"{len(literal)} values do not fill {stated[0]}")
        number = float if dtype.is_float else int if dtype.is_integer else ("false", "true").index
        try:
            with np.errstate(over="ignore"):
                return np.array([number(word) for word in literal], dtype.numpy).reshape(dims)
        except (ValueError, OverflowError):
            self.fail(f"these are not the values of a {stated[0]}")

    def maker(self, mnemonic: str) -> Callable[..., Op] | None:
        """What makes an op of its attributes. The reader of an older form of the text puts its own in their place."""
        return None if mnemonic == Parameter.mnemonic else Op.registry.get(mnemonic)

    def op(self) -> Op:
        kind = self.maker(self.peek()) or self.unexpected("an op")
        mnemonic, wanted, given = self.take(), _attribute_types(kind), dict[str, Any]()

        def attribute() -> None:
            name = next((name for name in wanted if name not in given), None)
            if self.peek(1) == "=":
                name = self.name()
                self.expect("=")
            if name not in wanted or name in given:
                self.fail(f"the attributes of {mnemonic} are: {', '.join(wanted) or 'none'}")
            given[name] = self.attribute(wanted[name])

        if self.peek() == "[":
            self.enclosed("[]", attribute)
        try:
            return kind(**given)
        except TypeError:
            self.fail(f"{mnemonic} lacks an attribute: it has {', '.join(wanted)}")

    def attribute(self, kind: Any) -> Any:
        if kind == _DIM:
            return self.dim()
        if kind is Module:
            return self.module()[0]
        if kind in _SIMPLE:
            return _SIMPLE[kind](self)
        arguments = typing.get_args(kind)
        if typing.get_origin(kind) is tuple:
            return self.enclosed("[]", lambda: self.attribute(arguments[0]))
        assert types.NoneType in arguments, f"IR text has no form for {kind}"
        present = [x for x in arguments if x is not types.NoneType]
        return None if self.accept("none") else self.attribute(_DIM if Expr in present else present[0])


_SIMPLE: dict[type, Callable[[Tokens], object]] = {
    int: Tokens.integer,
    float: Tokens.real,
    bool: Tokens.boolean,
    str: Tokens.name,
    DType: Tokens.dtype,
    Shape: Tokens.shape,
    Symbol: Tokens.symbol,
}


def _check(program: Program, mentioned: set[Symbol]) -> None:
    """What a front end ensures by construction: a run can give every symbol a value, and no size is negative."""
    validate(program.main)
    bound = {dim for dims in program.input_dims for dim in dims} | {s for x in program.main.walk() for s in x.op.binds}
    if free := mentioned - bound:
        raise ModelError(f"the symbol {min(map(str, free))} is neither a dim of an input nor bound by an instruction")
    for x, dims in zip(program.main.parameters, program.input_dims):
        if len(dims) != x.shape.rank or not x.shape.is_dense:
            raise ModelError(f"input '{parameter_name(x)}' must be dense, and of the rank that it is declared with")
    for ins in program.main.walk():
        if any(sym.upper(dim) < 0 for dim in ins.dims):
            raise ModelError(f"{ins} has a negative size")
