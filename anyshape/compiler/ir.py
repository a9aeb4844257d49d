"""The graph IR: a Program of Modules of Instructions.

All of it is immutable. A pass makes a new module, and shares the instructions that it leaves alone.
"""

from __future__ import annotations

import dataclasses
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, ClassVar, Self

import numpy as np

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import Array, DType
from anyshape.compiler.shape import Dims, Shape
from anyshape.compiler.symbolic import Dim, Expr, Symbol
from anyshape.errors import ModelError


def _field_names(kind: type) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(kind))


attribute_names: Callable[[type], tuple[str, ...]] = cache(_field_names)


@dataclass(frozen=True)
class Op:
    """An operation: plain data, with a shape rule and a NumPy meaning.

    An op defines `shape` and `evaluate`, with a parameter for each operand. They return tuples if it has several
    results. `evaluate` is called on a copy of the op whose symbolic attributes have been replaced by their values.
    """

    registry: ClassVar[dict[str, type[Op]]] = {}
    mnemonic: ClassVar[str]

    def __init_subclass__(cls) -> None:
        cls.mnemonic = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", cls.__name__).lower()
        Op.registry[cls.mnemonic] = cls

    def shape(self, *args: Any, **kwargs: Any) -> Shape | tuple[Shape, ...]:
        raise NotImplementedError

    def evaluate(self, *args: Any, **kwargs: Any) -> Array | tuple[Array, ...]:
        raise NotImplementedError

    @property
    def binds(self) -> tuple[Symbol, ...]:
        """The symbols that get their values here. Such an instruction keeps its place and is never dead."""
        return ()

    @property
    def expressions(self) -> list[Expr]:
        """Its symbolic attributes, within tuples too, but not those inside its modules."""

        def within(value: object) -> list[Expr]:
            if isinstance(value, tuple):
                return [x for member in value for x in within(member)]
            return [value] if isinstance(value, Expr) else []

        return within(tuple(getattr(self, name) for name in attribute_names(type(self))))

    @property
    def modules(self) -> tuple[Module, ...]:
        values = (getattr(self, name) for name in attribute_names(type(self)))
        members = (x for value in values for x in (value if isinstance(value, tuple) else (value,)))
        return tuple(x for x in members if isinstance(x, Module))

    def mapped(self, kind: Any, function: Callable[[Any], Any]) -> Self:
        """This op with `function` applied to each attribute of type `kind`, within tuples too."""

        def visit(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(visit, value))
            return function(value) if isinstance(value, kind) else value

        names = attribute_names(type(self))
        old = [getattr(self, name) for name in names]
        new = [visit(value) for value in old]
        return self if all(a is b or a == b for a, b in zip(old, new)) else type(self)(*new)

    def require(self, holds: bool, complaint: str, *about: object) -> None:
        """The complaint's `{}` fields are filled only on failure, since shape rules run often."""
        if not holds:
            raise ModelError(f"{self.mnemonic}: {complaint.format(*about) if about else complaint}")


@dataclass(frozen=True)
class Parameter(Op):
    """An input of a module."""

    name: str
    declared: Shape

    def shape(self) -> Shape:
        return self.declared


@dataclass(frozen=True, eq=False)
class Constant(Op):
    """A tensor known at compile time. `value` may be any NumPy view; a target stores it densely."""

    value: Array

    @cached_property
    def _key(self) -> tuple[object, ...]:
        """Small constants are equal by content, and large ones if they are the same view of the same memory."""
        x = self.value
        content = x.tobytes() if x.size <= 1024 else (x.__array_interface__["data"][0], x.strides)
        return x.dtype, x.shape, content

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def shape(self) -> Shape:
        return Shape.dense(DType.of(self.value.dtype), self.value.shape)

    def evaluate(self) -> Array:
        return self.value


@dataclass(frozen=True)
class Result(Op):
    """A later result of an instruction that has several. The instruction itself stands for its first."""

    position: int


class _Noted(tuple[str, ...]):
    """Names of ONNX nodes, with notes. So a pass that hands on an instruction's `nodes` hands on its notes too."""

    notes: tuple[str, ...]


def with_notes(nodes: tuple[str, ...], *notes: str) -> tuple[str, ...]:
    """`nodes`, carrying these notes besides its own. A note names a slow path and its cause, as "what: why"."""
    if not notes:
        return nodes
    noted = _Noted(nodes)
    noted.notes = tuple(dict.fromkeys((*getattr(nodes, "notes", ()), *notes)))
    return noted


class Instruction:
    """An op applied to earlier instructions. `nodes` names the ONNX nodes that it came from."""

    __slots__ = ("inputs", "nodes", "op", "shape", "shapes")
    __match_args__ = ("op", "inputs")

    def __init__(self, op: Op, inputs: tuple[Instruction, ...] = (), nodes: tuple[str, ...] = ()) -> None:
        self.op, self.inputs, self.nodes = op, inputs, nodes
        shapes = inputs[0].shapes[op.position] if isinstance(op, Result) else op.shape(*(x.shape for x in inputs))
        self.shapes: tuple[Shape, ...] = shapes if isinstance(shapes, tuple) else (shapes,)
        self.shape: Shape = self.shapes[0]

    @property
    def dims(self) -> Dims:
        return self.shape.dims

    @property
    def dtype(self) -> DType:
        return self.shape.dtype

    @property
    def notes(self) -> tuple[str, ...]:
        return self.nodes.notes if isinstance(self.nodes, _Noted) else ()

    def __repr__(self) -> str:
        return f"<{self.op.mnemonic}: {self.shape}>"


