"""Kernels whose index arithmetic has 32 bits, for those that have more of it than of anything else.

A GPU takes three or four instructions for a 64-bit product, and twenty for a division. Here the host works out each
divisor's reciprocal. Such a variant is valid only while its tensors are small enough, so it needs another beside it.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from anyshape.compiler import symbolic as sym
from anyshape.compiler.shape import Shape
from anyshape.compiler.symbolic import Apply, Dim, Monomial, Symbol
from anyshape.targets.base import Cost, Kernel
from anyshape.targets.codegen import ir
from anyshape.targets.codegen.group import Group
from anyshape.targets.gpu.cards import Card
from anyshape.targets.gpu.codegen.printer import Printer
from anyshape.targets.gpu.codegen.source import Grid, Source

# Elements. `divided` takes numbers below 2^30, and an index in the last tile may lie a little past the end.
MOST_ELEMENTS = (1 << 30) - (1 << 20)


class _Printer32(Printer):
    """What depends on the `sizes` alone is the same in every thread, and keeps its 64 bits until it meets an index."""

    def __init__(self, approximate: bool, sizes: frozenset[Symbol]) -> None:
        super().__init__(approximate)
        self.sizes = sizes
        self.reciprocals: dict[Dim, Symbol] = {}  # by their divisors

    def offset(self, x: Dim) -> str:
        return f"int({self._wrapping(x)})"

    def _is_size(self, x: Dim) -> bool:
        return sym.symbols(x) <= self.sizes

    def _divides_an_index(self, a: Dim, b: Dim) -> bool:
        return not self._is_size(a) and self._is_size(b) and sym.lower(b) >= 0 and sym.provably_nonnegative(a)

    def _division(self, function: str, a: Dim, b: Dim) -> str:
        if not self._divides_an_index(a, b):
            return super()._division(function, a, b)
        return f"i64({self._quotient_or_rest(function, a, b)})"

    def _quotient_or_rest(self, function: str, a: Dim, b: Dim) -> str:
        number = self._wrapping(a)
        if isinstance(b, int):
            return f"(({number}) {'/' if function == 'floordiv' else '%'} {min(b, 1 << 31)}u)"
        reciprocal = self.reciprocals.setdefault(b, Symbol(f"reciprocal{len(self.reciprocals)}'"))
        quotient = f"divided({number}, {self.name(reciprocal)})"
        return quotient if function == "floordiv" else f"({number} - {self._wrapping(b)} * {quotient})"

    def _wrapping(self, x: Dim) -> str:
        """A C expression for it modulo 2^32. Each index is multiplied once, by the whole of its stride."""
        match x:
            case int():
                return f"{x}u" if 0 <= x < 1 << 32 else f"u32({self.dim(x)})"
            case Apply("floordiv" | "mod" as function, (a, b)) if self._divides_an_index(a, b):
                return self._quotient_or_rest(function, a, b)
        if isinstance(x, sym.Atom) or self._is_size(x):
            return f"u32({self.dim(x)})"
        strides: dict[Monomial, Dim] = defaultdict(int)
        for monomial, c in sym.terms(x).items():
            indices = tuple(atom for atom in monomial if not self._is_size(atom))
            strides[indices] += c * sym.product(filter(self._is_size, monomial))
        factors = ([stride] * (stride != 1 or not indices) + list(indices) for indices, stride in strides.items())
        return " + ".join(" * ".join(map(self._wrapping, own)) for own in factors)


def _reach(shape: Shape) -> Dim:
    """A bound on the offsets of its elements."""
    return shape.offset + sym.total(
        (dim - 1) * sym.maximum(stride, 0) for dim, stride in zip(shape.dims, shape.strides)
    )


class Source32(Source):
    """For a body of kernel IR with one phase. Only positions in the group's tensors may be divided."""

    printer: _Printer32

    def __init__(self, name: str, group: Group, card: Card) -> None:
        super().__init__(name, group, card)
        self.printer = _Printer32(self.printer.approximate, frozenset(group.sizes))
        for parameter in group.parameters:
            self.printer.name(parameter)

    def draft_of(self, body: ir.Block, grid: Grid, valid: Dim, cost: Cost | Dim) -> Kernel:
        self.printer.block(body)  # which finds the divisors
        reciprocals = {x: sym.ceildiv(1 << 62, sym.maximum(b, 1)) for b, x in self.printer.reciprocals.items()}
        stored = (*self.group.body.parameters, *self.group.body.outputs)
        sizes = {x.shape.elements for x in self.group.body} | {_reach(x.shape) for x in stored if not x.shape.is_dense}
        valid = sym.minimum(valid, *(MOST_ELEMENTS - size for size in sizes))
        return self.draft(body, replace(grid, arguments=reciprocals), valid=valid, cost=cost)
