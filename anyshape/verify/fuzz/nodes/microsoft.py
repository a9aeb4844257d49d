"""Drawers of the fused ops of com.microsoft."""

from __future__ import annotations

import math

import numpy as np

from anyshape.compiler.dtype import DType
from anyshape.verify.fuzz.nodes import layers
from anyshape.verify.fuzz.nodes.draw import Draw, draws
from anyshape.verify.fuzz.nodes.quantized import MICROSOFT, scale, weights


@draws("Gelu BiasGelu FastGelu QuickGelu", MICROSOFT)
def gelu(d: Draw) -> None:
    d.data(*(dims := d.dims()))
    d.data(dims[-1])


@draws("SkipLayerNormalization SkipSimplifiedLayerNormalization", MICROSOFT)
def skip_norm(d: Draw) -> None:
    d.data(*(dims := d.dims(2, 3, lo=2)))
    d.data(*d.pick([dims, dims, dims[-2:], [1] * (len(dims) - 2) + dims[-2:]]))
    for _ in range(3):
        d.data(dims[-1], finite=True)
    d.outputs[1:3] = [False, False]  # onnxruntime's CPU provider leaves these unwritten


@draws("EmbedLayerNormalization", MICROSOFT)
def embeddings(d: Draw) -> None:
    batch, count, width, segmented = d.size(), d.size(), d.integer(2, 6), d.chance()
    d.data(batch, count, within=(0, 4))
    d.data(batch, count, within=(0, 1), given=segmented)
    d.data(5, width, finite=True)
    d.data(8, width, finite=True)
    d.data(2, width, given=segmented, finite=True)
    d.data(width)
    d.data(width)
    d.data(batch, count, within=(0, 1))
    d.data(d.pick([1, batch]), count, within=(0, 7))
    d.outputs[1] = True


@draws("FusedMatMul TransposeMatMul", MICROSOFT)
def matmul(d: Draw) -> None:
    batch, (m, n, k) = d.dims(0, 2), d.dims(3, 3)
    for side, (rows, columns) in (("A", (m, k)), ("B", (k, n))):
        rows, columns = (columns, rows) if d.flag(f"trans{side}") else (rows, columns)
        d.data(*((rows, *batch) if d.choose(f"transBatch{side}", 0, int(bool(batch))) else (*batch, rows)), columns)


@draws("CDist", MICROSOFT)
def distances(d: Draw) -> None:
    d.set(metric=d.pick(["sqeuclidean", "euclidean"]))
    width = d.size()
    for within in ((0, 1), (2, 3)):  # apart, since onnxruntime's formula cancels for points that are close
        d.data(d.size(), width, within=within)


@draws("NhwcMaxPool", MICROSOFT)
def nhwc_pool(d: Draw) -> None:
    d.data(d.size(1, 2), *layers.sliding(d, d.integer(1, 3), modes=False)[1], d.size())


@draws("FusedConv", MICROSOFT)
def conv(d: Draw) -> None:
    x, w = layers.convolution_dims(d)
    d.data(*x, finite=True)
    d.data(*w, finite=True)
    d.data(w[0], finite=True)
    explicit = d.attributes.get("auto_pad", "NOTSET") == "NOTSET"
    d.data(x[0], w[0], *layers.positions(d, w[2:], x[2:]), given=explicit and d.chance(), finite=True)
    forms = {
        "Relu": None,
        "Tanh": None,
        "Sigmoid": None,
        "LeakyRelu": [0.2],
        "Clip": [-1.0, 0.5],
        "HardSigmoid": [0.3, 0.4],
    }
    d.set(activation=(name := d.pick(list(forms))), activation_params=forms[name])


@draws("QEmbedLayerNormalization", MICROSOFT)
def quantized_embeddings(d: Draw) -> None:
    batch, count, width, segmented = d.size(), d.size(), d.integer(2, 6), d.chance()
    present = [True, True, segmented, True, True]
    d.data(batch, count, within=(0, 4))
    d.data(batch, count, within=(0, 1), given=segmented)
    for rows, given in zip(([5], [8], [2], [], []), present):
        d.data(*rows, width, given=given)
    d.data(batch, count, within=(0, 1))
    for given in present:
        scale(d, given=given)
    for given in present:
        d.data(given=given)


