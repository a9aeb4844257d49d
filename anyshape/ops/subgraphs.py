"""Tracing branches and loops, whose modules are closed and whose results may vary in size."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from anyshape.compiler import symbolic as sym
from anyshape.compiler.ir import Instruction, Op
from anyshape.compiler.shape import Dims
from anyshape.compiler.symbolic import Dim, Symbol
from anyshape.errors import ModelError
from anyshape.ops import Cast, Constant, If, Iota, Loop, Sizes, View
from anyshape.ops.dequantize import is_compressed_weight
from anyshape.ops.tracing import Tensor, Tracer


class Subgraph(Tracer):
    """The tracer of a branch or of a loop's body. A body has its loop's `counter`, and its states' `varying` sizes."""

    def __init__(self, outer: Tracer, counter: Symbol | None = None, varying: Iterable[Symbol] = ()) -> None:
        super().__init__(outer)
        self.counter, self.own = counter, [] if counter is None else [counter, *varying]
        self.build.nodes, self.reason = outer.build.nodes, outer.reason
        self.captured: dict[Instruction, Tensor] = {}

    def take(self, x: Tensor, dims: Dims | None = None) -> Tensor:
        """A new parameter like `x`."""
        return self.parameter(f"x{len(self.build.parameters)}", x.dtype, x.dims if dims is None else dims)

    def capture(self, x: Tensor) -> Tensor:
        """An outer tensor, as seen inside. Constants and sizes are made again, so that they still fold."""
        steps, base = [], x.ins
        while isinstance(base.op, View | Cast):
            steps.append(base)
            base = base.inputs[0]
        if isinstance(base.op, Constant | Sizes | Iota) or is_compressed_weight(base):
            made = self.build.copy(base, [self.capture(Tensor(x.tracer, y)).ins for y in base.inputs])
            for step in reversed(steps):
                made = self.build.copy(step, [made])
            return Tensor(self, made)
        if x.ins not in self.captured:
            self.captured[x.ins] = self.take(x)
        return self.captured[x.ins]

    def shows(self, dim: Dim) -> bool:
        """Whether a dim means the same outside."""
        return sym.symbols(dim).isdisjoint([*self.own, *(s for x in self.finish([]).instructions for s in x.op.binds)])


def _results(tracer: Tracer, op: Op, operands: Sequence[Instruction]) -> list[Tensor]:
    return [Tensor(tracer, y) for y in tracer.build.results(tracer.build(op, *operands))]


def branch(tracer: Tracer, condition: Dim, sides: Sequence[Subgraph], outputs: Sequence[list[Tensor]]) -> list[Tensor]:
    """The `outputs` of the first side where `condition` is not 0, and else those of the second."""
    symbols: list[Symbol] = []

    def common(a: Dim, b: Dim) -> Dim:
        if a == b:  # so it has no symbol that a branch binds
            return a
        symbols.append(tracer.fresh_symbol("size"))
        return symbols[-1]

    dims = [tuple(map(common, a.dims, b.dims)) for a, b in zip(*outputs)]
    operands = list(sides[0].captured | sides[1].captured)
    for side in sides:
        taken = [side.capture(Tensor(tracer, x)).ins for x in operands]
        side.build.parameters = taken
    then, otherwise = (side.finish(results) for side, results in zip(sides, outputs))
    return _results(tracer, If(condition, then, otherwise, tuple(dims), tuple(symbols)), operands)


@dataclass(frozen=True)
class Round:
    """What one round of a loop gives: the next states, a layer of each stacked result, and whether to go on."""

    states: Sequence[Tensor]
    layers: Sequence[Tensor] = ()
    proceed: Dim = 1


class StateChanged(ModelError):
    """A round gives a state another type or rank."""


def loop(
    tracer: Tracer, limit: Dim, initial: Sequence[Tensor], step: Callable[[Subgraph, Dim, list[Tensor]], Round]
) -> list[Tensor]:
    """The last states and the stacked layers. `step` traces a round, given the round's number and the states.

    A state is taken to keep its dims until a trace shows otherwise. That dim then becomes a symbol, for a new trace.
    """
    counter, resolve = tracer.fresh_symbol("round"), tracer.equalities.resolve
    varying: dict[tuple[int, int], Symbol] = {}
    while True:
        body = Subgraph(tracer, counter, varying.values())
        states = [
            body.take(x, tuple(varying.get((at, axis), dim) for axis, dim in enumerate(x.dims)))
            for at, x in enumerate(initial)
        ]
        result, known = step(body, counter, states), len(varying)
        for at, (old, new) in enumerate(zip(states, result.states, strict=True)):
            if (old.dtype, old.rank) != (new.dtype, new.rank):
                raise StateChanged(f"its state {at} starts as {old}, but becomes {new}")
            for axis, (a, b) in enumerate(zip(old.dims, new.dims)):
                if resolve(a) != resolve(b) and (at, axis) not in varying:
                    varying[at, axis] = tracer.fresh_symbol("size")
        if len(varying) == known:
            break
    symbols = list(varying.values())

    def outside(dim: Dim) -> Dim:
        if body.shows(dim):
            return dim
        symbols.append(tracer.fresh_symbol("size"))
        return symbols[-1]

    outputs = [
        new.reshape([b if a in body.own else a for a, b in zip(old.dims, new.dims)])
        for old, new in zip(states, result.states)
    ]
    stacked = []
    for layer in result.layers:
        outputs += [layer] * all(layer.ins is not x.ins for x in outputs)
        stacked.append([x.ins for x in outputs].index(layer.ins))
    dims = [tuple(map(outside, x.dims)) for x in states]
    rounds = limit if result.proceed == 1 else outside(counter)
    dims += [(rounds, *map(outside, x.dims)) for x in result.layers]
    op = Loop(
        body.finish(outputs), counter, limit, len(states), tuple(dims), tuple(stacked), result.proceed, tuple(symbols)
    )
    return _results(tracer, op, [*(x.ins for x in initial), *body.captured])
