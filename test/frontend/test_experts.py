"""MoE, QMoE, QAttention and DynamicQuantizeLSTM."""

import numpy as np
import onnx
import pytest
from frontend.onnx_cases import Case, assert_same, feeds, parse, peer, sizes

import anyshape
from anyshape import ops
from anyshape.ops.interpreter import evaluate_module
from anyshape.targets.signature import bind

TOKENS = sizes("n", 7, 1)
MOE = """(float[n,16] x, float[n,5] logits, float[5,8,16] w, float[5,8] wb, float[5,16,8] wd) => (y)
         {y = com.microsoft.MoE<k = 2, activation_type = "silu">(x, logits, w, wb, wd)}"""
QMOE = """(float[n,32] x, float[n,3] logits, uint8[3,32,16] w, float[3,32%s] ws, uint8[3,32,8] wd, float[3,32%s] wt)
          => (y) <float small = {0.05}> {s = Mul(ws, small) t = Mul(wt, small)
          y = com.microsoft.QMoE<k = 2, activation_type = "swiglu", swiglu_fusion = 1, swiglu_limit = 2.0 %s>
              (x, logits, w, s, "", wd, t)}"""


@pytest.mark.parametrize("graph", [MOE, QMOE % ("", "", ""), QMOE % (",2", ",1", ", block_size = 16")], ids=range(3))
def test_experts_agree_with_onnxruntime(graph):
    model = Case(graph, TOKENS).check("cpu")
    assert model.run(feeds(parse(graph), {"n": 0}))[0].shape[0] == 0


def test_experts_on_every_target(target):
    Case(QMOE % ("", "", ""), TOKENS).check(target)


def test_only_the_chosen_experts_are_computed(monkeypatch):
    rows, multiply = [], ops.Dot.evaluate
    monkeypatch.setattr(ops.Dot, "evaluate", lambda op, a, b: rows.append(len(a)) or multiply(op, a, b))
    program, logits = anyshape.parse_onnx(parse(MOE)), np.float32([[9, 0, 0, 8, 0], [0, 0, 7, 8, 0], [5, 0, 0, 6, 0]])
    inputs = [np.ones((3, 16), np.float32), logits]
    evaluate_module(program.main, inputs, bind(program.inputs, [x.shape for x in inputs]))
    assert rows == [2, 2, 1, 1, 3, 3]  # the two layers of experts 0, 2 and 3


def test_a_third_layer_gates_the_first():
    graph = """(float[n,4] x, float[n,1] logits, float[1,3,4] w, float[1,4,3] wd, float[1,3,4] wg) => (y)
               {y = com.microsoft.MoE(x, logits, w, "", wd, "", wg)}"""
    model = parse(graph)
    up, down, gate = (onnx.numpy_helper.to_array(w)[0] for w in model.graph.initializer)
    x = (inputs := feeds(model, {"n": 3}))["x"]
    assert_same(anyshape.compile(model, "ref").run(inputs), [(np.maximum(x @ up.T, 0) * (x @ gate.T)) @ down.T])


def test_scales_of_the_wrong_shape_name_the_node():
    with pytest.raises(anyshape.Error, match=r"node 'QMoE:y'.*scale"):
        anyshape.compile(parse(QMOE % (",3", ",1", ", block_size = 16")), "ref")


def test_quantized_attention_with_padding():
    graph = """(uint8[b,n,4] x, int32[b,n] mask, uint8[4,12] w, float[12] wb) => (y)
               <float xs = {0.02}, float s = {0.002}, uint8 zero = {128}>
               {y = com.microsoft.QAttention<num_heads = 2>(x, w, wb, xs, s, mask, zero, zero)}"""
    Case(graph, sizes("b n mask", (2, 3, [[1, 1, 1], [1, 1, 0]]), (1, 1, [[1]]))).check("cpu")


@pytest.mark.parametrize("parameters", ["[2]", "[2,8]"])
def test_an_lstm_with_8_bit_weights_is_the_lstm_of_their_values(parameters):
    count = 16 if "8" in parameters else 2
    scales, zeros = (", ".join(str(x) for x in values[:count]) for values in (np.arange(3, 19) / 4e3, [100, 120] * 8))
    start = f"""(float[t,b,3] x, uint8[2,3,8] w, uint8[2,2,8] wr) => (y, h)
                <float{parameters} s = {{{scales}}}, uint8{parameters} o = {{{zeros}}}, int64[3] dims = {{2, 1, -1}}>"""
    layer = 'LSTM<hidden_size = 2, direction = "bidirectional">'
    decoded = " ".join(
        f"{w}1 = Cast<to = 1>({w}) {w}2 = Sub({w}1, o2) {w}3 = Mul({w}2, s2) {w}4 = Transpose<perm = [0, 2, 1]>({w}3)"
        for w in ("w", "wr")
    )
    lined = "o1 = Cast<to = 1>(o) o2 = Reshape(o1, dims) s2 = Reshape(s, dims)"
    floats = parse(f"{start} {{{lined} {decoded} y, h = {layer}(x, w4, wr4)}}")
    model = parse(f'{start} {{y, h = com.microsoft.DynamicQuantize{layer}(x, w, wr, "", "", "", "", "", s, o, s, o)}}')
    inputs = feeds(model, {"t": 4, "b": 2})
    assert_same(anyshape.compile(model, "ref").run(inputs), peer(floats).run(None, inputs))
