"""anyshape.backend, and the models that are compiled once for each value of an input."""

import logging
from functools import partial

import numpy as np
import onnx
import pytest
from frontend.onnx_cases import assert_same, parse

import anyshape
import anyshape.backend
from anyshape.api import specialise
from anyshape.errors import InputError, ModelError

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


def counted(target, compiles):
    def compile_program(program):
        compiles.append(program)
        return anyshape.compile(program, target)

    return specialise.compile_onnx(parse(SUM), compile_program, target=target)


def test_compiles_once_for_each_value_and_not_for_each_shape(target, caplog):
    caplog.set_level(logging.INFO, "anyshape")
    model = counted(target, compiles := [])
    for x, axes in [(X, [0]), (X.T, [0]), (X, [0, 1]), (X[:1], [0])]:
        assert_same(model.run([x, np.int64(axes), np.int64([0])]), [x.sum(tuple(axes))[None]])
    assert len(compiles) == 2
    assert "compiling for a = [0, 1], b = [0]" in caplog.text


def test_keeps_only_the_recent_values(monkeypatch):
    monkeypatch.setattr(specialise, "MAX_VARIANTS", 2)
    model = counted("ref", compiles := [])
    for axis in (0, 1, 0, -1, 0, 1):
        model.run([X, np.int64([axis]), np.int64([0])])
    assert len(compiles) == 4


def test_a_bad_value_is_an_error_of_that_run():
    model = counted("ref", [])
    with pytest.raises(InputError, match=r"with a = \[5\].*has no axis 5"):
        model.run([X, np.int64([5]), np.int64([0])])
    assert_same(model.run([X, np.int64([1]), np.int64([1])]), [X.sum(1)[:, None]])
    with pytest.raises(ModelError, match="cannot be saved"):
        model.save("unused")


def test_an_axis_that_comes_from_large_data_is_refused():
    graph = "(float[n,m] x) => (y) {t = ReduceMax<keepdims = 0>(x) a = Cast<to = 7>(t) y = CumSum(x, a)}"
    with pytest.raises(ModelError, match=r"CumSum.*the axis must be known at compile time"):
        specialise.compile_onnx(parse(graph), partial(anyshape.compile, target="ref"), target="ref")
