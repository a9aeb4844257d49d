"""A process that loads models all day, is interrupted, or forks."""

import ctypes
import gc
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from models import check_tagger, onnx_model, tagger, tagger_inputs

import anyshape
from anyshape.compiler.dtype import DType
from anyshape.targets.codegen.emitter import Emitter
from anyshape.targets.codegen.ir import Value
from anyshape.targets.codegen.native import Library, compile_unit
from anyshape.targets.plan.callbacks import Callback

COUNTER = """(int64 rounds, float[n] x) => (float[n] y) {
    y = Loop(rounds, , x) <body = round (int64 i, bool go, float[n] old) => (bool go, float[n] new) {
        one = Constant<value_float = 1.0>()
        new = Add(old, one)
    }>
}"""


def memory():
    """The process's own resident KiB, and its executable mappings."""
    gc.collect()
    (resident,) = (x.split()[1] for x in Path("/proc/self/status").read_text().splitlines() if x.startswith("RssAnon"))
    return np.array([int(resident), Path("/proc/self/maps").read_text().count(" r-xp ")])


def test_a_model_that_is_dropped_gives_its_code_back(tmp_path):
    (kept := anyshape.compile(tagger(), "cpu")).save(path := tmp_path / "m.anyshape")

    def after(rounds):
        for _ in range(rounds):
            anyshape.load(path).run(tagger_inputs())
        return memory()

    before = after(5)
    kibibytes, mappings = after(30) - before
    assert mappings <= 0 and kibibytes < 30 * 100  # a model's code and linkers take 800 KiB
    check_tagger(kept.run(tagger_inputs()), tagger_inputs())


@pytest.fixture
def ctrl_c():
    """A process that a shell started in the background ignores it."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def test_ctrl_c_stops_a_loop_and_the_model_still_works(target, ctrl_c):
    model, x = anyshape.compile(onnx_model(COUNTER), target), np.float32([1, 2])
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
        model.run([np.int64(1 << 60), x])
    assert model.run([np.int64(5), x])[0].tolist() == [6, 7]


def test_a_signal_that_is_pending_when_a_plan_calls_back_becomes_its_failure(ctrl_c):
    """Were it dropped, a plan would take a block of the arena for grown that is not."""
    emit, calls, failures = Emitter(), [], []
    callback = Callback(calls.append, failures)
    emit.call("raise", DType.i64, int(signal.SIGINT))
    emit.leave(emit.call(emit.value(callback.address), DType.i64, 7))
    library = Library(compile_unit([emit.function("f", [], Value(DType.i64))]).binary)
    assert ctypes.CFUNCTYPE(ctypes.c_int64)(library.address("f"))() == 1
    assert not calls and [type(error) for error in failures] == [KeyboardInterrupt]
    assert ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(callback.address)(8) == 0 and calls == [8]


def test_a_child_can_compile_though_it_was_forked_during_a_first_compile():
    script = """if True:
        import os, signal, sys, threading, anyshape

        program = anyshape.Program.parse("main(x: f32[n]) { %0 = pointwise[neg](x); return %0 }")
        reached, forked = threading.Event(), threading.Event()

        def work():
            assert anyshape.compile(program, "cpu").run([[1.0]])[0] == -1

        def pause_in_an_import(event, arguments):
            if event == "import" and arguments[0] == "llvmlite.binding" and not reached.is_set():
                reached.set()
                forked.wait(0.5)

        sys.addaudithook(pause_in_an_import)
        (thread := threading.Thread(target=work)).start()
        assert reached.wait(60)
        if (child := os.fork()) == 0:
            signal.alarm(60)
            work()
            os._exit(0)
        forked.set()
        thread.join()
        work()
        sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """
    subprocess.run([sys.executable, "-W", "ignore", "-c", script], check=True, timeout=120)
