"""Ops with symbolic dims and at old opsets, which the node suite lacks, against onnxruntime."""

import numpy as np
import onnx
import pytest
from frontend.onnx_cases import Case, assert_same, feeds, parse, run, sizes

import anyshape

IMAGES = sizes("n h v", (2, 7, 9), (1, 4, 4), (1, 12, 5))
IMAGE = "float[n,4,h,v] x"
ROWS = sizes("n m", (3, 5), (1, 1), (2, 70))
MATRIX = "float[n,m] x"


def on_images(body, more="", opset=21, outputs="y", runs=IMAGES):
    return Case(f"({IMAGE}{more and ', '}{more}) => ({outputs}) {body}", runs, opset)


def on_rows(body, more="", opset=21, outputs="y", runs=ROWS):
    return Case(f"({MATRIX}{more and ', '}{more}) => ({outputs}) {body}", runs, opset)


CASES = {
    "grouped dilated conv": on_images(
        "{y = Conv<group = 2, dilations = [2,1], strides = [1,2], pads = [1,0,2,1]>(x, w, wb)}",
        "float[6,2,2,3] w, float[6] wb",
    ),
    "conv padded the same": on_images('{y = Conv<auto_pad = "SAME_LOWER", strides = [2,3]>(x, w)}', "float[3,4,4,2] w"),
    "conv in three dims": Case(
        "(float[n,2,h,v,3] x, float[4,2,2,3,2] w) => (y) {y = Conv<pads = [0,1,0,1,1,1]>(x, w)}", IMAGES
    ),
    "grouped transposed conv": on_images(
        "{y = ConvTranspose<group = 2, strides = [2,3], pads = [1,0,0,2], output_padding = [1,2]>(x, w, wb)}",
        "float[4,3,3,4] w, float[6] wb",
    ),
    "dilated transposed conv": on_images(
        "{y = ConvTranspose<strides = [1,2], dilations = [2,3]>(x, w)}", "float[4,2,3,2] w"
    ),
    "ceil-mode pools": on_images(
        """{y, i = MaxPool<kernel_shape = [3,2], strides = [2,2], pads = [1,0,1,0], ceil_mode = 1>(x)
            z = AveragePool<kernel_shape = [3,2], strides = [2,2], pads = [1,0,1,0], ceil_mode = 1>(x)
            c = AveragePool<kernel_shape = [3,2], strides = [2,2], pads = [1,0,1,0], ceil_mode = 1,
                            count_include_pad = 1>(x)}""",
        outputs="y, i, z, c",
    ),
    "global pools": on_images("{y = GlobalMaxPool(x) z = GlobalLpPool<p = 3>(x)}", outputs="y, z"),
    "resize by constant scales": on_images(
        """<float[4] up = {1,1,2,2}, float[4] odd = {1,1,0.7,1.5}>
           {y = Resize(x, "", up) z = Resize<mode = "linear">(x, "", odd) c = Resize<mode = "cubic">(x, "", up)}""",
        outputs="y, z, c",
        runs=[*IMAGES, {"n": 1, "h": 10, "v": 10}],
    ),
    "resize to another tensor's size": on_images(
        """{s = Shape(like) y = Resize<mode = "linear", coordinate_transformation_mode = "align_corners">(x, "", "", s)
            z = Resize<mode = "linear", antialias = 1>(x, "", "", s)}""",
        "float[n,4,a,b] like",
        outputs="y, z",
        runs=sizes("n h v a b", (2, 7, 9, 3, 4), (1, 4, 4, 9, 7)),
    ),
    "norms of images": on_images(
        """{y = InstanceNormalization(x, w, wb) z = GroupNormalization<num_groups = 2>(x, w, wb) a = Abs(w)
            b = BatchNormalization(x, w, wb, wb, a) l = LRN<size = 3>(x)}""",
        "float[4] w, float[4] wb",
        outputs="y, z, b, l",
    ),
    "grid sample": on_images(
        '{y = GridSample<padding_mode = "reflection">(x, g) z = GridSample<mode = "cubic">(x, g)}',
        "float[n,3,h,2] g",
        outputs="y, z",
    ),
    "pads of every mode": on_images(
        """<int64[8] p = {0,0,2,1,0,0,3,0}> {y = Pad<mode = "reflect">(x, p) z = Pad<mode = "edge">(x, p)
           r = Pad<mode = "wrap">(x, p) c = Pad(x, p)}""",
        outputs="y, z, r, c",
    ),
    "einsum": Case(
        """(float[n,3,m] a, float[m,2] b, float[n,m,m] c) => (y, z, t)
           {y = Einsum<equation = "nik,kj,nkl->jil">(a, b, c) z = Einsum<equation = "...ii->...i">(c)
            t = Einsum<equation = "...k,kj">(a, b)}""",
        sizes("n m", (2, 4), (1, 1)),
    ),
    "selection": on_rows(
        """<int64[1] k = {1}, float zero = {0}> {y, i = TopK(x, k) p = Greater(x, zero) z = NonZero(p) r = Round(x)
           u, f, g, c = Unique<sorted = 0>(r) a = ArgMin<axis = 1, select_last_index = 1>(r)}""",
        outputs="y, i, z, u, f, g, c, a",
    ),
    "scans": on_rows(
        "<int64 a = {1}, int64 b = {0}> {y = CumSum<exclusive = 1, reverse = 1>(x, a) z = CumSum(x, b)}", outputs="y, z"
    ),
    "an uneven split": on_rows(
        "{y, z = Split<axis = 1, num_outputs = 2>(x)}", outputs="y, z", runs=sizes("n m", (2, 5), (1, 2))
    ),
    "a sequence": Case(
        """(float[n,3] x) => (y, z, l) <int64 last = {-1}>
           {s = SplitToSequence<axis = 1, keepdims = 0>(x) y = SequenceAt(s, last) e = SequenceErase(s)
            t = SequenceInsert(e, y, last) z = ConcatFromSequence<axis = -1, new_axis = 1>(t) l = SequenceLength(e)}""",
        sizes("n", 1, 4),
    ),
    "sizes that pass through floats": on_rows(
        """<float half = {0.3}> {s = Shape(x) f = Cast<to = 1>(s) g = Mul(f, half) c = Ceil(g) t = Cast<to = 7>(c)
           y = ConstantOfShape(t)}"""
    ),
    "an integer conv": Case(
        """(uint8[n,4,h,v] x, uint8[6,2,3,3] w, uint8 xz, uint8 wz) => (y, z)
           {y = ConvInteger<group = 2, pads = [1,1,1,1]>(x, w, xz) z = ConvInteger<group = 2, pads = [1,0,1,0]>
           (x, w, xz, wz)}""",
        IMAGES,
    ),
    "dynamic quantisation": on_rows(
        "{y, s, z = DynamicQuantizeLinear(x)}", outputs="y, s, z", runs=[*ROWS, {"x": [[0, 0]]}]
    ),
    "quantising to narrow types and back": on_rows(
        """<float s = {0.003}, float t = {0.25}>
           {a = QuantizeLinear<output_dtype = 22>(x, t) y = DequantizeLinear(a, t)
            b = Div(x, s) c = Cast<to = 17>(b) z = Cast<to = 1>(c) d = Cast<to = 19>(b) e = Cast<to = 1>(d)}""",
        outputs="y, z, e",
    ),
    "opset 7 attributes": on_images(
        """{a = Slice<starts = [1], ends = [-1], axes = [2]>(x) b = Pad<pads = [0,0,1,0,0,0,0,2], value = 3.0>(a)
            c = Clip<min = -0.5, max = 2.0>(b) y, z = Split<axis = 1, split = [1,3]>(c) d = Squeeze<axes = [1]>(y)
            e = Unsqueeze<axes = [0]>(d) r = ReduceSum<axes = [1,2]>(e) t, i = TopK<k = 2>(x)
            u = Upsample<scales = [1.0,1.0,2.0,3.0]>(x) o = Dropout(x)}""",
        opset=7,
        outputs="z, r, t, i, u, o",
    ),
    "opset 9 upsample": on_images('<float[4] s = {1,1,2,1.5}> {y = Upsample<mode = "linear">(x, s)}', opset=9),
    "opset 10 resize": on_images("<float[4] s = {1,1,0.6,1.5}> {y = Resize(x, s)}", opset=10),
    "opset 11 softmaxes take every later axis": on_images(
        "{y = Softmax(x) z = LogSoftmax<axis = 2>(x) m = Hardmax(x)}", opset=11, outputs="y, z, m"
    ),
    "opset 18 group norm scales by group": on_images(
        "{y = GroupNormalization<num_groups = 2>(x, w, wb)}", "float[2] w, float[2] wb", opset=18
    ),
    "causal grouped attention with a past": Case(
        """(float[n,4,m,8] q, float[n,2,m,8] k, float[n,2,m,6] v, float[n,2,p,8] pk, float[n,2,p,6] pv) => (y, a, b)
           {y, a, b = Attention<is_causal = 1>(q, k, v, "", pk, pv)}""",
        sizes("n m p", (2, 3, 4), (1, 1, 9)),
        opset=23,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_onnxruntime(name, target):
    CASES[name].check(target)


@pytest.mark.parametrize("left", ["uint8", "int8"])
@pytest.mark.parametrize("right", ["uint8", "int8"])
def test_integer_products_are_exact(left, right, target):
    """Against NumPy, since onnxruntime's own sums saturate on AVX2."""
    ports = f"{left}[n,m,300] a, {right}[300,5] b, {left}[m] az, {right}[5] bz"
    model = parse(f"({ports}) => (y) {{y = MatMulInteger(a, b, az, bz)}}")
    compiled = anyshape.compile(model, target)
    for given in ROWS:
        inputs = feeds(model, given)
        a, b, a_zero, b_zero = map(np.int32, inputs.values())
        assert_same(compiled.run(inputs), [(a - a_zero[:, None]) @ (b - b_zero)])


def test_reads_int4_and_fp8_weights(target):
    model = parse(
        """(float[n,4] x) => (y, z) <float s = {0.5}>
           {a = DequantizeLinear(i, s) y = MatMul(x, a) z = DequantizeLinear(f, s)}"""
    )
    codes, floats = np.arange(-8, 4).reshape(4, 3), [-448, 0.015625, 1.75]
    model.graph.initializer.append(onnx.helper.make_tensor("i", onnx.TensorProto.INT4, [4, 3], codes.ravel()))
    model.graph.initializer.append(onnx.helper.make_tensor("f", onnx.TensorProto.FLOAT8E4M3FN, [3], floats))
    x = feeds(model, {"n": 2})["x"]
    assert_same(anyshape.compile(model, target).run([x]), [x @ np.float32(codes / 2), np.float32(floats) / 2])


def test_a_transposed_conv_multiplies_no_inserted_zeros():
    graph = "(float[1,6,n] x, float[6,5,16] w) => (y) {y = ConvTranspose<strides = [8], pads = [4,4]>(x, w)}"
    (conv,) = (ins for ins in anyshape.parse_onnx(parse(graph)).main if ins.op.mnemonic == "conv")
    assert conv.inputs[1].shape.elements == 6 * 5 * 16
    assert conv.dims[1] == conv.inputs[0].dims[1] + 1


RANDOM = """(float[n] x, float[1,3] p) => (u, g, h, c)
    {u = RandomUniformLike<low = 2.0, high = 4.0, seed = 1.0>(x) g = RandomNormalLike<mean = 1.0, scale = 3.0>(x)
     h = RandomNormalLike<mean = 1.0, scale = 3.0>(x) l = Log(p) c = Multinomial<sample_size = 20000>(l)}"""


def test_random_ops_have_their_distributions_and_repeat(target):
    given = {"n": 20000, "p": [[0.1, 0.6, 0.3]]}
    inputs = feeds(parse(RANDOM), given)
    uniform, normal, other, classes = outputs = anyshape.compile(parse(RANDOM), target, seed=3).run(inputs)
    assert uniform.min() >= 2 and uniform.max() < 4
    np.testing.assert_allclose([uniform.mean(), uniform.std()], [3, 3**-0.5], atol=0.02)
    np.testing.assert_allclose([normal.mean(), normal.std(), np.mean(abs(normal - 1) < 3)], [1, 3, 0.683], atol=0.07)
    assert abs(np.corrcoef(normal, other)[0, 1]) < 0.03
    assert abs(np.corrcoef(uniform[1:], uniform[:-1])[0, 1]) < 0.03
    np.testing.assert_allclose(np.bincount(classes[0]) / 20000, [0.1, 0.6, 0.3], atol=0.015)
    assert_same(outputs, anyshape.compile(parse(RANDOM), "ref", seed=3).run(inputs), 1e-3)


def test_dropout_in_training_keeps_the_mean(target):
    graph = "(float[n] x, float r, bool t) => (y, m) {y, m = Dropout(x, r, t)}"
    y, kept = run(graph, target, x=np.ones(20000), r=0.75, t=True)
    assert abs(kept.mean() - 0.25) < 0.015
    np.testing.assert_array_equal(y, kept * np.float32(4))


def test_overlapping_bool_columns_stay_true(target):
    graph = """(bool[1,2,3] x) => (z) <int64[1] image = {4}, int64[1] block = {2}> {z = Col2Im(x, image, block)}"""
    (z,) = run(graph, target, x=[[[True, True, False], [True, False, False]]])
    assert z.tolist() == [[[True, True, False, False]]]
