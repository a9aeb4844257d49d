"""Kinds of graph that compilers are known to get wrong, each checked across its kind."""

import numpy as np
import pytest
from frontend.onnx_cases import Case, assert_same, feeds, parse, run, sizes
from models import onnx_model

import anyshape

f32, i64 = np.float32, np.int64


def count(*dims):
    return np.arange(np.prod(dims), dtype=f32).reshape(dims)


def test_either_symbolic_dim_may_be_one_and_broadcast(target):
    graph = """(float[n,4] x, float[m,4] y, float[2,4] k, float[n,2,3] a, float[m,3,2] b) => (lo, hi, w, p, e)
               {lo = Min(x, k) hi = Sub(x, y) c = Less(x, y) w = Where(c, y, x) p = MatMul(a, b)
                s = Shape(y) e = Expand(x, s)}"""
    compiled = Case(graph, sizes("n m", (1, 3), (2, 1), (2, 2), (1, 1))).check(target)
    with pytest.raises(anyshape.Error, match="must be 1 or equal"):
        compiled.run(feeds(parse(graph), {"n": 2, "m": 3}))


@pytest.mark.parametrize("shape, wanted", [([2, -1], (2, 12)), ([2, 0, 1, -1], (2, 3, 1, 4)), ([0, 0, -1], (2, 3, 4))])
def test_a_reshape_target_holds_zero_and_minus_one(shape, wanted, target):
    declared = f"int64[{len(shape)}] s"
    constant = f"(float[n,3,4] x) => (y) <{declared} = {{{str(shape)[1:-1]}}}> {{y = Reshape(x, s)}}"
    for graph in (constant, f"(float[n,3,4] x, {declared}) => (y) {{y = Reshape(x, s)}}"):
        assert_same(run(graph, target, x=count(2, 3, 4), s=shape), [count(*wanted)])


@pytest.mark.parametrize(
    "bounds, wanted", [((9, 0, -3), [9, 6, 3]), ((-2, 2**63 - 1, 1), [8, 9]), ((1, -(2**63), -1), [1, 0])]
)
def test_a_slice_steps_backwards_or_has_no_end(bounds, wanted, target):
    graph = '(float[n] x, int64[1] s, int64[1] e, int64[1] p) => (y) {y = Slice(x, s, e, "", p)}'
    assert_same(run(graph, target, x=count(10), **dict(zip("sep", i64(bounds)[:, None]))), [f32(wanted)])


def test_indices_count_from_the_end(target):
    graph = """(float[n] x, int64[3] k, float[3] u) => (g, e, d, s, t, c) <int64[1] a = {1}, int64 last = {-1}>
               {g = Gather(x, k) j = Cast<to = 6>(k) e = GatherElements(x, j) q = Unsqueeze(k, a) d = GatherND(x, q)
                s = ScatterElements(x, k, u) t = ScatterND(x, q, u) c = Gather(x, last)}"""
    picked, placed = f32([5, 3, 1]), f32([9, 2, 8, 4, 7])
    assert_same(run(graph, target, x=count(5) + 1, k=[-1, -3, 0], u=[7, 8, 9]), [*[picked] * 3, placed, placed, f32(5)])


def test_reductions_and_products_run_over_nothing(target):
    graph = """(float[1,n] x, float[n,2] k) => (s, p, hi, lo, l, m, e) <int64[1] a = {1}>
               {s = ReduceSum(x, a) p = ReduceProd(x, a) hi = ReduceMax(x, a) lo = ReduceMin(x, a)
                l = ReduceLogSumExp(x, a) m = MatMul(x, k) e = Softmax(x)}"""
    reduced = [f32([[value]]) for value in (0, 1, -np.inf, np.inf, -np.inf)]
    assert_same(run(graph, target, n=0), [*reduced, np.zeros((1, 2), f32), np.zeros((1, 0), f32)])


def test_a_narrowing_cast_between_two_others_still_narrows(target):
    graph = """(float[n] x, int32[n] k) => (b, h, i)
               {t = Cast<to = 6>(x) b = Cast<to = 9>(t) u = Cast<to = 10>(x) h = Cast<to = 1>(u)
                v = Cast<to = 3>(k) i = Cast<to = 7>(v)}"""
    x = f32([-0.2, 0.1, 2049])
    wanted = [np.array([False, False, True]), f32(np.float16(x)), i64([44, -128, 5])]
    assert_same(run(graph, target, x=x, k=[300, 128, 5]), wanted, 0)


@pytest.mark.parametrize(
    "producer", ["MaxPool<kernel_shape = [2,2]>(x)", "Conv(x, w)", "MatMul(x, w)", "Softmax(x)", "ReduceMax(x)"]
)
def test_a_fused_value_has_a_second_user(producer, target):
    graph = f"(float[n,1,2,2] x, float[1,1,2,2] w) => (z, p) {{p = {producer} r = Relu(p) z = Add(p, r)}}"
    Case(graph, [{"x": -1 - count(1, 1, 2, 2)}, {"n": 3}]).check(target)


