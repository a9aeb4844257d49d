"""Under precision="fp16", nothing overflows or flushes in silence."""

import numpy as np
import onnx
import onnxruntime
import pytest
from models import normal, onnx_model

import anyshape
import anyshape.provider
from anyshape import ops
from anyshape.api import saving
from anyshape.api.model import build_of, executable_of
from anyshape.api.recipe import Recipe
from anyshape.compiler.pipeline import run_passes
from anyshape.driver import main
from anyshape.driver.demo import encoder
from anyshape.passes import calibrate
from anyshape.targets import cache
from anyshape.targets.plan import overflow

EYE = np.eye(16, dtype=np.float32)
MILD, HOT = normal(3, 16), 9000 + 100 * normal(3, 16)
RMS_NORM = "p = Mul(r, r) m = ReduceMean<axes = [-1]>(p) s = Sqrt(m) y = Div(r, s)"

compiled = pytest.mark.parametrize("target", ["cpu", "emu:gfx942"], indirect=True)


def named(graph, **weights):
    """A model whose nodes have the names of their outputs."""
    model = onnx_model(graph, opset=17, **weights)
    for node in model.graph.node:
        node.name = node.output[0]
    return model


def two_layers(tail="y = Identity(r)", output="float[n, 16] y"):
    """On HOT, only `h` is too large."""
    graph = f"(float[n, 16] x) => ({output}) {{ h = MatMul(x, up) a = Relu(h) r = MatMul(a, down) {tail} }}"
    return named(graph, up=10 * EYE, down=normal(16, 16) / 16)


def error(model, source, inputs):
    ((got,), (want,)) = model.run(inputs), anyshape.compile(source, "ref").run(inputs)
    return np.linalg.norm(got.astype(np.float64) - want) / np.linalg.norm(want.astype(np.float64))


def products(model):
    found = (x for x in build_of(model).program.main.walk() if isinstance(x.op, ops.Dot))
    return [x.inputs[0].dtype.name for x in found]


def warnings(caplog):
    return [x.getMessage() for x in caplog.records if x.levelname == "WARNING"]


# What can be seen at compile time


@pytest.mark.parametrize("factor", [1e-9, 1e-6, 3e4, 1e7])
@pytest.mark.parametrize("where", ["weight", "scalar", "table"])
def test_an_extreme_constant_keeps_wide_what_follows_it_up_to_a_norm(where, factor):
    w, v = normal(16, 16), normal(16, 16, seed=1)
    head, weights = {
        "weight": ("h = MatMul(x, w)", {"w": w * factor}),
        "scalar": ("g = MatMul(x, w) h = Mul(g, c)", {"w": w, "c": np.float32(factor)}),
        "table": ("i = ArgMax<axis = 1, keepdims = 0>(x) h = Gather(w, i)", {"w": normal(300, 16) * factor}),
    }[where]
    graph = f"(float[n, 16] x) => (float[n, 16] z) {{ {head} r = MatMul(h, v) {RMS_NORM} z = MatMul(y, v) }}"
    model = anyshape.compile(source := named(graph, v=v, **weights), "ref", precision="fp16")
    assert error(model, source, [MILD]) < 2e-3
    assert products(model)[-2:] == ["f32", "f16"]


def test_tiny_weights_survive_being_joined_to_others(target):
    graph = "(float[n, 16] x) => (float[n, 16] y) { a = MatMul(x, v) b = MatMul(x, w) s = Sigmoid(a) y = Mul(s, b) }"
    source = named(graph, v=normal(16, 16), w=1e-9 * normal(16, 16, seed=1))
    assert error(anyshape.compile(source, target, precision="fp16"), source, [MILD]) < 2e-3


@pytest.mark.parametrize("scale, dtype", [(1e-3, "f16"), (1e-10, "f32")])
def test_a_compressed_weight_counts_by_its_decoded_values(scale, dtype):
    graph = "(float[n, 16] x) => (float[n, 16] y) { w = DequantizeLinear(q, s, z) h = MatMul(x, w) y = MatMul(h, w) }"
    source = named(graph, q=(128 + 30 * normal(16, 16)).astype(np.uint8), s=np.float32(scale), z=np.uint8(128))
    model = anyshape.compile(source, "cpu", precision="fp16")
    assert error(model, source, [MILD]) < 2e-3 and products(model) == [dtype] * 2
    assert any(isinstance(x.op, ops.Dequantize) for x in build_of(model).program.main.walk())


