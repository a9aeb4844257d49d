"""The AMD runtime through the real hip-python. test_hip_runtime.py runs these, with the stand-in as ROCm.

Device 0 is a gfx942 and device 1 a gfx1100. The stand-in runs the emulator's code, so that replaces hipRTC's.
"""

import ctypes
import gc
import os
import sys
from collections import namedtuple
from unittest import mock

import numpy as np
import pytest
from models import normal, onnx_model
from rocm.bindings import hip

import anyshape
from anyshape import targets
from anyshape.api.model import executable_of
from anyshape.errors import TargetError
from anyshape.targets.gpu import amd, emulator, nvidia
from anyshape.targets.gpu.runtime import dlpack, transfers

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


def ordering(log):
    return [(call.name, call.detail) for call in log if call.name in ("hipEventRecord", "hipStreamWaitEvent")]


def new_stream():
    return int(hip.hipStreamCreateWithFlags(0)[1])


def check(y, x):
    weights = np.exp(x.astype(np.float64) @ WEIGHT)
    np.testing.assert_allclose(np.asarray(y), weights / weights.sum(-1, keepdims=True), atol=1e-5)


class RocmTensor:
    """Another library's tensor on the card. It is a NumPy array whose capsule says ROCm."""

    def __init__(self, array, device=0):
        self.array, self.shape, self.device, self.streams = array, array.shape, device, []

    def __dlpack_device__(self):
        return 10, self.device

    def __dlpack__(self, *, stream=None):
        self.streams.append(stream)
        return self.relabelled(self.array.__dlpack__(), b"dltensor", 8)

    def relabelled(self, capsule, name, offset):
        (ctypes.c_int32 * 2).from_address(dlpack._capsule_pointer(capsule, name) + offset)[:] = self.__dlpack_device__()
        return capsule


class VersionedTensor(RocmTensor):
    def __dlpack__(self, *, stream, max_version):
        return self.relabelled(self.array.__dlpack__(max_version=max_version), b"dltensor_versioned", 40)


@ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)
def describe(tensor, to):
    tensor.capsule = tensor.__dlpack__()
    ctypes.memmove(to, dlpack._capsule_pointer(tensor.capsule, b"dltensor"), 48)
    return 0


@ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.POINTER(ctypes.c_int64))
def current_stream(kind, device, stream):
    stream[0] = ExchangedTensor.stream
    return 0


class ExchangedTensor(RocmTensor):
    """Like PyTorch's, it has DLPack's C exchange API, which orders nothing."""

    stream, name = 0, b"dlpack_exchange_api"
    table = (ctypes.c_void_p * 8)(1, 0, 0, 0, 0, *(ctypes.cast(f, ctypes.c_void_p) for f in (describe, current_stream)))
    __dlpack_c_exchange_api__ = dlpack._new_capsule(ctypes.addressof(table), name, 0)


def test_a_rocm_that_is_too_old_is_told_so_and_auto_takes_the_cpu(monkeypatch):
    monkeypatch.setattr(amd.device, "_open", amd.device._open.__wrapped__)
    monkeypatch.setattr(nvidia, "open_device", mock.Mock(side_effect=TargetError("no NVIDIA card")))
    LIBRARY.set_version(60241133)
    try:
        with pytest.raises(anyshape.Error, match=r"ROCm 6\.2 is too old: 6\.3 or later"):
            anyshape.compile(GRAPH, "gpu")
        assert targets.resolve("auto").name == "cpu"
    finally:
        LIBRARY.set_version(60342134)


def test_the_callers_device_stays_current():
    def is_kept():
        return hip.hipGetDevice()[1] == 0 and {call.device for call in calls() if call.name != "hipSetDevice"} <= {1}

    amd.open_device(1, None)
    gc.collect()
    calls()
    model, x, stream = anyshape.compile(GRAPH, "gpu:gfx1100", device=1), normal(5, 24), 64
    given, out = [ExchangedTensor(x, 1)], [ExchangedTensor(np.zeros((5, 40), np.float32), 1)]
    assert is_kept()
    steps = [lambda: model.run([x]), *[lambda: model.run(given, out=out, stream=stream)] * 5, model.synchronize]
    steps += [lambda: np.asarray(model.run(given)[0]), lambda: model.run(given, stream=stream)[0].__dlpack__(stream=8)]
    for step in [*steps, lambda: executable_of(model).profile([x]), executable_of(model).poison]:
        step()
        assert is_kept()
    with pytest.raises(anyshape.Error):
        model.run([x.T])
    assert is_kept()
    model = steps = step = None
    gc.collect()
    assert count(calls(), "hipEventDestroy") == 2
    assert is_kept()


def test_a_stream_may_be_destroyed_once_a_run_is_queued_on_it():
    model, x = anyshape.compile(GRAPH, "gpu"), normal(3, 24)
    out = [ExchangedTensor(np.zeros((3, 40), np.float32))]
    for use in (np.asarray, lambda y: y.__dlpack__(), lambda _: model.synchronize(), lambda _: model.run([x])):
        stream = new_stream()
        (y,) = model.run([ExchangedTensor(x)], stream=stream)
        for _ in range(4):
            model.run([ExchangedTensor(x)], out=out, stream=stream)
        hip.hipStreamDestroy(stream)
        calls()
        use(y)
        assert {"hipStreamWaitEvent", "hipEventSynchronize"} & {call.name for call in calls()}
        check(y, x)


