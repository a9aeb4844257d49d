"""Recurrent layers: one product for all the inputs, and then a counted loop over the time steps."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from anyshape.compiler.symbolic import Dim
from anyshape.ops.decompositions.elements import clamp, reverse, take
from anyshape.ops.tracing import Tensor

Activation: TypeAlias = Callable[[Tensor], Tensor]
Capture: TypeAlias = Callable[[Tensor], Tensor]  # gives a tensor of the enclosing graph as a loop's body sees it


@dataclass(frozen=True)
class Weights:
    """Those of one direction of one layer. Their first axis holds the gates, one after another."""

    input: Tensor
    recurrence: Tensor
    input_bias: Tensor | None = None
    recurrence_bias: Tensor | None = None
    peepholes: Tensor | None = None

    @property
    def size(self) -> Dim:
        return self.recurrence.dims[1]

    def project(self, x: Tensor) -> Tensor:
        """The input's share of every gate."""
        y = x.dot(self.input.transpose([1, 0]))
        return y if self.input_bias is None else y + self.input_bias


@dataclass(frozen=True)
class Step:
    """What a cell reads at one time step. `order` has a letter for each gate."""

    order: str
    weights: Weights
    projected: Tensor
    capture: Capture

    def gate(self, x: Tensor, names: str) -> Tensor:
        """The columns of some adjacent gates."""
        size = self.weights.size
        return x.slice(-1, self.order.index(names) * size, len(names) * size)

    def recur(self, state: Tensor, names: str) -> Tensor:
        """The state's share of some adjacent gates."""
        matrix, bias = self.capture(self.weights.recurrence).transpose([1, 0]), self.weights.recurrence_bias
        y = state.cast(matrix.dtype).dot(self.gate(matrix, names))
        return y if bias is None else y + self.gate(self.capture(bias), names)


@dataclass(frozen=True)
class Cell(ABC):
    order: str  # a letter for each gate, as the weights have them
    activations: Sequence[Activation]
    clip: float | None = None  # bounds what a gate's activation is given

    @abstractmethod
    def advance(self, step: Step, states: Sequence[Tensor]) -> list[Tensor]:
        """The next states, of which the first is the output too, and then the gates that a gradient needs."""

    def activate(self, which: int, x: Tensor) -> Tensor:
        return self.activations[which](x if self.clip is None else clamp(x, -self.clip, self.clip))


class Elman(Cell):
    """The plain RNN, whose one gate is h."""

    def advance(self, step: Step, states: Sequence[Tensor]) -> list[Tensor]:
        return [self.activate(0, step.projected + step.recur(states[0], self.order))]


@dataclass(frozen=True)
class Gru(Cell):
    """The gates are z (update) and r (reset) in either order, and then n (new)."""

    resets_late: bool = True  # whether the reset gate scales the state's product, and not the state

    def advance(self, step: Step, states: Sequence[Tensor]) -> list[Tensor]:
        (h,) = states
        shares = step.recur(h, self.order if self.resets_late else self.order[:2])
        update, reset = (self.activate(0, step.gate(step.projected, x) + step.gate(shares, x)) for x in "zr")
        share = reset * step.gate(shares, "n") if self.resets_late else step.recur(reset * h, "n")
        new = self.activate(1, step.gate(step.projected, "n") + share)
        return [(1 - update) * new + update * h, reset, update, new, share]


@dataclass(frozen=True)
class Lstm(Cell):
    """The gates are i (input), f (forget), o (output) and g (the cell's candidate), in any order."""

    coupled: bool = False  # whether the forget gate is one less the input gate

    def advance(self, step: Step, states: Sequence[Tensor]) -> list[Tensor]:
        h, c = states
        totals, peepholes = step.projected + step.recur(h, self.order), step.weights.peepholes

        def opening(name: str, seen: Tensor) -> Tensor:
            total = step.gate(totals, name)
            return self.activate(0, total + step.gate(step.capture(peepholes), name) * seen if peepholes else total)

        admit, candidate = opening("i", c), self.activate(1, step.gate(totals, "g"))
        keep = 1 - admit if self.coupled else opening("f", c)
        c = keep * c + admit * candidate
        emit = opening("o", c)
        return [emit * self.activations[2](c), c, admit, keep, candidate, emit]


@dataclass(frozen=True)
class Sweep:
    """One direction of one layer, along `projected[time, batch, gates]`. `lengths` is `[batch, 1]`."""

    cell: Cell
    weights: Weights
    projected: Tensor
    lengths: Tensor | None
    backwards: bool

    @property
    def steps(self) -> Dim:
        return self.projected.dims[0]

    def round(self, capture: Capture, number: Dim, states: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """The next states, and all that the cell gives. Past a sequence's end its states stay, and the rest is 0."""
        time = self.steps - 1 - number if self.backwards else number
        step = Step(self.cell.order, self.weights, take(capture(self.projected), 0, time), capture)
        new = self.cell.advance(step, states)
        if self.lengths is None:
            return new[: len(states)], new
        live = capture(self.lengths) > time
        return [live.where(*pair) for pair in zip(new, states)], [live.where(x, 0) for x in new]

    def in_time_order(self, rounds: Tensor) -> Tensor:
        return reverse(rounds, 0) if self.backwards else rounds