def test_a_few_dead_channels_leave_a_product_narrow():
    w = normal(16, 64)
    w[:, [3, 4, 20, 41]] *= 1e-9
    source = named("(float[n, 16] x) => (float[n, 64] y) { y = MatMul(x, w) }", w=w)
    assert products(anyshape.compile(source, "ref", precision="fp16")) == ["f16"]


def test_a_residual_that_two_large_gains_feed_stays_wide(caplog):
    graph = f"""(float[n, 16] x) => (float[n, 16] y) {{
        h = MatMul(x, up) a = Relu(h) d = MatMul(a, down) r = Add(x, d) {RMS_NORM} }}"""
    source = named(graph, up=2 + normal(16, 32) / 2, down=9 + normal(32, 16))
    model = anyshape.compile(source, "cpu", precision="fp16")
    assert error(model, source, [10 + MILD]) < 2e-3 and products(model) == ["f16", "f16"] and not warnings(caplog)


@pytest.mark.parametrize("factor, wide, persists", [(1, False, True), (1e-8, False, False), (1, True, False)])
def test_a_recurrence_is_persistent_only_if_its_product_may_be_narrow(factor, wide, persists):
    graph = "(float[t, 1, 64] x) => (float[t, 1, 1, 64] y) { y = RNN<hidden_size = 64>(x, w, r) }"
    program = anyshape.parse_onnx(named(graph, w=normal(1, 64, 64) / 8, r=normal(1, 64, 64) * factor / 8))
    lowered = run_passes(program, Recipe.of("gpu:sm_90", "fp16").keeping_wide(["y"] * wide).passes).main
    assert any(isinstance(x.op, ops.Fused) and x.op.kind == "loop" for x in lowered) == persists


# The warning


@pytest.mark.parametrize(
    "target, tail, output",
    [
        ("cpu", "y = Sigmoid(r)", "float[n, 16] y"),
        ("cpu", "y = ArgMax<axis = 1>(r)", "int64[n, 1] y"),
        ("cpu", RMS_NORM, "float[n, 16] y"),
        ("emu:gfx942", RMS_NORM, "float[n, 16] y"),
        ("emu:gfx942", "y = Identity(r)", "float[n, 16] y"),
    ],
    indirect=["target"],
)
def test_an_overflow_is_told_once_even_if_the_outputs_hide_it(target, tail, output, caplog):
    model, hot = anyshape.compile(two_layers(tail, output), target, precision="fp16"), MILD.copy()
    hot[2, 5] = 9000
    model.run([MILD])
    assert not warnings(caplog)
    for _ in range(3):
        model.run([hot])
    (line,) = warnings(caplog)
    assert "first at node 'h': 1 values of up to 9e+04" in line and "calibration=" in line


def test_a_loaded_model_warns_and_names_the_reader_of_an_input_that_is_too_large(tmp_path, caplog):
    anyshape.compile(two_layers(), "cpu", precision="fp16").save(tmp_path / "m.anyshape")
    anyshape.load(tmp_path / "m.anyshape").run([HOT * 10])
    (line,) = warnings(caplog)
    assert "first at node" in line and "'h'" in line


def test_an_overflow_in_a_later_round_of_a_loop_is_named(caplog):
    graph = """(float[n, 16] x, int64 count) => (float[n, 16] y) {
        y = Loop(count, , x) <body = step (int64 i, bool go, float[n, 16] s) => (bool on, float[n, 16] t) {
            on = Identity(go) [inner] g = MatMul(s, w) t = Abs(g) }> }"""
    model = anyshape.compile(named(graph, w=10 * EYE), "cpu", precision="fp16")
    model.run([MILD, np.array(3)])
    assert not warnings(caplog)
    model.run([MILD, np.array(8)])
    assert "'inner'" in warnings(caplog)[0]


