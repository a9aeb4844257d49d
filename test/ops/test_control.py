"""If, Loop, Scan, the recurrent ops and NonMaxSuppression, against onnxruntime."""

import numpy as np
import pytest
from frontend.onnx_cases import Case, assert_same, feeds, parse, run, sizes

import anyshape
from anyshape import ops
from anyshape.api.model import build_of
from anyshape.compiler.printer import Printer
from anyshape.verify.programs import PROGRAMS

CONTROLS = "int64 i, bool going"

CASES = {
    "branches_without_operands": Case(
        """(bool c) => (float[?] y) {
            y = If(c) <then_branch = a () => (float[?] t) { t = Constant<value = float[2] {1, 2}>() },
                       else_branch = b () => (float[?] e) { e = Constant<value = float[3] {3, 4, 5}>() }>
        }""",
        [{"c": True}, {"c": False}],
    ),
    "a_guard_holds_only_in_its_branch": Case(
        """(float[n] x, float[m] z) => (float[?] y) {
            n = Size(x) m = Size(z) same = Equal(n, m)
            y = If(same) <then_branch = a () => (float[?] t) { t = Add(x, z) },
                          else_branch = b () => (float[?] e) { e = Concat<axis = 0>(z, x) }>
        }""",
        sizes("n m", (3, 3), (2, 5), (0, 4), (0, 0)),
    ),
    "a_size_from_data_leaves_a_branch": Case(
        """(float[n] x, bool c) => (int64[?, ?] y) {
            found = If(c) <then_branch = a () => (int64[?, ?] t) { r = Relu(x) t = NonZero(r) },
                           else_branch = b () => (int64[?, ?] e) { e = NonZero(x) }>
            y = Add(found, found)
        }""",
        sizes("n c", (9, True), (9, False), (300, True)),
    ),
    "states_swap_and_outlive_their_operands": Case(
        f"""(float[n] x, int64 trips, bool start) => (float[n] y, float[n] z) {{
            a = Exp(x) b = Neg(x)
            p, q = Loop(trips, start, a, b) <body = g ({CONTROLS}, float[n] u, float[n] v)
                => (bool on, float[n] u2, float[n] v2) {{ on = Identity(going) u2 = Identity(v) v2 = Add(u, v) }}>
            s = Softmax(p) y = Add(s, a) z = Identity(q)
        }}""",
        sizes("n trips start", (5, 0, True), (5, 1, True), (70, 6, True), (3, 4, False), (3, -2, True)),
    ),
    "a_state_shrinks_by_its_data": Case(
        f"""(float[n] x) => (float[?] left, float[?] peaks) {{
            yes = Constant<value = bool {{1}}>()
            left, peaks = Loop("", yes, x) <body = g ({CONTROLS}, float[?] rest)
                => (bool on, float[?] less, float peak) {{
                peak = ReduceMax<keepdims = 0>(rest) below = Less(rest, peak) less = Compress(rest, below)
                count = Size(less) two = Constant<value = int64 {{2}}>() on = Greater(count, two)
            }}>
        }}""",
        sizes("n", 2, 7, 30),
    ),
    "a_stack_outgrows_its_block": Case(
        f"""(float[n] x, float last) => (float[?, n] y) {{
            yes = Constant<value = bool {{1}}>()
            y = Loop("", yes) <body = g ({CONTROLS}) => (bool on, float[n] row) {{
                f = Cast<to = 1>(i) row = Add(x, f) on = Less(f, last)
            }}>
        }}""",
        sizes("n last", (3, 0), (5001, 20), (7, 9), (5001, 41)),
    ),
    "the_trip_count_is_equated_with_a_size": Case(
        f"""(float[n] x, float last) => (float[?, ?] y) {{
            yes = Constant<value = bool {{1}}>() axes = Constant<value = int64[1] {{0}}>()
            counts = Loop("", yes) <body = g ({CONTROLS})
                => (bool on, float f) {{ f = Cast<to = 1>(i) on = Less(f, last) }}>
            a = Unsqueeze(counts, axes) b = Unsqueeze(x, axes) y = Concat<axis = 0>(a, b)
        }}""",
        sizes("n last", (4, 3), (1, 0)),
    ),
    "batched_scan_of_opset_8": Case(
        """(float[b, 2] start, float[b, n, 2] x) => (float[b, 2] y, float[b, n, 2] z) {
            y, z = Scan("", start, x) <num_scan_inputs = 1, directions = [1], body = g (float[2] sum, float[2] item)
                => (float[2] next, float[2] seen) { next = Add(sum, item) seen = Mul(sum, item) }>
        }""",
        sizes("b n", (1, 3), (3, 5)),
        opset=8,
    ),
    "lstm_with_everything": Case(
        """(float[t, 3, 4] x, float[2, 20, 4] w, float[2, 20, 5] wr, float[2, 40] wb, int32[3] lengths,
            float[2, 3, 5] h0, float[2, 3, 5] c0, float[2, 15] wp)
                => (float[?, ?, ?, ?] y, float[?, ?, ?] h, float[?, ?, ?] c) {
            y, h, c = LSTM<hidden_size = 5, direction = "bidirectional", clip = 1.5,
                activations = ["HardSigmoid", "Tanh", "Softsign", "Sigmoid", "LeakyRelu", "Tanh"],
                activation_alpha = [0.3, 0.1], activation_beta = [0.4]>(x, w, wr, wb, lengths, h0, c0, wp)
        }""",
        [{"t": 4, "lengths": [4, 1, 3]}, {"t": 7, "lengths": [2, 0, 5]}],
    ),
    "lstm_with_coupled_gates": Case(
        """(float[t, b, 4] x, float[1, 20, 4] w, float[1, 20, 5] wr) => (float[?, ?, ?, ?] y) {
            y = LSTM<hidden_size = 5, input_forget = 1>(x, w, wr)
        }""",
        sizes("t b", (1, 1), (6, 3)),
    ),
    **{
        f"gru_that_resets_{when}": Case(
            f"""(float[t, b, 4] x, float[1, 15, 4] w, float[1, 15, 5] wr, float[1, 30] wb)
                => (float[?, ?, ?, ?] y, float[?, ?, ?] h) {{
                y, h = GRU<hidden_size = 5, direction = "reverse", linear_before_reset = {flag}>(x, w, wr, wb)
            }}""",
            sizes("t b", (1, 2), (9, 3)),
        )
        for flag, when in enumerate(["early", "late"])
    },
    "suppression": Case(
        """(float[b, n, 4] boxes, float[b, 3, n] scores, int64[1] most, float[1] overlap, float[1] least)
            => (int64[?, 3] y) {
            y = NonMaxSuppression(boxes, scores, most, overlap, least)
        }""",
        sizes(
            "b n most overlap least", (2, 40, [99], [0.2], [-0.5]), (1, 700, [25], [0.1], [-9]), (1, 5, [0], [0.5], [0])
        )
        + sizes("b n most overlap least", (2, 6, [4], [0.5], [99])),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_onnxruntime(name, target):
    CASES[name].check(target)


@pytest.mark.parametrize("name", CASES)
def test_text_parses_back(name):
    case = CASES[name]
    model = parse(case.graph, case.opset)
    program = anyshape.parse_onnx(model)
    text = (printer := Printer()).program(program)
    assert str(anyshape.Program.parse(text, printer.constants)) == text


def test_a_saved_loop_runs(tmp_path):
    case = CASES["lstm_with_everything"]
    model = anyshape.compile(source := parse(case.graph), "cpu")
    model.save(tmp_path / "lstm.anyshape")
    inputs = feeds(source, case.runs[0])
    assert_same(anyshape.load(tmp_path / "lstm.anyshape").run(inputs), model.run(inputs), 0)


def kinds(model):
    return [type(ins.op) for ins in anyshape.parse_onnx(model).main.walk()]


def test_a_known_condition_leaves_no_branch():
    graph = """(float[n, 1] x) => (float[n] y) {
        axes = Constant<value = int64[1] {1}>() width = Shape<start = 1>(x) one = Equal(width, axes)
        y = If(one) <then_branch = a () => (float[n] t) { t = Squeeze(x, axes) },
                     else_branch = b () => (float[n, 1] e) { e = Identity(x) }>
    }"""
    assert ops.If not in kinds(parse(graph))
    assert run(graph, n=4)[0].shape == (4,)


@pytest.mark.parametrize("name", ["branch_on_a_size_f32", "counted_loop_f32", "scan_f32", "recurrent_lstm_forward_f32"])
def test_sizes_alone_need_no_read_back(name):
    found = kinds(PROGRAMS[name].onnx())
    assert ops.Bind not in found and {ops.If, ops.Loop} & set(found)


def test_a_recurrent_step_is_one_product_and_one_pointwise_kernel():
    model = anyshape.compile(PROGRAMS["recurrent_lstm_forward_f32"].onnx(), "cpu")
    (loop,) = (ins.op for ins in build_of(model).program.main if isinstance(ins.op, ops.Loop))
    assert [ins.op.kind for ins in loop.body if isinstance(ins.op, ops.Fused)] == ["dot", "pointwise"]


def test_layers_of_unequal_shapes_are_an_error(target):
    graph = f"""(float[n] x, int64 trips) => (int64[?, ?, ?] y) {{
        y = Loop(trips, "") <body = g ({CONTROLS}) => (bool on, int64[?, ?] found) {{
            on = Identity(going) f = Cast<to = 1>(i) above = Greater(x, f) found = NonZero(above)
        }}>
    }}"""
    model, x = anyshape.compile(parse(graph), target), np.array([1.5, -1, 9], np.float32)
    with pytest.raises(anyshape.Error, match="one shape in every iteration"):
        model.run([x, np.array(3)])
    assert model.run([x, np.array(2)])[0].tolist() == [[[0, 2]], [[0, 2]]]
    assert model.run([x, np.array(0)])[0].shape == (0, 1, 0)


def test_a_bad_index_in_a_loop_is_an_error(target):
    graph = f"""(float[n] x, int64 trips) => (float[?] y) {{
        y = Loop(trips, "") <body = g ({CONTROLS})
            => (bool on, float item) {{ on = Identity(going) item = Gather(x, i) }}>
    }}"""
    model, x = anyshape.compile(parse(graph), target), np.arange(3, dtype=np.float32)
    with pytest.raises(anyshape.Error, match="Gather"):
        model.run([x, np.array(4)])
    assert model.run([x, np.array(3)])[0].tolist() == [0, 1, 2]
