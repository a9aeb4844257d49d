"""What exporters and people really hand over: spelled-out norms, withdrawn ops, and untidy files and options."""

import numpy as np
import onnx
import pytest
from frontend.onnx_cases import Case, assert_same, parse, run, sizes

import anyshape

NORMS = {
    "layer norm": """mean = ReduceMean<axes = [-1]>(x) d = Sub(x, mean) p = Pow(d, two) v = ReduceMean<axes = [-1]>(p)
                     e = Add(v, tiny) s = Sqrt(e) z = Div(d, s)""",
    "rms norm": """p = Mul(x, x) v = ReduceMean<axes = [-1]>(p) e = Add(v, tiny) s = Sqrt(e) r = Reciprocal(s)
                   z = Mul(r, x)""",
    "a power of -1/2": """p = Pow(x, two) v = ReduceMean<axes = [-1]>(p) e = Add(v, tiny) r = Pow(e, half)
                          z = Mul(x, r)""",
    "moments": """mean = ReduceMean<axes = [-1]>(x) p = Mul(x, x) q = ReduceMean<axes = [-1]>(p) m = Mul(mean, mean)
                  v = Sub(q, m) e = Add(v, tiny) s = Sqrt(e) d = Sub(x, mean) z = Div(d, s)""",
    "unit length": """p = Mul(x, x) v = ReduceSum<keepdims = 0>(p, last) s = Sqrt(v) u = Unsqueeze(s, last)
                      e = Max(u, tiny) z = Div(x, e)""",
}


@pytest.mark.parametrize("steps", NORMS.values(), ids=NORMS)
@pytest.mark.parametrize("where", ["ref", "cpu"])
def test_a_norm_that_an_fp16_model_spells_out_is_computed_in_fp32(steps, where):
    def graph(kind, code):
        casts = " ".join(f"{name} = Cast<to = {code}>({name}32)" for name in ("two", "half", "tiny"))
        numbers = "<float two32 = {2}, float half32 = {-0.5}, float tiny32 = {1e-5}, int64[1] last = {-1}>"
        return f"({kind}[n,4] x) => (z) {numbers} {{{casts} {steps}}}"

    x = [[-600, -200, 200, 600], [1000, 1100, 1300, 900], [1, 2, 3, 5]]
    (got,), (wanted,) = run(graph("float16", 10), where, 13, x=x), run(graph("double", 11), "ref", 13, x=x)
    assert_same([got], [wanted.astype(np.float16)], 1e-3)


def test_a_square_that_is_no_norm_still_overflows_in_fp16():
    graph = "(float16[n] x) => (z) {p = Mul(x, x) s = ReduceSum(p) z = Div(x, s)}"
    assert run(graph, x=[300, 1])[0].tolist() == [0, 0]


@pytest.mark.parametrize(
    "node",
    [
        "ImageScaler<scale = 0.5, bias = [1.0, -1.0]>(x)",
        "Affine<alpha = 2.0, beta = -1.0>(x)",
        "Crop<border = [1, 2, 0, 1]>(x)",
        "Crop<border = [2, 1, 0, 0], scale = [3, 2]>(x)",
        "Scale<scale = 3.0>(x)",
        "ScaledTanh<alpha = 2.0, beta = 0.5>(x)",
        "ParametricSoftplus<alpha = 2.0, beta = 0.5>(x)",
    ],
)
def test_withdrawn_ops(node):
    Case(f"(float[n,2,h,v] x) => (z) {{z = {node}}}", sizes("n h v", (1, 4, 4), (2, 7, 5)), opset=7).check("ref")


def test_a_withdrawn_op_at_an_opset_before_7_and_a_crop_beyond_the_image():
    graph = "(float[n,1,h,2] x) => (z) {z = Crop<border = [0, 1, 0, 0], scale = [2, 2]>(x)}"
    assert run(graph, opset=1, n=1, h=3)[0].shape == (1, 1, 2, 2)
    with pytest.raises(anyshape.Error, match="the end of the crop along axis 2"):
        run(graph, opset=1, n=1, h=2)


@pytest.mark.parametrize("kind", ["int8", "uint8", "int32", "int64"])
def test_shrink_on_integers(kind):
    values = [0, 1, 2, 3, 9] + [-1, -2, -3] * (kind != "uint8")
    Case(f"({kind}[n] x) => (z) {{z = Shrink<lambd = 1.5, bias = 0.5>(x)}}", [{"x": values}]).check("cpu")


