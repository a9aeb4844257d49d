"""Building IR from NumPy-like expressions, for front ends and decompositions.

The primitives want operands of equal dims. A `Tracer` supplies what they leave out: broadcasting, the guards that
sizes must meet, and the folding of shape arithmetic.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from anyshape.compiler import symbolic as sym
from anyshape.compiler.builder import Builder
from anyshape.compiler.dtype import Array, DType
from anyshape.compiler.ir import RELATIONS, Guard, Instruction, Module, Op, Program
from anyshape.compiler.rewrite import Rewriter, Rule
from anyshape.compiler.shape import Dims, Shape
from anyshape.compiler.symbolic import Dim, Expr, Symbol
from anyshape.errors import ModelError
from anyshape.ops import folding
from anyshape.ops.contraction import Dot
from anyshape.ops.fused import break_chain_of_views
from anyshape.ops.indexing import Concat, Gather, Pad
from anyshape.ops.pointwise import Cast, Pointwise
from anyshape.ops.reduction import Reduce
from anyshape.ops.sizes import Bind, Iota
from anyshape.ops.unification import Equalities
from anyshape.ops.views import Broadcast, Reshape, Slice, Transpose, replaced

Operand: TypeAlias = "Tensor | Dim | float"


class Tracer:
    """Builds one module. A branch or a loop's body has a tracer of its own, with the enclosing one as `outer`."""

    def __init__(self, outer: Tracer | None = None) -> None:
        self.build: Builder = Rewriter([Rule((Op,), folding.fold), break_chain_of_views])
        self.outer = outer
        self.reason = ""  # who is asking, for the guards' messages
        self.equalities: Equalities = outer.equalities if outer else Equalities()
        self._names: set[str] = outer._names if outer else set()
        self._read: dict[Instruction, Dims] = {}

    @staticmethod
    def on(build: Builder) -> Tracer:
        """For a pass that builds with a decomposition."""
        tracer = Tracer()
        tracer.build = build
        return tracer

    def __call__(self, op: Op, *inputs: Tensor) -> Tensor:
        return Tensor(self, self.build(op, *(x.ins for x in inputs)))

    def scopes(self) -> Iterator[Tracer]:
        """This tracer, and those that enclose it from the inside out."""
        yield self
        yield from self.outer.scopes() if self.outer else ()

    def parameter(self, name: str, dtype: DType, dims: Sequence[Dim]) -> Tensor:
        self._names.update(symbol.name for symbol in sym.symbols(*dims))
        if self.outer is None:
            self.equalities.declare(dims)
        return Tensor(self, self.build.parameter(name, Shape.dense(dtype, dims)))

    def finish(self, outputs: Iterable[Tensor]) -> Module:
        return self.build.finish(x.ins for x in outputs)

    def program(self, outputs: Iterable[tuple[str, Tensor]]) -> Program:
        """The finished program, in as few symbols as its guards allow."""
        named = list(outputs)
        main = self.finish(x for _, x in named)
        declared = tuple(x.dims for x in main.parameters)
        return Program(self.equalities.apply(main), declared, tuple(name for name, _ in named))

    # Sizes

    def fresh_symbol(self, hint: str, lo: sym.Bound = 0, hi: sym.Bound = np.inf) -> Symbol:
        name = hint if hint not in self._names else f"{hint}_{len(self._names)}"
        while name in self._names:
            name += "_"
        self._names.add(name)
        return Symbol(name, lo, hi)

    def require(self, left: Dim, relation: str, right: Dim, what: str = "") -> None:
        """Guard a relation between sizes. It is an error now if it can never hold."""
        guard = Guard(left, relation, right, ", ".join(filter(None, [self.reason, what])))
        known = Guard(self.equalities.resolve(left), relation, self.equalities.resolve(right))
        if sym.provably_nonnegative(known.slack):
            return
        if sym.provably_nonnegative(-known.slack - 1):
            raise ModelError(f"{what + ': ' if what else ''}{known.left} must {RELATIONS[relation]} {known.right}")
        self.build.guards.setdefault(guard)
        if relation == "==" and self.outer is None:
            self.equalities.learn(known.left, known.right)

    def broadcast_dims(self, *all_dims: Dims) -> Dims:
        """The dims to which NumPy would broadcast, guarded."""
        rank = max(map(len, all_dims))
        result = []
        for sizes in zip(*((1,) * (rank - len(dims)) + dims for dims in all_dims)):
            distinct = list(dict.fromkeys(size for size in sizes if size != 1)) or [1]
            if len(distinct) > 1:
                distinct = list(dict.fromkeys(map(self.equalities.resolve, distinct)))
            result.append(sym.broadcast(*distinct))
        return tuple(result)

    # Tensors

    def constant(self, value: object, dtype: DType | None = None) -> Tensor:
        try:
            with np.errstate(over="ignore"):
                return Tensor(self, self.build.constant(value, dtype))
        except (OverflowError, ValueError):
            raise ModelError(f"{value} is not a value of the type {dtype}") from None

    def sizes(self, values: Dim | Sequence[Dim], dtype: DType = DType.i64) -> Tensor:
        """A scalar or a vector of symbolic integers."""
        return Tensor(self, folding.build_symbolic(self.build, np.array(values, object), DType.i64)).cast(dtype)

    def tensor(self, value: Operand, dtype: DType) -> Tensor:
        if isinstance(value, Tensor):
            return value
        return self.sizes(value, dtype) if isinstance(value, Expr) else self.constant(value, dtype)

    def full(self, dims: Sequence[Dim], value: Operand, dtype: DType) -> Tensor:
        return self.tensor(value, dtype).broadcast(dims)

    def iota(self, count: Dim, axis: int = 0, rank: int = 1) -> Tensor:
        """The integers below `count`, along one axis of a tensor whose other dims are 1."""
        small = isinstance(count, int) and count <= folding.SMALL
        line = self.constant(range(int(sym.upper(count))), DType.i64) if small else self(Iota(count))
        return line.reshape(replaced((1,) * rank, axis, count))

    def pointwise(self, name: str, *operands: Operand) -> Tensor:
        """A scalar op with NumPy's broadcasting. Plain numbers take the type of the tensors."""
        typed = [x for x in operands[name == "where" :] if isinstance(x, Tensor)]
        if not typed:
            raise TypeError(f"{name} needs a tensor to take its type from")
        tensors = [self.tensor(x, typed[0].dtype) for x in operands]
        dims = self.broadcast_dims(*(x.dims for x in tensors))
        return self(Pointwise(name), *(x.broadcast(dims) for x in tensors))

    def concat(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        first, axis = parts[0], parts[0].axis(axis)
        if any(x.rank != first.rank for x in parts):
            raise ModelError(f"cannot join tensors of ranks {[x.rank for x in parts]}")
        parts = [x.assume(replaced(first.dims, axis, x.dims[axis])) for x in parts]
        joined = self(Concat(axis), *parts) if len(parts) > 1 else first
        dims = replaced(joined.dims, axis, sym.rejoined(joined.dims[axis]))
        return joined if dims == joined.dims else self(Reshape(dims), joined)

    def read(self, x: Tensor, hint: str = "size") -> Dims:
        """The elements of a small integer tensor as symbolic integers. Unknown ones become new symbols."""
        if (known := folding.symbolic_value(x.ins)) is not None:
            return tuple(known.flat)
        if len(parts := x.pieces()) > 1:  # apart, so that those that are known stay so
            return tuple(value for part in parts for value in self.read(part, hint))
        if (source := _numbers_of(x.ins)) not in self._read:
            count = self.equalities.resolve(x.elements)
            if not isinstance(count, int):
                raise ModelError(f"the length of {hint}, {count}, decides a rank, so it must be fixed")
            symbols = tuple(self.fresh_symbol(hint, -np.inf) for _ in range(count))
            self(Bind(symbols), x.cast(DType.i64).reshape([count]))
            self._read[source] = symbols
        return self._read[source]

    def read_size(self, x: Tensor, hint: str = "size") -> Dim:
        """`read` for a single number that cannot be negative, such as a count."""
        if (known := folding.symbolic_value(x.ins)) is not None:
            return tuple[Dim, ...](known.flat)[0]
        if (source := _numbers_of(x.ins)) not in self._read:
            symbol = self.fresh_symbol(hint)
            self(Bind((symbol,)), x.cast(DType.i64).reshape([1]))
            self._read[source] = (symbol,)
        return sym.maximum(self._read[source][0], 0)


def _numbers_of(ins: Instruction) -> Instruction:
    """The earliest instruction that has the same integers in the same order."""
    while isinstance(ins.op, Reshape) or (ins.op == Cast(DType.i64) and ins.inputs[0].dtype.is_signed):
        ins = ins.inputs[0]
    return ins


class Tensor:
    """A value under construction, with NumPy's operators. `==` is identity: use `apply("eq", other)`."""

    __slots__ = ("ins", "tracer")
    __array_ufunc__ = None  # so that a NumPy scalar on the left defers to the reflected operators

    def __init__(self, tracer: Tracer, ins: Instruction) -> None:
        self.tracer, self.ins = tracer, ins

    @property
    def dims(self) -> Dims:
        return self.ins.dims

    @property
    def dtype(self) -> DType:
        return self.ins.dtype

    @property
    def rank(self) -> int:
        return len(self.dims)

    @property
    def elements(self) -> Dim:
        return self.ins.shape.elements

    @property
    def value(self) -> Array | None:
        """The tensor's value, if it is known at compile time."""
        return folding.constant_value(self.ins)

    def __repr__(self) -> str:
        return str(Shape.dense(self.dtype, self.dims))

    def pieces(self) -> list[Tensor]:
        """The tensors whose elements were joined, in order, to make this one, if all have fixed sizes."""
        source = _numbers_of(self.ins)
        if source.op != Concat(0) or any(part.shape.symbols for part in source.inputs):
            return [self]
        return [piece for part in source.inputs for piece in Tensor(self.tracer, part).pieces()]

    def axis(self, axis: int) -> int:
        """An axis that may count from the end, as one that does not."""
        if not -self.rank <= axis < self.rank:
            raise ModelError(f"{self} has no axis {axis}")
        return axis % self.rank

    # Views

    def reshape(self, dims: Sequence[Dim]) -> Tensor:
        if tuple(dims) == self.dims:
            return self
        if (count := sym.product(dims)) != self.elements:
            self.tracer.require(count, "==", self.elements, f"reshaping {self} to {list(dims)}")
        return self.tracer(Reshape(tuple(dims)), self)

    def assume(self, dims: Sequence[Dim], what: str = "") -> Tensor:
        """The same tensor under dims that a guard makes equal to its own."""
        if len(dims) != self.rank:
            raise ModelError(f"expected a tensor of rank {len(dims)}, but got {self}")
        for axis, (have, want) in enumerate(zip(self.dims, dims)):
            if have != want:
                self.tracer.require(have, "==", want, what or f"axis {axis} of {self}")
        return self if tuple(dims) == self.dims else self.tracer(Reshape(tuple(dims)), self)

    def broadcast(self, dims: Sequence[Dim]) -> Tensor:
        if len(dims) < self.rank:
            raise ModelError(f"{self} does not broadcast to {list(dims)}")
        x, resolve = self.reshape((1,) * (len(dims) - self.rank) + self.dims), self.tracer.equalities.resolve
        same = list(x.dims)
        for axis, (have, want) in enumerate(zip(x.dims, dims)):
            if have not in (1, want):
                if resolve(have) == resolve(want) or sym.is_one_whenever(resolve(want), resolve(have)):
                    same[axis] = want  # repeating it is impossible, or changes nothing
                else:
                    self.tracer.require(have, "~", want, f"broadcasting axis {axis}")
        x = x.assume(same)
        return x if x.dims == tuple(dims) else self.tracer(Broadcast(tuple(dims)), x)

    def transpose(self, order: Sequence[int]) -> Tensor:
        return self if list(order) == list(range(self.rank)) else self.tracer(Transpose(tuple(order)), self)

    def moveaxis(self, source: int, destination: int) -> Tensor:
        order = [axis for axis in range(self.rank) if axis != self.axis(source)]
        order.insert(self.axis(destination), self.axis(source))
        return self.transpose(order)

    def unsqueeze(self, axis: int) -> Tensor:
        axis = axis if axis >= 0 else axis + self.rank + 1
        return self.reshape((*self.dims[:axis], 1, *self.dims[axis:]))

    def squeeze(self, *axes: int) -> Tensor:
        gone = {self.axis(axis) for axis in axes}
        x = self.assume([1 if axis in gone else dim for axis, dim in enumerate(self.dims)])
        return x.reshape([dim for axis, dim in enumerate(self.dims) if axis not in gone])

    def slice(self, axis: int, start: Dim, size: Dim, step: Dim = 1) -> Tensor:
        """`size` elements along an axis, which the caller knows to be in range."""
        return self.tracer(Slice.along(self.dims, self.axis(axis), start, size, step), self)

    # Computation

    def cast(self, dtype: DType) -> Tensor:
        return self if dtype == self.dtype else self.tracer(Cast(dtype), self)

    def widen(self) -> Tensor:
        """In fp32 if it is a 16-bit float."""
        return self.cast(self.dtype.arithmetic)

    def apply(self, name: str, *others: Operand) -> Tensor:
        return self.tracer.pointwise(name, self, *others)

    def where(self, chosen: Operand, otherwise: Operand) -> Tensor:
        return self.apply("where", chosen, otherwise)

    def reduce(self, combiner: str, axes: Iterable[int]) -> Tensor:
        """The reduced axes stay, with size 1."""
        return self.tracer(Reduce(combiner, tuple(sorted({self.axis(axis) for axis in axes}))), self)

    def mean(self, axes: Iterable[int]) -> Tensor:
        axes = {self.axis(axis) for axis in axes}
        return (self.widen().reduce("add", axes) / sym.product(self.dims[axis] for axis in axes)).cast(self.dtype)

    def softmax(self, axes: Sequence[int]) -> Tensor:
        x = self.widen()
        weights = (x - x.reduce("max", axes)).apply("exp")
        return (weights / weights.reduce("add", axes)).cast(self.dtype)

    def pad(self, before: Sequence[Dim], after: Sequence[Dim], fill: Operand = 0) -> Tensor:
        if all(amount == 0 for amount in (*before, *after)):
            return self
        return self.tracer(Pad(tuple(before), tuple(after)), self, self.tracer.tensor(fill, self.dtype).reshape([]))

    def gather(self, axis: int, *indices: Tensor) -> Tensor:
        dims = self.tracer.broadcast_dims(*(x.dims for x in indices))
        return self.tracer(Gather(self.axis(axis)), self, *(x.cast(DType.i64).broadcast(dims) for x in indices))

    def dot(self, other: Tensor) -> Tensor:
        """NumPy's matmul, with the result left in the accumulator type."""
        if not (self.rank and other.rank):
            raise ModelError(f"cannot multiply {self} by {other} as matrices")
        a, b = self.unsqueeze(0) if self.rank == 1 else self, other.unsqueeze(1) if other.rank == 1 else other
        inner = b.dims[-2] if isinstance(b.dims[-2], int) else a.dims[-1]
        what = f"the inner size of {self} @ {other}"
        a, b = a.assume((*a.dims[:-1], inner), what), b.assume((*b.dims[:-2], inner, b.dims[-1]), what)
        batch = self.tracer.broadcast_dims(a.dims[:-2], b.dims[:-2])
        y = self.tracer(Dot(), a.broadcast(batch + a.dims[-2:]), b.broadcast(batch + b.dims[-2:]))
        return y.squeeze(*[-2] * (self.rank == 1), *[-1] * (other.rank == 1))

    def __matmul__(self, other: Tensor) -> Tensor:
        return self.dot(other).cast(self.dtype)

    def __add__(self, other: Operand) -> Tensor:
        return self.apply("add", other)

    def __sub__(self, other: Operand) -> Tensor:
        return self.apply("sub", other)

    def __mul__(self, other: Operand) -> Tensor:
        return self.apply("mul", other)

    def __truediv__(self, other: Operand) -> Tensor:
        return self.apply("div", other)

    def __and__(self, other: Operand) -> Tensor:
        return self.apply("and", other)

    def __or__(self, other: Operand) -> Tensor:
        return self.apply("or", other)

    def __lt__(self, other: Operand) -> Tensor:
        return self.apply("lt", other)

    def __le__(self, other: Operand) -> Tensor:
        return self.apply("le", other)

    def __gt__(self, other: Operand) -> Tensor:
        return self.tracer.pointwise("lt", other, self)

    def __ge__(self, other: Operand) -> Tensor:
        return self.tracer.pointwise("le", other, self)

    def __rsub__(self, other: Any) -> Tensor:
        return self.tracer.pointwise("sub", other, self)

    def __rtruediv__(self, other: Any) -> Tensor:
        return self.tracer.pointwise("div", other, self)

    def __neg__(self) -> Tensor:
        return self.apply("neg")

    def __invert__(self) -> Tensor:
        return self.apply("not")

    __radd__ = __add__
    __rmul__ = __mul__
