"""A short run of the fuzzer, and proof that it can fail."""

import subprocess
import sys

import pytest
from models import onnx_model

import anyshape
from anyshape import ops
from anyshape.compiler.rewrite import rule
from anyshape.passes.simplify import RULES
from anyshape.verify.fuzz import judging
from anyshape.verify.fuzz.graphs import random_model
from anyshape.verify.fuzz.judging import judge


@pytest.mark.parametrize(
    "where, options, seeds",
    [
        ("cpu", {}, range(20)),
        ("ref", {"precision": "fp16"}, range(20, 50)),
        ("ref", {"against": "onnxruntime"}, range(50, 80)),
        pytest.param("emu:gfx942", {}, range(80, 86), marks=pytest.mark.needs("g++")),
    ],
    ids=["cpu", "fp16", "onnxruntime", "emulator"],
)
def test_random_graphs(where, options, seeds):
    verdicts = {seed: judge(seed, where, shapes=5, **options) for seed in seeds}
    assert not {seed: verdict.detail for seed, verdict in verdicts.items() if verdict.outcome == "FAILED"}
    assert sum(verdict.outcome == "passed" for verdict in verdicts.values()) > 0.6 * len(seeds)


def test_a_seed_gives_the_same_graph_in_every_process():
    script = (
        "import sys; from anyshape.verify.fuzz.graphs import *; print([random_model(s).ByteSize() for s in range(9)])"
    )
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert printed.strip() == str([random_model(seed).ByteSize() for seed in range(9)])


def test_finds_a_wrong_rewrite(monkeypatch):
    @rule(ops.Concat)
    def reverse_parts(ins, build):
        first, last = ins.inputs[0], ins.inputs[-1]
        return build(ins.op, *ins.inputs[::-1]) if str(first) < str(last) else None

    monkeypatch.setattr(sys.modules["anyshape.passes.simplify"], "RULES", [*RULES, reverse_parts])
    verdicts = (judge(seed, "ref", "tf32", shapes=2) for seed in range(60))
    assert any(verdict.outcome == "FAILED" and "elements" in verdict.detail for verdict in verdicts)


def test_an_fp16_overflow_excuses_a_graph_but_not_a_wrong_kernel(monkeypatch):
    graph = """(float[n,4] x) => (float[n,4] y, float[n,4] z) <float big = {14}> {
        e = Add(x, big) a = Exp(e) t = Transpose(x) b = MatMul(t, a) y = MatMul(x, b) z = Tanh(x)}"""
    monkeypatch.setattr(judging, "random_model", lambda seed: onnx_model(graph))
    assert judge(0, "ref", "fp16", shapes=1).outcome.startswith("excused: a value overflows fp16")
    run = anyshape.Model.run

    def wrong(model, *arguments, **options):
        y, z = run(model, *arguments, **options)
        return [y, z + 1 if model.target == "cpu" else z]

    monkeypatch.setattr(anyshape.Model, "run", wrong)
    assert judge(0, "cpu", "fp16", shapes=1).outcome == "FAILED"
