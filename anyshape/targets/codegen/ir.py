"""The kernel IR: structured, imperative code over scalars and short vectors.

It carries kernel bodies, template hooks and the host plan. Targets schedule it, and a printer picks each access's
instructions from its address.

Indices are symbolic integers, over the sizes, the loop indices and `lane(n)`. A value is uniform (`lanes == 1`) or
varies with the lane, and the two may be mixed freely: a uniform operand is the same in every lane. A function uses
one lane count at a time. 16-bit floats can be loaded, stored, cast and chosen by `where`, but take no arithmetic.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TypeAlias

from anyshape.compiler.dtype import DType
from anyshape.compiler.symbolic import Dim, Symbol


def lane(count: int) -> Dim:
    """The number of the lane, in a vector of `count`."""
    return Symbol("lane", extent=count) if count > 1 else 0


def is_lane(symbol: Symbol) -> bool:
    return symbol.name == "lane" and symbol.extent is not None


@dataclass(eq=False)
class Value:
    """A value that is set once. `hint` suggests a name for it."""

    dtype: DType
    lanes: int = 1
    hint: str = "v"


@dataclass(eq=False)
class Literal(Value):
    number: int | float = 0


@dataclass(eq=False)
class Variable:
    """A place that can be assigned again, such as an accumulator."""

    dtype: DType
    lanes: int = 1
    hint: str = "acc"


@dataclass(eq=False)
class Pointer:
    """The start of a buffer, which is `alignment` bytes aligned. A bool takes one byte."""

    dtype: DType
    hint: str = "p"
    writable: bool = False
    alignment: int = 1


@dataclass(eq=False)
class Compute:
    """Apply a row of the scalar table that has no formula, or "cast" or "bitcast".

    Integer division is C's, and never by zero or of the lowest number by -1. Shift counts are in range, integers wrap,
    and "pow" is for floats.
    """

    result: Value
    name: str
    operands: tuple[Value, ...]


@dataclass(eq=False)
class Evaluate:
    """A symbolic integer as an i64. A division by zero in it must not trap."""

    result: Value
    dim: Dim


@dataclass(eq=False)
class Define:
    """Give a symbol an integer's value, for the rest of the block. It varies with the lane if the value does."""

    symbol: Symbol
    value: Value


@dataclass(eq=False)
class Combine:
    """Reduce across the lanes, with a combiner of `Reduce`."""

    result: Value
    combiner: str
    operand: Value


@dataclass(eq=False)
class Load:
    """Read the element at `offset` in each lane. A lane whose mask is false touches no memory and gets 0."""

    result: Value
    pointer: Pointer
    offset: Dim
    mask: Value | None


@dataclass(eq=False)
class Store:
    """Write the element at `offset` in each lane whose mask is true. The value and the mask may be uniform."""

    pointer: Pointer
    offset: Dim
    value: Value
    mask: Value | None
    lanes: int


@dataclass(eq=False)
class Allocate:
    """Memory for `count` elements that lasts until the function returns. On a GPU the block shares it."""

    pointer: Pointer
    count: int


@dataclass(eq=False)
class Locate:
    """Make a pointer of an i64 address."""

    pointer: Pointer
    address: Value


@dataclass(eq=False)
class Address:
    """The address of an element, as an i64."""

    result: Value
    pointer: Pointer
    offset: Dim


@dataclass(eq=False)
class Declare:
    variable: Variable
    value: Value


@dataclass(eq=False)
class Assign:
    variable: Variable
    value: Value


@dataclass(eq=False)
class Read:
    result: Value
    variable: Variable


@dataclass(eq=False)
class Call:
    """Call a function of the same unit or of the target's prelude by name, or a C function by its address.

    Arguments are uniform.
    """

    result: Value | None
    callee: str | Value
    arguments: tuple[Value | Pointer, ...]


@dataclass(eq=False)
class Loop:
    """Run `body` for `index` in `range(start, stop, step)`. The step is positive."""

    index: Symbol
    start: Dim
    stop: Dim
    step: Dim
    body: Block = field(default_factory=list)


@dataclass(eq=False)
class Forever:
    """Run `body` until it breaks or returns."""

    body: Block = field(default_factory=list)


@dataclass(eq=False)
class Break:
    """Leave the innermost loop."""


@dataclass(eq=False)
class If:
    condition: Value  # uniform
    then: Block = field(default_factory=list)
    otherwise: Block = field(default_factory=list)


@dataclass(eq=False)
class Return:
    value: Value | None


Statement: TypeAlias = (
    Compute
    | Evaluate
    | Define
    | Combine
    | Load
    | Store
    | Allocate
    | Locate
    | Address
    | Declare
    | Assign
    | Read
    | Call
    | Loop
    | Forever
    | Break
    | If
    | Return
)
Block: TypeAlias = list[Statement]


@dataclass(eq=False)
class Function:
    """A symbol among the parameters is an i64. `returns` is a value of the type and lanes returned, if any."""

    name: str
    parameters: list[Pointer | Symbol | Value]
    body: Block
    returns: Value | None = None
