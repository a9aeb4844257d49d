"""If, Loop and Scan."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.ir import Guard, Instruction, Op
from anyshape.compiler.shape import Dims
from anyshape.compiler.symbolic import Dim, Symbol
from anyshape.errors import ModelError
from anyshape.frontend.choices import settled
from anyshape.frontend.node import NeedsValues, Node
from anyshape.frontend.operators.indexing import take
from anyshape.frontend.registry import operator
from anyshape.ops import Cast, Constant, If, Iota, Loop, Sizes, View
from anyshape.ops.tracing import Tensor, Tracer

_FOREVER = 1 << 61  # rounds


class Subgraph(Tracer):
    """The tracer of a branch or of a loop's body."""

    def __init__(self, outer: Tracer) -> None:
        super().__init__(outer)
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
        if isinstance(base.op, Constant | Sizes | Iota):
            made = self.build.copy(base, [])
            for step in reversed(steps):
                made = self.build.copy(step, [made])
            return Tensor(self, made)
        if x.ins not in self.captured:
            self.captured[x.ins] = self.take(x)
        return self.captured[x.ins]

    def shows(self, dim: Dim, hidden: Sequence[Symbol] = ()) -> bool:
        """Whether a dim means the same outside."""
        return sym.symbols(dim).isdisjoint([*hidden, *(s for x in self.finish([]).instructions for s in x.op.binds)])


def _results(tracer: Tracer, op: Op, operands: Sequence[Instruction]) -> list[Tensor]:
    return [Tensor(tracer, y) for y in tracer.build.results(tracer.build(op, *operands))]


def _flag(x: Tensor) -> Dim:
    """A condition as 0 or 1."""
    if x.dtype != DType.bool:
        raise ModelError(f"a condition must be a bool, but is {x}")
    return sym.minimum(x.tracer.read_size(x.reshape([1]), "condition"), 1)


def _branch(node: Node, name: str) -> tuple[Subgraph, list[Tensor]] | ModelError:
    side = Subgraph(node.tracer)
    try:
        return side, node.subgraph(name, side, [], side.capture)
    except NeedsValues:
        raise
    except ModelError as error:
        return error


def _joined(node: Node, condition: Dim, sides: Sequence[Subgraph], outputs: Sequence[list[Tensor]]) -> list[Tensor]:
    tracer = node.tracer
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


@operator("If", limits="branches whose results differ in rank are compiled apart, so a loop must keep to one of them")
def if_(node: Node, condition: Tensor) -> list[Tensor]:
    """Both branches if one program can hold them. Otherwise the program is for one, and guards the condition."""
    flag = node.tracer.equalities.resolve(_flag(condition))
    if (taken := settled(node.tracer, Guard(1, "<=", flag))) is None:
        then, otherwise = _branch(node, "then_branch"), _branch(node, "else_branch")
        if isinstance(then, ModelError) and isinstance(otherwise, ModelError):
            raise then
        if not isinstance(then, ModelError) and not isinstance(otherwise, ModelError):
            sides, outputs = (then[0], otherwise[0]), (then[1], otherwise[1])
            node.check(len(outputs[0]) == len(outputs[1]), "its branches have different numbers of outputs")
            if all((a.dtype, a.rank) == (b.dtype, b.rank) for a, b in zip(*outputs)):
                return _joined(node, flag, sides, outputs)
        taken = node.decide(1, "<=", flag, "its condition holds", not isinstance(then, ModelError))
    return node.subgraph("then_branch" if taken else "else_branch", node.tracer, [])


@dataclass(frozen=True)
class Round:
    """What one round of a loop gives: the next states, a layer of each stacked result, and whether to go on."""

    states: Sequence[Tensor]
    layers: Sequence[Tensor] = ()
    proceed: Dim = 1