def test_a_variance_lies_far_from_zero(target):
    graph = """(float[1,1,n] x) => (l, i, g, m) <float[4] s = {1,1,1,1}, float[1] one = {1}, float[1] zero = {0}>
               {l = LayerNormalization(x, s) i = InstanceNormalization(x, one, zero)
                g = GroupNormalization<num_groups = 1>(x, one, zero) m = MeanVarianceNormalization<axes = [2]>(x)}"""
    assert_same(run(graph, target, x=40000 + count(1, 1, 4)), [f32([[[-1.34164, -0.44721, 0.44721, 1.34164]]])] * 4)


def test_attention_has_a_fully_masked_row(target):
    graph = """(float[1,1,n,2] q, float[1,1,n,2] v, bool[n,n] m, float[n,n] a, float[n,n] low) => (y, z, u)
               {y = Attention(q, q, v, m) z = Attention(q, q, v, a) u = Attention(q, q, v, low)}"""
    seen = np.array([[0, 0], [1, 1]], bool)
    masks = {"m": seen, "a": np.where(seen, 0, -np.inf), "low": np.where(seen, 0, np.finfo(f32).min)}
    zeroed, even = f32([[[[0, 0], [1, 2]]]]), f32([[[[1, 2], [1, 2]]]])
    assert_same(run(graph, target, 23, q=0 * count(1, 1, 2, 2), v=count(1, 1, 2, 2), **masks), [zeroed, zeroed, even])


def test_int64_arithmetic_passes_32_and_53_bits(target):
    graph = """(int64[n] x, int64[n] a) => (m, d, s, c, p) <int64 b = {1000}, int64 first = {0}>
               {t = Mul(x, a) m = Mod(t, b) d = Div(t, b) s = ReduceSum(t) c = CumSum(t, first) p = MatMul(x, a)}"""
    x, a = i64([100001, -(2**31) - 1]), i64([100003, 2**27 + 1])
    t = x * a
    wanted = [t % 1000, np.sign(t) * (abs(t) // 1000), t.sum(keepdims=True), t.cumsum(), t.sum()]
    assert_same(run(graph, target, x=x, a=a), wanted)


@pytest.mark.parametrize("rounding, wanted", [("ceil", [1, 5, 8, 11, 15, 18]), ("floor", [1, 4, 8, 11, 14, 18])])
def test_a_nearest_resize_lands_on_ties(rounding, wanted, target):
    graph = f"""(float[1,n] x) => (y) <int64[2] s = {{1,6}}>
                {{y = Resize<nearest_mode = "round_prefer_{rounding}">(x, "", "", s)}}"""
    assert_same(run(graph, target, x=count(1, 20)), [f32([wanted])])


@pytest.mark.parametrize("op, wanted", [("AveragePool", 2), ("MaxPool", 3), ("LpPool", 10**0.5)])
def test_no_ceil_mode_window_starts_in_the_padding(op, wanted, target):
    graph = f"(float[1,1,n] x) => (y) {{y = {op}<kernel_shape = [3], strides = [3], pads = [1,1], ceil_mode = 1>(x)}}"
    assert_same(run(graph, target, 22, x=[[[1, 3]]]), [f32([[[wanted]]])])


def test_outputs_that_no_kernel_computes_belong_to_the_caller(target):
    graph = """(float x, float[n] v) => (c, x, i, r, r2, s)
               {c = Constant<value = float {0}>() i = Identity(v) r = Neg(v) r2 = Identity(r) s = Shape(v)}"""
    compiled, inputs = anyshape.compile(parse(graph), target), [np.array(2.5, f32), f32([1, 2])]
    for _ in range(2):
        outputs = compiled.run(inputs)
        assert_same(outputs, [f32(0), f32(2.5), f32([1, 2]), f32([-1, -2]), f32([-1, -2]), i64([2])])
        for position, y in enumerate(outputs):
            y[...] = position + 10
        assert [y.max() for y in outputs] == list(range(10, 16))


def test_a_reshape_whose_count_of_elements_is_equal_only_by_a_guard(target):
    """A reduction's kernel must not store a value from before such a reshape as though it had one element a row."""
    text = """(float[a, 3, a, a] x) => (float[] peak, float[] rest) {
        padded = Pad(x, pads)
        lead = Shape<end = 2>(padded)  third = Shape<start = 2, end = 3>(padded)  square = Mul(third, third)
        dims = Concat<axis = 0>(lead, square)  flat = Reshape<allowzero = 1>(padded, dims)
        peak = ReduceMax(flat, zero)  rest = Neg(flat)
    }"""
    model = anyshape.compile(onnx_model(text, pads=np.int64([2, 1, 0, 0, 1, -1, -1, -1]), zero=np.int64([0])), target)
    for a in (2, 4):
        x = np.arange(3 * a**3, dtype=np.float32).reshape(a, 3, a, a) + 1
        flat = np.pad(x[:, :-1, :-1, :-1], [(2, 1), (1, 0), (0, 0), (0, 0)]).reshape(a + 3, 3, -1)
        peak, rest = model.run([x])
        np.testing.assert_array_equal(peak, flat.max(0, keepdims=True))
        np.testing.assert_array_equal(rest, -flat)
