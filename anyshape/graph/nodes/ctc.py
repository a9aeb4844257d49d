"""The loss of connectionist temporal classification, by the forward-backward algorithm on log-probabilities.

A labelling of n symbols has 2n + 1 states: a blank before each symbol, the symbol, and a last blank.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import reduce

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.symbolic import Dim
from anyshape.graph.nodes.operation import Context, Value, operation, sizes
from anyshape.ops.decompositions.elements import clamp, take
from anyshape.ops.decompositions.normalization import log_softmax
from anyshape.ops.sequential import Cumulative
from anyshape.ops.subgraphs import Round, Subgraph, loop


def _log_add(*terms: Value) -> Value:
    peak = reduce(lambda a, b: a.apply("max", b), terms)
    peak = peak.apply("eq", -math.inf).where(0, peak)
    return reduce(Value.__add__, ((x - peak).apply("exp") for x in terms)).apply("log") + peak


def _shifted(x: Value, by: int, fill: float) -> Value:
    """For each state, the value of the one so many before it."""
    zeros = [0] * (x.rank - 1)
    return x.pad([*zeros, by], [*zeros, 0], fill).slice(-1, 0, x.dims[-1])


def _alphas(emissions: Value, symbols: Value) -> Value:
    """The log-probability of all the paths that are in each state at each time. The axes are `[time, ..., state]`."""
    tracer, state = emissions.tracer, emissions.tracer.iota(emissions.dims[-1])
    may_skip = ~symbols.apply("eq", _shifted(symbols, 2, -1))  # no blank may: the state two before it is one too

    def step(body: Subgraph, time: Dim, states: list[Value]) -> Round:
        (alpha,) = states
        skips = body.capture(may_skip).where(_shifted(alpha, 2, -math.inf), -math.inf)
        alpha = _log_add(alpha, _shifted(alpha, 1, -math.inf), skips) + take(body.capture(emissions), 0, time)
        return Round([alpha], [alpha])

    start = state.apply("eq", 0).where(tracer.constant(0, emissions.dtype), -math.inf).broadcast(symbols.dims)
    return loop(tracer, emissions.dims[0], [start], step)[1]


def _padded_labels(node: Context, labels: Value, lengths: Value, steps: Dim) -> tuple[Value, Value]:
    """The labels as `[batch, longest]`, and whether each sample's length lies within what was given."""
    batch, longest = lengths.dims[0], sym.minimum(labels.dims[-1], steps)  # a longer label has no alignment
    fits = (lengths >= 0) & (lengths <= longest)
    if labels.rank == 2:
        return node.like(labels, (batch, labels.dims[1]), "labels").slice(1, 0, longest), fits
    total = labels.dims[0]
    ends = node.tracer(Cumulative("add"), (lengths < 0).where(total + 1, lengths.apply("min", total + 1)))
    places = (ends - lengths).unsqueeze(1) + node.tracer.iota(longest)
    return labels.gather(0, clamp(places, 0, total - 1)), fits & (ends <= total)


def _by_class(occupancy: Value, labels: Value, classes: Dim, blank: int) -> Value:
    """The sums of `occupancy[time, batch, state]` over the states of each class, with no scatter."""
    tracer, (steps, batch, _), longest = labels.tracer, occupancy.dims, labels.dims[1]
    pairs, wanted = occupancy.reshape([steps, batch, longest + 1, 2]), tracer.iota(classes)
    blanks, own = take(pairs, 3, 0).reduce("add", [2]), take(pairs, 3, 1).slice(2, 0, longest)
    repeats = labels.unsqueeze(2).apply("eq", labels.unsqueeze(1)).cast(own.dtype)
    merged = own.moveaxis(0, 1).dot(repeats).moveaxis(1, 0)  # each place of a symbol has the sum over all its places
    place = labels.unsqueeze(1).apply("eq", wanted.unsqueeze(1)).where(tracer.iota(longest), -1).reduce("max", [2])
    found = merged.gather(1, tracer.iota(batch, 0, 2), place.squeeze(2).apply("max", 0))
    return wanted.apply("eq", blank).where(blanks, (place.squeeze(2) >= 0).where(found, 0))


