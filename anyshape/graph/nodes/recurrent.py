"""Recurrent networks over `[time, batch, features]`. The gates and the order of the weights are cuDNN's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import methodcaller

from anyshape.compiler.symbolic import Dim
from anyshape.graph.enums import RNNMode
from anyshape.graph.nodes.operation import Arguments, Context, Value, operation, sizes
from anyshape.ops.decompositions.elements import reverse, take
from anyshape.ops.decompositions.recurrent import Cell, Elman, Gru, Lstm, Sweep, Weights
from anyshape.ops.subgraphs import Round, Subgraph, loop


@dataclass(frozen=True)
class _Gradients:
    """One time step's gradients."""

    projected: Value  # of the input's share of the gates
    recurred: Value  # of the state's share
    states: list[Value | None]  # of the states before, by the paths that do not go through the recurrence's product


@dataclass(frozen=True)
class _Mode:
    """`derivative` takes the states before a step, what the cell gave at it, and the gradients of the states after."""

    cell: Cell
    gives: int  # how many tensors the cell does
    derivative: Callable[[list[Value], list[Value], list[Value]], _Gradients]


def _relu_backward(before: list[Value], given: list[Value], d: list[Value]) -> _Gradients:
    total = (given[0] <= 0).where(0, d[0])
    return _Gradients(total, total, [None])


def _tanh_backward(before: list[Value], given: list[Value], d: list[Value]) -> _Gradients:
    total = d[0] * (1 - given[0] * given[0])
    return _Gradients(total, total, [None])


def _gru_backward(before: list[Value], given: list[Value], d: list[Value]) -> _Gradients:
    (h,), (_, r, z, n, share), (dh,) = before, given, d
    dn = dh * (1 - z) * (1 - n * n)
    dr, dz = dn * share * (1 - r), dh * (h - n) * z * (1 - z)  # the share is already scaled by r
    return _Gradients(h.tracer.concat([dr, dz, dn], -1), h.tracer.concat([dr, dz, dn * r], -1), [dh * z])


def _lstm_backward(before: list[Value], given: list[Value], d: list[Value]) -> _Gradients:
    (_, c, i, f, g, o), (dh, dc) = given, d
    squashed = c.apply("tanh")
    dc = dc + dh * o * (1 - squashed * squashed)
    kept, admitted, emitted = dc * f, dc * i, dh * o * squashed
    gates = [admitted * g * (1 - i), kept * before[1] * (1 - f), admitted * (1 - g * g), emitted * (1 - o)]
    total = c.tracer.concat(gates, -1)
    return _Gradients(total, total, [None, kept])


_RELU, _TANH, _SIGMOID = (methodcaller("apply", name) for name in ("relu", "tanh", "sigmoid"))
_MODES = {
    RNNMode.RELU: _Mode(Elman("h", [_RELU]), 1, _relu_backward),
    RNNMode.TANH: _Mode(Elman("h", [_TANH]), 1, _tanh_backward),
    RNNMode.GRU: _Mode(Gru("rzn", [_SIGMOID, _TANH]), 5, _gru_backward),
    RNNMode.LSTM: _Mode(Lstm("ifgo", [_SIGMOID, _TANH, _TANH]), 6, _lstm_backward),
}


