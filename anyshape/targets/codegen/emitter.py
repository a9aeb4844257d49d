"""Writing kernel IR."""

from __future__ import annotations

import itertools
import math
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias, TypeVar

import numpy as np

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.symbolic import Dim, Expr, Symbol
from anyshape.ops.scalar import SCALARS
from anyshape.targets.codegen import ir
from anyshape.targets.codegen.ir import Literal, Pointer, Value, Variable

ValueLike: TypeAlias = "Value | Dim | float"
Mask: TypeAlias = "Value | None"  # None is "every lane"
T = TypeVar("T")


class Emitter:
    """Appends statements to a function's body. It makes each pure value once within a scope."""

    def __init__(self, index_type: DType = DType.i64) -> None:
        self._index_type = index_type  # in which masks compare
        self.body: ir.Block = []
        self.block = self.body  # the one that statements go to
        self._known: ChainMap[Hashable, Any] = ChainMap()
        self._varying: dict[Symbol, int] = {}
        self._numbers = itertools.count()

    def function(self, name: str, parameters: Sequence[Pointer | Symbol | Value], returns: Mask = None) -> ir.Function:
        return ir.Function(name, list(parameters), self.body, returns)

    def emit(self, statement: ir.Statement) -> None:
        self.block.append(statement)

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """What `make` gave for this key in this scope or one around it, or else what it gives now."""
        if key not in self._known:
            self._known[key] = make()
        result: T = self._known[key]
        return result

    # Values

    def lanes_of(self, dim: Dim) -> int:
        counts = (sym.upper(s) + 1 if ir.is_lane(s) else self._varying.get(s, 1) for s in sym.symbols(dim))
        return int(max(counts, default=1))

    def value(self, x: ValueLike, dtype: DType = DType.i64) -> Value:
        """A number or a symbolic integer as a value of `dtype`. A value stays as it is."""
        if isinstance(x, Value):
            return x
        if isinstance(x, Expr):
            return self.cast(self._pure(ir.Evaluate, DType.i64, self.lanes_of(x), x), dtype)
        with np.errstate(over="ignore"):
            number = np.asarray(x).astype(dtype.numpy).astype(dtype.arithmetic.numpy).item()
        return self.once((dtype, repr(number)), lambda: Literal(dtype, number=number))

    def _pure(self, kind: Callable[..., ir.Statement], dtype: DType, lanes: int, *fields: Hashable) -> Value:
        def make() -> Value:
            self.emit(kind(result := Value(dtype, lanes), *fields))
            return result

        return self.once((kind, dtype, *fields), make)

    def cast(self, x: Value, dtype: DType) -> Value:
        if x.dtype == dtype:
            return x
        if isinstance(x, Literal) and (dtype.is_float or not x.dtype.is_float) and not dtype.is_fp8:
            return self.value(x.number, dtype)
        if (x.dtype.is_short_float and dtype != DType.f32) or (dtype.is_short_float and x.dtype != DType.f32):
            x = self.cast(x, DType.f32)
        return self._pure(ir.Compute, dtype, x.lanes, "cast", (x,))

    def bitcast(self, x: Value, dtype: DType) -> Value:
        return x if x.dtype == dtype else self._pure(ir.Compute, dtype, x.lanes, "bitcast", (x,))

    def __call__(self, name: str, *operands: ValueLike) -> Value:
        """Apply a scalar op. Numbers take the type of the values, and 16-bit floats are widened."""
        lead = int(name == "where")
        types = {x.dtype for x in operands[lead:] if isinstance(x, Value)} or {DType.i64}
        dtype = types.pop() if lead and len(types) == 1 else types.pop().arithmetic
        values = (*map(self.value, operands[:lead]), *(self.cast(self.value(x, dtype), dtype) for x in operands[lead:]))
        if lead and isinstance(values[0], Literal):
            return values[1 if values[0].number else 2]
        if formula := SCALARS[name].formula:
            result: _Formula = formula(_Formula.applier(self), *(_Formula(self, x) for x in values))
            return result.value
        dtype = DType.bool if SCALARS[name].predicate else dtype
        return self._pure(ir.Compute, dtype, max(x.lanes for x in values), name, values)

    def combine(self, combiner: str, x: Value) -> Value:
        return x if x.lanes == 1 else self._pure(ir.Combine, x.dtype, 1, combiner, x)

    def define(
        self, hint: str, x: Value, extent: Dim | None = None, lo: sym.Bound = 0, hi: sym.Bound = math.inf
    ) -> Symbol:
        """A new symbol for an integer value, which lies from `lo` to `hi` and below `extent`."""
        symbol = Symbol(f"{hint}{next(self._numbers)}'", lo, hi, extent)  # the tick keeps it apart from the model's
        self._varying[symbol] = x.lanes
        self.emit(ir.Define(symbol, x))
        return symbol

    # Masks

    def below(self, index: Dim, extent: Dim) -> Mask:
        """The mask `index < extent`. It is uniform if the lanes provably agree, and None if it provably holds."""
        room = extent - 1 - index
        if sym.provably_nonnegative(room):
            return None
        if sym.provably_nonnegative(-room - 1):
            return self.value(False, DType.bool)
        if (lanes := self.lanes_of(room)) > 1 and self.lanes_of(whole := room // lanes) == 1:
            return self("le", 0, self.value(whole, self._index_type))
        return self("lt", self.value(index, self._index_type), extent)

    def both(self, *masks: Mask) -> Mask:
        present = list(dict.fromkeys(mask for mask in masks if mask is not None))
        for mask in present[1:]:
            present[0] = self("and", present[0], mask)
        return present[0] if present else None

    def masked(self, mask: Mask, x: Value, otherwise: ValueLike) -> Value:
        return x if mask is None else self("where", mask, x, otherwise)

    # Memory

    def load(self, pointer: Pointer, offset: Dim, mask: Mask = None) -> Value:
        lanes = max(self.lanes_of(offset), mask.lanes if mask else 1)
        if not pointer.writable:
            return self._pure(ir.Load, pointer.dtype, lanes, pointer, offset, mask)
        self.emit(ir.Load(result := Value(pointer.dtype, lanes), pointer, offset, mask))
        return result

    def store(self, pointer: Pointer, offset: Dim, x: ValueLike, mask: Mask = None) -> None:
        x = self.cast(self.value(x, pointer.dtype), pointer.dtype)
        self.emit(ir.Store(pointer, offset, x, mask, max(self.lanes_of(offset), x.lanes, mask.lanes if mask else 1)))

    def allocate(self, hint: str, dtype: DType, count: int) -> Pointer:
        self.emit(ir.Allocate(pointer := Pointer(dtype, hint, writable=True, alignment=64), count))
        return pointer

    def locate(self, address: ValueLike, dtype: DType, *, writable: bool = True, alignment: int = 1) -> Pointer:
        self.emit(ir.Locate(pointer := Pointer(dtype, "p", writable, alignment), self.value(address)))
        return pointer

    def address(self, pointer: Pointer, offset: Dim = 0) -> Value:
        return self._pure(ir.Address, DType.i64, 1, pointer, offset)

    def variable(self, initial: Value, lanes: int = 1, hint: str = "acc") -> Variable:
        self.emit(ir.Declare(variable := Variable(initial.dtype, max(lanes, initial.lanes), hint), initial))
        return variable

    def read(self, variable: Variable) -> Value:
        self.emit(ir.Read(result := Value(variable.dtype, variable.lanes), variable))
        return result

    def assign(self, variable: Variable, x: ValueLike) -> None:
        self.emit(ir.Assign(variable, self.value(x, variable.dtype)))

    # Control

    def call(self, callee: str | Value, returns: DType, *arguments: ValueLike | Pointer) -> Value:
        self.emit(ir.Call(result := Value(returns), callee, self._arguments(arguments)))
        return result

    def do(self, callee: str | Value, *arguments: ValueLike | Pointer) -> None:
        """Call a function that returns nothing."""
        self.emit(ir.Call(None, callee, self._arguments(arguments)))

    def _arguments(self, arguments: Sequence[ValueLike | Pointer]) -> tuple[Value | Pointer, ...]:
        return tuple(x if isinstance(x, Pointer) else self.value(x) for x in arguments)

    def leave(self, x: ValueLike | None = None) -> None:
        self.emit(ir.Return(None if x is None else self.value(x)))

    @contextmanager
    def _inside(self, block: ir.Block) -> Iterator[None]:
        outer = self.block, self._known
        self.block, self._known = block, self._known.new_child()
        try:
            yield
        finally:
            self.block, self._known = outer

    @contextmanager
    def loop(self, stop: Dim, start: Dim = 0, step: Dim = 1, hint: str = "i") -> Iterator[Dim]:
        """A loop whose index is nonnegative. Multiply the index, not the step, to keep its divisibility known."""
        if (start, stop) == (0, 1):
            yield 0
            return
        self.emit(loop := ir.Loop(Symbol(f"{hint}{next(self._numbers)}'", extent=stop), start, stop, step))
        with self._inside(loop.body):
            yield loop.index

    @contextmanager
    def forever(self) -> Iterator[None]:
        self.emit(loop := ir.Forever())
        with self._inside(loop.body):
            yield

    def break_if(self, condition: Value) -> None:
        self.emit(ir.If(condition, [ir.Break()]))

    @contextmanager
    def when(self, condition: Mask) -> Iterator[None]:
        """Run the block if a uniform condition holds. `otherwise` may follow, unless the condition is None."""
        if condition is None:
            yield
            return
        assert condition.lanes == 1
        self.emit(branch := ir.If(condition))
        with self._inside(branch.then):
            yield

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        branch = self.block[-1]
        assert isinstance(branch, ir.If)
        with self._inside(branch.otherwise):
            yield


class _Formula:
    """A value with the operators that the scalar table's formulas use."""

    def __init__(self, emit: Emitter, value: Value) -> None:
        self.emit, self.value = emit, value

    @staticmethod
    def applier(emit: Emitter) -> Callable[..., _Formula]:
        return lambda name, *xs: _Formula(emit, emit(name, *(x.value if isinstance(x, _Formula) else x for x in xs)))

    @staticmethod
    def _operator(name: str, reflected: bool = False) -> Callable[..., _Formula]:
        return lambda self, *other: _Formula.applier(self.emit)(
            name, *((*other, self) if reflected else (self, *other))
        )

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __neg__ = _operator("neg")
