"""A small network of each family in the zoo, spelled as exporters spell it, compiled once and run at several sizes."""

import pytest
from frontend.onnx_cases import Case, parse, sizes

import anyshape
from anyshape.api.model import build_of
from anyshape.targets.plan.abi import site_groups

CONSTANTS = """<int64 i0 = {0}, int64 i1 = {1}, int64[1] v0 = {0}, int64[1] v1 = {1}, int64[1] v2 = {2},
    int64[1] v3 = {3}, int64[1] v4 = {4}, int64[1] v8 = {8}, int64[1] m1 = {-1}, int64[1] end = {9223372036854775807},
    int64[2] v12 = {1,2}, float zero = {0}, float small = {0.02}, float two = {2}, float eps = {1e-5},
    float low = {-3.4e38}>"""

ENCODER = f"""(int64[b,s] ids, bool[b,s] seen, float[3,16] wword, float[40,16] wplace, float[16,16] wq, float[16,16] wk,
    float[16,16] wv, float[16,24] wup, float[24,16] wdown, float[16] wg, float[16] wb) => (y, first) {CONSTANTS} {{
    dims = Shape(ids) batch = Slice(dims, v0, v1) length = Gather(dims, i1) seq = Unsqueeze(length, v0)
    words = Gather(wword, ids) places = Slice(wplace, v0, seq) sum = Add(words, places)
    x = LayerNormalization(sum, wg, wb)
    split = Concat<axis = 0>(batch, seq, m1, v8) merged = Concat<axis = 0>(batch, seq, m1)
    q0 = MatMul(x, wq) q1 = Reshape(q0, split) q = Transpose<perm = [0,2,1,3]>(q1)
    k0 = MatMul(x, wk) k1 = Reshape(k0, split) k = Transpose<perm = [0,2,3,1]>(k1)
    u0 = MatMul(x, wv) u1 = Reshape(u0, split) u = Transpose<perm = [0,2,1,3]>(u1)
    mask = Unsqueeze(seen, v12) bias = Where(mask, zero, low) raw = MatMul(q, k) scaled = Mul(raw, small)
    scores = Add(scaled, bias) p = Softmax(scores) bad = IsNaN(p) safe = Where(bad, zero, p) o0 = MatMul(safe, u)
    o1 = Transpose<perm = [0,2,1,3]>(o0) o = Reshape(o1, merged) r = Add(o, x)
    mean = ReduceMean(r, m1) centred = Sub(r, mean) squares = Pow(centred, two) variance = ReduceMean(squares, m1)
    padded = Add(variance, eps) deviation = Sqrt(padded) n = Div(centred, deviation)
    up = MatMul(n, wup) act = Gelu(up) y = MatMul(act, wdown) first = Gather<axis = 1>(y, i0)
}}"""

DECODER = f"""(float[b,s,16] x, bool[b,total] seen, float[b,1,past,8] pk, float[b,1,past,8] pv, float[16,16] wq,
    float[16,8] wk, float[16,8] wv, float[8] wfreq) => (y, nk, nv) {CONSTANTS} {{
    batch = Shape<end = 1>(x) seq = Shape<start = 1, end = 2>(x) before = Shape<start = 2, end = 3>(pk)
    after = Add(before, seq) from = Squeeze(before) to = Squeeze(after) rows = Range(from, to, i1)
    keys = Range(i0, to, i1)
    column = Unsqueeze(rows, v1) turn = Cast<to = 1>(column) angle = Mul(turn, wfreq) cos = Cos(angle) sin = Sin(angle)
    squares = Mul(x, x) mean = ReduceMean(squares, m1) root = Sqrt(mean) inverse = Reciprocal(root) n = Mul(x, inverse)
    split = Concat<axis = 0>(batch, seq, m1, v8)
    q0 = MatMul(n, wq) q1 = Reshape(q0, split) q2 = Transpose<perm = [0,2,1,3]>(q1)
    head = Slice(q2, v0, v4, v3) tail = Slice(q2, v4, end, v3) minus = Neg(tail) swapped = Concat<axis = -1>
    (minus, head)
    qc = Mul(q2, cos) qs = Mul(swapped, sin) q = Add(qc, qs)
    k0 = MatMul(n, wk) k1 = Unsqueeze(k0, v1) nk = Concat<axis = -2>(pk, k1)
    u0 = MatMul(n, wv) u1 = Unsqueeze(u0, v1) nv = Concat<axis = -2>(pv, u1)
    grouped = Concat<axis = 0>(batch, v1, v2, after, v8) flat = Concat<axis = 0>(batch, v2, after, v8)
    k2 = Unsqueeze(nk, v2) k3 = Expand(k2, grouped) k4 = Reshape(k3, flat) k = Transpose<perm = [0,1,3,2]>(k4)
    u2 = Unsqueeze(nv, v2) u3 = Expand(u2, grouped) u = Reshape(u3, flat)
    causal = LessOrEqual(keys, column) given = Gather<axis = 1>(seen, keys) spread = Unsqueeze(given, v12)
    mask = And(causal, spread) bias = Where(mask, zero, low)
    raw = MatMul(q, k) scaled = Mul(raw, small) scores = Add(scaled, bias) p = Softmax(scores) y = MatMul(p, u)
}}"""