def loop(
    tracer: Tracer, limit: Dim, initial: Sequence[Tensor], step: Callable[[Subgraph, Dim, list[Tensor]], Round]
) -> list[Tensor]:
    """The last states and the stacked layers. `step` traces a round, given the round's number and the states.

    A state is taken to keep its dims until a trace shows otherwise. That dim then becomes a symbol, for a new trace.
    """
    counter, resolve = tracer.fresh_symbol("round"), tracer.equalities.resolve
    varying: dict[tuple[int, int], Symbol] = {}
    while True:
        body = Subgraph(tracer)
        states = [
            body.take(x, tuple(varying.get((at, axis), dim) for axis, dim in enumerate(x.dims)))
            for at, x in enumerate(initial)
        ]
        result, known = step(body, counter, states), len(varying)
        for at, (old, new) in enumerate(zip(states, result.states, strict=True)):
            if (old.dtype, old.rank) != (new.dtype, new.rank):
                raise ModelError(f"its state {at} starts as {old}, but becomes {new}")
            for axis, (a, b) in enumerate(zip(old.dims, new.dims)):
                if resolve(a) != resolve(b) and (at, axis) not in varying:
                    varying[at, axis] = tracer.fresh_symbol("size")
        if len(varying) == known:
            break
    inner, symbols = [counter, *varying.values()], list(varying.values())

    def outside(dim: Dim) -> Dim:
        if body.shows(dim, inner):
            return dim
        symbols.append(tracer.fresh_symbol("size"))
        return symbols[-1]

    outputs = [
        new.reshape([b if a in inner else a for a, b in zip(old.dims, new.dims)])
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


@operator("Loop", limits="states are tensors that keep their type and rank")
def loop_(node: Node, count: Tensor | None, condition: Tensor | None, *initial: Tensor) -> list[Tensor]:
    limit = _FOREVER if count is None else sym.maximum(node.read_one(count, "trips"), 0)
    declared = node.graph("body").input
    ranks = [len(x.type.tensor_type.shape.dim) for x in declared[:2]] + [0, 0]  # a scalar is often given one axis

    def step(body: Subgraph, number: Dim, states: list[Tensor]) -> Round:
        controls = [body.sizes(number).reshape([1] * ranks[0]), body.constant(True).reshape([1] * ranks[1])]
        outputs = node.subgraph("body", body, [*controls, *states], body.capture)
        node.check(len(outputs) > len(states), f"its body must return a condition and {len(states)} states")
        return Round(outputs[1 : 1 + len(states)], outputs[1 + len(states) :], _flag(outputs[0]))

    return loop(node.tracer, limit if condition is None else limit * _flag(condition), initial, step)


def flipped(x: Tensor, axis: int = 0) -> Tensor:
    return x.slice(axis, x.dims[axis] - 1, x.dims[axis], -1)


def _scan(node: Node, tracer: Tracer, operands: Sequence[Tensor], capture: Callable[[Tensor], Tensor]) -> list[Tensor]:
    """`capture` brings a tensor of the node's own graph into `tracer`."""
    carried = len(operands) - node.positive("num_scan_inputs")
    node.check(carried >= 0, "it has fewer inputs than num_scan_inputs")

    def each(name: str, count: int) -> tuple[int, ...]:
        values = node.integers(name, [0] * count)
        node.check(len(values) == count, f"the attribute '{name}' must have {count} values")
        return values

    sources = [
        x.moveaxis(axis, 0) for x, axis in zip(operands[carried:], each("scan_input_axes", len(operands) - carried))
    ]
    length = sources[0].dims[0]
    sources = [x.assume((length, *x.dims[1:]), "the length of the scan") for x in sources]
    backwards = each("directions" if node.opset < 9 else "scan_input_directions", len(sources))

    def step(body: Subgraph, number: Dim, states: list[Tensor]) -> Round:
        items = [
            take(body.capture(x), 0, length - 1 - number if back else number) for x, back in zip(sources, backwards)
        ]
        outputs = node.subgraph("body", body, [*states, *items], lambda x: body.capture(capture(x)))
        node.check(len(outputs) >= carried, f"its body must return {carried} states")
        return Round(outputs[:carried], outputs[carried:])

    results = loop(tracer, length, operands[:carried], step)
    stacks = results[carried:]
    ways = zip(stacks, each("scan_output_directions", len(stacks)), each("scan_output_axes", len(stacks)))
    return [*results[:carried], *((flipped(y) if back else y).moveaxis(0, axis) for y, back, axis in ways)]


@operator("Scan", limits="no sequence_lens at opset 8")
def scan(node: Node, first: Tensor | None, *rest: Tensor) -> list[Tensor]:
    if node.opset >= 9:
        node.check(first is not None, "its first input is missing")
        return _scan(node, node.tracer, [x for x in (first, *rest) if x], lambda x: x)
    node.check(first is None and bool(rest) and all(x.rank for x in rest), "it takes batches, and no sequence_lens")
    batch = rest[0].dims[0]
    operands = [x.assume((batch, *x.dims[1:]), "the batch size") for x in rest]

    def step(body: Subgraph, number: Dim, states: list[Tensor]) -> Round:
        return Round([], _scan(node, body, [take(body.capture(x), 0, number) for x in operands], body.capture))

    return loop(node.tracer, batch, [], step)