RELATIONS = {"==": "equal", "!=": "not be", "<=": "be at most", "~": "be 1 or equal"}


@dataclass(frozen=True)
class Guard:
    """A condition on sizes, checked as soon as its symbols have values. `reason` says who needs it."""

    left: Dim
    relation: str  # one of RELATIONS
    right: Dim
    reason: str = dataclasses.field(default="", compare=False)

    @property
    def slack(self) -> Dim:
        """An expression that is nonnegative just where the guard holds."""
        gap = self.right - self.left
        if self.relation == "<=":
            return gap
        if self.relation == "!=":
            return sym.maximum(gap, -gap) - 1
        equal = sym.minimum(gap, -gap)
        return equal if self.relation == "==" else sym.maximum(equal, sym.minimum(self.left - 1, 1 - self.left))

    @property
    def symbols(self) -> frozenset[Symbol]:
        return sym.symbols(self.left, self.right)

    def complaint(self, sizes: Mapping[Symbol, int]) -> str:
        """What to tell someone whose sizes break the guard. A size shows its formula only if that is easy to read."""

        def side(x: Dim) -> str:
            plain = isinstance(x, Expr) and len(x.terms) <= 3 and all(isinstance(a, Symbol) for a in sym.atoms(x))
            return f"{x} = " * plain + str(sym.evaluate(x, sizes))

        known = ", ".join(sorted(f"{symbol} = {sizes[symbol]}" for symbol in self.symbols))
        demand = f"{side(self.left)} must {RELATIONS[self.relation]} {side(self.right)}"
        return f"{self.reason or 'the model'}: {demand}" + (f" (with {known})" if known else "")


@dataclass(frozen=True, eq=False)
class Module:
    """Instructions in an order in which they can run. It reads outer values only through its parameters.

    Outer symbols are visible inside it.
    """

    parameters: tuple[Instruction, ...]
    instructions: tuple[Instruction, ...]  # without the parameters
    outputs: tuple[Instruction, ...]
    guards: tuple[Guard, ...] = ()

    def __iter__(self) -> Iterator[Instruction]:
        yield from self.parameters
        yield from self.instructions

    @cached_property
    def users(self) -> Mapping[Instruction, list[Instruction]]:
        """The distinct instructions that read each instruction, in order. Being an output does not count."""
        users: dict[Instruction, list[Instruction]] = defaultdict(list)
        for ins in self.instructions:
            for x in dict.fromkeys(ins.inputs):
                users[x].append(ins)
        return users

    @cached_property
    def returned(self) -> frozenset[Instruction]:
        return frozenset(self.outputs)

    def uses(self, ins: Instruction) -> int:
        return len(self.users[ins]) + (ins in self.returned)

    def sole_user(self, ins: Instruction) -> Instruction | None:
        return self.users[ins][0] if len(self.users[ins]) == 1 and ins not in self.returned else None

    def walk(self) -> Iterator[Instruction]:
        """Every instruction, those of submodules included."""
        for ins in self:
            yield ins
            for module in ins.op.modules:
                yield from module.walk()

    def __str__(self) -> str:
        from anyshape.compiler.printer import module_text

        return module_text(self)


@dataclass(frozen=True)
class Port:
    """An input or output of a model, as its user sees it."""

    name: str
    dtype: np.dtype[Any]
    dims: Dims

    def __str__(self) -> str:
        return f"{self.name}: {self.dtype.name}[{', '.join(map(str, self.dims))}]"


@dataclass(frozen=True, eq=False)
class Program:
    """A whole model. `str` gives its IR text, and `Program.parse` reads that back.

    `input_dims` are the dims that the inputs declare, from which a run binds the symbols. The main module's
    parameters say the same in fewer symbols, where its guards make some of them equal.
    """

    main: Module
    input_dims: tuple[Dims, ...]
    output_names: tuple[str, ...]

    @property
    def inputs(self) -> tuple[Port, ...]:
        return tuple(
            Port(parameter_name(x), x.dtype.numpy, dims) for x, dims in zip(self.main.parameters, self.input_dims)
        )

    @property
    def outputs(self) -> tuple[Port, ...]:
        named = zip(self.output_names, self.main.outputs)
        return tuple(Port(name, x.dtype.numpy, tuple(map(sym.unnested, x.dims))) for name, x in named)

    def with_main(self, main: Module) -> Program:
        return dataclasses.replace(self, main=main)

    @staticmethod
    def parse(text: str, constants: Mapping[str, Array] | None = None) -> Program:
        """Read IR text. `constants` holds the values of the large constants, which the text only names."""
        from anyshape.compiler.parser import parse_program

        return parse_program(text, constants or {})

    def __str__(self) -> str:
        from anyshape.compiler.printer import program_text

        return program_text(self)


def parameter_name(ins: Instruction) -> str:
    assert isinstance(ins.op, Parameter)
    return ins.op.name


def merged_nodes(instructions: Iterable[Instruction]) -> tuple[str, ...]:
    members = list(instructions)
    nodes = tuple(dict.fromkeys(node for ins in members for node in ins.nodes))
    return with_notes(nodes, *(note for ins in members for note in ins.notes))
