"""QDQ graphs become products of integers or of fp8, whose tensors stay bytes."""

import numpy as np
import pytest
from frontend.onnx_cases import Case, feeds, parse, peer, sizes

import anyshape
from anyshape import ops, targets
from anyshape.api.model import build_of
from anyshape.compiler.dtype import DType
from anyshape.compiler.pipeline import run_passes
from anyshape.ops.views import view_chain
from anyshape.targets.base import Options
from anyshape.verify.references import interpreted


def constants(byte, zero):
    return f"<float s = {{0.023}}, float t = {{0.31}}, float u = {{0.47}}, {byte} z = {{{zero}}}>"


def requantized(name, scale):
    return f"q{name} = QuantizeLinear({name}, {scale}, z) d{name} = DequantizeLinear(q{name}, {scale}, z)"


def block(byte, zero, weights, zeros):
    """A padded and a grouped convolution, a residual add, a pooling, a join and a product."""
    offset = ", wz" * zeros
    return f"""(float[n,8,h,5] x, {weights}[8,8,3,3] w, {weights}[8,4,1,1] wg, {weights}[16,8] wm, float[8] wn,
                float[8] wb, {weights}[8] wz) => (y) {constants(byte, zero)} {{
        small = Constant<value_float = 0.001>() ws = Mul(wn, small) {requantized("x", "s")}
        dw = DequantizeLinear<axis = 0>(w, ws {offset}) a = Conv<pads = [1, 1, 1, 1]>(dx, dw, wb) r = Relu(a)
        {requantized("r", "s")}
        dg = DequantizeLinear<axis = 0>(wg, ws {offset}) b = Conv<group = 2>(dr, dg) {requantized("b", "s")}
        c = Add(db, dr) {requantized("c", "t")}
        p = MaxPool<kernel_shape = [2, 2]>(dc) {requantized("p", "t")}
        v = AveragePool<kernel_shape = [2, 2]>(dr) {requantized("v", "t")}
        j = Concat<axis = 1>(dp, dv) {requantized("j", "t")}
        l = Transpose<perm = [0, 2, 3, 1]>(dj) dm = DequantizeLinear(wm, ws {offset}) y = MatMul(l, dm)}}"""


def groups(model):
    return [ins for ins in build_of(model).program.main.walk() if isinstance(ins.op, ops.Fused)]


def products(model):
    return [ins for ins in build_of(model).program.main.walk() if isinstance(ins.op, ops.Dot | ops.Conv)]


@pytest.mark.parametrize(
    "types", [("uint8", 121, "int8", False), ("int8", -3, "int8", False), ("uint8", 130, "uint8", True)], ids=str
)
def test_a_residual_block_runs_on_bytes(types, target):
    source = parse(block(*types))
    model, session = anyshape.compile(source, target), peer(source)
    for inputs in (feeds(source, given) for given in sizes("n h", (1, 2), (3, 9))):
        (got,), (want,) = model.run(inputs), session.run(None, inputs)
        assert np.isclose(got, want, 1e-4, 1e-5).mean() > 0.97  # the rest follow a code that lay at a tie
        assert np.linalg.norm(got - want) < 0.02 * np.linalg.norm(want)
    if target != "ref":
        assert {x.inputs[0].dtype.size for x in products(model)} == {1}
        *inner, _ = groups(model)
        assert not [x for ins in inner for x in ins.shapes if x.dtype.is_float]


@pytest.mark.parametrize("where", ["cpu", "emu:gfx942"])
def test_signed_bytes_after_a_relu_need_no_kernel_to_pad_them(where, require):
    require("g++")
    graph = f"""(float[n,32,h,5] x, int8[8,32,3,3] w) => (y) {constants("int8", -128)} {{{requantized("x", "s")}
        k = Constant<value_float = 0.001>() dw = DequantizeLinear(w, k) y = Conv<pads = [1, 1, 1, 1]>(dx, dw)}}"""
    model = Case(graph, sizes("n h", (2, 3))).check(where)
    assert [x.op.before for x in products(model)] == [(1, 1)]


@pytest.mark.parametrize("byte", ["int8", "uint8"])
@pytest.mark.parametrize("weights", ["int8", "uint8"])
def test_integer_sums_are_exact_for_any_signs_and_zero_points(byte, weights):
    graph = f"""({byte}[n,6,4,5] x, {weights}[4,3,3,2] w, {weights}[5,7] wm, {byte} wx, {weights} wz) => (y, m, p, f) {{
        y = ConvInteger<pads = [1, 0, 2, 1], group = 2>(x, w, wx, wz)
        p = ConvInteger<pads = [1, 1, 1, 1], group = 2>(x, w)
        m = MatMulInteger(x, wm, wx, wz) f = Cast<to = 1>(x)}}"""
    Case(graph, sizes("n", 1, 3)).check("cpu")


def test_each_part_of_split_weights_keeps_its_own_scales():
    graph = """(uint8[n,16] x, int8[16,8] w, float[8] ws) => (y, z) <float s = {0.01}> {
        a = DequantizeLinear(x, s) b = DequantizeLinear(w, ws) low, high = Split<axis = 1, num_outputs = 2>(b)
        y = MatMul(a, low) z = MatMul(a, high)}"""
    assert all(x.dtype.is_integer for x in products(Case(graph, sizes("n", 3)).check("cpu")))


FLOAT = """(uint8[n,32] x, uint8[n,32] other, int8[32,32] w, float[32] ws, float[2,32] wb, float given) => (y)
    <float s = {0.1}> {%s y = MatMul(a, b)}"""


