"""Registering, options, and the life of the process."""

import os
import signal
import subprocess
import sys
import threading
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
from models import check_tagger, normal, onnx_model, tagger, tagger_inputs
from onnxruntime import InferenceSession

import anyshape
from anyshape.provider import get_ep_name, register, subgraph

NAME, CPU, TAGGER = get_ep_name(), "CPUExecutionProvider", tagger().SerializeToString()


@pytest.fixture
def keywords(monkeypatch):
    """Those of each compile."""
    seen, compile = [], subgraph.compile
    monkeypatch.setattr(subgraph, "compile", lambda x, **k: seen.append(k) or compile(x, **k))
    return seen


def test_only_a_session_that_names_it_uses_it(keywords):
    assert InferenceSession(TAGGER, providers=[CPU]).get_providers() == [CPU]
    assert InferenceSession(TAGGER, providers=[CPU, NAME]).get_providers() == [CPU, NAME] and not keywords
    assert NAME not in InferenceSession(TAGGER).get_providers() and not keywords
    with warnings.catch_warnings(action="error"):
        assert InferenceSession(TAGGER, providers=[NAME]).get_providers() == [NAME, CPU] and len(keywords) == 1


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"providers": []},
        {"providers": (CPU,)},
        {"providers": [(CPU, {"arena_extend_strategy": "kSameAsRequested"})]},
        {"providers": [CPU], "provider_options": [{}]},
        {"providers": None, "provider_options": [{}]},
        {"providers": [CPU, NAME], "provider_options": [{}, {"threads": 1}]},
    ],
    ids=str,
)
def test_everywhere_it_comes_first_however_a_session_is_made(arguments, keywords):
    register(everywhere=True, target="ref")
    session = InferenceSession(TAGGER, **arguments)
    assert session.get_providers() == [NAME, CPU]
    assert [x["threads"] for x in keywords] == [1 if NAME in (arguments.get("providers") or ()) else None]
    session.set_providers([CPU])
    assert session.get_providers() == [NAME, CPU]
    check_tagger(session.run(None, tagger_inputs()), tagger_inputs())
    register()
    assert InferenceSession(TAGGER, providers=[CPU]).get_providers() == [CPU]


def test_a_session_that_saves_its_optimised_model_still_does(tmp_path, caplog):
    register(everywhere=True, target="ref")
    settings = onnxruntime.SessionOptions()
    settings.optimized_model_filepath, settings.log_severity_level = str(tmp_path / "optimised.onnx"), 3
    assert InferenceSession(TAGGER, settings, [CPU]).get_providers() == [CPU] and "stays out" in caplog.text
    assert onnx.load(settings.optimized_model_filepath).graph.node


def test_keywords_and_then_provider_options_go_to_compile(keywords):
    register(target="ref", precision="fp16", dims={"batch": 2, "absent": 3})
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 3
    InferenceSession(TAGGER, settings, [NAME])
    InferenceSession(TAGGER, settings, [(NAME, {"precision": None, "dims": {"seq": (1, 8)}, "threads": 1})])
    assert keywords == [
        {"target": "ref", "precision": "fp16", "dims": {"batch": 2}, "input_dims": {}, "threads": 3},
        {"target": "ref", "precision": None, "dims": {"seq": (1, 8)}, "input_dims": {}, "threads": 1},
    ]


def test_a_bad_option_is_named():
    for options, complaint in [
        ({"precison": "fp16"}, "no option 'precison'. Its options are: target, "),
        ({"keep_io_types": False}, "no option 'keep_io_types'"),
        ({"precision": "fp17"}, "unknown precision 'fp17'"),
    ]:
        with pytest.raises(anyshape.Error, match=complaint):
            register(**options)
        with pytest.raises(Exception, match=complaint):
            InferenceSession(TAGGER, providers=[(NAME, options)], enable_fallback=False)


@pytest.fixture(params=[KeyboardInterrupt, SystemExit])
def stop(request):
    """An exception that SIGUSR1's handler raises."""

    def handler(*_):
        raise request.param

    before = signal.signal(signal.SIGUSR1, handler)
    yield request.param
    signal.signal(signal.SIGUSR1, before)


def test_a_signal_during_a_compile_reaches_the_application(stop, monkeypatch):
    monkeypatch.setattr(subgraph, "compile", lambda *_, **__: signal.raise_signal(signal.SIGUSR1))
    with pytest.raises(stop):
        InferenceSession(TAGGER, providers=[NAME]).get_inputs()


def test_so_does_one_during_a_long_loop(stop):
    model = onnx_model("""(int64 count, float[2] x) => (float[2] y) {
        y = Loop(count, "", x) <body = b (int64 i, bool on, float[2] s) => (bool still, float[2] t) {
            still = Identity(on)
            t = Neg(s)
        }>
    }""")
    session = InferenceSession(model.SerializeToString(), providers=[(NAME, {"target": "cpu"})])
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGUSR1)).start()
    with pytest.raises(stop):
        session.run(None, {"count": np.array(10**10), "x": normal(2)})
    np.testing.assert_array_equal(session.run(None, {"count": np.array(3), "x": normal(2)})[0], -normal(2))


LIFE = """
import atexit, sys
import numpy as np, onnxruntime

def work():
    ids = np.zeros((2, 3), np.int64)
    print(*(x.run(None, {"ids": ids, "gain": np.ones((2, 3, 1), np.float32)})[0].shape for x in sessions))

atexit.register(work)  # so it runs after anyshape's own handler
import anyshape.provider
onnxruntime.register_execution_provider_library("any name", anyshape.provider.get_library_path())
devices = [x for x in onnxruntime.get_ep_devices() if x.ep_name == anyshape.provider.get_ep_name()]
anyshape.provider.register(everywhere=True)  # which finds it registered, and respects the options below
sessions = []
for target in ("cpu", "ref"):
    options = onnxruntime.SessionOptions()
    options.add_provider_for_devices(devices, {"target": target})
    sessions.append(onnxruntime.InferenceSession(sys.argv[1], options))
    assert sessions[-1].get_providers()[0] == anyshape.provider.get_ep_name()
sessions[0].cycle = sessions  # so that they last until the interpreter's last collection
"""


def test_onnxruntimes_own_way_to_add_a_plugin_works_and_the_process_exits_cleanly(tmp_path):
    onnx.save(tagger(), path := tmp_path / "tagger.onnx")
    ended = subprocess.run([sys.executable, "-c", LIFE, path], capture_output=True, text=True, timeout=120)
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, "(2, 3, 40) (2, 3, 40)\n", "")
