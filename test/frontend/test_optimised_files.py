"""What onnxruntime's optimisers write. An op that it runs only on a GPU is checked against the ops that it replaces."""

import math

import numpy as np
import onnx
import onnxruntime
import pytest
from frontend.onnx_cases import Case, assert_same, feeds, parse, peer, run, sizes

import anyshape

IMAGE = "float[n,h,5,8] x, float[8] w_scale, float[8] w_shift"
NORM = "p = Transpose<perm = [0,3,1,2]>(s) g = GroupNormalization<num_groups = 2>(p, w_scale, w_shift)"
FUSED = {  # the inputs, the fused op, and the ops that it stands for
    "NhwcConv": (
        "float[n,h,5,4] x, float[6,3,2,2] w, float[6] w_bias",
        "z = com.microsoft.NhwcConv<group = 2, strides = [2,1], pads = [1,0,1,1]>(x, w, w_bias)",
        """p = Transpose<perm = [0,3,1,2]>(x) v = Transpose<perm = [0,3,1,2]>(w)
           c = Conv<group = 2, strides = [2,1], pads = [1,0,1,1]>(p, v, w_bias) z = Transpose<perm = [0,2,3,1]>(c)""",
    ),
    "GroupNorm": (
        "float[n,8,h,5] x, float[8] w_scale, float[8] w_shift",
        "z = com.microsoft.GroupNorm<groups = 2, activation = 0, channels_last = 0, epsilon = 1.>(x, w_scale, w_shift)",
        "z = GroupNormalization<num_groups = 2, epsilon = 1.>(x, w_scale, w_shift)",
    ),
    "SkipGroupNorm of a skip for each image": (
        f"{IMAGE}, float[n,8] skip, float[8] w_bias",
        "z = com.microsoft.SkipGroupNorm<groups = 2, activation = 1>(x, w_scale, w_shift, skip, w_bias)",
        f"""axes = Constant<value_ints = [1,2]>() u = Unsqueeze(skip, axes) s = Sum(x, u, w_bias) {NORM}
            gate = Sigmoid(g) y = Mul(g, gate) z = Transpose<perm = [0,2,3,1]>(y)""",
    ),
    "SkipGroupNorm with its sum": (
        f"{IMAGE}, float[n,h,5,8] skip",
        "y, s = com.microsoft.SkipGroupNorm<groups = 2, activation = 0>(x, w_scale, w_shift, skip) z = Mul(y, s)",
        f"s = Add(x, skip) {NORM} y = Transpose<perm = [0,2,3,1]>(g) z = Mul(y, s)",
    ),
    "BiasSplitGelu": (
        "float[n,h,6] x, float[6] w",
        "z = com.microsoft.BiasSplitGelu(x, w)",
        "s = Add(x, w) a, b = Split<axis = 2, num_outputs = 2>(s) g = Gelu(b) z = Mul(a, g)",
    ),
    "BiasAdd": (
        "float[n,h,6] x, float[6] w, float[n,h,6] skip",
        "z = com.microsoft.BiasAdd(x, w, skip)",
        "z = Sum(x, w, skip)",
    ),
    "GemmFastGelu": (
        "float[n,h,6] x, float[6,4] w, float[4] w_bias",
        "z = com.microsoft.GemmFastGelu(x, w, w_bias)",
        "p = MatMul(x, w) z = com.microsoft.FastGelu(p, w_bias)",
    ),
}


@pytest.mark.parametrize("inputs, fused, plain", FUSED.values(), ids=FUSED)
def test_a_fused_op_is_the_ops_that_it_replaces(inputs, fused, plain):
    ours, theirs = (parse(f"({inputs}) => (z) {{{nodes}}}") for nodes in (fused, plain))
    model, session = anyshape.compile(ours, "ref"), peer(theirs)
    for given in sizes("n h", (1, 3), (2, 6)):
        assert_same(model.run(values := feeds(ours, given)), session.run(None, values))