@dataclass(frozen=True)
class _Batch:
    """`labels[batch, longest]`, and `[batch, 1]` of the rest. A sample that is not valid is made empty."""

    labels: Value
    lengths: Value
    frames: Value
    is_valid: Value

    @staticmethod
    def of(node: Context, input: Value, labels: Value, frames: Value, lengths: Value, blank: int) -> _Batch:
        steps, _, classes = input.dims
        labels, fits = _padded_labels(node, labels.cast(DType.i64), lengths, steps)
        is_valid, frames, lengths = (
            x.unsqueeze(1) for x in (fits & (frames >= 0) & (frames <= steps), frames, lengths)
        )
        is_used = node.tracer.iota(labels.dims[1]) < lengths
        is_symbol = (labels >= 0) & (labels < classes) & ~labels.apply("eq", blank)
        is_valid = is_valid & (is_symbol | ~is_used).reduce("min", [1])
        labels = (is_used & is_symbol).where(labels, blank)
        return _Batch(labels, is_valid.where(lengths, 0), is_valid.where(frames, 0), is_valid)

    @property
    def samples(self) -> Value:
        return self.labels.tracer.iota(self.labels.dims[0], 0, 2)

    def forward_backward(self, log_probabilities: Value, blank: int) -> tuple[Value, Value]:
        """The alphas, and the probability of being in each state at each time. Both are `[time, batch, state]`.

        The betas are the alphas of the sample in reverse, so one loop finds both, along an axis of two after the time.
        """
        tracer, samples = self.labels.tracer, self.samples
        # A spare state makes their number even, so that each round's result is aligned where the loop stacks it.
        time, state = tracer.iota(log_probabilities.dims[0], 0, 3), tracer.iota(2 * self.labels.dims[1] + 2)
        mirrored_time = (self.frames - 1 - time).apply("max", 0)
        mirrored_state = (self.lengths * 2 - state).apply("max", 0)
        is_reversed = tracer.iota(2, 0, 3) > 0
        times = is_reversed.where(mirrored_time.unsqueeze(1), time.unsqueeze(1))
        states = is_reversed.where(mirrored_state, state)
        symbols = self.labels.pad([0, 0], [0, 1], blank).gather(0, samples, states / 2)
        symbols = states.apply("and", 1).apply("eq", 0).where(blank, symbols)
        emissions = log_probabilities.gather(0, times, samples, symbols)
        both = _alphas(emissions, symbols)
        alphas, betas = take(both, 1, 0), take(both, 1, 1).gather(0, mirrored_time, samples, mirrored_state)
        emitted = take(emissions, 1, 0)  # which both the alphas and the betas count
        is_reached = (state <= self.lengths * 2) & ~emitted.apply("eq", -math.inf)
        # Normalising each time by its own sum, and not by the likelihood, cancels the rounding that the loop gathered.
        return alphas, is_reached.where(alphas + betas - emitted, -math.inf).softmax([2])

    def costs(self, alphas: Value) -> Value:
        """A path ends on the last symbol or on the blank after it. With no frames, only an empty label has a path."""
        last, has_symbols = (self.frames - 1).apply("max", 0), self.lengths > 0
        on_blank, on_symbol = (
            alphas.gather(0, last, self.samples, (self.lengths * 2 - k).apply("max", 0)) for k in (0, 1)
        )
        costs = (self.frames > 0).where(0 - _log_add(on_blank, has_symbols.where(on_symbol, -math.inf)), 0)
        return (self.is_valid & ((self.frames > 0) | ~has_symbols)).where(costs, math.inf)


@operation(2)
def ctc_loss(
    node: Context, input: Value, labels: Value, input_lengths: Value, label_lengths: Value, blank: int = 0
) -> list[Value]:
    """Each sample's cost, and its gradient by `input[time, batch, classes]`, of which it takes the softmax."""
    node.check(input.rank == 3, f"its input must be [time, batch, classes], but has dims {sizes(input)}")
    node.check(labels.rank <= 2 and labels.dtype.is_integer, "labels must be integers, [batch, longest] or end to end")
    node.check(0 <= blank < sizes(input)[2], f"the blank is {blank}, but there are {sizes(input)[2]} classes")
    steps, count, classes = input.dims
    node.tracer.require(blank + 1, "<=", classes, "the classes up to the blank")
    frames = node.counts(input_lengths, count, "input_lengths")
    batch = _Batch.of(node, input, labels, frames, node.counts(label_lengths, count, "label_lengths"), blank)
    log_probabilities = log_softmax(node.real(input), [2])
    alphas, occupancy = batch.forward_backward(log_probabilities, blank)
    costs = batch.costs(alphas)
    gradients = log_probabilities.apply("exp") - _by_class(occupancy, batch.labels, classes, blank)
    counts = (node.tracer.iota(steps, 0, 3) < batch.frames) & ~costs.apply("eq", math.inf)
    stated = node.stated[0]
    is_padded = stated and math.prod(stated) == max(stated) == sizes(input)[1]  # with axes of 1
    return [
        costs.reshape([1 if dim == 1 else count for dim in stated] if is_padded else [count]),
        counts.where(gradients, 0),
    ]
