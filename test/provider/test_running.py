"""Calls that go through the provider."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
from models import check_tagger, normal, onnx_model, tagger, tagger_inputs
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

import anyshape
from anyshape.provider import subgraph

SELECT = """(float[n] x) => (int64[1, ?] places, float[n] y) {
    y = Relu(x)
    places = NonZero(y)
}"""


@pytest.fixture
def calls(monkeypatch):
    """For each call of `Model.run`, whether it was given buffers for the outputs."""
    seen, run = [], anyshape.Model.run

    def counted(model, inputs, **options):
        seen.append(options.get("out") is not None)
        return run(model, inputs, **options)

    monkeypatch.setattr(anyshape.Model, "run", counted)
    return seen


def test_one_compile_serves_every_shape_and_writes_in_place(Session, target, calls, monkeypatch):
    session = Session(tagger(), target=target)
    monkeypatch.setattr(anyshape.Model, "__init__", lambda *_, **__: pytest.fail("compiled again"))
    for size in [(2, 5), (3, 300), (0, 3)]:
        check_tagger(session.run(None, tagger_inputs(*size)), tagger_inputs(*size))
    assert len(session.ours) == 1
    # On the CPU no Python runs at all. On a GPU, small outputs are copied.
    assert calls == {"cpu": [], "ref": [False] * 3}.get(target, [False, True, False])


def test_a_size_may_depend_on_data(Session, target):
    session = Session(onnx_model(SELECT), target=target)
    assert session.ours == [["NonZero", "Relu"]]
    for x in (normal(9), normal(9, seed=1), -np.ones(4, np.float32), normal(0), normal(5000)):
        session.check(x=x)


def test_bad_inputs_are_named_and_the_session_lives_on(Session, target, caplog):
    session = Session(tagger(), target=target)
    with pytest.raises(InvalidArgument, match=r"anyshape: .*index"):
        session.run(None, tagger_inputs() | {"ids": np.full((2, 5), 50)})
    with pytest.raises(InvalidArgument, match=r"anyshape: .*seq"):
        session.run(None, tagger_inputs() | {"gain": normal(2, 4, 1)})
    session.check(**tagger_inputs())
    assert "leaves" not in caplog.text


def test_an_index_into_an_empty_tensor_is_an_error(Session):
    session = Session(onnx_model("(float[n] x, int64[k] at) => (float[k] y) { y = Gather(x, at) }"), target="cpu")
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", onnxruntime.OrtValue.ortvalue_from_shape_and_type([0], np.float32))
    binding.bind_cpu_input("at", np.array([0]))
    binding.bind_output("y")
    with pytest.raises(RuntimeError, match="anyshape: "):
        session.run_with_iobinding(binding)


def test_a_fault_of_ours_in_a_run_gives_the_subgraph_back_with_a_warning(Session, monkeypatch, caplog):
    monkeypatch.setattr(subgraph, "_SMALL", 100)  # as for a large model, whose source is kept in a file
    session, failures = Session(tagger()), []
    anyshape.provider.register(everywhere=True, target="ref")
    monkeypatch.setattr(anyshape.Model, "run", lambda *_, **__: failures.append(1) or 1 / 0)
    for seq in (3, 4):
        session.check(**tagger_inputs(2, seq))
    assert len(failures) == 1 and caplog.text.count("to onnxruntime from now on: ZeroDivisionError") == 1


def test_so_does_a_failure_to_compile_for_a_rank_that_only_a_run_shows(Session, caplog):
    graph = """(float[] x) => (float[] y) {
        best = ArgMax<keepdims = 0>(x)
        flat = Reshape(best, all)
        first = ReduceMin(flat)
        axis = Mod(first, two)
        y = ReduceSum(x, axis)
    }"""
    session = Session(onnx_model(graph, all=np.array([-1]), two=np.array([2])))
    for seed in range(3):
        session.check(x=normal(3, 40, seed=seed))
    assert session.ours and "from now on: " in caplog.text and "node 'y' (ReduceSum): the axes" in caplog.text


def test_inputs_of_several_kinds(Session, calls, caplog):
    """The first kind that is compiled runs with no Python, and its plan turns the others away."""
    graph = "(float[n] a, float[n] b, float[] c) => (float[?] x, float[] y) { x = Concat<axis = 0>(a, b) y = Neg(c) }"
    session = Session(onnx_model(graph), target="cpu")
    for a, b, c in [(2, 2, [3]), (5, 5, [1]), (2, 3, [3]), (4, 4, [2, 3]), (7, 7, [0])]:
        session.check(a=normal(a), b=normal(b), c=normal(*c))
    assert len(calls) == 3 and "leaves" not in caplog.text


def test_io_binding_even_of_an_output_to_an_inputs_memory(Session, target):
    session = Session(
        onnx_model("(float[n, n] x) => (float[n, n] y) { t = Transpose(x) y = Sub(t, x) }"), target=target
    )
    x, binding = normal(70, 70), session.io_binding()
    expected = x.T - x
    binding.bind_cpu_input("x", x)
    for y in (np.zeros_like(x), x):
        binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
        session.run_with_iobinding(binding)
        np.testing.assert_array_equal(y, expected)
    binding.bind_output("y", "cpu", 0, np.float32, (7, 7), (small := np.zeros((7, 7), np.float32)).ctypes.data)
    with pytest.raises(RuntimeError, match=r"(?i)shape"):
        session.run_with_iobinding(binding)
    assert not small.any()


def test_calls_may_overlap(Session, target):
    session = Session(tagger(), target=target)

    def call(number):
        inputs = tagger_inputs(1 + number % 5, 1 + number % 7 * (200 if target == "cpu" else 1))
        check_tagger(session.run(None, inputs), inputs)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(call, range(100 if target == "cpu" else 12)))


def test_run_async(Session, target):
    session, answers, done = Session(tagger(), target=target), {}, threading.Semaphore(0)

    def receive(outputs, seq, error):
        answers[seq] = [np.array(y) for y in outputs], error
        done.release()

    feeds = {seq: tagger_inputs(2, seq) for seq in range(1, 5)}
    for seq, inputs in feeds.items():
        session.run_async(None, inputs, receive, seq)
    assert all(done.acquire(timeout=60) for _ in feeds)
    for seq, inputs in feeds.items():
        assert not answers[seq][1]
        check_tagger(answers[seq][0], inputs)


def test_random_ops_draw_anew_in_each_run(Session):
    session = Session(onnx_model("(float[n] x) => (float[n] y) { y = RandomNormalLike(x) }"), target="cpu")
    first, second = (session.run(None, {"x": normal(50)})[0] for _ in range(2))
    assert session.ours and (first != second).all()


def test_a_model_goes_with_its_session(Session, monkeypatch):
    models, compile = weakref.WeakSet(), subgraph.compile
    monkeypatch.setattr(subgraph, "compile", lambda *a, **k: models.add(model := compile(*a, **k)) or model)
    session = Session(tagger(), target="cpu")
    gc.collect()
    assert len(models) == 1
    del session
    gc.collect()
    assert not models


def test_an_output_whose_rank_turns_on_data(Session, caplog):
    graph = """(float[n] x, bool raw) => (float[] y) {
        y = If(raw) <then_branch = each() => (float[] a) { a = Neg(x) },
                     else_branch = total() => (float[] b) { b = ReduceSum<keepdims = 0>(x) }>
    }"""
    session = Session(onnx_model(graph), target="cpu")
    for raw in (True, False, True):
        session.check(x=normal(3), raw=np.array(raw))
    assert session.ours == [["If"]] and "leaves" not in caplog.text


def test_a_stale_shape_between_two_providers_is_no_error(Session, caplog):
    graph = """(float[n, 3] x) => (float[] y) <float[1, 3] unit> { unit = ai.onnx.ml.Normalizer(x) y = Relu(unit) }"""
    session = Session(onnx_model(graph), target="cpu")
    for rows in (1, 4):
        session.check(x=normal(rows, 3))
    assert session.ours == [["Relu"]] and "to onnxruntime from now on: input 'unit'" in caplog.text


def test_a_weight_that_the_options_hold_replaces_that_of_the_file():
    model = onnx_model("(float[n, 3] x) => (float[n, 3] y) { y = Mul(x, gain) }", gain=np.ones(3, np.float32))
    options, gain = onnxruntime.SessionOptions(), onnxruntime.OrtValue.ortvalue_from_numpy(normal(3))
    options.add_initializer("gain", gain)
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, [anyshape.provider.get_ep_name()])
    assert np.array_equal(session.run(None, {"x": np.ones((1, 3), np.float32)})[0][0], gain.numpy())
