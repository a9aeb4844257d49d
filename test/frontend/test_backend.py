"""anyshape.backend."""

import numpy as np
import onnx
from frontend.onnx_cases import assert_same, parse

import anyshape
import anyshape.backend

X = np.arange(6, dtype=np.float32).reshape(2, 3)
SUM = "(float[n,m] x, int64[k] a, int64[1] b) => (y) {s = ReduceSum<keepdims = 0>(x, a) y = Unsqueeze(s, b)}"


def test_runs_models_and_nodes_on_the_cpu():
    model = parse("(float[n,m] x) => (y, z) {y = Neg(x) z = Abs(y)}")
    assert_same([anyshape.backend.prepare(model).run(X)["y"]], [-X])
    assert_same(anyshape.backend.run_model(model, {"x": X}), [-X, X])
    node = onnx.helper.make_node("Clip", ["x", "", "top"], ["y"])
    assert_same(anyshape.backend.run_node(node, [X, np.float32(2)]), [X.clip(None, 2)])


def test_says_what_it_supports():
    assert anyshape.backend.supports_device("CPU")
    assert not anyshape.backend.supports_device("TPU")
    assert anyshape.backend.is_compatible(parse(SUM))
    assert not anyshape.backend.is_compatible(parse("(float[n] x) => (y) {y = Unknown(x)}"))
