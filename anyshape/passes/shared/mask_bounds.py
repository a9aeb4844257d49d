"""Reading a mask as bounds on the key, such as a causal or a windowed one has, and as values for each key."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import TypeAlias

from anyshape.compiler import symbolic as sym
from anyshape.compiler.ir import Instruction
from anyshape.compiler.shape import Dims, Index
from anyshape.compiler.symbolic import Dim, Symbol
from anyshape.ops import Cast, Pointwise, View
from anyshape.ops.folding import uniform_value
from anyshape.ops.positions import symbolic_element

_MOST_STEPS = 200  # a mask of positions is small, and a shared value is visited once for each use


class _Unreadable(Exception):
    """The mask is no conjunction of comparisons of positions, and of values for each key."""


@dataclass(frozen=True)
class KeyMask:
    """A part of a mask that is the same for every query. Reshaped to `dims`, it is `live` at the keys it leaves."""

    values: Instruction
    dims: Dims
    live: float


_Condition: TypeAlias = "Dim | KeyMask"  # an expression holds where it is nonnegative


class _Reader:
    """Each method gives the conditions that all hold just where its own does."""

    def __init__(self, bias: Instruction, hidden_from: float) -> None:
        self.axes = {Symbol(f"axis{axis}'", extent=dim): dim for axis, dim in enumerate(bias.dims)}
        self.hidden_from, self.steps, self.is_absolute = hidden_from, 0, True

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

    def _or_key_mask(
        self, read: Callable[[], list[_Condition]], x: Instruction, index: Index, live: float
    ) -> list[_Condition]:
        try:
            return read()
        except _Unreadable:
            query = list(self.axes)[-2]
            while True:
                walked = [(position, dim) for position, dim in zip(index, x.dims) if dim != 1]
                wanted = {axis: dim for axis, dim in self.axes.items() if axis != query and (axis, dim) in walked}
                if walked == list(wanted.items()):
                    return [KeyMask(x, tuple(wanted.get(axis, 1) for axis in self.axes), live)]
                if not isinstance(view := x.op, View):
                    raise
                x, index = x.inputs[0], view.source_index(index, x.inputs[0].dims)

    def is_zero(self, bias: Instruction, index: Index) -> list[_Condition]:
        """Elsewhere the bias hides its key, unless it is a key mask, whose values may be anything."""
        return self._or_key_mask(lambda: self._is_zero(bias, index), bias, index, 0)

    def has_truth(self, condition: Instruction, index: Index, truth: bool) -> list[_Condition]:
        return self._or_key_mask(lambda: self._has_truth(condition, index, truth), condition, index, truth)

    def _is_zero(self, bias: Instruction, index: Index) -> list[_Condition]:
        bias, index = self._visit(bias, index)
        match bias:
            case _ if uniform_value(bias) == 0:
                return []
            case Instruction(Cast(), [x]) if x.dtype.is_float and not bias.dtype.is_fp8:
                return self.is_zero(x, index)
            case Instruction(Pointwise("add"), [x, y]):
                return self.is_zero(x, index) + self.is_zero(y, index)
            case Instruction(Pointwise("where"), [condition, x, y]) if self._hides(x) != self._hides(y):
                kept, low = (x, y) if self._hides(y) else (y, x)
                self.is_absolute &= uniform_value(low) == -math.inf
                return self.has_truth(condition, index, kept is x) + self.is_zero(kept, index)
        raise _Unreadable

    def _has_truth(self, condition: Instruction, index: Index, truth: bool) -> list[_Condition]:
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


@dataclass(frozen=True, eq=False)
class KeyBounds:
    """A key's bias is zero if it lies within all the bounds, and all the key masks leave it."""

    lower: list[Line]
    upper: list[Line]  # exclusive
    key_masks: list[KeyMask]
    is_absolute: bool  # every other key's bias is minus infinity

    @property
    def window(self) -> int | None:
        """The most keys between two parallel bounds, if there are any."""
        widths = (stop - first for slope, first in self.lower for other, stop in self.upper if slope == other)
        return min((max(width, 1) for width in widths if isinstance(width, int)), default=None)


def key_bounds(bias: Instruction, hidden_from: float) -> KeyBounds | None:
    reader = _Reader(bias, hidden_from)
    *batch, query, key = reader.axes
    try:
        conditions = reader.is_zero(bias, tuple(reader.axes))
    except _Unreadable:
        return None
    lower, upper, key_masks = list[Line](), list[Line](), list[KeyMask]()
    for condition in conditions:
        if isinstance(condition, KeyMask):
            key_masks.append(condition)
            continue
        sign, rest = sym.linear_in(condition, key) or (0, 0)
        line = sym.linear_in(-rest if sign == 1 else rest + 1, query)
        if sign not in (1, -1) or not line or not sym.symbols(*line).isdisjoint(batch):
            return None
        (lower if sign == 1 else upper).append(line)
    is_absolute = reader.is_absolute and not any(mask.values.dtype.is_float for mask in key_masks)
    return KeyBounds(lower, upper, key_masks, is_absolute)
