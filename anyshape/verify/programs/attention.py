"""Attention, in the spellings of the exporters."""

from __future__ import annotations

import math

from anyshape.compiler.dtype import DType
from anyshape.verify.programs.matmul import linear
from anyshape.verify.programs.sample import Outputs, sample
from anyshape.verify.sketch import Sketch, Term

_LOWEST = {DType.f32: -3.4028234e38, DType.f16: -65504.0, DType.bf16: -3.3895e38}


def _operands(g: Sketch, head: int, heads: int = 2, keys: str = "keys") -> tuple[Term, Term, Term]:
    return g.input("batch", heads, "seq", head), g.input("batch", 2, keys, head), g.input("batch", 2, keys, head)


def _scores(q: Term, k: Term) -> Term:
    head = q.dims[-1]
    assert isinstance(head, int)
    return q @ k.transpose(0, 1, 3, 2) / math.sqrt(head)


@sample("f16", "to_fp16", spelled=True)
@sample("f32", "f16")
def rotated_projections(g: Sketch, spelled: bool = False) -> Outputs:
    x, cos, sin = g.input("batch", "seq", 64), *(g.input("batch", "seq", 8) for _ in range(2))
    q, k, v = (linear(g, x, 16 * n).reshape(x.size(0), x.size(1), n, 16).transpose(0, 2, 1, 3) for n in (4, 1, 1))

    def rotated(y: Term) -> Term:
        if not spelled:
            return g.RotaryEmbedding(y, cos, sin)
        low, high = g.Split(y, axis=3, num_outputs=2, results=2)
        c, s = (g.Unsqueeze(g.Concat(t, t, axis=2), [1]) for t in (cos, sin))
        return y * c + g.Concat(g.Neg(high), low, axis=3) * s

    return [rotated(q), rotated(k), v]


@sample("f32", "f16", "bf16", launches=1, head=64)
@sample("f32", "f16", launches=1, head=32)
@sample("f32", "f16", launches=1, head=80)
@sample("f16", "bf16", launches=1, head=128)
@sample("f32", "f16", launches=1, head=256)
@sample("f16", launches=1, head=36)
@sample("f32", "f16", launches=1, head=13)
def attention(g: Sketch, head: int) -> Outputs:
    q, k, v = _operands(g, head)
    return g.Softmax(_scores(q, k)) @ v


@sample("f32", "f16", "to_fp16", head=64)
@sample("f16", head=32)
def attention_with_padding(g: Sketch, head: int) -> Outputs:
    q, k, v = _operands(g, head)
    mask = g.input("batch", 1, 1, "keys", dtype=DType.i64, name="mask").cast(g.dtype)
    return g.Softmax(_scores(q, k) + g.Sub(1, mask) * _LOWEST[g.dtype]) @ v


@sample("f32", "f16", head=64)
@sample("bf16", head=128)
@sample("f16", head=80)
def causal_attention(g: Sketch, head: int) -> Outputs:
    return g.Attention(*_operands(g, head, keys="seq"), is_causal=1)


@sample("f32", "f16", head=64)
def grouped_attention_with_cache(g: Sketch, head: int) -> Outputs:
    q, k, v = _operands(g, head, heads=6, keys="seq")
    past = [g.input("batch", 2, "past", head) for _ in range(2)]
    return g.Attention(q, k, v, None, *past, is_causal=1, results=3)


@sample("f32", "f16", fill="infinity")
@sample("f32", "f16", fill="guarded")
@sample("f32", "to_fp16", fill="lowest")
def attention_with_fully_masked_rows(g: Sketch, fill: str) -> Outputs:
    """Such a row is NaN after minus infinity, zero if the NaNs are replaced, and uniform after the lowest number."""
    q, k, v = _operands(g, 32)
    allowed = g.And(g.input("batch", 1, "seq", "keys", dtype=DType.bool), g.input("seq", 1, dtype=DType.bool))
    p = g.Softmax(_scores(q, k) + g.Where(allowed, 0, g.constant(_LOWEST[g.dtype] if fill == "lowest" else -math.inf)))
    return (g.Where(g.IsNaN(p), 0, p) if fill == "guarded" else p) @ v


@sample("f32", "f16", launches=1)
def attention_with_bias_and_cap(g: Sketch) -> Outputs:
    q, k, v = g.input("batch", 2, "seq", 64), g.input("batch", 2, "keys", 64), g.input("batch", 2, "keys", 32)
    return g.Softmax(g.Tanh(_scores(q, k) / 5) * 5 + g.input(2, "seq", "keys")) @ v


def _behind(g: Sketch, q: Term, k: Term) -> Term:
    """How far each key lies behind each query."""
    return g.Sub(g.Unsqueeze(g.Range(0, g.Squeeze(q.size(2)), 1), [1]), g.Range(0, g.Squeeze(k.size(2)), 1))


@sample("f32", "f16")
def attention_with_window_and_padding(g: Sketch) -> Outputs:
    """The kernel computes its queries too."""
    q, k, v = _operands(g, 64)
    live = g.Less(g.Range(0, g.Squeeze(k.size(2)), 1), g.input("batch", 1, 1, 1, dtype=DType.i64, name="mask") * 150)
    seen = g.And(g.LessOrEqual(g.Abs(_behind(g, q, k)), 40), live)
    p = g.Softmax(_scores(q + g.input("seq", 64), k) + g.Where(seen, 0, g.constant(-math.inf)))
    return g.Where(g.IsNaN(p), 0, p) @ v


@sample("f32", "f16")
def attention_with_relative_positions(g: Sketch) -> Outputs:
    q, k, v = _operands(g, 64)
    bias = g.Gather(g.weight(9, 2), g.Min(g.Abs(_behind(g, q, k)), 8)).transpose(2, 0, 1)
    return g.Softmax(_scores(q, k) + bias) @ v


@sample()
def attention_that_returns_its_weights(g: Sketch) -> Outputs:
    q, k, v = _operands(g, 16)
    return [p := g.Softmax(_scores(q, k)), p @ v]


@sample("f32", "to_fp16", "to_bf16")
def encoder_layer(g: Sketch) -> Outputs:
    x = g.input("batch", "seq", 128)
    batch, seq = x.size(0), x.size(1)
    q, k, v = (linear(g, x, 128).reshape(batch, seq, 2, 64).transpose(0, 2, 1, 3) for _ in range(3))
    mask = g.Unsqueeze(g.input("batch", "seq", dtype=DType.i64, name="mask"), [1, 2]).cast(DType.f32)
    mixed = g.Softmax(_scores(q, k) + g.Sub(1, mask) * _LOWEST[DType.f32]) @ v
    x = g.LayerNormalization(x + linear(g, mixed.transpose(0, 2, 1, 3).reshape(batch, seq, 128), 128), g.weight(128))
    return x + linear(g, g.Gelu(linear(g, x, 64)), 128)
