"""Recurrent networks and the CTC loss, in NumPy."""

import functools
import itertools
from dataclasses import dataclass

import numpy as np
from graph.cases import sigmoid, softmax
from graph.checking import Case


def advance(mode, a, b, h, c=None):
    """The next states, from the input's share of the gates and the state's."""
    if mode == "lstm":
        i, f, g, o = (a + b).reshape(len(h), 4, -1).swapaxes(0, 1)
        c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
        return [sigmoid(o) * np.tanh(c), c]
    if mode == "gru":
        a, b = (x.reshape(len(h), 3, -1).swapaxes(0, 1) for x in (a, b))
        r, z = sigmoid(a[:2] + b[:2])
        return [(1 - z) * np.tanh(a[2] + r * b[2]) + z * h]
    return [np.tanh(a + b) if mode == "tanh" else (a + b).clip(0)]


@dataclass(frozen=True)
class Network:
    """Its inputs are x, the first states, the weights, and then any lengths."""

    mode: str
    layers: int = 1
    directions: int = 1
    has_bias: bool = True
    has_lengths: bool = False
    has_reserve: bool = False

    @property
    def states(self):
        return 2 if self.mode == "lstm" else 1

    def dims(self, steps, features, size, lengths):
        rows, sweeps = {"lstm": 4, "gru": 3}.get(self.mode, 1) * size, self.layers * self.directions
        dims = [(steps, len(lengths), features), *[(sweeps, len(lengths), size)] * self.states]
        for at in range(sweeps):
            columns = features if at < self.directions else self.directions * size
            dims += [(rows, columns), (rows, size), *[(rows,)] * 2 * self.has_bias]
        return dims + [np.int32(lengths)] * self.has_lengths

    def split(self, inputs):
        weights = inputs[1 + self.states : len(inputs) - self.has_lengths]
        return inputs[0], inputs[1 : 1 + self.states], weights, inputs[-1] if self.has_lengths else None

    def build(self, g, dy, *tensors):
        ends, (x, starts, weights, lengths) = tensors[: self.states], self.split(tensors[self.states :])
        options = dict(zip(["hx", "cx"], starts)) | {"seq_len": lengths, "bidirectional": self.directions == 2}
        *results, reserve = g.rnn(x, weights, self.mode, generate_reserve=self.has_reserve, **options)
        options |= dict(zip(["dhy", "dcy"], ends))
        return list(filter(None, results + g.rnn_backward(dy, x, weights, self.mode, reserve=reserve, **options)))

    def numpy(self, *inputs):
        (x, starts, weights, lengths), lasts, each = self.split(inputs), [], 2 + 2 * self.has_bias
        for layer in range(self.layers):
            ys = np.zeros((self.directions, *x.shape[:2], starts[0].shape[2]))
            for way, y in enumerate(ys):
                at = layer * self.directions + way
                (w, r, *biases), states = weights[each * at : each * (at + 1)], [s[at] for s in starts]
                wb, rb = biases or (0, 0)
                for t in range(len(x))[:: -1 if way else 1]:
                    live = True if lengths is None else t < lengths[:, None]
                    new = advance(self.mode, x[t] @ w.T + wb, states[0] @ r.T + rb, *states)
                    states, y[t] = np.where(live, new, states), np.where(live, new[0], 0)
                lasts.append(states)
            x = np.concatenate(ys, 2)
        return x, *np.stack(lasts, 1)

    def case(self):
        return Case(self.dims(4, 3, 2, [2, 4, 1]), self.dims(3, 2, 1, [3, 2]), self.build, self.numpy)


NETWORKS = {
    "relu": Network("relu", directions=2, has_bias=False, has_reserve=True),
    "tanh": Network("tanh", layers=2),
    "gru": Network("gru", directions=2, has_lengths=True),
    "lstm": Network("lstm", layers=2, directions=2, has_lengths=True, has_reserve=True),
}
CASES = {f"rnn_{name}": network.case() for name, network in NETWORKS.items()}


@functools.cache
def alignments(steps, classes, label, blank):
    """Every path that collapses to the label."""
    paths = itertools.product(range(classes), repeat=steps)
    return [path for path in paths if tuple(c for c, _ in itertools.groupby(path) if c != blank) == label]


def ctc_costs(x, labels, frames, lengths, blank):
    rows = np.split(labels, np.cumsum(lengths)) if labels.ndim == 1 else labels
    costs = []
    for p, row, steps, length in zip(softmax(x, 2).swapaxes(0, 1), rows, frames, lengths):
        paths = alignments(steps, x.shape[2], tuple(row[:length]), blank)
        costs.append(-np.log(p[np.arange(steps), np.intp(paths).reshape(len(paths), steps)].prod(1).sum()))
    return np.array(costs)[:, None]


def ctc(blank, given, smaller):
    def build(g, dy, *operands):
        costs, gradients = g.ctc_loss(*operands, blank)
        return [costs.set_dim(dy.get_dim()), g.mul(gradients, dy)]

    both = ([dims, *map(np.int32, integers)] for dims, *integers in (given, smaller))
    return Case(*both, build, lambda *operands: ctc_costs(*operands, blank))


BLANKS = {"padded": 0, "end_to_end": 2}
CASES["ctc_padded"] = ctc(
    BLANKS["padded"],
    [(6, 4, 4), [[1, 1, 3], [2, 3, 2], [3, 0, 0], [0, 0, 0]], [6, 3, 4, 2], [3, 3, 1, 0]],
    [(3, 2, 3), [[2, 2], [1, 0]], [3, 1], [2, 1]],
)
CASES["ctc_end_to_end"] = ctc(
    BLANKS["end_to_end"],
    [(5, 3, 4), [0, 3, 0, 1, 1, 3], [5, 4, 2], [3, 2, 1]],
    [(4, 2, 3), [1, 0], [2, 4], [0, 2]],
)
