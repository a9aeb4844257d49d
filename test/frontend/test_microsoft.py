"""The com.microsoft ops, against onnxruntime, which defines them."""

import pytest
from frontend.onnx_cases import Case, parse, sizes

import anyshape

TOKENS = sizes("b s", (2, 5), (1, 1))
GQA = """(float[b,s,64] q, float[b,s,32] k, float[b,s,32] v, float[b,2,p,16] pk, float[b,2,p,16] pv, int32[b] last,
          int32 total, float[32,8] wcos, float[32,8] wsin) => (y, nk, nv)
         {y, nk, nv = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2 %s>
                      (q, k, v, pk, pv, last, total %s)}"""
DECODING = sizes(
    "b s p last total", (2, 5, 0, [4, 4], 5), (2, 1, 7, [7, 7], 8), (1, 3, 4, [6], 7), (2, 1, 9, [5, 3], 6)
)

CASES = {
    "gelus": Case(
        """(float[b,s,8] x, float[8] w) => (y, z, f, q) {y = com.microsoft.BiasGelu(x, w) z = com.microsoft.Gelu(x)
           f = com.microsoft.FastGelu(x, w) q = com.microsoft.QuickGelu(x)}""",
        TOKENS,
    ),
    "norms": Case(
        """(float[b,s,8] x, float[b,s,8] r, float[8] w, float[8] wb, float[8] wc) => (y, t, z, u, n)
           {y, "", "", t = com.microsoft.SkipLayerNormalization<epsilon = 1e-5>(x, r, w, wb, wc)
            z, "", "", u = com.microsoft.SkipSimplifiedLayerNormalization<epsilon = 1e-5>(x, r, w)
            n = SimplifiedLayerNormalization<epsilon = 1e-5>(x, w)}""",
        TOKENS,
    ),
    "embeddings": Case(
        """(int32[b,s] i, int32[b,s] g, float[3,8] w, float[9,8] wp, float[3,8] wg, float[8] ws, float[8] wb,
            int32[b,s] m)
           => (y, n) {y, n = com.microsoft.EmbedLayerNormalization(i, g, w, wp, wg, ws, wb, m)}""",
        sizes("b s m", (2, 3, [[1, 1, 1], [1, 0, 0]])),
    ),
    "fused matmul": Case(
        """(float[b,4,s] x, float[b,3,4] k) => (y)
           {y = com.microsoft.FusedMatMul<transA = 1, transB = 1, alpha = 0.5>(x, k)}""",
        TOKENS,
    ),
    "fused conv and gemm": Case(
        """(float[b,2,s,3] x, float[2,2,1,1] w, float[2] wb, float[b,2] m, float[2,2] wm) => (y, z, g)
           {y = com.microsoft.FusedConv<activation = "Clip", activation_params = [0.0, 1.5]>(x, w, wb, x)
            z = com.microsoft.FusedConv<activation = "HardSigmoid", activation_params = [0.2, 0.4]>(x, w)
            g = com.microsoft.FusedGemm<activation = "LeakyRelu", activation_alpha = 0.3>(m, wm, wb)}""",
        TOKENS,
    ),
    "projected attention": Case(
        """(float[b,s,4] x, float[4,24] w, float[24] wb, int32[b] m) => (y)
           {y = com.microsoft.Attention<num_heads = 2>(x, w, wb, m)}""",
        sizes("b s m", (2, 5, [5, 2]), (1, 1, [1])),
    ),
    "projected attention with a past": Case(
        """(float[b,s,4] x, float[4,24] w, float[24] wb, float[2,b,2,3,4] p) => (y, n)
           {y, n = com.microsoft.Attention<num_heads = 2, unidirectional = 1>(x, w, wb, "", p)}""",
        TOKENS,
    ),
    "multi-head attention": Case(
        """(float[b,s,8] q, float[b,3,8] k, float[b,3,6] v, float[22] w, int32[b,3] m, float[1,2,s,3] a) => (y)
           {y = com.microsoft.MultiHeadAttention<num_heads = 2>(q, k, v, w, m, a)}""",
        sizes("b s m", (2, 5, [[1, 1, 0], [1, 0, 1]])),
    ),
    "multi-head attention with a past": Case(
        """(float[b,s,8] q, float[b,s,8] k, float[b,s,8] v, float[b,2,3,4] pk, float[b,2,3,4] pv) => (y, nk, nv)
           {y, nk, nv = com.microsoft.MultiHeadAttention<num_heads = 2, unidirectional = 1>
           (q, k, v, "", "", "", pk, pv)}""",
        TOKENS,
    ),
    "the last causal query sees every key": Case(
        """(float[b,s,8] q, float[b,t,8] k, float[b,t,8] v) => (y)
           {y = com.microsoft.MultiHeadAttention<num_heads = 2, unidirectional = 1>(q, k, v)}""",
        sizes("b s t", (1, 1, 3), (2, 2, 5), (2, 4, 4)),
    ),
    "every vector of key lengths": Case(
        """(float[b,s,4] x, float[4,24] w, float[24] wb, int32[l] m) => (y)
           {y = com.microsoft.Attention<num_heads = 2>(x, w, wb, m)}""",
        sizes("b s m", (2, 5, [5, 2]), (2, 5, [5, 4, 1, 2]), (2, 5, [3, 2, 0, 5, 10, 0, 3, 5])),
    ),
    "multi-head attention with lengths and offsets": Case(
        """(float[2,s,8] q, int32[8] m) => (y) {y = com.microsoft.MultiHeadAttention<num_heads = 2>(q, q, q, "", m)}""",
        sizes("s m", (5, [3, 2, 0, 5, 10, 0, 3, 5])),
    ),
    "a rotary embedding turns only part of a head": Case(
        """(float[b,s,16] x, int64[b,s] at, float[8,4] wcos, float[8,4] wsin) => (y)
           {y = com.microsoft.RotaryEmbedding<num_heads = 2, rotary_embedding_dim = 4>(x, at, wcos, wsin)}""",
        TOKENS,
    ),
    "a first prompt counts on from its first position": Case(
        GQA.replace("int32 total,", "int32 total, int64[b,s] at,") % (", do_rotary = 1", ", wcos, wsin, at"),
        sizes("b s p last total at", (2, 3, 0, [2, 2], 3, [[4, 9, 1], [7, 0, 2]]), (2, 1, 3, [3, 3], 4, [[9], [2]])),
    ),
    "grouped-query attention with sinks": Case(
        GQA.replace("int32 total,", "int32 total, float[4] wsinks,") % ("", ', "", "", "", "", wsinks'), DECODING
    ),
    "grouped-query attention": Case(GQA % ("", ""), DECODING),
    "grouped-query attention with rotation and a window": Case(
        GQA % (", do_rotary = 1, local_window_size = 3, softcap = 4.0", ", wcos, wsin"), DECODING
    ),
    "rotary embedding": Case(
        """(float[b,s,16] x, int64[b,s] p, int64[1] o, float[9,4] wc, float[9,4] ws, float[9,2] wd) => (y, z)
           {y = com.microsoft.RotaryEmbedding(x, p, wc, ws)
            z = com.microsoft.RotaryEmbedding<interleaved = 1, num_heads = 2, rotary_embedding_dim = 4>
            (x, o, wd, wd)}""",
        TOKENS,
    ),
    "n-bit weights": Case(
        """(float[b,s,40] x, uint8[6,3,8] w, float[6,3] ws, uint8[6,2] wz, float[6] wb) => (y, z)
           {y = com.microsoft.MatMulNBits<K = 40, N = 6, bits = 4, block_size = 16>(x, w, ws)
            z = com.microsoft.MatMulNBits<K = 40, N = 6, bits = 4, block_size = 16>(x, w, ws, wz, "", wb)}""",
        TOKENS,
    ),
    "statically quantised ops": Case(
        """(uint8[b,4,s,3] x, uint8[3] k, uint8[s,4] m, uint8[5,4] w, int32[5] wc) => (a, p, g, l, v, c, y, q)
           <float u = {0.0213}, float t = {0.00731}, float o = {0.03371}, uint8 z = {120}, uint8 e = {99}>
           {a = com.microsoft.QLinearAdd(x, u, z, k, t, e, o, z) p = com.microsoft.QLinearMul(x, u, z, k, t, e, o, z)
            g = com.microsoft.QLinearSigmoid(x, u, z, t, e)
            l = com.microsoft.QLinearLeakyRelu<alpha = 0.2>(x, u, z, o, e)
            v = com.microsoft.QLinearGlobalAveragePool<channels_last = 0>(x, u, z, o, e)
            c = com.microsoft.QLinearConcat<axis = 1>(o, e, x, u, z, x, t, e)
            y = com.microsoft.QGemm<transB = 1>(m, u, z, w, t, e, wc)
            q = com.microsoft.QGemm<transB = 1, alpha = 0.5>(m, u, z, w, t, e, wc, o, z)}""",
        TOKENS,
    ),
    "quantised pooling, softmax and choice": Case(
        """(uint8[b,4,s,3] x, uint8[b,4,s,3] k, bool[b,4,s,3] m) => (p, l, f, g, y)
           <float u = {0.0213}, float t = {0.00390625}, float o = {0.03371}, uint8 z = {120}, uint8 e = {0}>
           {p = com.microsoft.QLinearAveragePool<kernel_shape = [3, 2], pads = [1, 0, 1, 0]>(x, u, z, o, z)
            l = com.microsoft.QLinearAveragePool<kernel_shape = [2, 1], channels_last = 1>(x, u, z, o, z)
            f = com.microsoft.QLinearSoftmax<axis = 1, opset = 13>(x, u, z, t, e)
            g = com.microsoft.QLinearSoftmax<axis = 2, opset = 11>(x, u, z, t, e)
            y = com.microsoft.QLinearWhere(m, x, u, z, k, o, e, o, z)}""",
        TOKENS,
    ),
    "dynamically quantised product": Case(
        """(float[b,s,8] x, uint8[8,3] w, uint8 wz, float[3] wb) => (y) <float k = {0.01}>
           {y = com.microsoft.DynamicQuantizeMatMul(x, w, k, wz, wb)}""",
        TOKENS,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_onnxruntime(name, target):
    CASES[name].check(target)


@pytest.mark.parametrize(
    "body",
    [
        "y = com.microsoft.MatMulNBits<K = 2000, N = 1024, bits = 4, block_size = 32>(x, w, ws)",
        "d = DequantizeLinear<block_size = 32>(wd, ws) y = Gemm<transB = 1>(x, d)",
    ],
)
def test_large_blocked_weights_stay_compressed(body):
    ports = "float[2,2000] x, uint8[1024,63,16] w, int8[1024,2000] wd, float[1024,63] ws"
    made = [ins.op.mnemonic for ins in anyshape.parse_onnx(parse(f"({ports}) => (y) {{{body}}}")).main.instructions]
    assert [x for x in made if x not in ("constant", "broadcast")] == ["dequantize", "transpose", "dot"]


def test_an_option_that_is_not_supported_is_refused():
    with pytest.raises(anyshape.Error, match=r"GroupQueryAttention.*'qk_output' is not supported"):
        anyshape.parse_onnx(parse(GQA % (", qk_output = 1", "")))
