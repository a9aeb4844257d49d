"""The values of a random graph so far, and ways to find or make an operand that suits one."""

from __future__ import annotations

import random
from collections.abc import Sequence
from typing import TypeVar

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.symbolic import Dim, Symbol
from anyshape.verify.sketch import Sketch, Term

T = TypeVar("T")

_STATIC = (1, 1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 17, 24, 32, 33, 64)
_FLOATS = (*[DType.f32] * 9, DType.f16, DType.f16, DType.bf16, DType.f64)
_MOST_ELEMENTS, _MOST_RANK, _TYPICAL = 40_000, 5, 9


class Pool:
    """Holds a seeded graph's values, and knows which are `exact`: the same to the bit on every target.

    Only those may meet an op that turns a rounding error into a jump, such as a comparison.
    """

    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)
        self.sketch = Sketch(seed, self.pick(_FLOATS))
        self.symbols = [Symbol(name) for name in "abc"[: self.pick([0, 1, 2, 2, 3, 3])]]
        self._sizes = self.random.sample(_STATIC, self.pick([1, 2, 3, len(_STATIC)]))  # if few, dims often coincide
        self.values: list[Term] = []
        self._inexact: set[Term] = set()

    def pick(self, options: Sequence[T]) -> T:
        return self.random.choice(options)

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def some(self, count: int) -> list[int]:
        """One or more of the numbers below `count`, in order."""
        return sorted(self.random.sample(range(count), self.random.randint(1, count) if self.chance(0.4) else 1))

    def dim(self) -> Dim:
        return self.pick(self.symbols) if self.symbols and self.chance(0.5) else self.static()

    def static(self) -> int:
        return self.pick(self._sizes)

    def recent(self) -> Term:
        """A value, mostly one of the last, so that graphs have long chains and shared values both."""
        return self.values[-1 - min(int(self.random.expovariate(0.7)), len(self.values) - 1)]

    def add(self, y: Term, exact: bool) -> bool:
        """Keep a value, unless it is too large to be quick. One that is empty at every size is seldom kept."""
        if not exact and y.dtype.is_float:
            self._inexact.add(y)
        elements = sym.product(y.dims)
        fits = y.rank <= _MOST_RANK and (elements != 0 or self.chance(0.1))
        if fits := fits and sym.evaluate(elements, dict.fromkeys(sym.symbols(elements), _TYPICAL)) <= _MOST_ELEMENTS:
            self.values.append(y)
        return fits

    def is_exact(self, *values: Term) -> bool:
        return self._inexact.isdisjoint(values)

    def size(self, dim: Dim) -> Term | int:
        """A dim of some value, as an entry for `Sketch.vector`."""
        if isinstance(dim, int):
            return dim
        if found := [(x, axis) for x in self.values for axis, other in enumerate(x.dims) if other == dim]:
            x, axis = self.pick(found)
            return x.size(axis)
        return self.sketch.input(dim).size(0)

    def fresh(self, dims: Sequence[Dim], dtype: DType) -> Term:
        """A new weight or input, which repeats along a dim that no input can have, or a value that needs no memory."""
        if dims and self.chance(0.15):
            g, last = self.sketch, self.sketch.vector(self.size(dims[-1]))
            line = g.Range(0, g.Squeeze(last), 1) if self.chance(0.5) else g.constant(self.pick([0, 1, 2]), DType.i64)
            line = line if dtype == DType.i64 else g.Mod(line, 3).cast(dtype)
            return g.Expand(line, g.vector(*map(self.size, dims)))
        if len(static := [dim for dim in dims if isinstance(dim, int)]) == len(dims) and self.chance(0.6):
            return self.sketch.weight(*static, dtype=dtype)
        if self.chance(0.08):  # the op that gets it must then make the two symbols one, or let either be 1
            dims = [self.pick(self.symbols) if dim in self.symbols else dim for dim in dims]
        plain = [dim if isinstance(dim, int) or dim in self.symbols else 1 for dim in dims]
        x = self.sketch.input(*plain, dtype=dtype)
        return x if plain == list(dims) else self.sketch.Expand(x, self.sketch.vector(*map(self.size, dims)))

    def like(self, dims: Sequence[Dim], dtype: DType, *, exact: bool = False) -> Term:
        """A value of these dims: an old one, perhaps transposed, or a new one."""
        kin = [x for x in self.values if x.dtype == dtype and sorted(map(str, x.dims)) == sorted(map(str, dims))]
        if not (kin := [x for x in kin if self.is_exact(x) or not exact]) or self.chance(0.25):
            return self.fresh(dims, dtype)
        x, order = self.pick(kin), list[int]()
        for dim in dims:
            order.append(self.pick([axis for axis, other in enumerate(x.dims) if other == dim and axis not in order]))
        y = x if order == sorted(order) else x.transpose(*order)
        self._inexact.update([y] * (not self.is_exact(x)))
        return y

    def partner(self, x: Term, dtype: DType | None = None, *, exact: bool = False) -> Term:
        """A value that broadcasts with `x`."""
        dtype, dims = dtype or x.dtype, list(x.dims)

        def suits(y: Term) -> bool:
            pairs = zip(x.dims[::-1], y.dims[::-1])
            return y.dtype == dtype and (self.is_exact(y) or not exact) and all(a == b or 1 in (a, b) for a, b in pairs)

        if self.chance(0.45) and (kin := list(filter(suits, self.values))):
            return self.pick(kin)
        if self.chance(0.6):
            dims = [1 if self.chance(0.35) else dim for dim in dims[self.random.randint(0, x.rank) :]]
        return self.like(dims, dtype, exact=exact)

    def indices(self, dims: Sequence[Dim], extent: Dim) -> Term:
        """Positions along an axis, which may count from its end."""
        size = self.sketch.Squeeze(self.sketch.Max(self.sketch.vector(self.size(extent)), 1))
        y = self.sketch.Mod(self.like(dims, DType.i64) * 7, size)
        return y - size if self.chance(0.3) else y
