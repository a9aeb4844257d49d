"""Attention and rotary embeddings, spelled in primitives for fuse_attention to find."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.symbolic import Dim
from anyshape.frontend.node import Node
from anyshape.frontend.operators.rearranging import merge_axes, quotient, split_axis
from anyshape.frontend.registry import operator
from anyshape.ops.tracing import Operand, Tensor


def split_heads(x: Tensor, heads: Dim) -> Tensor:
    """`[batch, seq, heads * width]` as `[batch, heads, seq, width]`."""
    return split_axis(x, 2, heads, -1).transpose([0, 2, 1, 3])


def merge_heads(x: Tensor) -> Tensor:
    return merge_axes(x.transpose([0, 2, 1, 3]), 2, 4)


def repeat_heads(x: Tensor, heads: Dim) -> Tensor:
    """Keys or values with each head repeated for the query heads that share it."""
    batch, own, length, width = x.dims
    if own == heads:
        return x
    repeats = quotient(heads, own)
    x.tracer.require(own * repeats, "==", heads, "the query heads, which must be a multiple of the key heads")
    return x.unsqueeze(2).broadcast([batch, own, repeats, length, width]).reshape([batch, heads, length, width])


@dataclass(frozen=True)
class Attended:
    """The result of attention, and the stages on the way."""

    scaled: Tensor
    capped: Tensor
    masked: Tensor
    weights: Tensor
    output: Tensor


def attend(
    q: Tensor, k: Tensor, v: Tensor, masks: Iterable[Tensor], scale: float | None = None, softcap: float = 0.0
) -> Attended:
    """Attention over `[batch, heads, seq, width]`. A float mask is added, and a bool mask says what may be seen."""
    k = k.assume((q.dims[0], *k.dims[1:]), "the keys' batch size")
    v = v.assume((*k.dims[:3], v.dims[3]), "the values' dims")
    scores = q.dot(repeat_heads(k, q.dims[1]).transpose([0, 1, 3, 2]))
    factor = 1 / q.tracer.tensor(q.dims[3], scores.dtype).apply("sqrt") if scale is None else scale
    scaled = scores * factor
    masked = capped = (scaled / softcap).apply("tanh") * softcap if softcap > 0 else scaled
    masks = list(masks)
    for mask in masks:
        mask = mask.broadcast(scores.dims)
        masked = mask.where(masked, -math.inf) if mask.dtype == DType.bool else masked + mask.cast(scores.dtype)
    weights = masked.softmax([-1])
    if masks:  # a query that may see no key gives zeros
        weights = masked.reduce("max", [-1]).apply("eq", -math.inf).where(0, weights)
    output = weights.cast(v.dtype).dot(repeat_heads(v, q.dims[1])).cast(q.dtype)
    return Attended(scaled, capped, masked, weights, output)


def key_distances(q: Tensor, k: Tensor, offset: Operand) -> Tensor:
    """How far each key lies behind each query, where the first query stands at `offset`."""
    return q.tracer.iota(q.dims[2], 2, 4) + offset - q.tracer.iota(k.dims[2], 3, 4)


@operator("Attention")
def attention(
    node: Node,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    lengths: Tensor | None = None,
) -> list[Tensor]:
    node.check(q.rank == k.rank == v.rank in (3, 4), f"Q, K and V must all have rank 3 or 4, but are {q}, {k} and {v}")
    node.check((past_key is None) == (past_value is None), "past_key and past_value must be given together")
    if merged := q.rank == 3:
        q = split_heads(q, node.positive("q_num_heads"))
        k, v = (split_heads(x, node.positive("kv_num_heads")) for x in (k, v))
    offset: Operand = 0
    if past_key is not None and past_value is not None:
        k, v = node.tracer.concat([past_key, k], 2), node.tracer.concat([past_value, v], 2)
        offset = past_key.dims[2]
    masks = [] if mask is None else [_full_width(node, mask, k.dims[2], padded=node.opset >= 24)]
    if lengths is not None:
        lengths = lengths.reshape([q.dims[0], 1, 1, 1]).cast(DType.i64)
        masks.append(node.tracer.iota(k.dims[2], 3, 4) < lengths)
        offset = lengths - q.dims[2] if past_key is None else offset
    left, right = node.integer("left_window_size", -1), node.integer("right_window_size", -1)
    if left >= 0:
        masks.append(key_distances(q, k, offset) <= left)
    if right >= 0 or node.flag("is_causal"):
        masks.append(key_distances(q, k, offset) >= (0 if node.flag("is_causal") else -right))
    scale = node.number("scale") if node.has("scale") else None
    y = attend(q, k, v, masks, scale, node.number("softcap", 0.0))
    stages, mode = (y.scaled, y.capped, y.masked, y.weights), node.integer("qk_matmul_output_mode", 0)
    node.check(0 <= mode < len(stages), f"there is no qk_matmul_output_mode {mode}")
    return [merge_heads(y.output) if merged else y.output, k, v, stages[mode].cast(q.dtype)]


def _full_width(node: Node, mask: Tensor, keys: Dim, padded: bool) -> Tensor:
    """A mask that covers only the first keys hides the rest."""
    if not mask.rank:
        return mask
    resolve = node.tracer.equalities.resolve
    missing = resolve(keys) - resolve(mask.dims[-1])
    if missing == 0 or not (padded or (isinstance(missing, int) and mask.dims[-1] != 1)):
        return mask
    node.tracer.require(0, "<=", missing, "the keys beyond the mask")
    zeros = (0,) * mask.rank
    return mask.pad(zeros, (*zeros[1:], missing), 0 if mask.dtype == DType.bool else -math.inf)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Turn pairs of elements of the last axis by angles that broadcast against half of it. The rest stay."""
    half, width = cos.dims[-1], x.dims[-1]
    x.tracer.require(2 * half, "<=", width, "the rotated part of a head")
    wide, cos, sin = x.widen(), cos.cast(x.dtype.arithmetic), sin.cast(x.dtype.arithmetic)
    a = wide.slice(-1, 0, half, 2 if interleaved else 1)
    b = wide.slice(-1, 1, half, 2) if interleaved else wide.slice(-1, half, half)
    cos, sin = cos.broadcast(a.dims), sin.broadcast(a.dims)
    parts = [(a * cos - b * sin).cast(x.dtype), (a * sin + b * cos).cast(x.dtype)]
    if interleaved:
        parts = [merge_axes(x.tracer.concat([part.unsqueeze(-1) for part in parts], -1), x.rank - 1, x.rank + 1)]
    if width != 2 * half:
        parts.append(x.slice(-1, 2 * half, sym.maximum(width - 2 * half, 0)))
    return x.tracer.concat(parts, -1)


@operator("RotaryEmbedding")
def rotary_embedding(node: Node, x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None = None) -> Tensor:
    heads = x if node.of_rank(x, "the input", 3, 4).rank == 4 else split_heads(x, node.positive("num_heads"))
    half = (node.integer("rotary_embedding_dim", 0) or heads.dims[3]) // 2
    if positions is not None:
        cos, sin = cos.gather(0, positions), sin.gather(0, positions)
    cos, sin = (node.of_rank(t, "a cache", 3).assume((*t.dims[:2], half)).unsqueeze(1) for t in (cos, sin))
    y = rotate(heads, cos, sin, node.flag("interleaved"))
    return y if x.rank == 4 else merge_heads(y)
