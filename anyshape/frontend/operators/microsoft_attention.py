"""The attention ops of onnxruntime's own domain."""

from __future__ import annotations

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.frontend.node import Node
from anyshape.frontend.operators.attention import attend, key_distances, merge_heads, rotate, split_heads
from anyshape.frontend.operators.convolution import add_bias
from anyshape.frontend.operators.microsoft_quantization import matmul_integer_to_float
from anyshape.frontend.operators.rearranging import quotient
from anyshape.frontend.registry import MICROSOFT, operator
from anyshape.ops.decompositions.caches import WindowedCache, with_last_rows
from anyshape.ops.decompositions.elements import take
from anyshape.ops.decompositions.normalization import affine, inverse_rms
from anyshape.ops.folding import uniform_value
from anyshape.ops.tracing import Tensor
from anyshape.ops.update import WriteCache
from anyshape.ops.views import replaced

_PROJECTED = "no rotary embedding, shared cache buffer or 4-D mask"


def _scale(node: Node) -> float | None:
    return node.number("scale", 0.0) or None


def _key_ranges(node: Node, mask: Tensor, batch: sym.Dim) -> tuple[Tensor, Tensor]:
    """Where each sequence starts and ends. The mask lists the ends, and then maybe the starts, or mere offsets."""
    length, batch = (node.tracer.equalities.resolve(dim) for dim in (mask.dims[0], batch))
    has_starts = sym.is_zero(length - 2 * batch) if length != batch else 0
    expected = sym.choose(
        has_starts, 2 * batch, sym.choose(sym.is_nonnegative(length - batch - 1), 3 * batch + 2, batch)
    )
    node.tracer.require(length, "==", expected, "the mask's length, which is batch, 2 * batch or 3 * batch + 2")
    if has_starts == 0:
        return node.tracer.full([batch], 0, DType.i64), mask.slice(0, 0, batch)
    return mask.slice(0, has_starts * batch, batch) * has_starts, mask.slice(0, 0, batch)


def _padding_mask(node: Node, mask: Tensor, q: Tensor, k: Tensor) -> Tensor:
    """Any form of key padding mask, as the amounts to add to the scores."""
    batch, keys = q.dims[0], node.tracer.iota(k.dims[2], 3, 4)
    if node.of_rank(mask, "the mask", 1, 2, 3).rank > 1:
        seen = (mask.unsqueeze(1) if mask.rank == 2 else mask).unsqueeze(1) > 0
    else:
        starts, ends = (x.reshape([batch, 1, 1, 1]) for x in _key_ranges(node, mask.cast(DType.i64), batch))
        seen = keys < ends if uniform_value(starts.ins) == 0 else (keys >= starts) & (keys < ends)
    return seen.where(0, node.tracer.constant(node.number("mask_filter_value", -10000.0), DType.f32))