@pytest.mark.parametrize("both_ways", [0, 1])
def test_the_relative_position_bias_of_t5(both_ways):
    def bucket(query, key):
        count, distance = (16, abs(query - key)) if both_ways else (32, max(query - key, 0))
        if distance >= (near := count // 2):
            distance = min(near + math.floor(math.log2(distance / near) / math.log2(128 / near) * near), count - 1)
        return distance + 16 * (both_ways and key > query)

    node = f"com.microsoft.RelativePositionBias<max_distance = 128, is_bidirectional = {both_ways}>(table, n, n)"
    by_head = np.arange(64).reshape(2, 32)
    (bias,) = run(f"(float[32,2] table, int64 n) => (z) {{z = {node}}}", table=by_head.reshape(32, 2), n=150)
    assert np.array_equal(bias[0], by_head[:, [[bucket(query, key) for key in range(150)] for query in range(150)]])


def test_a_gated_delta_layer_takes_a_prompt_or_a_token(target):
    graph = """(float[b,16,s] x, float[b,16,3] recent, float[b,2,4,4] state, float[b,s,2] a, float[16,1,4] w,
                float[2] w_bias, float[4] w_scale) => (z, next_recent, next_state) <int64[3] parts = {4, 4, 8},
                float[2] rate = {-0.5, -2}> {
        c, next_recent = com.microsoft.CausalConvWithState<activation = "silu">(x, w, "", recent)
        t = Transpose<perm = [0,2,1]>(c) q, long, v = Split<axis = 2>(t, parts) k = LpNormalization(long)
        decay, beta = com.microsoft.LinearAttentionGate(a, w_bias, rate, a)
        y, next_state = com.microsoft.LinearAttention<q_num_heads = 1, kv_num_heads = 2>(q, k, v, state, decay, beta)
        z = com.microsoft.GatedRMSNorm(y, w_scale, v)}"""
    Case(graph, sizes("b s", (2, 5), (1, 1))).check(target)


def test_a_file_with_blocked_channels_says_how_to_save_it():
    model = parse("(float[1,16,4,4] x) => (z) {z = com.microsoft.nchwc.ReorderInput(x)}")
    with pytest.raises(anyshape.Error, match=r"(?s)nchwc\.ReorderInput.*ORT_ENABLE_EXTENDED"):
        anyshape.compile(model, "ref")


def test_a_file_in_the_ort_format_is_named_as_one(tmp_path):
    onnx.save(parse("(float[n] x) => (z) {z = Neg(x)}"), tmp_path / "model.onnx")
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "model.ort"), 4
    onnxruntime.InferenceSession(tmp_path / "model.onnx", options, ["CPUExecutionProvider"])
    with pytest.raises(anyshape.Error, match=r"onnxruntime's own \.ort format"):
        anyshape.compile(tmp_path / "model.ort", "ref")


def test_attention_that_normalises_its_queries_and_keys():
    inputs = "float[1,s,32] q, float[1,s,16] k, float[16] w_q, float[16] w_k, int32[1] last, int32 total"
    op = "z, keys, values = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 1"
    absent = ", ".join(['""'] * 7)
    fused = f'{op}, qk_norm_epsilon = 0.5, k_norm_epsilon = 2.>(q, k, k, "", "", last, total, {absent}, w_q, w_k)'
    plain = f"""rows = Constant<value_ints = [-1, 16]>() dims = Shape(q) heads = Reshape(q, rows)
        normed = SimplifiedLayerNormalization<epsilon = 0.5>(heads, w_q) nq = Reshape(normed, dims)
        nk = SimplifiedLayerNormalization<epsilon = 2.>(k, w_k) {op}>(nq, nk, k, "", "", last, total)"""
    ours, theirs = (parse(f"({inputs}) => (z, keys) {{{nodes}}}") for nodes in (fused, plain))
    values = feeds(ours, {"s": 3, "last": [2], "total": 3})
    assert_same(anyshape.compile(ours, "ref").run(values), peer(theirs).run(None, values))


def test_a_windowed_cache_drops_its_oldest_tokens(target):
    model = parse("""(float[b,s,32] qkv, float[b,1,room,8] k, float[b,1,room,8] v, int32[b] last, int32 total)
        => (z, keys, values) {z, keys, values = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 1,
        local_window_size = 3, sliding_window_cache = 1>(qkv, "", "", k, v, last, total)}""")
    compiled, session = anyshape.compile(model, target), peer(model)
    for room, count, lengths in [(3, 7, [7]), (5, 4, [4, 4]), (5, 1, [6, 3, 8]), (3, 1, [9]), (6, 5, [13])]:
        given = {"b": len(lengths), "s": count, "room": room, "last": np.array(lengths) - 1, "total": max(lengths)}
        ours, theirs = compiled.run(values := feeds(model, given)), session.run(None, values)
        for row, held in enumerate(lengths):
            while held > room:
                held -= room - 2
            specified = [[z[row], k[row, :, :held], v[row, :, :held]] for z, k, v in (ours, theirs)]
            assert_same(*specified)
