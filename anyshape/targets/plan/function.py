"""Emitting one function of a host plan: its frame, its symbols, its arena and the host's functions."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.shape import Dims
from anyshape.compiler.symbolic import Dim, Symbol
from anyshape.targets.codegen import ir
from anyshape.targets.codegen.emitter import Emitter, ValueLike
from anyshape.targets.codegen.ir import Pointer, Value
from anyshape.targets.plan import abi
from anyshape.targets.plan.abi import Plan

_MOST_BYTES = 2.0**56  # of one tensor, so that no sum of sizes overflows


class PlanFunction(Emitter):
    """An emitter for a function that takes the frame and returns a status."""

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self.plan = plan
        self.frame = Pointer(DType.i64, "frame", writable=True, alignment=8)

    def word(self, at: int) -> Value:
        return self.load(self.frame, at)

    def saved(self, symbol: Symbol) -> Value:
        return self.word(self.plan.symbols_at + self.plan.symbols.index(symbol))

    def save(self, values: Mapping[Symbol, ValueLike]) -> None:
        """Put symbols' values in the frame. They outlast the block, and count from where they are recalled."""
        for symbol, value in values.items():
            self.store(self.frame, self.plan.symbols_at + self.plan.symbols.index(symbol), value)

    def bind(self, symbol: Symbol, value: Value) -> None:
        self.save({symbol: value})
        self.emit(ir.Define(symbol, value))

    def recall(self, symbols: Iterable[Symbol]) -> None:
        for symbol in symbols:
            self.emit(ir.Define(symbol, self.saved(symbol)))

    def fail_unless(self, condition: Value, status: ValueLike) -> None:
        with self.when(self("not", condition)):
            self.leave(status)

    def host(self, function: int, *arguments: ValueLike | Pointer) -> None:
        code = self.call(self.word(function), DType.i64, self.word(abi.CONTEXT), *arguments)
        with self.when(self("not", self("eq", code, 0))):
            self.store(self.frame, abi.DETAIL, code)
            self.leave(abi.HOST_FAILED)

    def python(self, function: int) -> None:
        self.fail_unless(self("eq", self.call(self.word(function), DType.i64, self.frame), 0), abi.HOST_FAILED)

    def seconds(self) -> Value:
        return self.call("time", DType.i64, 0)

    def capacity(self, block: Dim) -> Value:
        return self.load(self.locate(self.word(abi.BLOCKS), DType.i64), 2 * block + 1)

    def reserve(self, block: Dim, size: ValueLike) -> Value:
        """The address of a block of the arena, grown to `size` if need be. Growing loses its contents."""
        with self.when(self("lt", self.capacity(block), size)):
            self.store(self.frame, abi.WANTED_BLOCK, block)
            self.store(self.frame, abi.WANTED_BYTES, size)
            self.python(abi.GROW)
        return self.load(self.locate(self.word(abi.BLOCKS), DType.i64), 2 * block)

    def check_sizes(self, tensors: Iterable[tuple[Dims, int]]) -> None:
        """Refuse sizes whose products would overflow, by multiplying them as floats."""
        for dims, element in dict.fromkeys(tensors):
            if sym.upper(sym.product(dims)) * element > _MOST_BYTES or min(map(sym.lower, dims), default=0) < 0:
                size = self.value(element, DType.f64)
                for dim in dims:
                    self.fail_unless(self("le", 0, dim), abi.TOO_LARGE)
                    size = self("mul", size, self.value(dim, DType.f64))
                self.fail_unless(self("le", size, _MOST_BYTES), abi.TOO_LARGE)