def test_an_infinity_that_is_no_overflow_is_not_told_and_is_soon_left_alone(caplog, monkeypatch):
    calls, diagnose = [], overflow.diagnose
    monkeypatch.setattr(overflow, "diagnose", lambda *arguments: calls.append(1) or diagnose(*arguments))
    model = anyshape.compile(two_layers(), "cpu", precision="fp16")
    for x in [MILD * np.nan] * 5 + [MILD * np.inf]:
        model.run([x])
    assert not warnings(caplog) and len(calls) == 1
    model.run([HOT])
    assert len(warnings(caplog)) == 1
    model = anyshape.compile(two_layers(), "cpu", precision="fp16")
    for _ in range(100):
        model.run([MILD * np.inf])
    assert len(calls) == 2 + 3


def test_a_mask_of_minus_infinity_raises_no_alarm():
    graph = """(float[n, 16] x) => (float[n, 16] y) {
        h = MatMul(x, w) k = Less(x, zero) m = Where(k, low, h) y = Softmax(m) }"""
    model = anyshape.compile(named(graph, w=EYE, zero=np.float32(0), low=np.float32(-np.inf)), "cpu", precision="fp16")
    model.run([MILD])
    assert not executable_of(model).watch.false_alarms


def test_an_overflow_hides_no_fault():
    graph = "(float[n, 16] x, int64[n] i) => (float[n, 16] y) { g = Gather(x, i) h = MatMul(g, w) y = MatMul(h, w) }"
    with pytest.raises(anyshape.Error, match="out of range"):
        anyshape.compile(named(graph, w=10 * EYE), "cpu", precision="fp16").run([HOT, np.array([0, 1, 7])])


@pytest.mark.needs("g++")
@pytest.mark.parametrize("last, words", [(HOT, "first at node 'h'"), (MILD, "may have overflowed")])
def test_runs_on_a_stream_warn_too(last, words, caplog):
    model = anyshape.compile(two_layers(), "emu:gfx942", precision="fp16")
    hot, later = map(executable_of(model).storage().placed, (HOT, last))
    executable = executable_of(model)
    executable._watch.false_alarms = 1  # so that, as on a card, a run returns before its word is seen
    model.run([hot], stream=7)
    model.run([later], stream=7)
    assert not warnings(caplog)
    model.synchronize()
    (line,) = warnings(caplog)
    assert words in line


@pytest.mark.needs("g++")
def test_a_stream_that_is_never_synchronised_through_the_model_warns(caplog):
    model = anyshape.compile(two_layers(), "emu:gfx942", precision="fp16")
    hot = executable_of(model).storage().placed(HOT)
    for _ in range(3):
        model.run([hot], stream=7)
    (line,) = warnings(caplog)
    assert "first at node 'h'" in line


def cached():
    graph = """(float[n, 16] x, float[p, 16] past) => (float[n, 16] y, float[t, 16] present) {
        k = MatMul(x, up) present = Concat<axis = 0>(past, k)
        kt = Transpose(present) s = MatMul(x, kt) w = Softmax(s) y = MatMul(w, present) }"""
    return named(graph, up=10 * EYE)


@compiled
def test_a_state_warns_and_can_be_calibrated(target, caplog):
    model = anyshape.compile(cached(), target, precision="fp16", state={"present": "past"})
    model.run([HOT], state=model.new_state())
    assert "first at node 'k'" in warnings(caplog)[0]
    samples = [[HOT, MILD]]
    model = anyshape.compile(cached(), target, precision="fp16", state={"present": "past"}, calibration=samples)
    state = model.new_state()
    assert np.isfinite(model.run([HOT], state=state)[0]).all()
    np.testing.assert_allclose(state["past"], 10 * HOT, rtol=1e-3)


def watching_kernels(model):
    groups = (x.op for x in build_of(model).program.main.walk() if isinstance(x.op, ops.Fused))
    return [op.kind for op in groups if any(isinstance(x.op, ops.Cast) and x.op.watched for x in op.body)]


def test_one_loop_kernel_watches_for_a_whole_encoder():
    lowered = run_passes(anyshape.parse_onnx(encoder()), Recipe.of("cpu", "fp16").passes).main
    groups = (x.op for x in lowered if isinstance(x.op, ops.Fused))
    assert [op.kind for op in groups if any(isinstance(x.op, ops.Cast) and x.op.watched for x in op.body)] == ["reduce"]


