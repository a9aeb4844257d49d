"""Branches and loops, which the host plan carries out.

Their modules are closed: an outer tensor that one reads is an operand, and only symbols are seen from outside. A
condition is a symbolic integer, so only one that depends on data costs a read-back. Each op states its results' `dims`,
and where a dim is one of its `symbols`, the size found there at run time gives the symbol its value.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import Array
from anyshape.compiler.ir import Guard, Instruction, Module
from anyshape.compiler.shape import Dims, Shape
from anyshape.compiler.symbolic import Dim, Symbol
from anyshape.errors import InputError
from anyshape.ops.interpreter import Inspector, Nested, evaluate_module


@dataclass(frozen=True)
class Control(Nested):
    def settings(self, stated: Sequence[Dims], found: Sequence[Dims]) -> dict[Symbol, Dim]:
        """The values of the op's own symbols, from the dims that are found where they are stated."""
        pairs = (pair for ours, theirs in zip(stated, found, strict=True) for pair in zip(ours, theirs, strict=True))
        return {name: size for name, size in pairs if isinstance(name, Symbol) and name in self.binds}

    def describes(self, stated: Sequence[Dims], found: Sequence[Dims]) -> bool:
        if list(map(len, stated)) != list(map(len, found)):
            return False
        return all(a == b or a in self.binds for ours, theirs in zip(stated, found) for a, b in zip(ours, theirs))

    def _set(self, sizes: dict[Symbol, int], stated: Sequence[Dims], found: Sequence[Array]) -> None:
        values = self.settings(stated, [x.shape for x in found])
        sizes.update({symbol: sym.evaluate(size, sizes) for symbol, size in values.items()})


def dims_of(values: Sequence[Instruction | Shape]) -> list[Dims]:
    return [x.dims for x in values]


def _same_types(a: Sequence[Instruction | Shape], b: Sequence[Instruction | Shape]) -> bool:
    return [x.dtype for x in a] == [x.dtype for x in b]


@dataclass(frozen=True)
class If(Control):
    """The outputs of `then` if `condition` is not 0, and else those of `otherwise`. Both take all the operands."""

    condition: Dim
    then: Module
    otherwise: Module
    dims: tuple[Dims, ...]
    symbols: tuple[Symbol, ...] = ()

    @property
    def binds(self) -> tuple[Symbol, ...]:
        return self.symbols

    def shape(self, *operands: Shape) -> tuple[Shape, ...]:
        for branch in self.modules:
            takes = _same_types(branch.parameters, operands) and dims_of(branch.parameters) == dims_of(operands)
            self.require(takes, f"a branch does not take {', '.join(map(str, operands))}")
            gives = _same_types(branch.outputs, self.then.outputs) and self.describes(
                self.dims, dims_of(branch.outputs)
            )
            self.require(gives and bool(self.dims), "its branches' results differ from each other or from its own")
        return tuple(Shape.dense(x.dtype, dims) for x, dims in zip(self.then.outputs, self.dims))

    def run(self, operands: list[Array], sizes: dict[Symbol, int], inspect: Inspector | None = None) -> list[Array]:
        results = evaluate_module(
            self.then if sym.evaluate(self.condition, sizes) else self.otherwise, operands, sizes, inspect=inspect
        )
        self._set(sizes, self.dims, results)
        return results


@dataclass(frozen=True)
class Loop(Control):
    """Run `body` for each `counter` below `limit`, but stop after a round at whose end `proceed` is 0.

    The first `carried` operands are states, which the body's first outputs replace. A state may change its size along
    the axes where the body's parameter has one of the `symbols`. The results are the last states, and then, for each
    position in `stacked`, that output of every round along a new first axis. With no round, its unknown dims are 0.
    """

    body: Module
    counter: Symbol
    limit: Dim
    carried: int
    dims: tuple[Dims, ...]
    stacked: tuple[int, ...] = ()
    proceed: Dim = 1
    symbols: tuple[Symbol, ...] = ()

    @property
    def binds(self) -> tuple[Symbol, ...]:
        return (self.counter, *self.symbols)

    @property
    def state_dims(self) -> list[Dims]:
        return dims_of(self.body.parameters[: self.carried])

    @property
    def layers(self) -> list[Instruction]:
        """The outputs of the body that are stacked."""
        return [self.body.outputs[position] for position in self.stacked]

    @property
    def layer_dims(self) -> list[Dims]:
        return [dims[1:] for dims in self.dims[self.carried :]]

    @property
    def layer_guards(self) -> dict[Symbol, Guard]:
        """The first round gives each of these symbols its value, and every later one must agree."""
        reason = "a loop's scan output must have one shape in every iteration"
        found = self.settings(self.layer_dims, dims_of(self.layers))
        return {symbol: Guard(size, "==", symbol, reason) for symbol, size in found.items()}

    def final_dims(self, rounds: Dim) -> list[Dims]:
        """The results' dims, in terms of the symbols as the last round leaves them."""
        return [*self.state_dims, *((rounds, *dims) for dims in self.layer_dims)]

    def shape(self, *operands: Shape) -> tuple[Shape, ...]:
        body, count = self.body, self.carried
        takes = _same_types(body.parameters, operands) and self.describes(dims_of(body.parameters), dims_of(operands))
        self.require(takes and 0 <= count <= len(operands), f"its body does not take {', '.join(map(str, operands))}")
        states = body.outputs[:count]
        keeps = _same_types(states, operands[:count]) and self.describes(self.state_dims, dims_of(states))
        self.require(keeps, "its body does not return states like those that it takes")
        gives = self.describes(self.dims, self.final_dims(self.limit if self.proceed == 1 else self.counter))
        gives = gives and self.describes(self.layer_dims, dims_of(self.layers))
        self.require(gives and bool(self.dims), "its results are not those of its body")
        return tuple(Shape.dense(x.dtype, dims) for x, dims in zip((*states, *self.layers), self.dims))

    def run(self, operands: list[Array], sizes: dict[Symbol, int], inspect: Inspector | None = None) -> list[Array]:
        states, captured, guards = operands[: self.carried], operands[self.carried :], self.layer_guards
        rounds: list[list[Array]] = []
        sizes.update(dict.fromkeys(guards, 0))
        for number in range(sym.evaluate(self.limit, sizes)):
            sizes[self.counter] = number
            self._set(sizes, self.state_dims, states)
            outputs = evaluate_module(self.body, [*states, *captured], sizes, inspect=inspect)
            for symbol, guard in guards.items():
                if not rounds:
                    sizes[symbol] = sym.evaluate(guard.left, sizes)
                elif sym.evaluate(guard.slack, sizes) < 0:
                    raise InputError(guard.complaint(sizes))
            states = outputs[: self.carried]
            rounds.append([outputs[position] for position in self.stacked])
            if not sym.evaluate(self.proceed, sizes):
                break
        results = list(states)
        for at, (x, dims) in enumerate(zip(self.layers, self.layer_dims)):
            shape = (len(rounds), *(sym.evaluate(dim, sizes) for dim in dims))
            results.append(np.array([layers[at] for layers in rounds], x.dtype.numpy).reshape(shape))
        self._set(sizes, self.dims, results)
        return results
