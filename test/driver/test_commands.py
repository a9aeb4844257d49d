import json
import re
import shutil
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import onnx
import pytest
from models import check_tagger, onnx_model, tagger_inputs
from verify import faults

from anyshape import __version__, load
from anyshape.driver.app import COMMANDS


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_help_has_an_example(anyshape, command):
    assert f"Example: anyshape {command}" in anyshape(f"{command} --help").out


def test_params_lists_ports_symbols_and_guards(anyshape):
    assert "input   ids: int64[batch, 7]" in anyshape("params model.onnx --dim seq=7").out
    listed = anyshape("params demo --dim batch=1:64 --input-dim attention_mask=batch,width --json").json
    assert listed["inputs"][1] == {"name": "attention_mask", "type": "int64", "dims": ["batch", "width"]}
    assert listed["symbols"] == {"batch": [1, 64], "seq": [0, None], "width": [0, None]}
    assert any("512" in guard for guard in listed["guards"])


def test_ir_text_is_a_model_too(anyshape):
    text = anyshape("read model.onnx").out
    anyshape("read model.onnx -o model.ir")
    assert anyshape("read model.ir").out == text and "pointwise[relu]" in text
    anyshape("passes model.ir --cpu -p simplify,fuse_gemm_pointwise -o fused.ir")
    assert Path("fused.ir").read_text().count("fused[dot") == 1
    anyshape("verify fused.ir --cpu --shapes 2")


def test_read_and_compile_draw_the_graph(anyshape):
    graph = anyshape("read model.onnx --json --graphviz before.dot").json["main"]
    assert Path("before.dot").read_text().count("->") == sum(len(x["inputs"]) for x in graph["instructions"]) + 2
    compiled = anyshape("compile model.onnx --cpu --netron after.onnx --json").json
    drawn = [node.op_type for node in onnx.load("after.onnx").graph.node]
    assert compiled["launches"] and all(launch["name"] in drawn for launch in compiled["launches"])


def test_passes_lists_shows_and_diffs(anyshape):
    rows = anyshape("passes model.onnx --cpu --show plan_memory --json").json
    assert {"import", "fuse_gemm_pointwise", "lower_contiguous", "reduce_dims"} <= {row["pass"] for row in rows}
    assert (rows[0]["kernels"], rows[-1]["kernels"]) == (0, 3) and "slots=" in rows[-1]["ir"]
    diff = anyshape("passes model.onnx --cpu --diff fuse_gemm_pointwise").out.splitlines()
    assert any(line.startswith("+") and "fused[dot" in line for line in diff) and "\x1b" not in "".join(diff)
    assert not any(line.startswith(("+", "-")) and "reduce[" in line for line in diff)
    assert "fuse_reduce" not in anyshape("passes model.onnx --cpu --disable-pass fuse_reduce").out


def test_disabling_a_fusion_costs_launches_and_not_correctness(anyshape):
    flags = "demo --cpu --disable-pass fuse_attention --json"
    assert len(anyshape(f"compile {flags}").json["launches"]) > len(
        anyshape("compile demo --cpu --json").json["launches"]
    )
    assert anyshape(f"verify {flags} --shapes 2").json["passed"]


def test_compile_saves_and_run_reads_and_writes_arrays(anyshape):
    assert "wrote m.anyshape" in anyshape("compile model.onnx --cpu --dim batch=1:8 -o m.anyshape").out
    np.savez("in.npz", **(inputs := tagger_inputs(3, 4)))
    assert "at batch=3 seq=4" in anyshape("run m.anyshape -i in.npz -o out.npz").out
    with np.load("out.npz") as outputs:
        check_tagger([outputs["scores"], outputs["odds"]], inputs)
    assert anyshape("verify m.anyshape --shapes 3 --json").json["target"] == "cpu"
    anyshape("compile m.anyshape --ref -o m.anyshape")
    assert load("m.anyshape").target == "ref"


def test_dim_fixes_a_symbol_in_compile_and_picks_a_size_elsewhere(anyshape):
    assert anyshape("compile model.onnx --ref --dim seq=9 --json").json["inputs"][0]["dims"] == ["batch", 9]
    ran = anyshape("run model.onnx --ref --dim seq=9 --fill0 gain --json").json
    assert ran["sizes"] == {"batch": 2, "seq": 9} and ran["outputs"][0]["shape"] == [2, 9, 40]
    swept = [x["sizes"] for x in anyshape("verify model.onnx --cpu --dim seq=9 --shapes 5 --json").json["shapes"]]
    assert {x["seq"] for x in swept} == {9} and len({x["batch"] for x in swept}) == 5


def test_auto_says_what_it_chose(anyshape):
    assert "target 'auto' chose" in anyshape("compile model.onnx").err


