"""If, Loop and Scan."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from onnx import GraphProto

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.ir import Guard
from anyshape.compiler.symbolic import Dim
from anyshape.errors import ModelError
from anyshape.frontend.choices import settled
from anyshape.frontend.node import NeedsValues, Node
from anyshape.frontend.ordering import reads
from anyshape.frontend.registry import operator
from anyshape.frontend.values import (
    Stack,
    TensorList,
    Value,
    content_of,
    form_of,
    mapped,
    packing_of,
    rebuilt,
    stack_of,
    tensor_of,
    tensors_of,
    widened,
)
from anyshape.ops.decompositions.elements import reverse, take
from anyshape.ops.subgraphs import Round, StateChanged, Subgraph, branch, loop
from anyshape.ops.tracing import Tensor, Tracer

_FOREVER = 1 << 61  # rounds


def _flag(x: Tensor) -> Dim:
    """A condition as 0 or 1."""
    if x.dtype != DType.bool:
        raise ModelError(f"a condition must be a bool, but is {x}")
    return sym.minimum(x.tracer.read_size(x.reshape([1]), "condition"), 1)


def _side(node: Node, name: str) -> tuple[Subgraph, list[Value]] | ModelError:
    side = Subgraph(node.tracer)
    try:
        return side, node.subgraph(name, side, [], side.capture)
    except NeedsValues:
        raise
    except ModelError as error:
        return error


def _joined(node: Node, condition: Dim, *branches: tuple[Subgraph, list[Value]]) -> list[Value] | None:
    """The results of an `If` op with both branches, unless they differ in more than their sizes."""
    (first, ours), (second, theirs) = branches
    node.check(len(ours) == len(theirs), "its branches have different numbers of outputs")

    def is_visible(dim: Dim) -> bool:
        return first.shows(dim) and second.shows(dim)

    try:
        ours = [widened(first, a, b, is_visible) for a, b in zip(ours, theirs)]
        theirs = [widened(second, b, a, is_visible) for a, b in zip(ours, theirs)]
        ours = [widened(first, a, b, is_visible) for a, b in zip(ours, theirs)]
    except ModelError:
        return None
    if list(map(form_of, ours)) != list(map(form_of, theirs)):
        return None
    outputs = tensors_of(ours), tensors_of(theirs)
    return rebuilt(ours, branch(node.tracer, condition, (first, second), outputs) if outputs[0] else [])


@operator("If", limits="branches whose results differ in rank are compiled apart, so a loop must keep to one of them")
def if_(node: Node, condition: Tensor) -> list[Value]:
    """Both branches if one program can hold them. Otherwise the program is for one, and guards the condition."""
    flag = node.tracer.equalities.resolve(_flag(condition))
    if (taken := settled(node.tracer, Guard(1, "<=", flag))) is None:
        then, otherwise = _side(node, "then_branch"), _side(node, "else_branch")
        if isinstance(then, ModelError) and isinstance(otherwise, ModelError):
            raise then
        if isinstance(then, tuple) and isinstance(otherwise, tuple) and (both := _joined(node, flag, then, otherwise)):
            return both
        taken = node.decide(1, "<=", flag, "its condition holds", not isinstance(then, ModelError))
    return node.subgraph("then_branch" if taken else "else_branch", node.tracer, [])


@dataclass(frozen=True)
class Step:
    """A `Round` whose states may be sequences and optionals."""

    states: Sequence[Value]
    layers: Sequence[Tensor] = ()
    proceed: Dim = 1


class _Retrace(Exception):
    """A round has shown that the states need a more general form."""


def carry(
    tracer: Tracer,
    limit: Dim,
    initial: Sequence[Value],
    step: Callable[[Subgraph, Dim, list[Value]], Step],
    appended: Iterable[int] = (),
) -> list[Value]:
    """`loop` for any values. Each state keeps its form until a trace shows otherwise, and is then widened.

    The states at `appended` are sequences to which a round adds one item, and which it never reads. If those items
    have the same dims in every round, they are layers, so that no round copies those before it.
    """
    states, stacked = list(initial), set(appended)

    def carried(values: Sequence[Value]) -> list[Value]:
        return [TensorList() if at in stacked else x for at, x in enumerate(values)]

    def traced(body: Subgraph, number: Dim, tensors: list[Tensor]) -> Round:
        result = step(body, number, before := rebuilt(carried(states), tensors))
        items = {at: tensors_of([result.states[at]])[0] for at in sorted(stacked)}
        if uneven := {at for at, x in items.items() if not all(map(body.shows, x.dims))}:
            stacked.difference_update(uneven)
            raise _Retrace
        after = carried(result.states)
        wider = [x if at in stacked else widened(tracer, x, after[at], body.shows) for at, x in enumerate(states)]
        if list(map(form_of, wider)) != list(map(form_of, states)):
            states[:] = wider
            raise _Retrace
        after = [widened(body, new, old, body.shows) for new, old in zip(after, before)]
        for at, (old, new) in enumerate(zip(before, after)):
            if packing_of(old) != packing_of(new):
                raise ModelError(f"its state {at} is a tensor in one round and a sequence in another")
        if not (tensors or items or result.layers):
            return Round([], [body.constant(False)], result.proceed)  # an op must have a result
        return Round(tensors_of(after), [*items.values(), *result.layers], result.proceed)

    while True:
        with suppress(_Retrace):
            results = loop(tracer, limit, tensors := tensors_of(carried(states)), traced)
            break
    finals, layers = rebuilt(carried(states), results), results[len(tensors) :]
    for at in sorted(stacked):
        finals[at] = stack_of([content_of(states[at]), Stack(layers.pop(0))])
    return [*finals, *layers]


def _only_appends(body: GraphProto, state: int) -> bool:
    """Whether a loop's body does nothing with a state but add one item at its end."""
    old, new = body.input[2 + state].name, body.output[1 + state].name
    readers = [node for node in body.node if {old, new} & set(reads(node))]
    if len(readers) != 1 or sum(y.name in (old, new) for y in body.output) != 1:
        return False
    node, operands = readers[0], list(filter(None, readers[0].input))
    return (node.op_type, operands[:1], len(operands), list(node.output)) == ("SequenceInsert", [old], 2, [new])


