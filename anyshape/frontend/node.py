"""What an op's function sees of its node: attributes, opset, and inputs whose values set sizes or axes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from onnx import AttributeProto, GraphProto

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import Array, DType
from anyshape.compiler.ir import Guard
from anyshape.compiler.shape import Dims
from anyshape.compiler.symbolic import Dim
from anyshape.errors import ModelError
from anyshape.frontend.limits import MAX_RANK
from anyshape.frontend.tensors import dtype_of, stored_tensor
from anyshape.frontend.values import Value
from anyshape.ops.tracing import Tensor, Tracer

if TYPE_CHECKING:
    from anyshape.frontend.importer import Scope


class NeedsValues(ModelError):
    """The model can be imported only for a run: for the values of the inputs in `names`, or else for its shapes."""

    def __init__(self, names: Iterable[str], message: str = "") -> None:
        super().__init__(message)
        self.names = tuple(names)


@dataclass
class Node:
    """An ONNX node being imported. An attribute's getter raises if it is absent and no default is given."""

    scope: Scope
    name: str
    op_type: str
    opset: int  # of the node's domain
    inputs: list[Value | None]
    outputs: Sequence[str]
    attributes: Mapping[str, AttributeProto]

    @property
    def tracer(self) -> Tracer:
        return self.scope.tracer

    def wants(self, output: int) -> bool:
        return output < len(self.outputs) and bool(self.outputs[output])

    def check(self, holds: bool, complaint: str) -> None:
        if not holds:
            raise ModelError(complaint)

    # Attributes

    def has(self, name: str) -> bool:
        return name in self.attributes

    def _attribute(self, name: str, kind: int, field: str, default: object = None) -> Any:
        if (attribute := self.attributes.get(name)) is None:
            self.check(default is not None, f"the attribute '{name}' is missing")
            return default
        if attribute.type not in (kind, AttributeProto.UNDEFINED):
            wanted, found = (AttributeProto.AttributeType.Name(x).lower() for x in (kind, attribute.type))
            raise ModelError(f"the attribute '{name}' must be of type {wanted}, but is of type {found}")
        return getattr(attribute, field)

    def integer(self, name: str, default: int | None = None) -> int:
        return int(self._attribute(name, AttributeProto.INT, "i", default))

    def positive(self, name: str, default: int | None = None) -> int:
        value = self.integer(name, default)
        self.check(value > 0, f"the attribute '{name}' must be positive, but is {value}")
        return value

    def flag(self, name: str, default: bool = False) -> bool:
        return bool(self.integer(name, default))

    def refuse(self, *names: str) -> None:
        """These integer attributes must be absent, or 0."""
        for name in names:
            self.check(not self.flag(name), f"the attribute '{name}' is not supported")

    def integers(self, name: str, default: Iterable[int] | None = None) -> tuple[int, ...]:
        return tuple(self._attribute(name, AttributeProto.INTS, "ints", default))

    def number(self, name: str, default: float | None = None) -> float:
        return float(self._attribute(name, AttributeProto.FLOAT, "f", default))

    def numbers(self, name: str, default: Iterable[float] | None = None) -> tuple[float, ...]:
        return tuple(self._attribute(name, AttributeProto.FLOATS, "floats", default))

    def text(self, name: str, default: str | None = None) -> str:
        return _decoded(self._attribute(name, AttributeProto.STRING, "s", default))

    def texts(self, name: str, default: Iterable[str] | None = None) -> tuple[str, ...]:
        return tuple(map(_decoded, self._attribute(name, AttributeProto.STRINGS, "strings", default)))

    def choice(self, name: str, *options: str) -> str:
        """A text attribute that is one of `options`, by default the first."""
        value = self.text(name, options[0]) or options[0]
        self.check(value in options, f"the attribute '{name}' must be one of {', '.join(options)}, but is '{value}'")
        return value

    def dtype(self, name: str, default: DType | None = None) -> DType:
        return default if default and not self.integer(name, 0) else dtype_of(self.integer(name))

    def tensor(self, name: str) -> Tensor:
        if self.has(name) and self.attributes[name].type == AttributeProto.SPARSE_TENSOR:
            return stored_tensor(self.tracer, self.attributes[name].sparse_tensor, self.scope.model.file)
        return stored_tensor(self.tracer, self._attribute(name, AttributeProto.TENSOR, "t"), self.scope.model.file)

    def graph(self, name: str) -> GraphProto:
        graph: GraphProto = self._attribute(name, AttributeProto.GRAPH, "g")
        return graph

    def subgraph(
        self, name: str, tracer: Tracer, inputs: Sequence[Value], capture: Callable[[Tensor], Tensor] = lambda x: x
    ) -> list[Value]:
        """Import a graph attribute into `tracer`, and return its outputs.

        `capture` gives the tensor of `tracer` that stands for one of this node's own tracer. It is called once for
        each outer tensor that the graph reads. With the node's own tracer and no `capture`, the graph is inlined.
        """
        return self.scope.subgraph(self, self.graph(name), tracer, inputs, capture)

    # Inputs that are more than data

    def fixed(self, x: Tensor, what: str) -> Array:
        """The value of a tensor that decides a rank, an axis or something else that cannot be symbolic."""
        if (value := x.value) is not None:
            return value
        if names := self.scope.model.deciding_inputs(x):
            listed = ", ".join(f"'{name}'" for name in names)
            raise NeedsValues(names, f"{what} must be known at compile time, but depends on the value of {listed}")
        raise ModelError(f"{what} must be known at compile time, but depends on data or on a symbolic size")

    def fixed_integers(self, x: Tensor, what: str) -> tuple[int, ...]:
        self.check(x.dtype.is_integer, f"{what} must be integers, but got {x}")
        return tuple(self.fixed(x, what).ravel().tolist())

    def fixed_integer(self, x: Tensor, what: str) -> int:
        values = self.fixed_integers(x, what)
        self.check(len(values) == 1, f"{what} must be one integer, but got {x}")
        return values[0]

    def axes(self, x: Tensor | None) -> tuple[int, ...] | None:
        """The axes, which newer opsets give as an input and older ones as an attribute."""
        if x is not None:
            return () if x.elements == 0 else self.fixed_integers(x, "the axes")
        return self.integers("axes") if self.has("axes") else None

    def read(self, x: Tensor, hint: str) -> Dims:
        """The elements of a short integer tensor as symbolic integers, which may be negative."""
        if not isinstance(count := self.settled(x.elements, f"the length of the {hint}"), int):
            return self.fixed_integers(x, f"the length of the {hint}")
        self.check(count <= 2 * MAX_RANK or x.value is not None, f"the {hint} has {count} elements, which is too many")
        if (value := x.value) is not None and x.dtype.is_integer:
            return tuple(value.ravel().tolist())
        return self.tracer.read(x if x.elements == count else x.reshape([count]), hint)

    def read_one(self, x: Tensor, hint: str) -> Dim:
        return self.read(x.reshape([1]), hint)[0]

    def size(self, value: Dim, what: str) -> Dim:
        """`value`, guarded against being negative, in a form that shows it."""
        self.tracer.require(0, "<=", value, what)
        return value if sym.lower(value) >= 0 else sym.maximum(value, 0)

    def sizes(self, x: Tensor, hint: str) -> Dims:
        """`read` for sizes."""
        return tuple(self.size(value, f"the {hint}") for value in self.read(x, hint))

    def decide(self, left: Dim, relation: str, right: Dim, question: str, guess: bool, *, remote: bool = False) -> bool:
        """Whether a relation holds, for an op that traces in one way if so and in another if not: see `Choices`."""
        return self.scope.model.choices.decide(
            self.tracer, Guard(left, relation, right, question), guess, remote=remote
        )

    def settled(self, size: Dim, what: str) -> Dim:
        """A size that decides a rank. If the inputs' dims give it, each of its values is a kind of input."""
        size, sizes = self.tracer.equalities.resolve(size), self.scope.model.choices.sizes
        if isinstance(size, int) or not size.symbols <= self.scope.model.symbols:
            return size
        if not size.symbols <= sizes.keys():
            raise NeedsValues([], f"{what} decides a rank, but is {size}")
        self.check((value := sym.evaluate(size, sizes)) <= 2 * MAX_RANK, f"{what} is {value}, which is too much")
        self.decide(size, "==", value, f"{what} is {value}", True)
        return value

    def static(self, dim: Dim, what: str) -> int:
        dim = self.tracer.equalities.resolve(dim)
        if not isinstance(dim, int):
            raise ModelError(f"{what} must be fixed at compile time, but is {dim}; fix it with dims or input_dims")
        return dim

    def of_rank(self, x: Tensor, what: str, *ranks: int) -> Tensor:
        self.check(x.rank in ranks, f"{what} must have rank {' or '.join(map(str, ranks))}, but is {x}")
        return x


def _decoded(text: bytes | str) -> str:
    return text if isinstance(text, str) else text.decode(errors="replace")