def test_an_outputs_memory_is_reused_only_on_the_stream_that_may_still_be_reading_it():
    model, x, first, second = anyshape.compile(GRAPH, "gpu"), RocmTensor(normal(3, 24)), new_stream(), new_stream()
    addresses = [model.run([x], stream=stream)[0]._address for stream in (first, second, first, second)]
    assert addresses[0] == addresses[2] != addresses[1] == addresses[3]


def test_a_run_on_a_stream_comes_after_the_producer_of_its_tensors(monkeypatch):
    model, own = anyshape.compile(GRAPH, "gpu"), new_stream()
    x, y = ExchangedTensor(normal(3, 24)), ExchangedTensor(np.zeros((3, 40), np.float32))
    for producer in (new_stream(), new_stream(), own):
        monkeypatch.setattr(ExchangedTensor, "stream", producer)
        for _ in range(5):  # launched, captured, replayed, and then repeated in one native call
            calls()
            model.run([x], out=[y], stream=own)
            log, waits = calls(), [("hipEventRecord", producer), ("hipStreamWaitEvent", own)] * (producer != own)
            assert ordering(log) == [*waits, ("hipEventRecord", own)]
            assert ordering(log[: len(waits)]) == waits
        assert executable_of(model)._repeat
    check(y.array, x.array)


def test_versioned_capsules_come_and_go_and_a_read_only_buffer_is_not_written():
    model, x, y = anyshape.compile(GRAPH, "gpu"), normal(3, 24), np.zeros((3, 40), np.float32)
    x.flags.writeable = False
    model.run([VersionedTensor(x)], out=[VersionedTensor(y)])
    check(y, x)
    y[:], y.flags.writeable = 0, False
    with pytest.raises(anyshape.Error, match="the buffer for output 'y' is read-only"):
        model.run([VersionedTensor(x)], out=[VersionedTensor(y)])
    assert not y.any()
    (result,) = model.run([VersionedTensor(x)])
    assert '"dltensor"' in repr(result.__dlpack__())
    on_host = VersionedTensor(result)
    on_host.__dlpack_device__, references = lambda: (1, 0), sys.getrefcount(result)
    capsule = VersionedTensor.__dlpack__(on_host, stream=None, max_version=(1, 0))
    taken = np.from_dlpack(type("Holder", (), {"__dlpack__": lambda *_, held=[capsule], **__: held.pop()})())
    check(taken, x)
    assert taken.flags.writeable and sys.getrefcount(result) == references + 1
    result.__dlpack__(max_version=(1, 0))  # a capsule that nobody takes
    del taken, capsule
    assert sys.getrefcount(result) == references


def test_large_host_arrays_cross_in_pieces(monkeypatch):
    monkeypatch.setattr(transfers, "_PIECE", 1000)
    text = (
        "(float[n] a, float[k] b, float[m] c) => (float[] x, float[] y, float[] z) { x = Neg(a) y = Neg(b) z = Neg(c) }"
    )
    model = anyshape.compile(onnx_model(text), "gpu")
    for sizes, copies in [((1001, 7, 500), 2 * (5 + 1 + 2)), ((3, 251, 250), 3 + 4), ((3, 0, 5), 2), ((0, 0, 251), 4)]:
        inputs = [normal(size, seed=size) for size in sizes]
        calls()
        for got, given in zip(model.run(inputs), inputs):
            np.testing.assert_array_equal(got, -given)
        assert count(calls(), "hipMemcpyAsync") == copies


def test_the_card_is_found_and_a_device_can_be_chosen():
    assert [(x.card, x.units) for x in (amd.open_device(n, None) for n in (0, 1))] == [("gfx942", 304), ("gfx1100", 96)]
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


def test_a_repeated_call_on_host_arrays_sees_new_values_shapes_types_and_faults():
    text = "(float[n, 3] x, int64[k] at) => (float[] y, float[] z) { y = Gather(x, at)  z = Neg(x) }"
    model, at, kept = anyshape.compile(onnx_model(text), "gpu"), np.array([2, 0]), []
    for seed, rows in enumerate([4] * 5 + [7] + [4] * 5):
        x = normal(3, rows, seed=seed).T
        calls()
        kept.append((x, model.run([x, at])))
    assert executable_of(model)._repeat
    names = [call.name for call in calls() if call.name != "hipSetDevice"]
    assert names == ["hipMemcpyAsync", "hipGraphLaunch", "hipMemcpyAsync", "hipStreamSynchronize"]
    for x, (y, z) in kept:
        np.testing.assert_array_equal(y, x[at])
        np.testing.assert_array_equal(z, -x)
    with pytest.raises(anyshape.Error, match="out of range"):
        model.run([x, at + 2])
    assert len(executable_of(model).profile([x.copy(), at])) == len(model.launches)
    for _ in range(3):
        model.run([x, at])
    with pytest.raises(anyshape.Error, match="must be float32"):
        model.run([x.astype(np.float64), at])