def test_emit_writes_the_kernels(anyshape, require):
    assert "define " in anyshape("compile model.onnx --cpu --emit llvm").out
    require("g++")
    anyshape("compile model.onnx --target emu:gfx942 --emit hip -o kernels")
    assert len(files := list(Path("kernels").glob("*.hip"))) >= 3 and all("__global__" in x.read_text() for x in files)
    assert "\tret" in anyshape("compile model.onnx --cpu --emit asm").out  # objdump comes with g++


@pytest.mark.needs("hiprtc")
def test_each_amd_kernel_is_disassembled_alone_though_they_share_a_code_object(anyshape):
    anyshape("compile model.onnx --target gpu:gfx942 --emit asm -o kernels")
    listed = {x.stem: re.findall(r"<(\w+)>:", x.read_text()) for x in Path("kernels").iterdir()}
    assert len(listed) >= 3 and all(found == [name] for name, found in listed.items())


def test_a_mismatch_exits_with_1_and_is_diagnosed(anyshape, monkeypatch):
    faults.wrong_rewrite(monkeypatch)
    text = anyshape("verify model.onnx --cpu --shapes 2 --bisect --per-instruction --reduce small", status=1).out
    assert "FAIL  batch=2 seq=19" in text and "changes the result is layout" in text and "1 node at" in text
    report = anyshape("verify small/model.onnx --cpu -i small/test_data_set_0 --bisect --json", status=1).json
    assert not report["passed"] and report["findings"]["passes"]["culprit"] == "layout"
    anyshape("verify model.onnx --cpu --shapes 2 --atol 1000 --rms-tol 1000")


def test_perf_reports_percentiles_kernels_and_a_trace(anyshape):
    report = anyshape("perf model.onnx --cpu -n 7 --dim seq=10 --against onnxruntime --trace t.json --json").json
    for times in report["results"][0]["ms"].values():
        assert times["runs"] == 7 and 0 < times["min"] <= times["p50"] <= times["p99"] <= times["max"]
    assert list(report["results"][0]["ms"]) == ["anyshape", "onnxruntime"]
    assert [x["flops"] for x in report["launches"]] == [0, 2 * 20 * 48 * 40, 0]
    assert report["launches"][-1]["bytes"] == 2 * 20 * 40 * 4
    events = json.loads(Path("t.json").read_text())["traceEvents"]
    assert [x["name"] for x in events] == [x["kernel"] for x in report["launches"]]
    assert "GFLOP/s" in anyshape("perf model.onnx --cpu -n 1").out
    lines = anyshape("perf model.onnx --cpu -n 1 --sweep seq=1:4").out.splitlines()
    assert [line.split()[1] for line in lines[1:]] == ["seq", "1", "2", "3", "4"]


def test_op_lists_the_registry(anyshape):
    assert {"Conv", "Gather", "LayerNormalization"} <= {x["name"] for x in anyshape("op --list --json").json}
    assert "did you mean Softmax" in anyshape("op Softmux", status=2).err


def test_info_says_what_works_and_why_the_rest_does_not(anyshape):
    targets = anyshape("info --json").json["targets"]
    assert targets["cpu"] == {"works": True, "detail": "runs"} and all(x["detail"] for x in targets.values())