@draws("FusedGemm", MICROSOFT)
def gemm(d: Draw) -> None:
    d.type_of(d.schema.inputs[0], DType.f32, DType.f16)
    layers.gemm(d)
    names = "Relu Tanh Sigmoid Softplus Softsign LeakyRelu Elu ThresholdedRelu HardSigmoid ScaledTanh Selu"
    d.set(activation=(name := d.pick([*names.split(), "ParametricSoftplus"])))
    d.set(activation_alpha=None if name in names.split()[:5] else 0.3, activation_gamma=1.2 if name == "Selu" else None)
    d.set(activation_beta=0.4 if name in ("HardSigmoid", "ScaledTanh", "ParametricSoftplus") else None)


def _key_mask(d: Draw, batch: int, count: int, keys: int) -> None:
    """Any form of mask. A key that is hidden still counts where all are, so the first or the last is always seen."""
    d.set(mask_filter_value=d.pick([None, -1e4, -3.0]), past_present_share_buffer=None, do_rotary=None)
    ends = [1 + (3 * k + 1) % keys for k in range(batch)]
    seen = [[int(k < end) for k in range(keys)] for end in ends]
    forms = [ends, seen, [[row] * count for row in seen], ends + [0] * (2 * batch + 2)]
    d.value(d.pick(forms + [ends + [end // 2 for end in ends]] * (d.op != "MultiHeadAttention")))


@draws("Attention QAttention", MICROSOFT)
def attention(d: Draw) -> None:
    batch, count, past, inner = d.size(1, 3), d.size(), d.size(), d.integer(1, 6)
    heads, width, cached = d.integer(1, 3), d.integer(1, 4), d.chance(0.3)
    deep = width if cached or d.op == "QAttention" else d.integer(1, 4)
    columns, keys = heads * (2 * width + deep), count + past * cached
    d.set(num_heads=heads, rotary_embedding_dim=None)
    d.set(qkv_hidden_sizes=None if deep == width else [heads * width, heads * width, heads * deep])
    d.data(batch, count, inner, finite=True, like=DType.u8)
    if d.op == "QAttention":
        own = [columns] * d.chance()
        weights(d, inner, columns)
        d.data(columns, finite=True)
        scale(d, about=0.01)
        scale(d, *own, about=0.01)
        _key_mask(d, batch, count, keys)
        d.data()
        d.data(*own)
    else:
        d.data(inner, columns, within=(-0.5, 0.5))
        d.data(columns, given=True, finite=True)
        _key_mask(d, batch, count, keys)
    d.data(2, batch, heads, past, width, given=cached, finite=True)
    d.data(d.pick([1, batch]), d.pick([1, heads]), count, keys, given=not cached and d.chance(0.4), finite=True)
    d.outputs[1] = cached or (deep == width and d.chance())


@draws("MultiHeadAttention", MICROSOFT)
def multi_head(d: Draw) -> None:
    batch, count, past, heads, width = d.size(1, 3), d.size(), d.size(), d.integer(1, 3), d.integer(1, 4)
    form = d.pick(["plain", "plain", "cached", "heads"])
    new, deep = d.pick([count, d.size()]), d.integer(1, 4) if form == "plain" else width
    keys = new + past * (form == "cached")
    d.set(num_heads=heads)
    d.data(batch, count, heads * width, finite=True)
    for size in (width, deep):
        d.data(*((batch, heads, new, size) if form == "heads" else (batch, new, heads * size)), given=True, finite=True)
    d.data(heads * (2 * width + deep), finite=True)
    _key_mask(d, batch, count, keys)
    d.data(d.pick([1, batch]), d.pick([1, heads]), count, keys, finite=True)
    for _ in range(2):
        d.data(batch, heads, past, width, given=form == "cached", finite=True)
    d.outputs[1:] = [form == "cached"] * 2


@draws("GroupQueryAttention", MICROSOFT)
def group_query(d: Draw) -> None:
    stage, shared, width, packed = d.pick(["prompt", "token", "more"]), d.integer(1, 2), d.pick([16, 32]), d.chance(0.3)
    batch, count = 1 if stage == "more" else d.size(1, 3), 1 if stage == "token" else d.size(2)
    heads, past = shared * d.integer(1, 3), 0 if stage == "prompt" else d.size()
    total, rotates = past + count, d.flag("do_rotary")
    d.set(num_heads=heads, kv_num_heads=shared, smooth_softmax=d.pick([None, None, 0, 1]))
    d.set(local_window_size=d.pick([None, 1, 3]) if d.flag("causal", 1) else None)
    d.set(kv_cache_bit_width=None, sliding_window_cache=None, qk_output=None)
    d.data(batch, count, (heads + 2 * shared * packed) * width, finite=True)
    for _ in range(2):
        d.data(batch, count, shared * width, given=not packed, finite=True)
    room = d.pick([past, past, total + 2]) if past else 0
    for _ in range(2):
        d.data(batch, shared, room, width, given=stage != "prompt", like=d.dtype, finite=True)
    d.value([total - 1 - (k if stage == "token" and k <= past else 0) for k in range(batch)])
    d.value(total)
    half = d.pick([8, width // 2])
    for _ in range(2):
        d.data(24, half, within=(-1, 1), given=bool(rotates))
    d.data(batch, count, within=(0, 9), given=bool(rotates) and d.chance())
    d.data(d.pick([1, batch]), d.pick([1, heads]), count, total, given=d.chance(0.3), finite=True)
    d.data(heads, given=d.chance(0.25), finite=True)
    d.outputs[1:] = [True, True]


@draws("RotaryEmbedding", MICROSOFT)
def rotary(d: Draw) -> None:
    batch, count, heads, half = d.size(1, 2), d.size(), d.integer(1, 3), d.integer(1, 3)
    merged, part = d.chance(), d.chance()
    width = 2 * half + 2 * part
    d.data(*((batch, count, heads * width) if merged else (batch, heads, count, width)))
    d.set(num_heads=heads if part or d.chance() else None, rotary_embedding_dim=2 * half if part else None)
    d.data(*d.pick([(1,), (batch, count)]), within=(0, 5))
    columns = d.pick([half, width // 2])
    d.data(12, columns, within=(-1, 1))
    d.data(12, columns, within=(-1, 1))


@draws("MRotaryEmbedding", MICROSOFT)
def multimodal_rotary(d: Draw) -> None:
    batch, count, heads, sections = d.size(1, 2), d.size(), d.integer(1, 3), [d.integer(1, 3) for _ in range(3)]
    half, part = sum(sections), d.chance()
    width = 2 * half + 2 * part
    d.data(*d.pick([(batch, count, heads * width), (batch, heads, count, width)]))
    d.set(num_heads=heads, rotary_embedding_dim=2 * half if part else None)
    d.set(mrope_section=sections, is_packed_batching=None)
    d.data(3, batch, count, within=(0, 11))
    for _ in range(2):
        d.data(12, half, within=(-1, 1))


@draws("CausalConvWithState", MICROSOFT)
def causal_conv(d: Draw) -> None:
    batch, count, taps, last = d.size(1, 2), d.size(), d.integer(1, 4), d.flag("channels_last")
    channels, reach = d.dims(1, 1 + last), (taps - 1) * d.choose("dilation", 1, 2)
    d.choose("activation", "none", "silu", "swish")
    unset = (
        "ndim state_window state_update_capacity state_length state_channels_last input_channels input_channel_offset"
    )
    d.set(**dict.fromkeys(unset.split()))
    d.data(batch, *([count, *channels] if last else [*channels, count]), finite=True)
    d.data(math.prod(channels), 1, taps, finite=True)
    d.data(math.prod(channels), finite=True)
    d.data(batch, *([reach, *channels] if last else [*channels, reach]), finite=True)
    d.outputs[2] = False


@draws("LinearAttention", MICROSOFT)
def linear_attention(d: Draw) -> None:
    batch, count, width, deep = d.size(1, 2), d.size(), d.integer(2, 4), d.integer(1, 4)
    readers, keys, heads = d.pick([(1, 1, 1), (2, 2, 2), (4, 2, 2), (2, 2, 4), (4, 2, 4)])
    rule = d.choose("update_rule", "gated_delta", "linear", "gated", "delta")
    d.set(q_num_heads=readers, kv_num_heads=heads, state_window=None, chunk_size=None)
    for size in (readers * width, keys * width, heads * deep):
        d.data(batch, count, size, within=(-0.5, 0.5))
    d.data(batch, heads, width, deep, like=d.dtype, finite=True)
    d.data(batch, count, heads * d.pick([1, width]), within=(-1, 0), given="gated" in rule)
    d.data(batch, count, d.pick([1, heads]), within=(0, 1), given="delta" in rule)
    d.type_of(d.schema.outputs[1], d.dtype)


@draws("LinearAttentionGate", MICROSOFT)
def linear_attention_gate(d: Draw) -> None:
    d.data(*(dims := d.dims(3, 3)), finite=True)
    for _ in range(2):
        d.data(dims[-1], finite=True)
    d.outputs[1] = d.data(*dims)


@draws("GatedRMSNorm", MICROSOFT)
def gated_norm(d: Draw) -> None:
    rows, heads, width = d.dims(1, 2), d.size(1, 3), d.size()
    d.choose("activation", "silu", "swish", "sigmoid")
    for dims in ([*rows, heads * width], [width], [*rows, heads * width]):
        d.data(*dims, finite=True)


@draws("GatedAdd", MICROSOFT)
def gated_add(d: Draw) -> None:
    rows, width = d.dims(1, 2), d.size()
    for last in (width, width, 1):
        d.data(*rows, last)


@draws("DynamicQuantizeLSTM", MICROSOFT)
def quantized_lstm(d: Draw) -> None:
    (count, hidden), (steps, batch, width) = layers.recurrence(d, 3), d.dims(3, 3)
    small, own = (-0.7, 0.7), [count, 4 * hidden][: d.integer(1, 2)]
    d.data(steps, batch, width, within=(-1, 1))
    weights(d, count, width, 4 * hidden)
    weights(d, count, hidden, 4 * hidden)
    d.data(count, 8 * hidden, within=small)
    d.data(batch, within=(1, steps), given=d.chance(0.3))
    d.data(count, batch, hidden, within=small)
    d.data(count, batch, hidden, within=small)
    d.data(count, 3 * hidden, within=small)
    for _ in range(2):
        scale(d, *own, about=0.005)
        d.data(*own, within=(0, 0) if d.type_of(d.schema.inputs[1]).is_signed else (30, 30))


@draws("MoE QMoE", MICROSOFT)
def experts(d: Draw) -> None:
    tokens, count, width, inner = d.dims(1, 2), d.integer(2, 5), d.pick([16, 32]), d.pick([16, 64])
    gated = d.choose("activation_type", "relu", "gelu", "silu", "identity", *["swiglu"] * 6) == "swiglu"
    d.set(k=d.integer(1, 2), swiglu_fusion=int(gated), use_sparse_mixer=None, swiglu_limit_after_activation=None)
    d.data(*tokens, width, finite=True)
    d.value((np.arange(math.prod(tokens) * count) * 7 % 11).reshape(-1, count) / 4)  # with no ties in a row
    shapes = [(inner * (1 + gated), width), (width, inner)]
    if d.op == "MoE":
        for rows, columns in shapes:
            d.data(count, rows, columns, within=(-0.3, 0.3))
            d.data(count, rows, finite=True)
        return
    bits, block = d.choose("expert_weight_bits", 4, 8, 2), d.pick([None, 16])
    block = None if bits == 8 else block  # onnxruntime would quantise the activations too
    d.set(block_size=block, weights_prepacked=d.pick([None, 0]), accuracy_level=None)
    d.set(**dict.fromkeys(f"fc{number}_expert_weight_bits" for number in (1, 2, 3)))
    scales = [(rows, columns // block) if block else (rows,) for rows, columns in shapes]
    for (rows, columns), dims in zip(shapes, scales):
        d.data(count, rows, columns * bits // 8, like=DType.u8)
        d.data(count, *dims, within=(0.2 / 2**bits, 0.6 / 2**bits), given=True, like=d.dtype)
        d.data(count, rows, finite=True)
    d.skip(3)
    offset = d.chance(0.4)
    for *outer, last in scales:
        d.data(count, *outer, -(-last * bits // 8), given=offset)
    d.skip()
    d.data(math.prod(tokens), count, within=(0.1, 1), given=d.chance(0.3))
