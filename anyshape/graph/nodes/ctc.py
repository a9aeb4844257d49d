"""The loss of connectionist temporal classification, by the forward-backward algorithm on log-probabilities.

A labelling of n symbols has 2n + 1 states: a blank before each symbol, the symbol, and a last blank.
"""

from __future__ import annotations

import math
from functools import reduce

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.symbolic import Dim
from anyshape.frontend.operators.control import Round, Subgraph, loop
from anyshape.graph.nodes.operation import Context, Value, operation, sizes
from anyshape.ops.decompositions.elements import clamp, take
from anyshape.ops.decompositions.normalization import log_softmax
from anyshape.ops.sequential import Cumulative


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


@operation(2)
def ctc_loss(
    node: Context, input: Value, labels: Value, input_lengths: Value, label_lengths: Value, blank: int = 0
) -> list[Value]:
    """Each sample's cost, and its gradient by `input[time, batch, classes]`, of which it takes the softmax."""
    node.check(input.rank == 3, f"its input must be [time, batch, classes], but has dims {sizes(input)}")
    node.check(labels.rank <= 2 and labels.dtype.is_integer, "labels must be integers, [batch, longest] or end to end")
    node.check(0 <= blank < sizes(input)[2], f"the blank is {blank}, but there are {sizes(input)[2]} classes")
    tracer, (steps, batch, classes) = node.tracer, input.dims
    tracer.require(blank + 1, "<=", classes, "the classes up to the blank")
    frames, lengths = (
        node.counts(input_lengths, batch, "input_lengths"),
        node.counts(label_lengths, batch, "label_lengths"),
    )
    labels, fits = _padded_labels(node, labels.cast(DType.i64), lengths, steps)
    longest = labels.dims[1]
    is_used, is_symbol = tracer.iota(longest) < lengths.unsqueeze(1), (labels >= 0) & (labels < classes)
    is_bad = (is_used & (~is_symbol | labels.apply("eq", blank))).reduce("max", [1]).squeeze(1)
    is_valid = fits & ~is_bad & (frames >= 0) & (frames <= steps)
    labels = (is_used & is_symbol).where(labels, blank)
    frames, lengths = (is_valid.where(x, 0).unsqueeze(1) for x in (frames, lengths))

    # The betas are the alphas of the sample in reverse, so one loop finds both: the axes are [time, way, batch, state].
    # A spare state makes their number even, so that each round's result is aligned where the loop stacks it.
    time, sample, state = tracer.iota(steps, 0, 3), tracer.iota(batch, 0, 2), tracer.iota(2 * longest + 2)
    mirrored_time, mirrored_state = (frames - 1 - time).apply("max", 0), (lengths * 2 - state).apply("max", 0)
    is_reversed = tracer.iota(2, 0, 3) > 0
    states, times = (
        is_reversed.where(mirrored_state, state),
        is_reversed.where(mirrored_time.unsqueeze(1), time.unsqueeze(1)),
    )
    symbols = labels.pad([0, 0], [0, 1], blank).gather(0, sample, states / 2)
    symbols = states.apply("and", 1).apply("eq", 0).where(blank, symbols)
    log_probabilities = log_softmax(node.real(input), [2])
    emissions = log_probabilities.gather(0, times, sample, symbols)
    both = _alphas(emissions, symbols)
    alphas, betas = take(both, 1, 0), take(both, 1, 1).gather(0, mirrored_time, sample, mirrored_state)

    end, ends_on_symbol = (
        alphas.gather(0, (frames - 1).apply("max", 0), sample, (lengths * 2 - k).apply("max", 0)) for k in (0, 1)
    )
    likelihood = _log_add(end, (lengths > 0).where(ends_on_symbol, -math.inf))
    likelihood = (frames > 0).where(likelihood, (lengths > 0).where(-math.inf, tracer.constant(0, end.dtype)))
    costs = is_valid.unsqueeze(1).where(0 - likelihood, math.inf)

    emitted = take(emissions, 1, 0)  # which both the alphas and the betas count
    is_reached = (state <= lengths * 2) & ~emitted.apply("eq", -math.inf)
    # Normalising each time by its own sum, and not by the likelihood, cancels the rounding that the loop gathered.
    occupancy = is_reached.where(alphas + betas - emitted, -math.inf).softmax([2])
    gradients = log_probabilities.apply("exp") - _by_class(occupancy, labels, classes, blank)
    form = (
        stated
        if math.prod(stated := node.stated[0]) == max(stated, default=0) == sizes(input)[1]
        else sizes(input)[1:2]
    )
    gradients = ((time < frames) & ~costs.apply("eq", math.inf)).where(gradients, 0)
    return [costs.reshape([1 if dim == 1 else batch for dim in form]), gradients]