@pytest.mark.parametrize("suffix", [".onnxtxt", ".textproto", ".json"])
@pytest.mark.filterwarnings("ignore:The onnxtxt format")
def test_a_text_model_as_windows_saves_it(suffix, tmp_path):
    onnx.save(parse("(float[n] x) => (z) {z = Neg(x)}"), clean := tmp_path / f"clean{suffix}")
    (path := tmp_path / f"MODEL{suffix.upper()}").write_text(clean.read_text(), "utf-8-sig", newline="\r\n")
    assert anyshape.compile(path, "ref").run([[1.0, -2.0]])[0].tolist() == [-1, 2]


def test_lists_of_integers_take_any_integer_type_that_holds_them(target):
    model = anyshape.compile(parse("(uint8[n] x) => (z) {z = Add(x, x)}"), target)
    assert model.run({"x": [1, 2, 100]})[0].tolist() == [2, 4, 200]
    for bad in ([256], [-1]):
        with pytest.raises(anyshape.Error, match=f"input 'x'.*{bad[0]} out of bounds for uint8"):
            model.run({"x": bad})
    with pytest.raises(anyshape.Error, match="must be uint8, but is float64"):
        model.run({"x": [0.5]})


def test_numpy_integers_as_options(tmp_path):
    one, source = np.int64(1), parse("(float[n,m,k] x) => (z) {z = Neg(x)}")
    dims, stated = {"n": np.array([1, 8]), "m": np.int32(2)}, {"x": ["n", "m", np.uint8(3)]}
    anyshape.compile(source, "cpu", threads=one, device=one - 1, dims=dims, input_dims=stated).save(tmp_path / "m")
    model = anyshape.load(tmp_path / "m", threads=one, device=one - 1)
    assert str(model.inputs[0]) == "x: float32[n, 2, 3]"
    assert model.run([np.ones((2, 2, 3), np.float32)])[0].sum() == -12


@pytest.mark.parametrize("kind, largest", [("int32", 2**31 - 1), ("int64", 2**63 - 1)])
def test_a_backward_slice_to_the_largest_integer_goes_all_the_way(kind, largest):
    numbers = f"<{kind}[1] back = {{-1}}, {kind}[1] zero = {{0}}, {kind}[1] far = {{{largest}}}>"
    graph = f"""(float[n] x, {kind}[1] end) => (y, z) {numbers} {{
        y = Slice(x, back, far, zero, back) z = Slice(x, back, end, zero, back)}}"""
    Case(graph, sizes("n end", (4, [largest]), (4, [1]), (3, [-2]), (2, [9]))).check("cpu")


def test_ceil_mode_holds_under_valid_padding():
    node = 'MaxPool<auto_pad = "VALID", ceil_mode = 1, kernel_shape = [2], strides = [2]>(x)'
    Case(f"(float[1,1,n] x) => (z) {{z = {node}}}", sizes("n", 4, 7)).check("ref")


@pytest.mark.parametrize("axes", ["", ", zero"])
def test_embedding_bags_are_slices_between_slices_and_may_be_empty(axes, caplog):
    graph = f"""(float[n,2] x, int64[k] offsets, int64[1] bag) => (z) <int64[1] zero = {{0}}, int64[1] one = {{1}}> {{
        next = Add(bag, one) last = Add(next, one) start = Slice(offsets, bag, next) end = Slice(offsets, next, last)
        own = Slice(x, start, end{axes}) z = ReduceMean(own, zero)}}"""
    Case(graph, [{"n": 5, "offsets": [0, 2, 2, 5], "bag": [bag]} for bag in range(3)]).check("cpu")
    assert not caplog.records  # which would tell of a compile for each value


def test_a_sum_in_a_loop_may_start_from_a_scalar():
    graph = """(float[n] x, int64 trips, float most) => (total, steps) <float zero = {0}, bool yes = {1}> {
        total, steps = Loop(trips, yes, zero) <body = body(int64 i, bool go, float[] old) => (again, new, number) {
            new = Add(old, x) number = Cast<to = 1>(i) again = Less(number, most)}>}"""
    Case(graph, sizes("n trips most", (3, 4, 9), (2, 1, 9), (2, 5, 0), (2, 5, 2), (3, 0, 9))).check("cpu")


def test_tensor_split_joins_its_lengths_from_parts_whose_own_lengths_vary():
    graph = """(float[n] x) => (a, b, c) <int64[1] three = {3}, int64[1] one = {1}> {
        n = Shape(x) short = Div(n, three) long = Add(short, one) extra = Mod(n, three) rest = Sub(three, extra)
        first = Tile(long, extra) last = Tile(short, rest) lengths = Concat<axis = 0>(first, last)
        a, b, c = Split(x, lengths)}"""
    Case(graph, sizes("n", 6, 7, 11)).check("cpu")


def test_determinants_of_any_size():
    Case("(float[b,n,n] x) => (z) {z = Det(x)}", sizes("b n", (2, 1), (3, 4), (1, 7))).check("cpu")
