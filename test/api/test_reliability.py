"""Hostile names, huge sizes, tight limits, many threads and long lives."""

import gc
import subprocess
import sys
import textwrap
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import llvmlite.binding as llvm
import numpy as np
import pytest
from onnx import TensorProto, helper

import anyshape
from anyshape.driver.demo import encoder
from anyshape.targets.gpu import nvidia


def compiled(text, target):
    return anyshape.compile(anyshape.Program.parse(text), target)


def tokens(batch, seq):
    rng = np.random.default_rng([batch, seq])
    return [rng.integers(0, 100, (batch, seq)), np.ones((batch, seq), np.int64)]


def model_with_names(names):
    """Each name is an input, a symbol and a node."""
    inputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, [name]) for name in names]
    nodes = [helper.make_node("Concat", names, ["joined"], names[0], axis=0)]
    nodes.append(helper.make_node("Softmax", ["joined"], ["y"], names[1]))
    graph = helper.make_graph(nodes, "g", inputs, [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)])


def test_names_from_a_model_stay_text(target, tmp_path):
    names = [
        '"); } #error\n',
        "*/ %0 = @main {",
        "lane",
        "units'",
        "site'",
        "row2'",
        "int",
        "in0",
        "a-b",
        "a_b",
        "模型",
    ]
    inputs = {name: np.arange(n + 1, dtype=np.float32) for n, name in enumerate(names)}
    weights = np.exp(np.concatenate(list(inputs.values())))
    model = anyshape.compile(model_with_names(names), target)
    model.save(tmp_path / "model.anyshape")
    for copy in (model, anyshape.load(tmp_path / "model.anyshape")):
        np.testing.assert_allclose(copy.run(inputs)[0], weights / weights.sum(), rtol=1e-5)
    assert not any("#error" in kernel.source for launch in model.launches for kernel in launch.kernels)


@pytest.mark.parametrize("size", [1 << 44, 1 << 62])
def test_a_huge_tensor_is_an_error_and_the_model_still_works(target, size):
    text = """
    symbol n in 0:inf
    main(x: f32[1], count: i64[1]) {
      %0 = bind[[n]](count)
      %1 = broadcast[[n]](x)
      %2 = pointwise[exp](%1)
      return %2
    }"""
    model, x = compiled(text, target), np.zeros(1, np.float32)
    with pytest.raises(anyshape.Error, match=r"out of memory|too large"):
        model.run([x, np.array([size])])
    assert model.run([x, np.array([3])])[0].tolist() == [1, 1, 1]


def test_dividing_integers_never_stops_the_process(target):
    model = compiled("main(a: i32[n], b: i32[n]) { %0 = pointwise[div](a, b); return %0 }", target)
    with pytest.raises(anyshape.Error, match="division by zero"):
        model.run([np.int32([1, 2, 3]), np.int32([1, 0, 1])])
    assert model.run([np.int32([-(2**31), -7]), np.int32([-1, 2])])[0].tolist() == [-(2**31), -3]


def test_a_tensor_of_more_than_two_billion_elements():
    text = "main(x: u8[n, m], at: i64[k]) { %0 = reduce[max, [1]](x); %1 = gather[0](x, at); return %0, %1 }"
    x = np.zeros((2**11 + 3, 2**20 + 1), np.uint8)  # untouched pages cost no memory
    x[-1, -1], x[-2, 5], x[0, 0] = 7, 9, 3
    peaks, rows = compiled(text, "cpu").run([x, np.array([-1])])
    assert peaks[[0, -2, -1], 0].tolist() == [3, 9, 7] and peaks.sum() == 19
    assert np.array_equal(rows[0], x[-1])


def test_it_compiles_and_runs_in_8_gib_of_address_space():
    script = """
        import resource
        resource.setrlimit(resource.RLIMIT_AS, (8 << 30, 8 << 30))
        from anyshape.driver import main
        raise SystemExit(main(["verify", "demo", "--cpu", "--shapes", "3"]))
    """
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(script)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_eight_threads_get_the_single_thread_results(target):
    model, shapes = anyshape.compile(encoder(), target), [(1 + n % 2, 1 + n) for n in range(8)]
    alone = [model.run(tokens(*shape))[0] for shape in shapes]
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(lambda shape: model.run(tokens(*shape))[0], shapes * 2))
    assert all(np.array_equal(a, b) for a, b in zip(together, alone * 2, strict=True))


def test_runs_at_ever_new_shapes_keep_nothing(target):
    model = compiled("main(x: f32[n, m]) { %0 = reduce[add, [1]](x); %1 = cumulative[add](%0); return %1 }", target)

    def held_after(rows):
        for n in rows:
            for m in range(1, 100):
                model.run([np.ones((n, m), np.float32)])
        gc.collect()
        sys._clear_type_cache()  # it holds on to as many as 4,096 of the attribute names that C code has looked up
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        before, after = held_after([7, 1]), held_after(range(2, 7))
    finally:
        tracemalloc.stop()
    assert after - before < 1_000  # two bytes for each run


def test_no_compiler_runs_after_compile(target, monkeypatch):
    """LLVM makes code only through a target machine, and g++ and hipRTC run only as child processes."""
    model, reference = anyshape.compile(encoder(), target), anyshape.compile(encoder(), "ref")

    def forbidden(*arguments, **options):
        pytest.fail("a compiler ran")

    monkeypatch.setenv("ANYSHAPE_CACHE", "off")
    monkeypatch.setattr(llvm.TargetMachine, "emit_object", forbidden)
    monkeypatch.setattr(subprocess, "Popen", forbidden)
    monkeypatch.setattr(nvidia, "compile_sources", forbidden)
    for shape in [(1, 1), (2, 0), (3, 5), (1, 67), (3, 5)]:
        np.testing.assert_allclose(model.run(tokens(*shape))[0], reference.run(tokens(*shape))[0], atol=1e-4)
    if target != "ref":
        with pytest.raises(pytest.fail.Exception, match="a compiler ran"):
            anyshape.compile(encoder(), target)