class _Network:
    """The checked operands. Sweeps are numbered as the states' first axis has them: by layer, and then by direction."""

    def __init__(
        self, node: Context, x: Value, weights: Sequence[Value], mode: RNNMode, lengths: Value | None, both: bool
    ) -> None:
        node.check(x.rank == 3, f"its input must be [time, batch, features], but has dims {sizes(x)}")
        self.node, self.mode, self.directions = node, _MODES[mode], 1 + both
        self.steps, self.batch, _ = x.dims
        self.lengths = lengths and self._lengths(lengths)
        node.check(len(weights) >= 2 and weights[1].rank == 2, "its weights must start with two matrices")
        self.size, each = weights[1].dims[1], 4 if len(weights) > 2 and weights[2].rank == 1 else 2
        whole = len(weights) % (each * self.directions) == 0
        node.check(whole, f"each layer needs {each * self.directions} weights, but there are {len(weights)}")
        self.real = node.real(x).dtype
        x, *matrices = node.factors(x, *(w for at, w in enumerate(weights) if at % each < 2))
        self.x, self.weights, rows = self.unpadded(x), list[Weights](), len(self.mode.cell.order) * self.size
        for at, first in enumerate(range(0, len(weights), each)):
            columns = x.dims[2] if at < self.directions else self.directions * self.size
            given = [*matrices[2 * at : 2 * at + 2], *map(node.real, weights[first + 2 : first + each])]
            wanted = [(rows, columns), (rows, self.size), (rows,), (rows,)]
            checked = (node.like(w, dims, f"weights[{first + k}]") for k, (w, dims) in enumerate(zip(given, wanted)))
            self.weights.append(Weights(*checked))
        self.layers = [range(at, at + self.directions) for at in range(0, len(self.weights), self.directions)]

    def _lengths(self, given: Value) -> Value:
        tracer, lengths = self.node.tracer, self.node.counts(given, self.batch, "seq_len")
        least, most = tracer.read(tracer.concat([lengths.reduce(x, [0]) for x in ("min", "max")], 0), "seq_len")
        tracer.require(0, "<=", least, "the shortest seq_len")
        tracer.require(most, "<=", self.steps, "the longest seq_len, which must be within the input")
        return lengths.unsqueeze(1)

    def unpadded(self, x: Value) -> Value:
        """Padding may hold anything, and a gradient of zero would not hide a NaN."""
        return (self.node.tracer.iota(self.steps, 0, 3) < self.lengths).where(x, 0) if self.lengths else x

    def states(self, **given: Value | None) -> list[list[Value]]:
        """For each sweep, its part of the hidden state and of an LSTM's cell state. One that is not given is zero."""
        pairs, dims = list(given.items()), (len(self.weights), self.batch, self.size)
        if not isinstance(self.mode.cell, Lstm):
            name, cell_state = pairs.pop()
            self.node.check(cell_state is None, f"only an LSTM takes {name}")
        zeros = self.node.tracer.full(dims, 0, self.real)
        whole = [self.node.real(self.node.like(x, dims, name)) if x else zeros for name, x in pairs]
        return [[take(x, 0, at) for x in whole] for at in range(len(self.weights))]

    def stacked(self, states: Sequence[Sequence[Value]]) -> list[Value | None]:
        """The inverse of `states`."""
        whole = [self.node.tracer.concat([x.unsqueeze(0) for x in parts], 0) for parts in zip(*states)]
        return [*whole, None][:2]

    def below(self, layer: range, histories: Sequence[Sequence[Value]]) -> Value:
        """The input of a layer."""
        if layer.start == 0:
            return self.x
        return self.output(range(layer.start - self.directions, layer.start), histories).cast(self.x.dtype)

    def output(self, layer: range, histories: Sequence[Sequence[Value]]) -> Value:
        return self.node.tracer.concat([histories[at][0] for at in layer], 2)

    def sweep(self, at: int, x: Value) -> Sweep:
        weights, backwards = self.weights[at], at % self.directions == 1
        return Sweep(self.mode.cell, weights, weights.project(x), self.lengths, backwards)

    def forward(self, starts: list[list[Value]], kept: int) -> tuple[list[list[Value]], list[list[Value]]]:
        """For each sweep, its last states, and the histories of the first `kept` tensors that its cell gives."""
        lasts, histories = list[list[Value]](), list[list[Value]]()
        for layer in self.layers:
            x = self.below(layer, histories)
            for at in layer:
                last, history = _forward(self.sweep(at, x), starts[at], kept)
                lasts.append(last)
                histories.append(history)
        return lasts, histories


def _forward(sweep: Sweep, starts: list[Value], kept: int) -> tuple[list[Value], list[Value]]:
    def step(body: Subgraph, number: Dim, states: list[Value]) -> Round:
        states, given = sweep.round(body.capture, number, states)
        return Round(states, given[:kept])

    results = loop(starts[0].tracer, sweep.steps, starts, step)
    return results[: len(starts)], list(map(sweep.in_time_order, results[len(starts) :]))


def _before(sweep: Sweep, start: Value, history: Value) -> Value:
    """The state that each time step started from."""
    steps, time = sweep.steps, start.tracer.iota(sweep.steps, 0, 3)
    if not sweep.backwards:
        return time.apply("eq", 0).where(start, history.pad([1, 0, 0], [0, 0, 0]).slice(0, 0, steps))
    is_first = (time + 1).apply("eq", sweep.lengths or steps)
    return is_first.where(start, history.pad([0, 0, 0], [1, 0, 0]).slice(0, 1, steps))


