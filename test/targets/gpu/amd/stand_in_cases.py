"""The AMD runtime through the real hip-python. test_hip_runtime.py runs these, with the stand-in as ROCm.

Device 0 is a gfx942 and device 1 a gfx1100. The stand-in runs the emulator's code, so that replaces hipRTC's.
"""

import ctypes
import gc
import os
from collections import namedtuple

import numpy as np
import pytest
from models import normal, onnx_model
from rocm.bindings import hip

import anyshape
from anyshape.targets.gpu import amd, emulator

LIBRARY = ctypes.CDLL(f"{os.environ['ROCM_PATH']}/lib/libamdhip64.so")
LIBRARY.take_calls.restype = ctypes.c_char_p
WEIGHT = normal(24, 40)
GRAPH = onnx_model("(float[n, 24] x) => (float[] y) { z = MatMul(x, w)  y = Softmax(z) }", w=WEIGHT)
Call = namedtuple("Call", "name detail device")


@pytest.fixture(autouse=True)
def emulated_code(monkeypatch):
    monkeypatch.setattr(amd, "compile_sources", emulator.compile_sources)
    yield
    LIBRARY.make_fail(b"", 0)


def calls():
    """The calls since this was last asked."""
    lines = map(str.split, LIBRARY.take_calls().decode().splitlines())
    return [Call(name, int(detail), int(device)) for name, detail, device in lines]


def count(log, name):
    return sum(call.name == name for call in log)


def check(y, x):
    weights = np.exp(x.astype(np.float64) @ WEIGHT)
    np.testing.assert_allclose(np.asarray(y), weights / weights.sum(-1, keepdims=True), atol=1e-5)