def test_a_hub_address_brings_the_model_and_its_data(anyshape, monkeypatch):
    Path("hub/onnx").mkdir(parents=True)
    onnx.save(onnx.load("model.onnx"), "hub/onnx/m.onnx", save_as_external_data=True, location="m.data")

    def download(repo, name):
        Path("cache", repo, name).parent.mkdir(parents=True, exist_ok=True)
        return shutil.copy(Path("hub", name), Path("cache", repo, name))

    monkeypatch.setitem(sys.modules, "huggingface_hub", types.SimpleNamespace(hf_hub_download=download))
    assert "scores: float32[2, 19, 40]" in anyshape("run hf://owner/repo/onnx/m.onnx --ref").out
    assert "cannot download 'other.onnx'" in anyshape("run hf://owner/repo/other.onnx", status=2).err


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("run", "say which model"),
        ("run missing.onnx", "missing.onnx"),
        ("read missing.ir", "missing.ir"),
        ("run corrupt.onnx", "not a valid ONNX model"),
        ("run corrupt.anyshape", "not a saved anyshape model"),
        ("read corrupt.ir", "line 1 of the IR text"),
        ("compile unknown.onnx", "Frobnicate"),
        ("run model.onnx --ref -i tokens=ids.npy", "unknown input 'tokens'"),
        ("run model.onnx --ref -i gain=ids.npy", "'gain' must have rank 3"),
        ("run model.onnx --ref -i ids=floats.npy", "'ids' must be int64"),
        ("run model.onnx --ref -i ids=ids.npy --dim seq=4", "given inputs have seq = 5"),
        ("run model.onnx --ref -i ids=missing.npy", "missing.npy"),
        ("run demo --ref --dim seq=600", "seq = 600"),
        ("run model.onnx --ref --dim seq=99999999999999", "does not fit in memory"),
        ("run model.onnx --dim length=3", "no symbol 'length'"),
        ("run model.onnx --dim seq=-1", "write it like --dim seq=128"),
        ("run model.onnx --dim seq=9:1", "lo <= hi"),
        ("run model.onnx --input-dim ids", "write it like --input-dim"),
        ("run model.onnx --cpu --ref", "choose one of cpu and ref"),
        ("run model.onnx --fp16 --bf16", "choose one of fp16 and bf16"),
        ("run model.onnx --target tpu", "unknown target 'tpu'"),
        ("run model.onnx --frobnicate", "--frobnicate"),
        ("passes model.onnx --cpu -p simplfy", "no pass 'simplfy'. Its passes are: simplify"),
        ("compile model.onnx --cpu --disable-pass plan_memory", "plan_memory must run"),
        ("compile model.onnx --cpu --emit hip", "try --emit llvm"),
        ("compile model.onnx --ref -o nowhere/m.anyshape", "cannot write"),
        ("compile model.onnx --ref -o ./model.onnx", "would overwrite the model"),
        ("read model.onnx --netron model.onnx", "would overwrite the model"),
        ("verify model.onnx --reduce .", "would overwrite the model"),
        ("perf model.onnx --sweep seq", "write it like --sweep"),
    ],
)
def test_bad_input_exits_with_2_and_no_traceback(anyshape, line, complaint):
    for suffix in ("onnx", "anyshape", "ir"):
        Path(f"corrupt.{suffix}").write_text("not a model")
    onnx.save(onnx_model("(float[n] x) => (float[n] y) { y = Frobnicate(x) }"), "unknown.onnx")
    np.save("ids.npy", tagger_inputs()["ids"])
    np.save("floats.npy", np.ones((2, 5)))
    outcome = anyshape(line, status=2)
    assert complaint in outcome.err and "Traceback" not in outcome.err and not outcome.out


def test_names_from_a_model_cannot_drive_the_terminal(anyshape):
    model = onnx_model("(float[n] x) => (float[n] y) { y = Neg(x) }")
    model.graph.output[0].name = model.graph.node[0].output[0] = "y\x1b[2J"
    onnx.save(model, "odd.onnx")
    assert "y\\x1b[2J: float32" in anyshape("params odd.onnx").out


def test_an_interrupt_and_a_bug_have_statuses_of_their_own(anyshape, monkeypatch):
    for raised, status in ((KeyboardInterrupt(), 130), (ZeroDivisionError(), 70)):

        def stop(module, raised=raised):
            raise raised

        monkeypatch.setattr("anyshape.passes.simplify", stop)
        assert ("Traceback" in anyshape("compile model.onnx --cpu -o m.anyshape", status).err) == (status == 70)
        assert not Path("m.anyshape").exists()


def test_the_module_is_the_command_and_a_closed_pipe_is_no_mismatch():
    command = [sys.executable, "-m", "anyshape"]
    assert subprocess.check_output([*command, "--version"], text=True) == f"anyshape {__version__}\n"
    with subprocess.Popen([*command, "read", "demo"], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


def test_the_suite_reports_each_program_and_exits_with_1_on_a_failure(anyshape, monkeypatch):
    assert anyshape("verify --suite dot_add_relu --cpu --shapes 2").out.endswith("2 passed, 0 failed\n")
    faults.wrong_rewrite(monkeypatch)
    text = anyshape("verify --suite dot_add_relu_f32 --cpu --shapes 2", status=1).out
    assert f"anyshape           {__version__}" in text and "FAIL  dot_add_relu_f32" in text and "expected 0" in text
    monkeypatch.setattr("anyshape.passes.simplify", lambda module: 1 / 0)
    programs = anyshape("verify --suite dot_add_relu --cpu --json", status=1).json["programs"]
    assert ["ZeroDivisionError" in x["fault"] for x in programs] == [True, True]
    assert "takes only" in anyshape("verify --suite --cpu --bisect", status=2).err


def test_a_value_that_decides_an_axis_comes_from_the_given_inputs(anyshape):
    graph = "(float[n, 3] x, int64[1] axes) => (float[?] y) { y = ReduceSum<keepdims = 0>(x, axes) }"
    onnx.save(onnx_model(graph), "sum.onnx")
    np.save("axes.npy", np.int64([0]))
    assert "--input" in anyshape("run sum.onnx --ref", status=2).err
    assert "y: float32[3] = [2, 2, 2]" in anyshape("run sum.onnx --ref -i axes=axes.npy --fill1 x").out
