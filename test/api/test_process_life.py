"""A process that loads models all day, is interrupted, or forks."""

import ctypes
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from models import onnx_model, tagger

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


def test_a_model_that_is_dropped_gives_its_code_back(tmp_path):
    """In a new process, since the resident size of this one also moves with what other tests left in its heap."""
    script = """if True:
        import gc, re, sys, anyshape, models
        from pathlib import Path

        def after(rounds):
            for _ in range(rounds):
                anyshape.load(sys.argv[1]).run(models.tagger_inputs())
            gc.collect()
            status, maps = (Path("/proc/self", name).read_text() for name in ("status", "maps"))
            print(re.search("RssAnon:(.*)kB", status)[1], maps.count(" r-xp "))

        kept = anyshape.load(sys.argv[1])
        after(5)
        after(30)
        models.check_tagger(kept.run(models.tagger_inputs()), models.tagger_inputs())
    """
    anyshape.compile(tagger(), "cpu").save(path := tmp_path / "m.anyshape")
    printed = subprocess.check_output([sys.executable, "-c", script, path], cwd=Path(__file__).parents[1], timeout=120)
    before, after = np.loadtxt(printed.splitlines())
    kibibytes, mappings = after - before
    assert mappings <= 0 and kibibytes < 30 * 100  # a model's code and linkers take 800 KiB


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
