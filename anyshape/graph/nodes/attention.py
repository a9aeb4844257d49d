"""Scaled dot-product attention over `[batch, heads, sequence, width]`, spelled so that fuse_attention finds it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import reduce

from anyshape.compiler.dtype import DType
from anyshape.compiler.symbolic import Dim
from anyshape.frontend.operators.attention import key_distances, repeat_heads
from anyshape.graph.enums import DiagonalAlignment
from anyshape.graph.nodes.dropouts import kept, thinned
from anyshape.graph.nodes.operation import Arguments, Context, Value, declared, operation, sizes, summed_to
from anyshape.graph.tensor import Tensor
from anyshape.ops.tracing import Operand


class Ragged(Value):
    """A ragged input, padded with zeros, and the length of each of its sequences."""

    __slots__ = ("lengths",)

    def __init__(self, x: Value, lengths: Value) -> None:
        super().__init__(x.tracer, x.ins)
        self.lengths = lengths


@dataclass(frozen=True)
class _Band:
    """The keys that a query sees: fewer than `left` behind its diagonal, and up to `right` ahead of it."""

    left: int | None
    right: int | None
    from_end: bool

    @staticmethod
    def of(
        node: Context,
        causal: bool,
        causal_from_end: bool,
        window: int | None,
        alignment: DiagonalAlignment,
        left: int | None,
        right: int | None,
    ) -> _Band:
        node.check(not (causal and causal_from_end), "it takes one causal mask at most")
        node.check(not ((causal or causal_from_end) and right), "a causal mask contradicts the right bound")
        node.check(None in (window, left) or window == left, "sliding_window_length contradicts the left bound")
        left, right = window if left is None else left, 0 if causal or causal_from_end else right
        node.check(left is None or left > 0, f"the left bound must be positive, but is {left}")
        node.check(right is None or right >= 0, f"the right bound may not be negative, but is {right}")
        return _Band(left, right, causal_from_end or alignment is DiagonalAlignment.BOTTOM_RIGHT)


class _Problem:
    """The operands, with a key head and a value head for each query head, and the masked scores."""

    def __init__(
        self,
        node: Context,
        operands: tuple[Value, Value, Value],
        scale: Value | float | None,
        bias: Value | None,
        padded: bool,
        lengths: tuple[Value | None, Value | None],
        band: _Band,
    ) -> None:
        q, k, v = operands
        node.check(q.rank == k.rank == v.rank == 4, "q, k and v must be [batch, heads, sequence, width]")
        node.check(node.compute.is_float, "its compute type must be a float")
        node.check(padded == any(lengths), "use_padding_mask goes together with seq_len_q or seq_len_kv")
        self.node, self.batch = node, q.dims[0]
        self.queries, self.keys = (
            self._lengths(lengths[0], "seq_len_q", q),
            self._lengths(lengths[1], "seq_len_kv", k, v),
        )
        q = q.assume((*q.dims[:3], sizes(q)[3]), "the width of a head")  # the fused kernels keep a row in registers
        k = node.like(k, (self.batch, k.dims[1], k.dims[2], q.dims[3]), "k")
        v = node.like(v, (self.batch, v.dims[1], k.dims[2], sizes(v)[3]), "v")
        self.key_heads, self.value_heads = k.dims[1], v.dims[1]
        q, k, v = node.factors(*(x if x.dtype.is_float else node.real(x) for x in (q, k, v)))
        self.q, self.k, self.v = q, self._repeated(k, q), self._repeated(v, q)
        self.scale = node.scalar(1.0 if scale is None else scale, "attn_scale")
        scores = q.dot(self.k.transpose([0, 1, 3, 2])) * self.scale
        self.bias = bias and node.fitted(bias, scores.dims, "bias")
        scores = scores + node.real(self.bias) if self.bias else scores
        masks = self._masks(band)
        for mask in masks:  # one by one, since together they might broadcast to a far larger tensor
            scores = mask.where(scores, -math.inf)
        self.scores = scores
        self.has_empty_rows = bool(bias or self.queries or self.keys or band.left or (masks and band.from_end))

    def _lengths(self, given: Value | None, what: str, *operands: Value) -> Value | None:
        found = [x.lengths for x in operands if isinstance(x, Ragged)] + ([given] if given else [])
        flat = [self.node.like(x.reshape([x.elements]), (self.batch,), what).cast(DType.i64) for x in found]
        return reduce(lambda a, b: a.apply("min", b), flat).reshape([self.batch, 1, 1, 1]) if flat else None

    def _repeated(self, x: Value, q: Value) -> Value:
        repeats, rest = divmod(sizes(q)[1], sizes(x)[1])
        self.node.check(not rest, f"{sizes(q)[1]} query heads cannot share {sizes(x)[1]} key or value heads")
        if x.dims[1] == 1:
            return x.broadcast((*q.dims[:2], *x.dims[2:]))
        return repeat_heads(x, x.dims[1] * repeats).assume((*q.dims[:2], *x.dims[2:]), "the grouping of heads")

    def _masks(self, band: _Band) -> list[Value]:
        tracer, rows, columns = self.node.tracer, self.q.dims[2], self.k.dims[2]
        sides = [(self.queries, rows, 2), (self.keys, columns, 3)]
        masks = [tracer.iota(size, axis, 4) < length for length, size, axis in sides if length]
        queries, keys = (length.apply("min", size) if length else tracer.sizes(size) for length, size, _ in sides)
        offset: Operand = keys - queries if band.from_end else 0
        if band.left is not None:
            masks.append(key_distances(self.q, self.k, offset) < band.left)
        if band.right is not None:
            masks.append(key_distances(self.q, self.k, offset) >= -band.right)
        return masks

    def unpadded(self, x: Value, lengths: Value | None) -> Value:
        """Padding may hold anything, and a weight of zero would not hide a NaN."""
        return (self.node.tracer.iota(x.dims[2], 2, 4) < lengths).where(x, 0) if lengths else x

    def dropped(self, x: Value, dropout: tuple[float, Value | int, Value | int] | None) -> Value:
        return thinned(self.node, x, kept(self.node, x.dims, *dropout), dropout[0]) if dropout else x


def _wants_stats(arguments: Arguments) -> bool:
    return bool(arguments["generate_stats"]) or arguments["is_inference"] is False


@operation(lambda arguments: [True, _wants_stats(arguments)])
def sdpa(
    node: Context,
    q: Value,
    k: Value,
    v: Value,
    is_inference: bool | None = None,
    attn_scale: Value | float | None = None,
    bias: Value | None = None,
    *,
    use_padding_mask: bool = False,
    seq_len_q: Value | None = None,
    seq_len_kv: Value | None = None,
    use_causal_mask: bool = False,
    use_causal_mask_bottom_right: bool = False,
    sliding_window_length: int | None = None,
    diagonal_alignment: DiagonalAlignment = DiagonalAlignment.TOP_LEFT,
    diagonal_band_left_bound: int | None = None,
    diagonal_band_right_bound: int | None = None,
    dropout: tuple[float, Value | int, Value | int] | None = None,
    generate_stats: bool | None = None,
) -> list[Value]:
    """`softmax(attn_scale * q @ kᵀ + bias) @ v`, and with `generate_stats` each row's log-sum-exp."""
    node.check(is_inference is None or is_inference != generate_stats, "is_inference contradicts generate_stats")
    causal, bounds = (
        (use_causal_mask, use_causal_mask_bottom_right),
        (diagonal_band_left_bound, diagonal_band_right_bound),
    )
    band = _Band.of(node, *causal, sliding_window_length, diagonal_alignment, *bounds)
    problem = _Problem(node, (q, k, v), attn_scale, bias, use_padding_mask, (seq_len_q, seq_len_kv), band)
    scores, values = problem.scores, problem.unpadded(problem.v, problem.keys)
    weights = scores.softmax([3])
    if problem.has_empty_rows:
        weights = weights.apply("isnan").where(0, weights)
    output = problem.dropped(weights, dropout).cast(values.dtype).dot(values)
    peak = scores.reduce("max", [3])
    total = (scores - peak).apply("exp").reduce("add", [3])
    return [output, peak.apply("eq", -math.inf).where(peak, peak + total.apply("log"))]