@operator("Loop", limits="from the second round on, a state keeps its rank")
def loop_(node: Node, count: Tensor | None, condition: Tensor | None, *initial: Value) -> list[Value]:
    limit, graph = _FOREVER if count is None else sym.maximum(node.read_one(count, "trips"), 0), node.graph("body")
    node.check(len(graph.input) >= 2 + len(initial), f"its body must take two controls and {len(initial)} states")
    node.check(len(graph.output) > len(initial), f"its body must return a condition and {len(initial)} states")
    ranks = [len(x.type.tensor_type.shape.dim) for x in graph.input[:2]]  # a scalar is often given one axis

    def step(body: Tracer, number: Dim, states: list[Value]) -> Step:
        controls = [body.sizes(number).reshape([1] * ranks[0]), body.constant(True).reshape([1] * ranks[1])]
        capture = body.capture if isinstance(body, Subgraph) and body is not node.tracer else lambda x: x
        proceed, *outputs = node.subgraph("body", body, [*controls, *states], capture)
        layers = [tensor_of(y, "a scan output") for y in outputs[len(states) :]]
        return Step(outputs[: len(states)], layers, _flag(tensor_of(proceed, "the condition")))

    appended = [at for at, x in enumerate(initial) if isinstance(x, TensorList | Stack) and _only_appends(graph, at)]
    limit = limit if condition is None else limit * _flag(condition)
    try:
        return carry(node.tracer, limit, initial, step, appended)
    except StateChanged:
        return _peeled(node, limit, initial, step)


def _peeled(
    node: Node, limit: Dim, initial: Sequence[Value], step: Callable[[Tracer, Dim, list[Value]], Step]
) -> list[Value]:
    """A loop with its first round traced apart, since that changes a rank, as when a sum starts from a scalar."""
    if not node.decide(1, "<=", limit, "it has a first round", True):
        layers = step(unused := Subgraph(node.tracer), 0, [mapped(x, unused.capture) for x in initial]).layers
        return [*initial, *(node.tracer.full([0] * (y.rank + 1), 0, y.dtype) for y in layers)]
    first, count = step(node.tracer, 0, list(initial)), len(initial)
    rounds = sym.maximum(limit - 1, 0) * first.proceed
    rest = carry(node.tracer, rounds, first.states, lambda body, number, states: step(body, number + 1, states))
    pairs = zip(first.layers, tensors_of(rest[count:]))
    return [*rest[:count], *(node.tracer.concat([y.unsqueeze(0), later], 0) for y, later in pairs)]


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
        values = node.subgraph("body", body, [*states, *items], lambda x: body.capture(capture(x)))
        outputs = [tensor_of(y, "a result of its body") for y in values]
        node.check(len(outputs) >= carried, f"its body must return {carried} states")
        return Round(outputs[:carried], outputs[carried:])

    results = loop(tracer, length, operands[:carried], step)
    stacks = results[carried:]
    ways = zip(stacks, each("scan_output_directions", len(stacks)), each("scan_output_axes", len(stacks)))
    return [*results[:carried], *((reverse(y, 0) if back else y).moveaxis(0, axis) for y, back, axis in ways)]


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
