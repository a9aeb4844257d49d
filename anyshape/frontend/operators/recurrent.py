"""RNN, GRU and LSTM: one product for all the inputs, and then a counted loop over the time steps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from anyshape.compiler.dtype import DType
from anyshape.compiler.symbolic import Dim
from anyshape.frontend.node import Node
from anyshape.frontend.operators.control import Round, Subgraph, flipped, loop
from anyshape.frontend.operators.indexing import take
from anyshape.frontend.registry import operator
from anyshape.ops.tracing import Tensor

Activation: TypeAlias = Callable[[Tensor], Tensor]

# Each activation's function of `x`, and the defaults of the alpha and the beta that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[float, ...]]] = {
    "relu": (lambda x: x.apply("relu"), ()),
    "tanh": (lambda x: x.apply("tanh"), ()),
    "sigmoid": (lambda x: x.apply("sigmoid"), ()),
    "affine": (lambda x, alpha, beta: alpha * x + beta, (1.0, 0.0)),
    "leakyrelu": (lambda x, alpha: (x < 0).where(alpha * x, x), (0.01,)),
    "thresholdedrelu": (lambda x, alpha: (x > alpha).where(x, 0), (1.0,)),
    "scaledtanh": (lambda x, alpha, beta: alpha * (beta * x).apply("tanh"), (1.0, 1.0)),
    "hardsigmoid": (lambda x, alpha, beta: (alpha * x + beta).apply("max", 0).apply("min", 1), (0.2, 0.5)),
    "elu": (lambda x, alpha: (x < 0).where(alpha * x.apply("expm1"), x), (1.0,)),
    "softsign": (lambda x: x / (1 + x.apply("abs")), ()),
    "softplus": (lambda x: x.apply("relu") + (-x.apply("abs")).apply("exp").apply("log1p"), ()),
}


def _activations(node: Node, defaults: Sequence[str], directions: int) -> list[Activation]:
    """Those of each direction in turn. The lists of alphas and betas have entries only for those that take them."""
    names = node.texts("activations", list(defaults) * directions)
    node.check(len(names) >= len(defaults) * directions, f"it needs {len(defaults) * directions} activations")
    given = [iter(node.numbers(f"activation_{name}", ())) for name in ("alpha", "beta")]

    def activation(name: str) -> Activation:
        node.check(name.lower() in _ACTIVATIONS, f"the activation '{name}' is not one that ONNX defines")
        function, usual = _ACTIVATIONS[name.lower()]
        numbers = [next(values, default) for values, default in zip(given, usual)]
        return lambda x: function(x, *numbers)

    return list(map(activation, names))


@dataclass(frozen=True)
class _Step:
    """One direction at one time step, in the type that arithmetic uses. A gate is `size` columns."""

    node: Node
    body: Subgraph
    direction: int
    size: Dim
    projected: Tensor  # the input's share of every gate, with its bias
    recurrence: Tensor
    bias: Tensor | None  # of the recurrence
    activations: Sequence[Activation]

    def gate(self, x: Tensor, first: int, count: int = 1) -> Tensor:
        return x.slice(-1, first * self.size, count * self.size)

    def recur(self, state: Tensor, first: int, count: int) -> Tensor:
        """The state's share of some gates."""
        weights = self.gate(self.recurrence.transpose([1, 0]), first, count)
        y = state.cast(weights.dtype).dot(weights)
        return y if self.bias is None else y + self.gate(self.bias, first, count)

    def clipped(self, x: Tensor) -> Tensor:
        if not self.node.has("clip"):
            return x
        return x.apply("max", -self.node.number("clip")).apply("min", self.node.number("clip"))


