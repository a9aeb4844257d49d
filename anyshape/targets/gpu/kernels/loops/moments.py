"""A mean and a variance from one walk along a row.

The sum of `(x - m)²` over any part of a row follows from that part's count, mean and squares about its own mean.
Nothing in that cancels, so it stays accurate where the mean is far from zero, as the difference of two sums would not.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from anyshape.compiler.ir import Instruction
from anyshape.ops import Broadcast, Pointwise, Reduce
from anyshape.targets.codegen.domain import Domain
from anyshape.targets.codegen.emitter import Emitter, Mask
from anyshape.targets.codegen.ir import Value, Variable


@dataclass(frozen=True)
class Deviations:
    """A sum of `(x - centre)²` over a row, whose `total` is the sum of x."""

    total: Instruction
    centre: Instruction


def deviations(domain: Domain) -> dict[Instruction, Deviations]:
    """The reductions of the second stage, if they are all such sums."""
    first, second = [*domain.stages, [], []][:2]
    totals, found = {x.inputs[0]: x for x in first if x.op == Reduce("add", domain.axes) and x.dtype.is_float}, {}
    for ins in second:
        match ins:
            case Instruction(
                Reduce("add"), [Instruction(Pointwise("mul"), [Instruction(Pointwise("sub"), [x, m]) as a, b])]
            ):
                repeats = isinstance(m.op, Broadcast) and m.dims == domain.dims
                if a is b and x in totals and repeats and all(m.inputs[0].dims[axis] == 1 for axis in domain.axes):
                    found[ins] = Deviations(totals[x], m)
    return found if len(found) == len(second) else {}


def average(emit: Emitter, total: Value, count: Value) -> Value:
    """It is 0 for no elements."""
    return emit("mul", total, emit("div", 1, emit("max", count, 1)))


@dataclass(frozen=True)
class Moments:
    count: Value  # a float, and the same in each lane
    mean: Value
    squares: Value  # their sum, about the mean

    @staticmethod
    def of(emit: Emitter, elements: Sequence[tuple[Value, Mask]]) -> Moments:
        def total(terms: Sequence[Value]) -> Value:
            live = [emit.masked(mask, x, 0) for x, (_, mask) in zip(terms, elements)]
            return reduce(lambda a, b: emit("add", a, b), live)

        values = [x for x, _ in elements]
        count = total([emit.value(1, x.dtype) for x in values])
        mean = average(emit, total(values), count)
        return Moments(count, mean, total([emit("mul", d := emit("sub", x, mean), d) for x in values]))

    def about(self, emit: Emitter, centre: Value) -> Value:
        """The sum of the squares about another centre."""
        distance = emit("sub", self.mean, centre)
        return emit("add", self.squares, emit("mul", distance, emit("mul", distance, self.count)))


class Running:
    """The moments of all the parts that a loop has added so far."""

    def __init__(self, emit: Emitter, zero: Value, lanes: int) -> None:
        self._emit = emit
        self._variables: list[Variable] = [emit.variable(zero, x) for x in (1, lanes, lanes)]

    def read(self) -> Moments:
        return Moments(*map(self._emit.read, self._variables))

    def add(self, part: Moments) -> None:
        """By the pairwise update of Chan, Golub and LeVeque."""
        emit, old = self._emit, self.read()
        count, distance = emit("add", old.count, part.count), emit("sub", part.mean, old.mean)
        step = emit("mul", distance, average(emit, part.count, count))
        squares = emit(
            "add", emit("add", old.squares, part.squares), emit("mul", distance, emit("mul", step, old.count))
        )
        for variable, x in zip(self._variables, (count, emit("add", old.mean, step), squares)):
            emit.assign(variable, x)
