"""What defines a kind of node: one function, whose signature is the graph's method and whose body is its meaning.

The annotations are the schema. A `Value` is a tensor that the node reads, a `Tensor` is one of the caller's that it
writes, and the rest are attributes.
"""

from __future__ import annotations

import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, TypeAlias

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.shape import Dims
from anyshape.compiler.symbolic import Dim
from anyshape.errors import InputError, ModelError
from anyshape.graph import checking
from anyshape.graph.enums import DataType, member
from anyshape.graph.tensor import Tensor
from anyshape.ops import tracing

Value: TypeAlias = tracing.Tensor
Arguments: TypeAlias = Mapping[str, Any]

OPERATIONS: dict[str, Operation] = {}

_PLAIN: dict[Any, Callable[[object, str], object]] = {
    int: checking.integer,
    float: checking.number,
    bool: checking.flag,
    Sequence[int]: checking.integers,
}


@dataclass(frozen=True)
class Operation:
    name: str
    parameters: tuple[inspect.Parameter, ...]
    lower: Callable[..., Any] = field(repr=False)
    results: Callable[[Arguments], Sequence[bool]]  # which of the method's results there are; the rest are None
    types: Mapping[int, DataType] = field(default_factory=dict)  # of the results that do not take the graph's

    def __post_init__(self) -> None:
        OPERATIONS[self.name] = self

    @property
    def written(self) -> list[str]:
        return [x.name for x in self.parameters if Tensor in typing.get_args(x.annotation)]


@dataclass(frozen=True)
class Node:
    """`outputs` are the method's results, and then the arguments that it writes."""

    operation: Operation
    name: str
    compute_data_type: DataType
    arguments: Arguments
    outputs: tuple[Tensor | None, ...]


def operation(
    results: int | Callable[[Arguments], Sequence[bool]] = 1,
    types: Mapping[int, DataType] | None = None,
) -> Callable[[Callable[..., Any]], Operation]:
    def define(lower: Callable[..., Any]) -> Operation:
        _, *parameters = inspect.signature(lower, eval_str=True).parameters.values()
        present = results if callable(results) else lambda arguments: [True] * results
        return Operation(lower.__name__, tuple(parameters), lower, present, types or {})

    return define


def checked(hint: Any, value: object, what: str, own: Callable[[object, str], Tensor]) -> object:
    """An argument in its plain form. `own` vouches for a tensor."""
    if hint in _PLAIN:
        return _PLAIN[hint](value, what)
    if hint == Sequence[Value]:
        return tuple(own(item, f"each of {what}") for item in checking.items(value, what))
    if hint in (Value, Tensor):
        return own(value, what)
    if isinstance(hint, type) and issubclass(hint, Enum):
        return member(hint, value, what)
    parts = typing.get_args(hint)
    if typing.get_origin(hint) is tuple:
        if len(values := checking.items(value, what)) != len(parts):
            raise InputError(f"{what} must have {len(parts)} items, but has {len(values)}")
        return tuple(checked(part, item, f"an item of {what}", own) for part, item in zip(parts, values))
    if value is None and type(None) in parts:
        return None
    choices = [part for part in parts if part is not type(None)]  # a tensor comes before the number that may replace it
    return checked(choices[0 if isinstance(value, Tensor) else -1], value, what, own)


def declared(dim: Dim) -> int:
    """A size when nothing is overridden: the declared dims are the symbols' upper bounds."""
    return sym.evaluate(dim, {symbol: int(symbol.hi) for symbol in sym.symbols(dim)})


@dataclass(frozen=True)
class Context:
    """What a decomposition knows of its node besides the arguments."""

    tracer: tracing.Tracer
    compute: DType
    stated: Sequence[tuple[int, ...]]  # the dims that the caller set on each output
    chosen: Callable[[int], Dims]  # the same for the first output from an axis on, as sizes that an override of it sets

    def check(self, condition: object, complaint: str) -> None:
        if not condition:
            raise ModelError(complaint)

    def number(self, x: Value) -> Value:
        return x.cast(self.compute.arithmetic)

    def real(self, x: Value) -> Value:
        self.check(self.compute.is_float, f"its compute type must be a float, but is {DataType(self.compute).name}")
        return self.number(x)

    def scalar(self, x: Value | float, what: str, dtype: DType | None = None) -> Value:
        dtype = dtype or self.compute.arithmetic
        if not isinstance(x, Value):
            return self.tracer.constant(checking.scalar(x, dtype, what))
        self.check(x.elements == 1, f"{what} must be a scalar, but has dims {sizes(x)}")
        return x.reshape([]).cast(dtype)

    def counts(self, x: Value, batch: Dim, what: str) -> Value:
        """An integer for each sample, as `[batch]`."""
        self.check(x.dtype.is_integer, f"{what} must be integers, but is {DataType(x.dtype).name}: set its data_type")
        return self.like(x.reshape([x.elements]), (batch,), what).cast(DType.i64)

    def factors(self, *operands: Value) -> list[Value]:
        """Operands of a product. Narrow ones of one type stay as they are, which the matrix units need."""
        own = operands[0].dtype
        keep = all(x.dtype == own for x in operands) and own.accumulator == self.compute.accumulator
        return list(operands) if keep else [x.cast(self.compute) for x in operands]

    def like(self, x: Value, dims: Dims, what: str) -> Value:
        wanted = list(map(declared, dims))
        self.check(sizes(x) == wanted, f"{what} must have dims {wanted}, but has {sizes(x)}")
        return x.assume(dims, what)

    def fitted(self, x: Value, dims: Dims, what: str) -> Value:
        """`x` at the rank of `dims`, each of its own being 1 or the same. Overrides do not change what broadcasts."""
        wanted = list(map(declared, dims))
        fits = x.rank <= len(dims) and all(a in (1, b) for a, b in zip(sizes(x)[::-1], wanted[::-1]))
        self.check(fits, f"{what} has dims {sizes(x)}, which do not broadcast to {wanted}")
        x = x.reshape((1,) * (len(dims) - x.rank) + x.dims)
        return x.assume([1 if own == 1 else dim for own, dim in zip(x.dims, dims)], what)


def sizes(x: Value) -> list[int]:
    return list(map(declared, x.dims))


def common_dims(*all_dims: Dims) -> Dims:
    rank = max(map(len, all_dims))
    aligned = zip(*((1,) * (rank - len(dims)) + dims for dims in all_dims))
    return tuple(next((dim for dim in axis if dim != 1), 1) for axis in aligned)


def summed_to(x: Value, dims: Dims) -> Value:
    """The gradient of a tensor of `dims` that was broadcast to those of `x`."""
    aligned = (1,) * (x.rank - len(dims)) + dims
    axes = [axis for axis, dim in enumerate(aligned) if dim == 1 != x.dims[axis]]
    return (x.reduce("add", axes) if axes else x).reshape(dims)
