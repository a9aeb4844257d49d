"""Reading a mask that is made of positions alone, such as a causal or a windowed one, as bounds on the key."""

from __future__ import annotations

from functools import cache

from anyshape.compiler import symbolic as sym
from anyshape.compiler.ir import Instruction
from anyshape.compiler.shape import Index
from anyshape.compiler.symbolic import Dim, Symbol
from anyshape.ops import Cast, Pointwise, View
from anyshape.ops.folding import uniform_value
from anyshape.ops.positions import symbolic_element

_MOST_STEPS = 200  # a mask of positions is small, and a shared value is visited once for each use


class _Unreadable(Exception):
    """The mask is no conjunction of comparisons of positions."""


class _Reader:
    """Each method gives the expressions that are all nonnegative just where its condition holds."""

    def __init__(self, hidden_from: float) -> None:
        self.hidden_from, self.steps = hidden_from, 0

        @cache
        def element(x: Instruction, index: Index) -> Dim | None:
            return symbolic_element(x, index, element)

        self._element = element

    def _visit(self, x: Instruction, index: Index) -> tuple[Instruction, Index]:
        """The element beneath any views."""
        self.steps += 1
        if self.steps > _MOST_STEPS:
            raise _Unreadable
        while isinstance(view := x.op, View):
            x, index = x.inputs[0], view.source_index(index, x.inputs[0].dims)
        return x, index

    def _position(self, x: Instruction, index: Index) -> Dim:
        if (found := self._element(x, index)) is None:
            raise _Unreadable
        return found

    def _hides(self, x: Instruction) -> bool:
        return (number := uniform_value(x)) is not None and number <= self.hidden_from

    def is_zero(self, bias: Instruction, index: Index) -> list[Dim]:
        """Elsewhere the bias hides its key."""
        bias, index = self._visit(bias, index)
        match bias:
            case _ if uniform_value(bias) == 0:
                return []
            case Instruction(Cast(), [x]) if x.dtype.is_float and not bias.dtype.is_fp8:
                return self.is_zero(x, index)
            case Instruction(Pointwise("add"), [x, y]):
                return self.is_zero(x, index) + self.is_zero(y, index)
            case Instruction(Pointwise("where"), [condition, x, y]) if self._hides(x) != self._hides(y):
                return self.has_truth(condition, index, self._hides(y)) + self.is_zero(
                    x if self._hides(y) else y, index
                )
        raise _Unreadable

    def has_truth(self, condition: Instruction, index: Index, truth: bool) -> list[Dim]:
        condition, index = self._visit(condition, index)
        match condition:
            case _ if uniform_value(condition) == truth:
                return []
            case Instruction(Pointwise("not"), [x]):
                return self.has_truth(x, index, not truth)
            case Instruction(Pointwise(name), [x, y]) if name == ("and" if truth else "or"):
                return self.has_truth(x, index, truth) + self.has_truth(y, index, truth)
            case Instruction(Pointwise("where"), [chosen, x, y]) if uniform_value(y) == (not truth):
                return self.has_truth(chosen, index, True) + self.has_truth(x, index, truth)
            case Instruction(Pointwise("le" | "lt" as name), [x, y]):
                small, large = (x, y) if truth else (y, x)
                limit = self._position(large, index) - int(truth == (name == "lt"))
                small, index = self._visit(small, index)
                if small.op == Pointwise("abs"):
                    return [limit - sign * self._position(small.inputs[0], index) for sign in (1, -1)]
                return [limit - self._position(small, index)]
        raise _Unreadable


Line = tuple[Dim, Dim]  # the slope and the intercept of a function of the query's position


def key_bounds(bias: Instruction, hidden_from: float) -> tuple[list[Line], list[Line]] | None:
    """The lower bounds and the exclusive upper ones of the keys of bias zero, if it hides all the others."""
    index = tuple(Symbol(f"axis{axis}'", extent=dim) for axis, dim in enumerate(bias.dims))
    *batch, query, key = index
    try:
        conditions = _Reader(hidden_from).is_zero(bias, index)
    except _Unreadable:
        return None
    lower, upper = list[Line](), list[Line]()
    for condition in conditions:
        sign, rest = sym.linear_in(condition, key) or (0, 0)
        line = sym.linear_in(-rest if sign == 1 else rest + 1, query)
        if sign not in (1, -1) or not line or not sym.symbols(*line).isdisjoint(batch):
            return None
        (lower if sign == 1 else upper).append(line)
    return lower, upper
