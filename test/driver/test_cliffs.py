"""What perf and explain say of each kernel. No test depends on a time that was really measured."""

import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from models import normal, onnx_model, tagger, tagger_inputs

from anyshape import Program, compile
from anyshape.api.model import build_of, executable_of
from anyshape.compiler.dtype import DType
from anyshape.driver import ceilings, cliffs, profiling
from anyshape.driver.floors import Floor
from anyshape.targets.gpu.runtime import launcher
from anyshape.verify.programs import PROGRAMS


def measured(model, *inputs):
    return profiling.measure(model, inputs)


@pytest.fixture(autouse=True)
def one_run(monkeypatch):
    monkeypatch.setattr(profiling, "_RUNS", 1)


def test_ceilings_are_the_probes_work_over_their_best_times(monkeypatch):
    monkeypatch.setattr(ceilings, "STREAMED_BYTES", 1 << 20)
    monkeypatch.setitem(ceilings.SIDES, "cpu", 64)
    monkeypatch.setattr(ceilings, "_seconds", lambda model, inputs: model.run(inputs) and 1e-3)
    probed = ceilings.Ceilings("cpu")
    assert probed.bandwidth == (1 << 20) / 1e-3 and probed.peak(DType.u8) == 2 * 128 * 64 * 64 / 1e-3
    assert probed.limit(Floor(2 << 20, 1 << 20, DType.u8)) == (pytest.approx(2e-3), "bandwidth")
    assert probed.limit(Floor(2 << 20, 3 << 20, DType.u8)) == (pytest.approx(3e-3), "peak")


def test_only_a_kernel_that_is_both_slow_and_long_is_pointed_out(monkeypatch):
    machine = ceilings.Ceilings("cpu", peaks={DType.f32: 1e7})
    vars(machine).update(bandwidth=1e7, latency=1e-6)
    monkeypatch.setattr(cliffs, "ceilings_of", lambda model: machine)
    model = compile(tagger(), "cpu")
    lookup, product, softmax = measured(model, *tagger_inputs(2, 5).values())

    def survey(*seconds):
        return cliffs.Survey.of(model, [replace(x, seconds=t) for x, t in zip((lookup, product, softmax), seconds)])

    found = survey(1e-4, 7.68e-3, 3.2e-3)  # the product has 38,400 operations, and the softmax moves 3,200 bytes
    assert [(x.kernel, round(x.of_ceiling, 2), x.bound, x.is_far_below) for x in found.kernels[:2]] == [
        (product.kernel, 0.5, "peak", False),
        (softmax.kernel, 0.1, "bandwidth", True),
    ]
    assert f"{softmax.kernel} takes 3.200 ms, at 10% of the bandwidth" in str(found)
    assert "f32[10, 48], f32[48, 40] -> f32[2, 5, 40]\n    from product, biased, scores" in str(found)
    assert [x.kernel for x in survey(1e-4, 1, 3.2e-3).kernels if x.is_far_below] == [product.kernel]


def test_a_lookup_counts_the_rows_that_it_reads():
    lookup = measured(compile(tagger(), "cpu"), *tagger_inputs(2, 5).values())[0]
    assert lookup.floor == Floor(10 * (8 + 4 + 2 * 48 * 4), 0, None)


def test_a_convolution_counts_by_its_definition_however_its_weights_are_packed():
    graph = onnx_model(
        "(float[1, 32, h, w] x) => (float[] y) { y = Conv<pads = [1, 1, 1, 1]>(x, k) }", k=normal(32, 32, 3, 3)
    )
    (conv,) = (x for x in measured(compile(graph, "cpu"), normal(1, 32, 16, 16)) if x.flops)
    assert conv.flops == 2 * 256 * 32 * 32 * 9 and conv.shapes.startswith("f32[1, 16, 16, 32], f32[32, 3, 3, 32] ->")