class RocmTensor:
    """Another library's tensor on the card. It is a NumPy array whose capsule says ROCm."""

    def __init__(self, array, device=0):
        self.array, self.device, self.streams = array, device, []

    def __dlpack_device__(self):
        return 10, self.device

    def __dlpack__(self, *, stream=None, **_):
        self.streams.append(stream)
        capsule = self.array.__dlpack__()
        get = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        tensor = get(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        (ctypes.c_int32 * 2).from_address(tensor + 8)[:] = self.__dlpack_device__()
        return capsule


def test_the_card_is_found_and_a_device_can_be_chosen():
    assert [(x.card, x.units) for x in (amd.open_device(n, None) for n in (0, 1))] == [("gfx942", 304), ("gfx1100", 48)]
    first, second = (anyshape.compile(GRAPH, "gpu", device=n) for n in (0, 1))
    assert (first.target, second.target) == ("gpu:gfx942", "gpu:gfx1100")
    for device, model in [(0, first), (1, second)] * 4:
        gc.collect()
        calls()
        check(model.run([x := normal(5, 24)])[0], x)
        assert {call.device for call in calls() if call.name != "hipSetDevice"} == {device}
    with pytest.raises(anyshape.Error, match="there is no AMD device 2: this machine has 2"):
        anyshape.compile(GRAPH, "gpu", device=2)
    with pytest.raises(anyshape.Error, match="compiled for gpu:gfx942, but device 1 is gfx1100"):
        anyshape.compile(GRAPH, "gpu:gfx942", device=1).run([x])


def test_host_arrays_go_through_pinned_memory():
    model = anyshape.compile(GRAPH, "gpu")
    calls()
    check(model.run([x := normal(70, 24)])[0], x)
    log = calls()
    assert [call.detail for call in log if call.name == "hipMemcpyAsync"] == [1, 1]
    assert count(log, "hipModuleLaunchKernel") == len(model.launches) == 2


def test_a_shape_that_repeats_is_replayed_and_moved_buffers_are_patched():
    model, x, y = anyshape.compile(GRAPH, "gpu"), normal(9, 24), np.zeros((9, 40), np.float32)
    for _ in range(3):
        calls()
        model.run([RocmTensor(x)], out=[RocmTensor(y)])
    log = calls()
    assert (count(log, "hipGraphLaunch"), count(log, "hipModuleLaunchKernel"), count(log, "hipMalloc")) == (1, 0, 0)
    check(y, x)
    model.run([RocmTensor(other := normal(9, 24, seed=1))], out=[RocmTensor(y)])
    log = calls()
    assert (count(log, "hipGraphExecKernelNodeSetParams"), count(log, "hipGraphLaunch")) == (1, 1)
    check(y, other)


def test_a_long_decoder_is_replayed_in_parts_as_its_cache_grows():
    layers = " ".join(f"p{i} = MatMul(h{i}, w)  h{i + 1} = Tanh(p{i})" for i in range(70))
    text = f"""(float[1, 8] x, float[n, 8] cache) => (float[] y, float[] longer) {{
        h0 = ReduceMax<keepdims = 1>(cache, zero)  {layers}  y = Add(h70, x)  longer = Concat<axis = 0>(cache, y)
    }}"""
    graph = onnx_model(text, w=np.eye(8, dtype="f")[::-1] * 1.5, zero=np.int64([0]))
    model, reference = anyshape.compile(graph, "gpu"), anyshape.compile(graph, "ref")
    for _ in range(2):  # the second sequence comes to the same shapes, and captures nothing
        cache = expected = normal(1, 8)
        log = []
        for step in range(9):
            calls()
            _, cache = model.run([RocmTensor(x := normal(1, 8, seed=step)), cache])
            log += calls()
            _, expected = reference.run([x, expected])
            np.testing.assert_allclose(np.asarray(cache), expected, atol=1e-4)
    names = ("hipGraphLaunch", "hipModuleLaunchKernel", "hipGraphInstantiateWithFlags")
    assert [count(log, name) for name in names] == [3 * 9, 0, 0]


def test_a_recurrent_layer_copies_nothing_between_its_steps():
    text = "(float[t, 1, 8] x) => (float[] y, float[] h) { y, h = GRU<hidden_size = 4>(x, w, r) }"
    graph = onnx_model(text, w=normal(1, 12, 8), r=normal(1, 12, 4, seed=1))
    model, reference, copies = anyshape.compile(graph, "gpu"), anyshape.compile(graph, "ref"), []
    for x in (normal(30, 1, 8), normal(2, 1, 8), normal(20, 1, 8)):
        calls()
        for got, want in zip(model.run([x]), reference.run([x])):
            np.testing.assert_allclose(got, want, atol=1e-5)
        copies.append(count(calls(), "hipMemcpyAsync"))
    assert copies == [3, 3, 3]  # the input and the two outputs


def test_a_graph_is_not_patched_without_end(monkeypatch):
    monkeypatch.setattr(amd.open_device(0, None), "most_patches", 3)
    model, y = anyshape.compile(GRAPH, "gpu"), np.zeros((9, 40), np.float32)
    calls()
    for x in [normal(9, 24, seed=seed) for seed in range(10)]:
        model.run([RocmTensor(x)], out=[RocmTensor(y)])
        check(y, x)
    log = calls()
    assert (count(log, "hipGraphInstantiateWithFlags"), count(log, "hipGraphExecKernelNodeSetParams")) == (3, 6)


def test_rocm_tensors_come_and_go_on_streams():
    model, x = anyshape.compile(GRAPH, "gpu"), RocmTensor(normal(3, 24))
    first, second = (int(hip.hipStreamCreateWithFlags(0)[1]) for _ in range(2))
    calls()
    (y,) = model.run([x], stream=first)
    log = calls()
    assert {call.detail for call in log if call.name == "hipModuleLaunchKernel"} == {first} == set(x.streams)
    assert count(log, "hipStreamSynchronize") == 0
    assert y.__dlpack_device__() == (10, 0)
    model.run([x], stream=second)
    order = [(call.name, call.detail) for call in calls() if call.name in ("hipEventRecord", "hipStreamWaitEvent")]
    assert order == [("hipEventRecord", first), ("hipStreamWaitEvent", second)]
    model.synchronize()
    assert Call("hipStreamSynchronize", second, 0) in calls()
    check(y, x.array)
    with pytest.raises(anyshape.Error, match="device"):
        model.run([RocmTensor(x.array, device=1)])


def test_a_model_gives_back_all_that_it_took():
    gc.collect()
    before, model = LIBRARY.live_allocations(), anyshape.compile(GRAPH, "gpu")
    for rows in (2, 2, 2, 300):
        model.run([normal(rows, 24)])
    assert LIBRARY.live_allocations() > before
    del model
    gc.collect()
    assert LIBRARY.live_allocations() == before


@pytest.mark.parametrize(
    "name",
    [
        "hipSetDevice",
        "hipModuleLoadData",
        "hipMalloc",
        "hipHostMalloc",
        "hipMemcpyAsync",
        "hipModuleLaunchKernel",
        "hipStreamSynchronize",
        "hipStreamBeginCapture",
        "hipGraphInstantiateWithFlags",
        "hipGraphLaunch",
        "hipGraphExecKernelNodeSetParams",
    ],
)
@pytest.mark.parametrize(("code", "text"), [(1, "invalid argument"), (2, "out of memory")])
def test_a_call_that_fails_is_an_error_and_the_next_run_works(name, code, text):
    inputs = [normal(4, 24, seed=seed) for seed in range(4)]
    model = None
    LIBRARY.make_fail(name.encode(), code)
    with pytest.raises(anyshape.Error, match=text):
        model = anyshape.compile(GRAPH, "gpu")
        for x in inputs:
            model.run([RocmTensor(x)])
    LIBRARY.make_fail(b"", 0)
    model = model or anyshape.compile(GRAPH, "gpu")
    for x in inputs:
        check(model.run([RocmTensor(x)])[0], x)


def test_the_runtime_reads_a_kernel_node_as_the_bindings_lay_it_out():
    """The native launcher is checked against the runtime, and this checks the runtime against HIP's own struct."""
    node = hip.hipKernelNodeParams(extra=4, func=5, kernelParams=9, sharedMemBytes=10)
    node.blockDim.x, node.blockDim.y, node.blockDim.z = 1, 2, 3
    node.gridDim.x, node.gridDim.y, node.gridDim.z = 6, 7, 8
    LIBRARY.read_node_params(ctypes.c_void_p(int(node)), fields := (ctypes.c_long * 10)())
    assert list(fields) == list(range(1, 11))
