"""The bundled model: a small transformer encoder with seeded weights, spelled as an exporter would spell it."""

from __future__ import annotations

import numpy as np
import onnx

VOCABULARY, POSITIONS, WIDTH, HEADS, HIDDEN, LAYERS = 1000, 512, 128, 4, 512, 2

_TEXT = """
<ir_version: 10, opset_import: ["" : 20]>
encoder (int64[batch, seq] input_ids, int64[batch, seq] attention_mask) => (float[batch, seq, {width}] x{layers})
<int64[1] zero = {{0}}, int64[2] middle = {{1, 2}}, int64[4] split = {{0, 0, {heads}, {head}}},
 int64[3] merge = {{0, 0, {width}}}, float one = {{1}}, float lowest = {{-3.4028235e38}}, float scale = {{{scale}}}>
{{
    length = Shape<start = 1>(input_ids)
    words = Gather(word_table, input_ids)
    places = Slice(position_table, zero, length)
    x0 = Add(words, places)
    wide_mask = Unsqueeze(attention_mask, middle)
    kept = Cast<to = 1>(wide_mask)
    padded = Sub(one, kept)
    bias = Mul(padded, lowest)
    {body}
}}
"""

_LAYER = """
    q_heads# = Reshape(q#, split)
    k_heads# = Reshape(k#, split)
    v_heads# = Reshape(v#, split)
    queries# = Transpose<perm = [0, 2, 1, 3]>(q_heads#)
    keys# = Transpose<perm = [0, 2, 3, 1]>(k_heads#)
    values# = Transpose<perm = [0, 2, 1, 3]>(v_heads#)
    scores# = MatMul(queries#, keys#)
    scaled# = Mul(scores#, scale)
    masked# = Add(scaled#, bias)
    weights# = Softmax(masked#)
    attended# = MatMul(weights#, values#)
    by_token# = Transpose<perm = [0, 2, 1, 3]>(attended#)
    context# = Reshape(by_token#, merge)
"""


def encoder() -> onnx.ModelProto:
    rng, lines = np.random.default_rng(0), []
    weights = {
        "word_table": rng.normal(0, 1, (VOCABULARY, WIDTH)),
        "position_table": rng.normal(0, 1, (POSITIONS, WIDTH)),
    }

    def linear(y: str, x: str, ins: int, outs: int) -> None:
        weights.update({f"{y}_w": rng.normal(0, ins**-0.5, (ins, outs)), f"{y}_b": rng.normal(0, 0.1, outs)})
        lines.extend([f"{y}_product = MatMul({x}, {y}_w)", f"{y} = Add({y}_product, {y}_b)"])

    def add_and_normalise(y: str, a: str, b: str) -> None:
        weights.update({f"{y}_w": rng.normal(1, 0.1, WIDTH), f"{y}_b": rng.normal(0, 0.1, WIDTH)})
        lines.extend([f"{y}_sum = Add({a}, {b})", f"{y} = LayerNormalization({y}_sum, {y}_w, {y}_b)"])

    for n in range(LAYERS):
        for role in "qkv":
            linear(f"{role}{n}", f"x{n}", WIDTH, WIDTH)
        lines.append(_LAYER.replace("#", str(n)))
        linear(f"mixed{n}", f"context{n}", WIDTH, WIDTH)
        add_and_normalise(f"half{n}", f"x{n}", f"mixed{n}")
        linear(f"up{n}", f"half{n}", WIDTH, HIDDEN)
        lines.append(f"active{n} = Gelu(up{n})")
        linear(f"down{n}", f"active{n}", HIDDEN, WIDTH)
        add_and_normalise(f"x{n + 1}", f"half{n}", f"down{n}")
    head = WIDTH // HEADS
    sizes = {"width": WIDTH, "heads": HEADS, "head": head, "layers": LAYERS, "scale": head**-0.5}
    model = onnx.parser.parse_model(_TEXT.format(body="\n".join(lines), **sizes))
    model.graph.node[-1].output[0] = model.graph.output[0].name = "hidden_state"
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(x.astype(np.float32), name) for name, x in weights.items()
    )
    for node in model.graph.node:
        node.name = node.output[0]
    return model