def _backward(
    sweep: Sweep, mode: _Mode, before: list[Value], history: list[Value], dy: Value, ends: list[Value]
) -> _Gradients:
    """The gradients of every time step's gates, and of the first states."""

    def step(body: Subgraph, number: Dim, carried: list[Value]) -> Round:
        time = number if sweep.backwards else sweep.steps - 1 - number
        old, given, (own,) = ([take(body.capture(x), 0, time) for x in xs] for xs in (before, history, [dy]))
        found, matrix = (
            mode.derivative(old, given, [carried[0] + own, *carried[1:]]),
            body.capture(sweep.weights.recurrence),
        )
        layers = [found.projected] if found.recurred is found.projected else [found.projected, found.recurred]
        live = sweep.lengths and body.capture(sweep.lengths) > time
        layers = [live.where(x, 0) if live else x for x in layers]
        through = layers[-1].cast(matrix.dtype).dot(matrix)
        states = [through + found.states[0] if found.states[0] else through, *filter(None, found.states[1:])]
        return Round([live.where(new, old) if live else new for new, old in zip(states, carried)], layers)

    results = loop(dy.tracer, sweep.steps, ends, step)
    gates = [x if sweep.backwards else reverse(x, 0) for x in results[len(ends) :]]
    return _Gradients(gates[0], gates[-1], [*results[: len(ends)]])


def _rows(x: Value) -> Value:
    return x.reshape([x.dims[0] * x.dims[1], x.dims[2]])


def _weight_gradients(weights: Weights, found: _Gradients, x: Value, before: Value) -> list[Value]:
    gates = [_rows(found.projected), _rows(found.recurred)]
    matrices = [d.cast(x.dtype).transpose([1, 0]).dot(_rows(seen).cast(x.dtype)) for d, seen in zip(gates, (x, before))]
    return matrices + [d.reduce("add", [0]).squeeze(0) for d in gates if weights.input_bias]


def _is_lstm(arguments: Arguments) -> bool:
    return arguments["mode"] is RNNMode.LSTM


@operation(lambda arguments: [True, True, _is_lstm(arguments), arguments["generate_reserve"]])
def rnn(
    node: Context,
    input: Value,
    weights: Sequence[Value],
    mode: RNNMode,
    hx: Value | None = None,
    cx: Value | None = None,
    *,
    seq_len: Value | None = None,
    bidirectional: bool = False,
    generate_reserve: bool = False,
) -> list[Value | None]:
    """The output, the last hidden and cell states, and with `generate_reserve` the states and gates of every step."""
    network = _Network(node, input, weights, mode, seq_len, bidirectional)
    starts = network.states(hx=hx, cx=cx)
    lasts, histories = network.forward(starts, network.mode.gives if generate_reserve else 1)
    reserve = node.tracer.concat([x.unsqueeze(0) for history in histories for x in history], 0)
    return [network.output(network.layers[-1], histories), *network.stacked(lasts), reserve]


@operation(lambda arguments: [True, True, _is_lstm(arguments)] + [True] * len(arguments["weights"]))
def rnn_backward(
    node: Context,
    grad: Value,
    input: Value,
    weights: Sequence[Value],
    mode: RNNMode,
    hx: Value | None = None,
    cx: Value | None = None,
    dhy: Value | None = None,
    dcy: Value | None = None,
    *,
    seq_len: Value | None = None,
    bidirectional: bool = False,
    reserve: Value | None = None,
) -> list[Value | None]:
    """The gradients of the input, hx, cx and each weight. Without a `reserve`, it runs the forward pass again."""
    network = _Network(node, input, weights, mode, seq_len, bidirectional)
    starts, ends = network.states(hx=hx, cx=cx), network.states(dhy=dhy, dcy=dcy)
    count, (steps, batch, size) = network.mode.gives, (network.steps, network.batch, network.size)
    if reserve:
        kept = node.real(node.like(reserve, (len(starts) * count, steps, batch, size), "reserve"))
        histories = [[take(kept, 0, at * count + k) for k in range(count)] for at in range(len(starts))]
    else:
        _, histories = network.forward(starts, count)
    dy = node.real(node.like(grad, (steps, batch, network.directions * size), "grad"))
    d_starts, d_weights = list[list[Value]](), list[Value]()
    for layer in reversed(network.layers):
        x, terms = network.below(layer, histories), []
        for at in reversed(layer):
            sweep, own = network.sweep(at, x), dy.slice(2, layer.index(at) * size, size)
            before = [network.unpadded(_before(sweep, *pair)) for pair in zip(starts[at], histories[at])]
            found = _backward(sweep, network.mode, before, histories[at], own, ends[at])
            terms.append(found.projected.cast(x.dtype).dot(sweep.weights.input))
            d_starts.insert(0, list(filter(None, found.states)))
            d_weights[:0] = _weight_gradients(sweep.weights, found, x, before[0])
        dy = reduce(Value.__add__, terms)
    return [dy, *network.stacked(d_starts), *d_weights]