def test_a_joined_product_passes_on_what_the_layer_before_it_leaves():
    layer = "q{1} = MatMul(h{0}, w) k{1} = MatMul(h{0}, v) s{1} = Mul(q{1}, k{1}) h{1} = MatMul(s{1}, w) "
    graph = "(float[n, 16] h0) => (float[n, 16] h3) {" + "".join(layer.format(at, at + 1) for at in range(3)) + "}"
    program = anyshape.parse_onnx(named(graph, w=normal(16, 16) / 4, v=normal(16, 16, seed=1) / 4))
    lowered = run_passes(program, Recipe.of("cpu", "fp16").passes).main
    watching = [x for x in lowered if any(isinstance(y.op, ops.Cast) and y.op.watched for m in x.op.modules for y in m)]
    assert [x.nodes for x in watching] == [("s3",)]


@pytest.mark.parametrize("card, tool", [("sm_90", "nvrtc"), ("gfx942", "hiprtc")])
def test_a_watching_epilogue_compiles_for_cards(card, tool, require):
    require(tool)
    assert "dot" in watching_kernels(anyshape.compile(two_layers(), f"gpu:{card}", precision="fp16"))


# Calibration


def test_calibration_keeps_wide_just_what_overflows(target, caplog):
    source = two_layers(RMS_NORM + " z = MatMul(y, down)", "float[n, 16] z")
    model = anyshape.compile(source, target, precision="fp16", calibration=[[MILD], {"x": HOT}])
    assert error(model, source, [HOT * 1.5]) < 2e-3 and not warnings(caplog)
    assert products(model) == ["f16", "f32", "f16"]


def test_calibration_takes_the_16_bit_inputs_that_the_model_will():
    hot = HOT.astype(np.float16)
    model = anyshape.compile(two_layers(RMS_NORM), "ref", precision="fp16", keep_io_types=False, calibration=[[hot]])
    assert np.isfinite(model.run([hot])[0]).all()


def test_calibration_keeps_wide_what_flushes():
    source, tiny = two_layers(), 1e-8 * MILD
    assert error(anyshape.compile(source, "ref", precision="fp16"), source, [tiny]) > 0.5
    assert error(anyshape.compile(source, "ref", precision="fp16", calibration=[[tiny]]), source, [tiny]) < 1e-5


@pytest.mark.parametrize("precision, allowed", [("fp16", 5e-3), ("bf16", 3e-2)])
def test_calibration_finds_the_one_layer_that_amplifies_rounding(precision, allowed):
    layers = " ".join(f"h{at + 1} = MatMul(h{at}, w)" for at in range(7))
    graph = f"""(float[n, 16] x) => (float[n, 16] h7) {{
        far = Add(x, offset) g = MatMul(far, eye) h0 = Sub(g, offset) {layers} }}"""
    source = named(graph, offset=np.float32(1000), eye=EYE, w=np.linalg.qr(normal(16, 16))[0])
    assert error(anyshape.compile(source, "ref", precision=precision), source, [MILD]) > 0.1
    model = anyshape.compile(source, "ref", precision=precision, calibration=[[MILD]])
    assert error(model, source, [normal(5, 16, seed=3)]) < allowed and build_of(model).options.wide == ("g",)


def test_what_is_rounded_to_a_size_stays_wide_if_it_is_cheap():
    graph = """(float[1, 16] x) => (float[n, 16] y) {
        d = MatMul(x, first) c = Ceil(d) i = Cast<to = 7>(c) count = Reshape(i, one) dims = Concat<axis = 0>(count, one)
        rows = Expand(x, dims) y = MatMul(rows, eye) }"""
    source = named(graph, first=EYE[:, :1].copy(), eye=EYE, one=np.array([1]))
    model = anyshape.compile(source, "ref", precision="fp16", calibration=[[np.full((1, 16), 4.5, np.float32)]])
    assert model.run([np.full((1, 16), 5.0001, np.float32)])[0].shape == (6, 16) and products(model) == ["f32", "f16"]