def _attend_with_past(
    node: Node, q: Tensor, k: Tensor, v: Tensor, past: list[Tensor], mask: Tensor | None, bias: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, and the keys and values so far."""
    is_square = k.dims[2] == q.dims[2]
    if past:
        k, v = node.tracer.concat([past[0], k], 2), node.tracer.concat([past[1], v], 2)
    masks = [] if bias is None else [bias]
    if mask is not None:
        masks.append(_padding_mask(node, mask, q, k))
    if node.flag("unidirectional"):
        seen = key_distances(q, k, past[0].dims[2] if past else 0) >= 0
        is_last = node.tracer.iota(q.dims[2], 2, 4) >= q.dims[2] - 1  # onnxruntime lets it see every key
        masks.append(seen if is_square else seen | is_last)
    return merge_heads(attend(q, k, v, masks, _scale(node)).output), k, v


@operator("Attention", domain=MICROSOFT, limits=_PROJECTED)
def projected_attention(
    node: Node,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    score_bias: Tensor | None = None,
) -> list[Tensor]:
    projected = add_bias(node.of_rank(x, "the input", 3).dot(node.of_rank(weights, "the weights", 2)), bias)
    return _attend_to_projections(node, projected.cast(x.dtype), mask, past, score_bias)


@operator("QAttention", domain=MICROSOFT, limits=_PROJECTED)
def quantized_attention(
    node: Node, x: Tensor, weights: Tensor, bias: Tensor, x_scale: Tensor, w_scale: Tensor, mask: Tensor | None = None,
    x_zero: Tensor | None = None, w_zero: Tensor | None = None, past: Tensor | None = None,
) -> list[Tensor]:  # fmt: skip
    """Only the projection is in integers."""
    x, weights = node.of_rank(x, "the input", 3), node.of_rank(weights, "the weights", 2)
    projected = matmul_integer_to_float(node, x, weights, x_scale, w_scale, x_zero, w_zero, bias)
    return _attend_to_projections(node, projected, mask, past, None)


def _attend_to_projections(
    node: Node, projected: Tensor, mask: Tensor | None, past: Tensor | None, score_bias: Tensor | None
) -> list[Tensor]:
    """`projected` holds the queries, the keys and the values side by side."""
    node.refuse("do_rotary", "past_present_share_buffer")
    widths = [node.size(size, "a hidden size") for size in node.integers("qkv_hidden_sizes", ())]
    widths = widths or [quotient(projected.dims[2], 3)] * 3
    node.check(len(widths) == 3, "qkv_hidden_sizes must have three elements")
    node.tracer.require(sym.total(widths), "==", projected.dims[2], "the hidden sizes of Q, K and V together")
    q, k, v = (
        split_heads(projected.slice(2, sym.total(widths[:part]), widths[part]), node.positive("num_heads"))
        for part in range(3)
    )
    cache = [] if past is None else [take(past.assume((2, *past.dims[1:])), 0, part) for part in range(2)]
    y, k, v = _attend_with_past(node, q, k, v, cache, mask, score_bias)
    return [y, node.tracer.concat([k.unsqueeze(0), v.unsqueeze(0)], 0)] if node.wants(1) else [y]


@operator("MultiHeadAttention", domain=MICROSOFT, limits="no shared cache buffer or beam indirection")
def multi_head_attention(
    node: Node,
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    score_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
) -> tuple[Tensor, ...]:
    heads: list[Tensor] = []
    start: sym.Dim = 0
    for x in filter(None, (query, key, value)):
        if node.of_rank(x, "an input", 3, 4, 5).rank == 5:  # packed as [batch, seq, heads, parts, width]
            heads += [take(x, 3, part).moveaxis(2, 1) for part in range(node.static(x.dims[3], "the packing"))]
        else:
            heads.append(x if x.rank == 4 else split_heads(x, node.positive("num_heads")))
    node.check(len(heads) == 3, "it needs a query, a key and a value, packed or not")
    for part, x in enumerate(heads[:1] if key is not None and key.rank == 4 else heads):  # a cache has its bias already
        if bias is not None:
            width = x.dims[1] * x.dims[3]
            node.tracer.require(start + width, "<=", node.of_rank(bias, "the bias", 1).dims[0], "the bias's length")
            heads[part] = x + bias.slice(0, start, width).reshape([x.dims[1], 1, x.dims[3]])
            start += width
    past = [] if past_key is None or past_value is None else [past_key, past_value]
    return _attend_with_past(node, heads[0], heads[1], heads[2], past, mask, score_bias)


def _rotated(node: Node, x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool) -> Tensor:
    """Heads `[batch, heads, seq, width]` turned by the caches' rows at `positions[batch, seq]`."""
    cos, sin = (node.of_rank(t, "a rotary cache", 2).gather(0, positions).unsqueeze(1) for t in (cos, sin))
    return rotate(x, cos, sin, interleaved)


@operator("RotaryEmbedding", domain=MICROSOFT)
def rotary_embedding(node: Node, x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    heads = node.of_rank(x, "the input", 3, 4)
    if half := node.integer("rotary_embedding_dim", 0) // 2:
        node.tracer.require(half, "<=", node.of_rank(cos, "a rotary cache", 2).dims[1], "half of rotary_embedding_dim")
        node.check(x.rank == 4 or node.flag("num_heads"), "rotary_embedding_dim needs num_heads")
        rows = cos.dims[0]  # onnxruntime takes them to be `half` long, even in a wider cache
        flat = [t.reshape([cos.elements]) for t in (cos, sin)]
        cos, sin = (t.slice(0, 0, rows * half).reshape([rows, half]) for t in flat)
    if x.rank == 3:
        width = 2 * node.of_rank(cos, "a rotary cache", 2).dims[1]
        heads = split_heads(x, node.positive("num_heads") if node.flag("num_heads") else quotient(x.dims[2], width))
    if node.of_rank(positions, "the positions", 0, 1, 2).rank < 2:  # the first position alone
        positions = positions.reshape([]).cast(DType.i64) + node.tracer.iota(heads.dims[2], 1, 2)
    y = _rotated(node, heads, cos, sin, positions, node.flag("interleaved"))
    return y if x.rank == 4 else merge_heads(y)


def _positions(node: Node, given: Tensor, count: sym.Dim, total: sym.Dim) -> Tensor:
    """A first prompt, which has no past, counts on from the first of the given positions."""
    given = node.of_rank(given, "the positions", 2).cast(DType.i64)
    first = given.gather(0, *[node.tracer.constant(0, DType.i64)] * 2)
    is_prompt = node.tracer.sizes(sym.is_zero(total - count), DType.bool)
    return is_prompt.where(first + node.tracer.iota(count, 1, 2), given)


def _with_sinks(
    k: Tensor, v: Tensor, masks: list[Tensor], sinks: Tensor, heads: int
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """A sink is the score of one more key, which every query sees and whose value is 0."""
    keys, zeros = k.dims[2], (0, 0, 0)
    wide = [mask.broadcast(mask.tracer.broadcast_dims(mask.dims, (1, 1, 1, keys))) for mask in masks]
    masks = [mask.pad((*zeros, 0), (*zeros, 1), mask.dtype == DType.bool) for mask in wide]
    scores = sinks.assume([heads], "the number of sinks").reshape([1, heads, 1, 1]).pad((*zeros, keys), (*zeros, 0))
    k, v = (x.pad((*zeros, 0), (0, 0, 1, 0)) for x in (k, v))
    return k, v, [*masks, scores]


def _normed(node: Node, name: str, x: Tensor, gain: Tensor | None) -> Tensor:
    epsilon = node.number(f"{name}_norm_epsilon", node.number("qk_norm_epsilon", 1e-6))
    return x if gain is None else affine(x.widen() * inverse_rms(x.widen(), [3], epsilon), gain, None).cast(x.dtype)


def _updated_cache(past: Tensor | None, new: Tensor, starts: Tensor, length: sym.Dim) -> Tensor:
    """A cache of `length` rows: each sequence's past up to its start, then its new rows, then zeros."""
    tracer, starts = new.tracer, starts.squeeze(1)
    new = new.assume((starts.dims[0], *new.dims[1:]), "the batch size")
    tracer.require(new.dims[2], "<=", length, "the new tokens, which must fit the cache")
    if past is None:
        return with_last_rows(None, new, starts, 2, length)
    past = past.assume(replaced(new.dims, 2, past.dims[2]), "the dims of the cache")
    return tracer(WriteCache(2, length, "last"), past, new, starts)


@operator(
    "GroupQueryAttention",
    domain=MICROSOFT,
    limits="no quantised cache or query lengths; a windowed cache is copied at each step, and takes no bias",
)
def group_query_attention(
    node: Node,
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    last: Tensor,
    total: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    positions: Tensor | None = None,
    score_bias: Tensor | None = None,
    sinks: Tensor | None = None,
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
    q_gain: Tensor | None = None,
    k_gain: Tensor | None = None,
) -> list[Tensor]:
    """`last` is where each sequence's last token stands. The cache may be longer than what it holds."""
    node.refuse("qk_output", "kv_cache_bit_width")
    node.check(key_scale is None and value_scale is None, "a quantised cache is not supported")
    node.check((past_key is None) == (past_value is None), "past_key and past_value must be given together")
    heads, shared = node.positive("num_heads"), node.positive("kv_num_heads")
    batch, count, _ = node.of_rank(query, "the query", 3).dims
    if key is None or value is None:
        packed = split_heads(query, heads + 2 * shared)
        q, k, v = packed.slice(1, 0, heads), packed.slice(1, heads, shared), packed.slice(1, heads + shared, shared)
    else:
        q, k, v = split_heads(query, heads), split_heads(key, shared), split_heads(value, shared)
    q, k = _normed(node, "q", q, q_gain), _normed(node, "k", k, k_gain)
    last = last.cast(DType.i64).reshape([batch, 1])
    ends = last + 1
    starts = (ends - count).apply("max", last.apply("min", 0))  # a prompt that is padded on the right starts at 0 too
    length = node.size(node.read_one(total, "total"), "the total length")
    if node.flag("do_rotary"):
        node.check(cos is not None and sin is not None, "do_rotary needs both rotary caches")
        assert cos is not None and sin is not None
        positions = _positions(node, positions, count, length) if positions else starts + node.tracer.iota(count, 1, 2)
        q, k = (_rotated(node, x, cos, sin, positions, node.flag("rotary_interleaved")) for x in (q, k))
    room = length if past_key is None else sym.maximum(length, node.of_rank(past_key, "the cache", 4).dims[2])
    if past_key is not None and past_value is not None:
        past_value = past_value.assume((*past_key.dims[:3], v.dims[3]), "the dims of the cache")
    if node.flag("sliding_window_cache"):
        node.check(score_bias is None, "a windowed cache takes no attention bias")
        node.check(past_key is not None, "a windowed cache needs past_key and past_value")
        assert past_key is not None and past_value is not None
        cache = WindowedCache(past_key.dims[2], node.positive("local_window_size"), starts, ends)
        k, v, places = cache.joined(past_key, k), cache.joined(past_value, v), cache.positions(count)
        present = [cache.kept(k), cache.kept(v)]
    else:
        present = [_updated_cache(past, new, starts, room) for past, new in ((past_key, k), (past_value, v))]
        k, v = (x if room == length else x.slice(2, 0, length) for x in present)
        places = node.tracer.iota(length, 3, 4)
    distances = node.tracer.iota(count, 2, 4) + starts.reshape([batch, 1, 1, 1]) - places
    masks = [*filter(None, [score_bias]), places < ends.reshape([batch, 1, 1, 1])]
    if node.flag("causal", True):
        masks.append(distances >= 0)
    if (window := node.integer("local_window_size", -1)) >= 0:
        masks.append(distances < window)
    if sinks is not None or node.integer("smooth_softmax", 0) == 1:
        k, v, masks = _with_sinks(k, v, masks, sinks or node.tracer.full([heads], 0, q.dtype), heads)
    return [merge_heads(attend(q, k, v, masks, _scale(node), node.number("softcap", 0.0)).output), *present]
