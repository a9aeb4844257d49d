"""Executing on a caller's stream."""

import numpy as np
import pytest
from graph.test_execution import native_copy

import anyshape
from anyshape.graph import Graph


def doubling(target):
    g = Graph(target=target, is_override_shape_enabled=True)
    g.resample(g.tensor([1, 2, 4], uid=1), "nearest").set_dim([1, 2, 8]).set_output(True).set_uid(2)
    g.build()
    return g


def strides(of_input, of_output):
    shapes = [(1, 2, 3), (1, 2, 6)]
    return {
        "override_uids": [1, 2],
        "override_shapes": shapes,
        "override_strides": [(0, of_input, 1), (0, of_output, 1)],
    }


@pytest.mark.needs("g++")
def test_only_a_call_that_repacks_waits_for_its_stream(monkeypatch):
    g, waits, stream = doubling("emu:gfx942"), [], 7
    gpu, x = g._plans.repacker.gpu, np.arange(8, dtype=np.float32)
    plan = g._plans.built[0]
    monkeypatch.setattr(gpu, "synchronize", lambda on, wait=gpu.synchronize: waits.append(on) or wait(on))
    monkeypatch.setattr(plan, "synchronize", lambda wait=plan.synchronize: waits.append("plan") or wait())
    for rows, columns, expected in [(3, 6, []), (4, 6, [stream, "plan"]), (3, 8, ["plan"])]:
        pack = {1: native_copy(g, x), 2: native_copy(g, np.zeros(16, np.float32))}
        waits.clear()
        g.execute(pack, stream=stream, **strides(rows, columns))
        assert list(filter(None, waits)) == expected  # the repacker waits for the default stream, 0
        g.synchronize()
        assert np.asarray(pack[2])[columns : columns + 6].tolist() == x[rows : rows + 3].repeat(2).tolist()
    with pytest.raises(anyshape.Error, match="must be on the device"):
        g.execute({1: x, 2: np.zeros(16, np.float32)}, stream=stream)
    with pytest.raises(anyshape.Error, match="a stream object or its integer handle"):
        g.execute(pack, stream="main")


@pytest.mark.needs("g++")
def test_a_fault_on_a_stream_is_raised_by_synchronize():
    g = Graph("", "int32", "int32", "int32", target="emu:gfx942")
    y = g.div(x := g.tensor([4]), x).set_output(True)
    g.build()
    pack = {tensor: native_copy(g, np.zeros(4, np.int32)) for tensor in (x, y)}
    g.execute(pack, stream=7)
    with pytest.raises(anyshape.Error, match="division by zero"):
        g.synchronize()


def test_the_cpu_has_no_streams():
    with pytest.raises(anyshape.Error, match="no streams"):
        doubling("cpu").execute({1: np.zeros(8, np.float32), 2: np.zeros(16, np.float32)}, stream=0)


@pytest.mark.needs("gpu")
def test_a_call_takes_its_turn_on_a_busy_stream():
    torch = pytest.importorskip("torch", reason="PyTorch makes this test's stream")
    g, stream = doubling("gpu"), torch.cuda.Stream()
    x, y = torch.zeros(8, device="cuda"), torch.zeros(16, device="cuda")
    torch.cuda.synchronize()
    for turn, (rows, columns) in enumerate([(3, 6), (3, 6), (3, 6), (3, 6), (4, 6), (3, 8)]):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(200_000_000)  # clock cycles, after which the input is written
            x.copy_(torch.arange(8, device="cuda") + 10 * turn)
        g.execute({1: x, 2: y.data_ptr()}, stream=stream, **strides(rows, columns))
        assert turn != 3 or not stream.query()  # earlier turns may allocate or capture, and later ones repack
        with torch.cuda.stream(stream):
            assert y[columns : columns + 6].tolist() == [10 * turn + rows + k // 2 for k in range(6)]
        g.synchronize()