def test_a_program_with_no_node_names_is_calibrated():
    program = anyshape.Program.parse(
        "main(x: f32[n, 16], w: f32[16, 16]) { %0 = dot(x, w); %1 = dot(%0, w); return %1 }"
    )
    model = anyshape.compile(program, "ref", precision="fp16", calibration=[[HOT, 10 * EYE]])
    assert error(model, program, [HOT, 10 * EYE]) < 1e-3 and products(model) == ["f16", "f32"]


def test_a_saved_model_is_compiled_again_to_the_same_bits(tmp_path, monkeypatch):
    graph = "(float[n, 16] x) => (float[n, 300] y) { h = MatMul(x, up) a = MatMul(h, down) y = MatMul(a, last) }"
    source = named(graph, up=normal(16, 300), down=normal(300, 300) / 300, last=normal(300, 300, seed=1))
    model = anyshape.compile(source, "cpu", precision="fp16", calibration=[[HOT / 2]])
    model.save(tmp_path / "m.anyshape")
    monkeypatch.setattr(saving, "source_digest", lambda: "another")
    again = anyshape.load(tmp_path / "m.anyshape")
    assert products(again) == products(model) == ["f16", "f32", "f16"]
    assert np.array_equal(again.run([HOT / 2])[0], model.run([HOT / 2])[0])


def test_the_cache_knows_the_samples_and_serves_later_kinds(tmp_path, monkeypatch):
    monkeypatch.setenv("ANYSHAPE_CACHE", str(tmp_path))
    monkeypatch.setattr(cache, "MODEL_LIMIT", 1 << 30)
    calls, real = [], calibrate.calibrate
    monkeypatch.setattr(calibrate, "calibrate", lambda *arguments: calls.append(1) or real(*arguments))
    source = two_layers()
    source.graph.input.append(onnx.helper.make_tensor_value_info("other", onnx.TensorProto.FLOAT, ["n"]))
    for x, count, types in [(MILD, 1, ["f16", "f16"]), (HOT, 2, ["f16", "f32"]), (HOT, 2, ["f16", "f32"])]:
        model = anyshape.compile(source, "cpu", precision="fp16", calibration=[[x, x[:, 0]]])
        assert (len(calls), products(model)) == (count, types)
    assert np.isfinite(model.run([HOT, HOT[0]])[0]).all() and len(model._variants) == 2


@pytest.mark.parametrize(
    "precision, samples, complaint",
    [
        (None, [[MILD]], "needs precision='fp16' or 'bf16'"),
        ("fp16", {"x": MILD}, "put a single set of them in a list"),
        ("fp16", [], "at least one"),
        ("fp16", [MILD], "a dict by name or a list of inputs, not ndarray"),
        ("fp16", [{"z": MILD}], "calibration: unknown input 'z'"),
        ("fp16", [[MILD[:, :3]]], "calibration: .*'x'"),
    ],
)
def test_bad_calibration_is_refused(precision, samples, complaint):
    with pytest.raises(anyshape.Error, match=complaint):
        anyshape.compile(two_layers(), "ref", precision=precision, calibration=samples)


def test_the_command_line_calibrates(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(two_layers(), "m.onnx")
    np.savez("hot.npz", x=HOT)
    flags = ["m.onnx", "--cpu", "--fp16", "--calibrate", "hot.npz"]
    assert main(["compile", *flags, "-o", "m.anyshape"]) == 0
    assert products(anyshape.load("m.anyshape")) == ["f16", "f32"]
    assert main(["verify", *flags, "-i", "hot.npz"]) == 0
    assert main(["verify", *flags[:3], "-i", "hot.npz"]) == 1


@pytest.mark.parametrize("calibrated", [False, True])
def test_the_provider_warns_or_is_calibrated(calibrated, tmp_path, caplog):
    np.savez(tmp_path / "hot.npz", x=HOT)
    anyshape.provider.register()
    options = {"target": "cpu", "precision": "fp16"} | ({"calibration": tmp_path / "hot.npz"} if calibrated else {})
    providers = [(anyshape.provider.get_ep_name(), options)]
    session = onnxruntime.InferenceSession(two_layers().SerializeToString(), providers=providers)
    for _ in range(2):
        assert np.isfinite(session.run(None, {"x": HOT})[0]).all() == calibrated
    assert len(warnings(caplog)) == (not calibrated)