@pytest.mark.parametrize(
    ("operands", "reason"),
    [
        ("a = DequantizeLinear(x, given) b = DequantizeLinear(w, s)", "its input has no single, constant scale"),
        ("a = DequantizeLinear(x, s) b = DequantizeLinear<axis = 0>(w, ws)", "the scales of its weights change"),
        ("a = DequantizeLinear(x, s) b = DequantizeLinear<axis = 0, block_size = 16>(w, wb)", "the scales of its"),
        ("a = DequantizeLinear(x, s) t = DequantizeLinear(other, s) b = Transpose(t)", "its second operand is not"),
    ],
)
def test_a_product_that_stays_in_floats_says_why(operands, reason):
    model = Case(FLOAT % operands, sizes("n", 3)).check("cpu")
    assert any(note.startswith(f"computed in floats: {reason}") for ins in groups(model) for note in ins.notes)


def test_a_float_model_that_takes_bytes_gets_no_note():
    model = Case(FLOAT % "a = Cast<to = 1>(x) c = Cast<to = 1>(w) b = Mul(c, s)", sizes("n", 3)).check("cpu")
    assert not any(note.startswith("computed in floats") for ins in groups(model) for note in ins.notes)


def test_a_card_with_no_use_for_bytes_keeps_floats(require):
    require("g++")
    model = Case(FLOAT % "a = DequantizeLinear(x, s) b = DequantizeLinear(w, s)", sizes("n", 3)).check("emu:gfx1030")
    assert all(x.dtype.is_float for x in products(model))


def lowered(program, where, precision=None):
    """The program after a target's passes, and its launches."""
    program = run_passes(program, targets.resolve(where).passes(Options(precision)))
    return program, [ins for ins in program.main if isinstance(ins.op, ops.Fused)]


def coded(name, scale, code, axis=1):
    """17 is e4m3, 18 its FNUZ form and 19 e5m2."""
    return f"""q{name} = QuantizeLinear<output_dtype = {code}, axis = {axis}>({name}, {scale})
        d{name} = DequantizeLinear<axis = {axis}>(q{name}, {scale})"""


def fp8_block(inputs=17, weights=17):
    graph = f"""(float[n,16,h,5] x, float[16,16,3,3] w, float[16,16,1,1] wp, float[16] wb, float[16] wn) => (y)
        <float s = {{0.023}}, float t = {{0.31}}, float least = {{0.01}}> {{
        sizes = Abs(wn) ws = Add(sizes, least) {coded("x", "s", inputs)} {coded("w", "ws", weights, 0)}
        a = Conv<pads = [1, 1, 1, 1]>(dx, dw, wb) r = Relu(a) {coded("r", "t", inputs)} {coded("wp", "s", weights)}
        b = Conv(dr, dwp) c = Add(b, dr) {coded("c", "t", inputs)} y = Conv(dc, dwp)}}"""
    return parse(graph)


@pytest.mark.parametrize(("inputs", "weights"), [(17, 17), (19, 17)])
def test_fp8_stays_fp8_between_products(inputs, weights):
    source = fp8_block(inputs, weights)
    (program, launches), given = lowered(anyshape.parse_onnx(source), "gpu:sm_90"), feeds(source, {"n": 2, "h": 9})
    assert [x.inputs[1].dtype for x in program.main.walk() if isinstance(x.op, ops.Dot | ops.Conv)] == [DType.e4m3] * 3
    assert [x.dtype.is_fp8 for x in launches] == [True, True, True, False]
    assert not [x for ins in launches[1:] for x in ins.op.body if x.op == ops.Pointwise("div")]
    (got,), (want,) = interpreted(program)(list(given.values())), peer(source).run(None, given)
    assert np.isclose(got, want, 1e-4, 1e-3).mean() > 0.97  # the rest follow a code that lay at a tie


@pytest.mark.parametrize(
    ("where", "weights", "reason"),
    [
        ("cpu", 17, "the CPU has no matrix instructions for fp8"),
        ("gpu:sm_80", 17, "sm_80 has no matrix instructions for fp8"),
        ("gpu:sm_90", 18, "its weights are float8e4m3fnuz, and its input is e4m3"),
        ("gpu:sm_90", 3, "its weights are int8, and its input is e4m3"),
    ],
)
def test_fp8_that_is_multiplied_as_floats_says_why(where, weights, reason):
    program, _ = lowered(anyshape.parse_onnx(fp8_block(17, weights)), where)
    assert not any(x.inputs[0].dtype.is_fp8 for x in program.main.walk() if isinstance(x.op, ops.Dot | ops.Conv))
    assert any(f"computed in floats: {reason}" in ins.notes for ins in program.main)


@pytest.mark.parametrize(("code", "scale"), [(3, 0.02), (17, 0.006)])
def test_attention_gets_scaled_sums_in_fp16_from_one_product(code, scale):
    """Before their scale, which is one number, the sums would overflow."""
    projections = " ".join(f"{coded(f'w{x}', 's', code)} {x} = MatMul(dx, dw{x})" for x in "qkv")
    source = parse(f"""(float[2,n,256] x, float[256,256] wq, float[256,256] wk, float[256,256] wv) => (y)
        <float s = {{{scale}}}, float small = {{0.0001}}> {{{coded("x", "s", code)} {projections}
        t = Transpose<perm = [0, 2, 1]>(k) r = MatMul(q, t) m = Mul(r, small) p = Softmax(m) y = MatMul(p, v)}}""")
    program, launches = lowered(exact := anyshape.parse_onnx(source), "gpu:sm_90", "fp16")
    assert [x.dtype for x in launches[-1].inputs] == [DType.f16] * 3
    assert len({view_chain(x)[0] for x in launches[-1].inputs}) == 1
    (got,), (want,) = (interpreted(x)([feeds(source, {"n": 40})["x"]]) for x in (program, exact))
    assert np.linalg.norm(got - want) < 2e-3 * np.linalg.norm(want)