RESNET = """(float[n,3,h,v] x, float[8,3,5,5] w, float[8] wb, float[8,8,3,3] w1, float[8,8,1,1] w2, float[5,8] wf)
    => (y) {
    c = Conv<strides = [2,2], pads = [2,2,2,2]>(x, w, wb) a = Tanh(c)
    p = MaxPool<kernel_shape = [3,3], strides = [2,2], pads = [1,1,1,1]>(a)
    c1 = Conv<strides = [2,2], pads = [1,1,1,1]>(p, w1, wb) c2 = Conv<strides = [2,2]>(p, w2) s = Add(c1, c2)
    r = Relu(s)
    g = GlobalAveragePool(r) f = Flatten(g) y = Gemm<transB = 1>(f, wf)
}"""

VIT = f"""(float[n,3,8,8] x, float[16,3,4,4] w, float[1,1,16] wclass, float[1,5,16] wplace) => (y) {CONSTANTS} {{
    c = Conv<strides = [4,4]>(x, w) lead = Shape<end = 2>(c) flat = Concat<axis = 0>(lead, m1) r = Reshape(c, flat)
    patches = Transpose<perm = [0,2,1]>(r) batch = Shape<end = 1>(x) stated = Concat<axis = 0>(batch, m1, m1)
    kept = Equal(stated, m1) dims = Where(kept, v1, stated) class = Expand(wclass, dims)
    tokens = Concat<axis = 1>(class, patches) t = Add(tokens, wplace) s = Tanh(t)
    y = Attention<q_num_heads = 2, kv_num_heads = 2>(s, s, t)
}}"""

WHISPER = """(float[n,4,20] x, float[8,4,3] w, float[8,8,3] w1, float[8] wb, float[10,8] wplace) => (y) {
    c = Conv<pads = [1,1]>(x, w, wb) g = Gelu(c) d = Conv<pads = [1,1], strides = [2]>(g, w1, wb) e = Gelu(d)
    t = Transpose<perm = [0,2,1]>(e) s = Add(t, wplace) y = LayerNormalization(s, wb, wb)
}"""

QUANTISED = """(int64[b,s] ids, uint8[3,16] wword, uint8[16,8] w, uint8 wz, float[8] wb) => (y) <float step = {0.01}> {
    codes = Gather(wword, ids) x = DequantizeLinear(codes, step, wz) q, scale, offset = DynamicQuantizeLinear(x)
    p = MatMulInteger(q, w, offset, wz) f = Cast<to = 1>(p) both = Mul(scale, step) m = Mul(f, both) y = Add(m, wb)
}"""

VOICE = f"""(float[1,4,n] x, float[n] logs, float[4,2,4] w, float[1,2,3] w1) => (y) {CONSTANTS} {{
    wide = Greater(logs, zero) found = NonZero(wide) at = Transpose(found) picked = GatherND(logs, at)
    tamed = Tanh(picked) all = ScatterND(logs, at, tamed) exact = Exp(all) lengths = Ceil(exact)
    ends = CumSum(lengths, i0) starts = Sub(ends, lengths) sum = ReduceSum<keepdims = 0>(lengths) count = Cast<to = 7>
    (sum)
    steps = Range(i0, count, i1) frames = Cast<to = 1>(steps) e = Unsqueeze(ends, v1) s = Unsqueeze(starts, v1)
    early = Less(frames, e) late = GreaterOrEqual(frames, s) within = And(early, late) path = Cast<to = 1>(within)
    spread = MatMul(x, path) up = ConvTranspose<strides = [2], pads = [1,1]>(spread, w) a = LeakyRelu(up)
    y = Conv<dilations = [3], pads = [3,3]>(a, w1)
}}"""

NETWORKS = {
    "encoder": Case(ENCODER, sizes("b s", (2, 9), (1, 1), (3, 37))),
    "decoder": Case(DECODER, sizes("b s past total", (2, 5, 7, 12), (1, 11, 0, 11), (3, 1, 19, 20))),
    "resnet": Case(RESNET, sizes("n h v", (2, 32, 32), (1, 19, 41), (3, 1, 1))),
    "vit": Case(VIT, sizes("n", 1, 3), opset=23),
    "whisper": Case(WHISPER, sizes("n", 1, 3)),
    "quantised": Case(QUANTISED, sizes("b s", (2, 9), (1, 1))),
    "voice": Case(VOICE, sizes("n", 7, 23, 1)),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_fuses_and_agrees_with_onnxruntime(name, target):
    case = NETWORKS[name]
    model = case.check(target)
    if target != "ref":
        assert 0 < len(model.launches) < len(parse(case.graph, case.opset).graph.node)
        kinds = [group.op.kind for group in site_groups(build_of(model).program.main)]
        assert kinds.count("attention") == (name in ("encoder", "decoder", "vit"))


@pytest.mark.parametrize("name", NETWORKS)
def test_reads_back_only_the_sizes_that_depend_on_data(name):
    program = anyshape.parse_onnx(parse(NETWORKS[name].graph, NETWORKS[name].opset))
    assert sum(bool(ins.op.binds) for ins in program.main) == (2 if name == "voice" else 0)
