"""RNN, GRU and LSTM."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from anyshape.compiler.dtype import DType
from anyshape.compiler.symbolic import Dim
from anyshape.frontend.node import Node
from anyshape.frontend.registry import operator
from anyshape.ops.decompositions.elements import take
from anyshape.ops.decompositions.recurrent import Activation, Cell, Elman, Gru, Lstm, Sweep, Weights
from anyshape.ops.folding import decompressed
from anyshape.ops.subgraphs import Round, Subgraph, loop
from anyshape.ops.tracing import Tensor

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


def _recurrent(
    node: Node,
    kind: Callable[..., Cell],
    order: str,
    defaults: Sequence[str],
    operands: tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None],
    initial: Sequence[Tensor | None],
    peepholes: Tensor | None = None,
) -> list[Tensor]:
    """`order` has a letter for each gate of the `kind` of cell, and `defaults` are its activations."""
    (x, w, r, b, lengths), tracer, batch_first = operands, node.tracer, node.flag("layout")
    way = node.choice("direction", "forward", "reverse", "bidirectional")
    backwards = [False, True] if way == "bidirectional" else [way == "reverse"]
    node.check(x.dtype.is_float, f"X must hold floats, but is {x}")
    x = node.of_rank(x, "X", 3).moveaxis(int(batch_first), 0)
    (steps, batch, _), count, size = x.dims, len(backwards), node.of_rank(r, "R", 3).dims[2]
    if node.has("hidden_size"):
        size = node.positive("hidden_size")
    width = len(order) * size
    w = w.assume([count, width, node.of_rank(w, "W", 3).dims[2]], "the dims of W")
    r = Tensor(tracer, decompressed(r.ins, tracer.build))  # it stays in the caches, where decoding is only a cost
    r = r.assume([count, width, size], "the dims of R")
    b = b and b.assume([count, 2 * width], "the dims of B").widen()
    peepholes = peepholes and peepholes.assume([count, 3 * size], "the dims of P").widen()
    lengths = lengths and lengths.cast(DType.i64).assume([batch], "the number of lengths").unsqueeze(1)
    zeros = tracer.full([count, batch, size], 0, x.dtype)
    starts = [
        zeros if s is None else s.moveaxis(int(batch_first), 0).assume(zeros.dims, "a state's dims") for s in initial
    ]
    activations, clip = _activations(node, defaults, count), node.number("clip") if node.has("clip") else None

    def direction(at: int) -> list[Tensor]:
        biases = [b and take(b, 0, at).slice(0, half * width, width) for half in (0, 1)]
        weights = Weights(take(w, 0, at), take(r, 0, at), biases[0], biases[1], peepholes and take(peepholes, 0, at))
        cell = kind(order, activations[at * len(defaults) : (at + 1) * len(defaults)], clip)
        sweep = Sweep(cell, weights, weights.project(x), lengths, backwards[at])

        def step(body: Subgraph, number: Dim, states: list[Tensor]) -> Round:
            states, outputs = sweep.round(body.capture, number, states)
            return Round(states, outputs[:1])

        *last, outputs = loop(tracer, steps, [take(s, 0, at).widen() for s in starts], step)
        if lengths is not None:  # ONNX does not say what an empty sequence gives, and this is onnxruntime's answer
            last = [(lengths > 0).where(s, 0) for s in last]
        return [sweep.in_time_order(outputs).unsqueeze(1), *(s.unsqueeze(0) for s in last)]

    y, *last = (tracer.concat(parts, -3).cast(x.dtype) for parts in zip(*map(direction, range(count))))
    return [y.moveaxis(2, 0), *(s.moveaxis(1, 0) for s in last)] if batch_first else [y, *last]


@operator("RNN")
def rnn(
    node: Node, x: Tensor, w: Tensor, r: Tensor, b: Tensor | None, lengths: Tensor | None, hidden: Tensor | None
) -> list[Tensor]:
    return _recurrent(node, Elman, "h", ["Tanh"], (x, w, r, b, lengths), [hidden])


@operator("GRU")
def gru(
    node: Node, x: Tensor, w: Tensor, r: Tensor, b: Tensor | None, lengths: Tensor | None, hidden: Tensor | None
) -> list[Tensor]:
    kind = partial(Gru, resets_late=node.flag("linear_before_reset"))
    return _recurrent(node, kind, "zrn", ["Sigmoid", "Tanh"], (x, w, r, b, lengths), [hidden])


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
    kind, defaults = partial(Lstm, coupled=node.flag("input_forget")), ["Sigmoid", "Tanh", "Tanh"]
    return _recurrent(node, kind, "iofg", defaults, (x, w, r, b, lengths), [hidden, memory], peepholes)