def test_kernels_in_a_loop_have_their_own_names_and_each_rounds_sizes():
    model = compile(PROGRAMS["while_loop_with_a_growing_state_i64"].onnx(), "cpu")
    launches = measured(model, np.array([30_000, 1]))
    assert all(x.kernel in [kernel.name for kernel in model.launches[x.site].kernels] for x in launches)
    assert [x.bytes for x in launches if model.launches[x.site].name == "concat"] == [48, 64, 80]


def test_the_phases_of_a_kernel_count_as_one_launch():
    model = compile(Program.parse("main(x: f32[n]) { %0 = reduce[add, [0]](x); return %0 }"), "cpu", threads=2)
    (split,) = (x for x in build_of(model).kernels if len(x.phases) > 1)
    executable_of(model).costs.pin([split])
    assert [(x.kernel, x.bytes) for x in measured(model, normal(1 << 18))] == [(split.name, 4 + (4 << 18))]


@pytest.mark.needs("g++")
def test_a_kernel_for_a_whole_region_has_all_its_nodes_and_is_the_one_expected():
    text = "(float[m, 64] x) => (float[] y) { normed = LayerNormalization(x, g)  y = MatMul(normed, w) }"
    model = compile(onnx_model(text, g=normal(64), w=normal(64, 8)), "emu:gfx942")
    executable_of(model).costs.pin(model.launches[-1].kernels[:1])
    (joined,) = measured(model, normal(1, 64))
    assert joined.nodes == ("normed", "y") and joined.floor == Floor(4 * (64 + 64 + 512 + 8), 1024, DType.f32)
    assert profiling.expect(model, {model.inputs[0].dims[0]: 1}) == [replace(joined, seconds=0)]


@pytest.mark.needs("g++")
def test_the_emulator_gives_slow_paths_and_no_times(anyshape):
    text = "(int32[2, 8] x) => (int64[] found) { z = MatMul(x, w)  found = NonZero(z) }"
    onnx.save(onnx_model(text, w=np.ones((8, 8), np.int32)), "slow.onnx")
    report = anyshape("perf slow.onnx --target emu:gfx942 -n 1").out
    assert "no matrix cores: gemm_matrix has none for i32 on gfx942\n    in dot" in report
    assert "a read-back: node 'found'" in report and "no graph replay" in report and "ceiling" not in report
    anyshape("explain slow.onnx --target emu:gfx942")
    survey = json.loads(re.search(r'id="facts">(.*?)</script>', Path("report.html").read_text())[1])["survey"]
    assert len(survey["slow_paths"]) == 3 and all(note in report for note, _ in survey["slow_paths"])
    assert "emulator" in survey["untimed"] and {x["seconds"] for x in survey["kernels"]} == {None}


@pytest.mark.needs("g++")
@pytest.mark.parametrize(("width", "room", "said"), [(4, 999, ""), (3, 999, "f32[3], is not"), (4, 9, "many rounds")])
def test_no_graph_replay_is_said_just_where_a_run_has_none(width, room, said, monkeypatch):
    body = f"step (int64 i, bool go, float[{width}] a) => (bool go, float[] h, float[] h) {{ h = Add(a, a) }}"
    nodes = f"n = Constant<value_int = 3>()  last, all = Loop<body = {body}>(n, , x)"
    model = compile(onnx_model(f"(float[{width}] x) => (float[] last, float[] all) {{ {nodes} }}"), "emu:gfx942")
    monkeypatch.setattr(launcher, "LONGEST_TAPE", room)
    model.run([normal(width)])
    assert executable_of(model)._submitter.has_run_directly == bool(said)
    assert [said in note for note in cliffs.Survey.of(model, []).notes] == [True] * bool(said)


def test_explain_still_writes_its_page_if_the_run_fails(anyshape):
    np.save("ids.npy", np.full((1, 2), 99))
    assert "the page has no times" in anyshape("explain model.onnx --cpu -i ids=ids.npy").err
    assert "an index is out of range" in Path("report.html").read_text()
    assert not anyshape("explain model.onnx --cpu -i ids=ids.npy --no-run").err