def _recurrent(
    node: Node,
    cell: Callable[..., list[Tensor]],
    gates: int,
    defaults: Sequence[str],
    operands: tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None],
    initial: Sequence[Tensor | None],
) -> list[Tensor]:
    """`cell` takes a `_Step` and the states, of which the first is the output, and gives the next states."""
    (x, w, r, b, lengths), tracer, batch_first = operands, node.tracer, node.flag("layout")
    way = node.choice("direction", "forward", "reverse", "bidirectional")
    backwards = [False, True] if way == "bidirectional" else [way == "reverse"]
    node.check(x.dtype.is_float, f"X must hold floats, but is {x}")
    x = node.of_rank(x, "X", 3).moveaxis(int(batch_first), 0)
    (steps, batch, _), count, size = x.dims, len(backwards), node.of_rank(r, "R", 3).dims[2]
    if node.has("hidden_size"):
        size = node.positive("hidden_size")
    w = w.assume([count, gates * size, node.of_rank(w, "W", 3).dims[2]], "the dims of W")
    r = r.assume([count, gates * size, size], "the dims of R")
    b = b and b.assume([count, 2 * gates * size], "the dims of B").widen()
    lengths = lengths and lengths.cast(DType.i64).assume([batch], "the number of lengths").unsqueeze(1)
    zeros = tracer.full([count, batch, size], 0, x.dtype)
    starts = [
        zeros if s is None else s.moveaxis(int(batch_first), 0).assume(zeros.dims, "a state's dims") for s in initial
    ]
    activations = _activations(node, defaults, count)

    def direction(at: int) -> list[Tensor]:
        projected = x.dot(take(w, 0, at).transpose([1, 0]))
        biases = [take(b, 0, at).slice(0, half * gates * size, gates * size) for half in (0, 1)] if b else []
        projected = projected + biases[0] if biases else projected
        own = activations[at * len(defaults) : (at + 1) * len(defaults)]

        def step(body: Subgraph, number: Dim, states: list[Tensor]) -> Round:
            time = steps - 1 - number if backwards[at] else number
            share, bias = take(body.capture(projected), 0, time), body.capture(biases[1]) if biases else None
            new = cell(_Step(node, body, at, size, share, body.capture(take(r, 0, at)), bias, own), *states)
            if lengths is None:
                return Round(new, new[:1])
            live = body.capture(lengths) > time
            return Round([live.where(*pair) for pair in zip(new, states)], [live.where(new[0], 0)])

        *last, outputs = loop(tracer, steps, [take(s, 0, at).widen() for s in starts], step)
        if lengths is not None:  # ONNX does not say what an empty sequence gives, and this is onnxruntime's answer
            last = [(lengths > 0).where(s, 0) for s in last]
        return [(flipped(outputs) if backwards[at] else outputs).unsqueeze(1), *(s.unsqueeze(0) for s in last)]

    y, *last = (tracer.concat(parts, -3).cast(x.dtype) for parts in zip(*map(direction, range(count))))
    return [y.moveaxis(2, 0), *(s.moveaxis(1, 0) for s in last)] if batch_first else [y, *last]


@operator("RNN")
def rnn(
    node: Node, x: Tensor, w: Tensor, r: Tensor, b: Tensor | None, lengths: Tensor | None, hidden: Tensor | None
) -> list[Tensor]:
    def cell(step: _Step, h: Tensor) -> list[Tensor]:
        return [step.activations[0](step.clipped(step.projected + step.recur(h, 0, 1)))]

    return _recurrent(node, cell, 1, ["Tanh"], (x, w, r, b, lengths), [hidden])


@operator("GRU")
def gru(
    node: Node, x: Tensor, w: Tensor, r: Tensor, b: Tensor | None, lengths: Tensor | None, hidden: Tensor | None
) -> list[Tensor]:
    resets_late = node.flag("linear_before_reset")

    def cell(step: _Step, h: Tensor) -> list[Tensor]:
        (f, g), shares = step.activations, step.recur(h, 0, 3 if resets_late else 2)
        update, reset = (f(step.clipped(step.gate(step.projected, k) + step.gate(shares, k))) for k in (0, 1))
        share = reset * step.gate(shares, 2) if resets_late else step.recur(reset * h, 2, 1)
        return [(1 - update) * g(step.clipped(step.gate(step.projected, 2) + share)) + update * h]

    return _recurrent(node, cell, 3, ["Sigmoid", "Tanh"], (x, w, r, b, lengths), [hidden])


@operator("LSTM")
def lstm(
    node: Node,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None,
    lengths: Tensor | None,
    hidden: Tensor | None,
    memory: Tensor | None,
    peepholes: Tensor | None,
) -> list[Tensor]:
    def cell(step: _Step, h: Tensor, c: Tensor) -> list[Tensor]:
        (f, g, squash), gates = step.activations, step.projected + step.recur(h, 0, 4)

        def opening(gate: int, seen: Tensor) -> Tensor:
            total = step.gate(gates, gate)
            if peepholes is not None:
                weights = step.body.capture(peepholes).assume([w.dims[0], 3 * step.size], "the dims of P")
                total = total + step.gate(take(weights, 0, step.direction), gate).widen() * seen
            return f(step.clipped(total))

        admit = opening(0, c)
        keep = 1 - admit if node.flag("input_forget") else opening(2, c)
        c = keep * c + admit * g(step.clipped(step.gate(gates, 3)))
        return [opening(1, c) * squash(c), c]

    return _recurrent(node, cell, 4, ["Sigmoid", "Tanh", "Tanh"], (x, w, r, b, lengths), [hidden, memory])