@operation(3)
def sdpa_backward(
    node: Context,
    q: Value,
    k: Value,
    v: Value,
    o: Value,
    dO: Value,
    stats: Value,
    attn_scale: Value | float | None = None,
    bias: Value | None = None,
    dBias: Tensor | None = None,
    *,
    use_padding_mask: bool = False,
    seq_len_q: Value | None = None,
    seq_len_kv: Value | None = None,
    use_causal_mask: bool = False,
    use_causal_mask_bottom_right: bool = False,
    sliding_window_length: int | None = None,
    diagonal_alignment: DiagonalAlignment = DiagonalAlignment.TOP_LEFT,
    diagonal_band_left_bound: int | None = None,
    diagonal_band_right_bound: int | None = None,
    dropout: tuple[float, Value | int, Value | int] | None = None,
) -> list[Value | None]:
    """dQ, dK and dV, with the dims of q, k and v. The bias's gradient is written to the tensor `dBias`."""
    node.check(bias or not dBias, "dBias needs a bias")
    causal, bounds = (
        (use_causal_mask, use_causal_mask_bottom_right),
        (diagonal_band_left_bound, diagonal_band_right_bound),
    )
    band = _Band.of(node, *causal, sliding_window_length, diagonal_alignment, *bounds)
    problem = _Problem(node, (q, k, v), attn_scale, bias, use_padding_mask, (seq_len_q, seq_len_kv), band)
    rows, dtype, scores = problem.q.dims[:3], problem.q.dtype, problem.scores
    o, dO = (node.like(x, (*rows, problem.v.dims[3]), what) for x, what in ((o, "o"), (dO, "dO")))
    q, o, dO = (problem.unpadded(x, problem.queries) for x in (problem.q, o, dO))
    k, v = (problem.unpadded(x, problem.keys) for x in (problem.k, problem.v))
    shifted = scores - node.real(node.like(stats, (*rows, 1), "stats"))
    weights = scores.apply("eq", -math.inf).where(0, shifted.apply("exp"))
    d_weights = problem.dropped(dO.cast(dtype).dot(v.transpose([0, 1, 3, 2])), dropout)
    d_scores = weights * (d_weights - (node.real(dO) * node.real(o)).reduce("add", [3]))
    dq = d_scores.cast(dtype).dot(k) * problem.scale
    dk = d_scores.cast(dtype).transpose([0, 1, 3, 2]).dot(q) * problem.scale
    dv = problem.dropped(weights, dropout).cast(dtype).transpose([0, 1, 3, 2]).dot(dO.cast(dtype))
    d_bias = summed_to(d_scores, problem.bias.dims[-bias.rank :]) if bias and problem.bias else None
    return [dq, _shared(dk, problem.key_heads), _shared(dv, problem.value_heads), d_bias]


def _shared(x: Value, heads: Dim) -> Value:
    """The sum over each group of query heads that shares one of `heads`."""
    repeats = x.dims[1] if heads == 1 else declared(x.dims[1]) // declared(heads)
    grouped = x.assume((x.dims[0], heads * repeats, *x.dims[2:])).reshape((x.dims[0], heads, repeats, *x.dims[2:]))
    return grouped.reduce("add", [2]).squeeze(2)