def test_an_output_buffer_that_is_an_input_is_never_used_in_place():
    text = "(float[n, n] x) => (float[] y, float[] z) { y = Transpose(x)  z = Neg(x) }"
    model, x, z = anyshape.compile(onnx_model(text), "gpu"), normal(40, 40), normal(40, 40)
    for _ in range(5):
        before = x.copy()
        model.run([ExchangedTensor(x)], out=[ExchangedTensor(x), ExchangedTensor(z)])
        np.testing.assert_array_equal([x, z], [before.T, -before])
    with pytest.raises(anyshape.Error, match="'y' and 'z' overlap"):
        model.run([ExchangedTensor(x)], out=[ExchangedTensor(z)] * 2)


def test_a_step_with_state_is_repeated_only_at_the_same_length_of_the_same_state():
    text = """(float[1, s, 4] x, float[1, p, 4] past_x) => (float[] y, float[1, ?, 4] present_x) {
        present_x = Concat<axis = 1>(past_x, x)  y = ReduceSum<keepdims = 0>(present_x, one) }"""
    model, y = anyshape.compile(onnx_model(text, one=np.int64([1])), "gpu", state="auto"), normal(1, 4)
    states, x = {1: model.new_state(), 10: model.new_state()}, normal(1, 1, 4)

    def step(state, value):
        x[:] = value
        model.run([ExchangedTensor(x)], out=[ExchangedTensor(y)], state=state)
        return y[0, 0]

    for first, state in states.items():
        assert step(state, first) == first
    for first, state in states.items():
        for value in range(5):
            state.truncate(1)
            assert step(state, value) == first + value
        assert executable_of(model)._repeat
    assert step(states[10], 100) == 114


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
        cache = expected = normal(3, 8)  # from three rows on, the reduction keeps one variant
        log = []
        for step in range(9):
            calls()
            _, cache = model.run([RocmTensor(x := normal(1, 8, seed=step)), cache])
            log += calls()
            _, expected = reference.run([x, expected])
            np.testing.assert_allclose(np.asarray(cache), expected, atol=1e-4)
    names = ("hipGraphLaunch", "hipModuleLaunchKernel", "hipGraphInstantiateWithFlags")
    assert [count(log, name) for name in names] == [4 * 9, 0, 0]
    for _ in range(4):
        calls()
        y, _ = model.run([x, expected])
    assert count(calls(), "hipGraphLaunch") == 1 and executable_of(model)._repeat
    np.testing.assert_allclose(y, reference.run([x, expected])[0], atol=1e-4)


def test_a_recurrent_layer_copies_nothing_between_its_steps():
    text = "(float[t, 1, 8] x) => (float[] y, float[] h) { y, h = GRU<hidden_size = 4>(x, w, r) }"
    graph = onnx_model(text, w=normal(1, 12, 8), r=normal(1, 12, 4, seed=1))
    model, reference, copies = anyshape.compile(graph, "gpu"), anyshape.compile(graph, "ref"), []
    for x in (normal(30, 1, 8), normal(2, 1, 8), normal(20, 1, 8)):
        calls()
        for got, want in zip(model.run([x]), reference.run([x])):
            np.testing.assert_allclose(got, want, atol=1e-5)
        copies.append(count(calls(), "hipMemcpyAsync"))
    assert copies == [2, 2, 2]  # the input, and the two outputs together


@pytest.mark.parametrize(("units", "graphs"), [(4, 1), (3, 0)])
def test_a_counted_loop_is_replayed_unless_it_copies(units, graphs):
    text = f"(float[t, 1, 8] x) => (float[] y) {{ y = RNN<hidden_size = {units}>(x, w, r) }}"
    graph = onnx_model(text, w=normal(1, units, 8), r=normal(1, units, units, seed=1) / 4)
    model, reference = anyshape.compile(graph, "gpu"), anyshape.compile(graph, "ref")
    for seed in range(3):
        calls()
        x = normal(40, 1, 8, seed=seed)
        np.testing.assert_allclose(model.run([x])[0], reference.run([x])[0], atol=1e-5)
    log = calls()
    assert (count(log, "hipGraphLaunch"), count(log, "hipModuleLaunchKernel") == 0) == (graphs, bool(graphs))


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
    first, second = new_stream(), new_stream()
    calls()
    (y,) = model.run([x], stream=first)
    log = calls()
    assert log[-1] == Call("hipEventRecord", first, 0)
    assert {call.detail for call in log if call.name == "hipModuleLaunchKernel"} == {first} == set(x.streams)
    assert count(log, "hipStreamSynchronize") == 0
    assert y.__dlpack_device__() == (10, 0)
    model.run([x], stream=second)
    assert ordering(calls()) == [("hipStreamWaitEvent", second), ("hipEventRecord", second)]
    model.synchronize()
    assert count(calls(), "hipEventSynchronize") == 1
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
        "hipEventCreateWithFlags",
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
