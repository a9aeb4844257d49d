"""Each mode of the harness finds the faults that it is for, and finds nothing in a sound compiler."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from models import normal, onnx_model, tagger
from verify import faults

import anyshape
from anyshape.api.model import build_of, executable_of
from anyshape.api.recipe import Recipe
from anyshape.frontend.registry import OPERATORS
from anyshape.verify import diagnosis, verify
from anyshape.verify.harness import Harness
from anyshape.verify.inputs import Feeds, read_inputs
from anyshape.verify.programs import PROGRAMS
from anyshape.verify.reduction import reduce
from anyshape.verify.sketch import Sketch


def chain():
    """The tanh is a kernel of its own, between a scan and a product."""
    return onnx_model(
        """(float[n, 3] x) => (float[n, 5] y) {
            shifted = Add(x, bias)
            positive = Relu(shifted)
            running = CumSum(positive, one)
            squashed = Tanh(running)
            product = MatMul(squashed, weight)
            y = Sigmoid(product)
        }""",
        bias=normal(3),
        one=np.int64(1),
        weight=normal(3, 5),
    )


def examined(proto, target="cpu", precision=None):
    program, recipe = anyshape.parse_onnx(proto), Recipe.of(target, precision)
    harness = Harness.of(program, precision)
    return harness, recipe, harness.sweep(recipe.compile(program), 8)


@pytest.fixture
def compiled_target(target):
    return "cpu" if target == "ref" else target  # ref has no kernels to spoil


@pytest.mark.parametrize("against", ["ref", "float64", "onnxruntime"])
def test_a_sound_compiler_passes(against):
    report = verify(tagger(), "cpu", against=against, shapes=8)
    assert report.passed and sum(not trial.refusal for trial in report.trials) >= 6
    assert 0 < max(trial.rms for trial in report.trials) < 1e-5


def test_the_diagnoses_blame_nothing_in_a_sound_compiler():
    harness, recipe, report = examined(chain())
    inputs = harness.feeds.at(report.trials[0].sizes)
    assert not diagnosis.bisect(harness, recipe, inputs).culprit
    assert not diagnosis.first_wrong_kernel(harness, recipe, inputs).culprit
    assert diagnosis.first_overflow(harness, Recipe.of("cpu", "fp16"), inputs) is None


def test_bisect_names_a_wrong_rewrite(monkeypatch):
    faults.wrong_rewrite(monkeypatch)
    harness, recipe, report = examined(chain())
    assert diagnosis.bisect(harness, recipe, report.failures[0].inputs).culprit == "layout"
    assert not diagnosis.first_wrong_kernel(harness, recipe, report.failures[0].inputs).culprit


def test_per_instruction_names_a_kernel_with_an_unwritten_tail(monkeypatch, compiled_target):
    faults.unwritten_tail(monkeypatch)
    harness, recipe, report = examined(chain(), compiled_target)
    assert all(bool(trial.faults) == any(n % 8 for n in trial.sizes.values()) for trial in report.trials)
    assert not diagnosis.bisect(harness, recipe, report.failures[0].inputs).culprit
    finding = diagnosis.first_wrong_kernel(harness, recipe, report.failures[0].inputs)
    assert finding.culprit == "tanh" and "squashed" in finding.nodes and "NaN" in finding.text


@pytest.mark.parametrize("tail", ["y = Tanh(x)", "t = Tanh(x) y = CumSum(t, axis)"], ids=["output", "arena"])
def test_poison_shows_an_unwritten_tail_whose_memory_held_the_right_values(monkeypatch, compiled_target, tail):
    faults.unwritten_tail(monkeypatch)
    program = anyshape.parse_onnx(onnx_model(f"(float[n] x) => (float[n] y) {{ {tail} }}", axis=np.int64(0)))
    harness = replace(Harness.of(program), feeds=Feeds(program, fills={"x": 0}))
    model = anyshape.compile(program, compiled_target)
    for _ in range(3):  # whole vectors, which leave zeros behind
        assert not model.run([np.zeros(24, np.float32)])[0].any()
    assert "within [16:19]" in harness.trial(model, harness.space.small).faults[0]


def test_the_sweep_finds_a_stride_that_is_wrong_only_at_size_one(monkeypatch):
    faults.wrong_stride_at_size_one(monkeypatch)
    program = anyshape.Program.parse("""symbol n in 2:40
    main(x: f32[n], like: f32[m], table: f32[40]) {
        guard m ~ n
        %0 = slice[[0], [1], [m]](table); %1 = broadcast[[n]](%0); %2 = pointwise[add](x, %1); return %2
    }""")
    report = verify(program, "cpu")
    sizes = [{symbol.name: size for symbol, size in trial.sizes.items()} for trial in report.trials]
    assert [bool(trial.faults) for trial in report.trials] == [x["m"] == 1 for x in sizes]
    assert 0 < len(report.failures) < len(report.trials)


def test_only_an_outside_reference_finds_a_fault_of_the_front_end(monkeypatch):
    wrong = replace(OPERATORS["", "Relu"], function=lambda node, x: x.apply("abs"))
    monkeypatch.setitem(OPERATORS, ("", "Relu"), wrong)
    assert verify(chain(), "cpu", shapes=2).passed
    assert not verify(chain(), "cpu", against="onnxruntime", shapes=2).passed


def test_float64_shows_what_fp32_loses():
    proto = onnx_model("(float[n] x) => (float[n] y) { far = Add(x, big) y = Sub(far, big) }", big=np.float32(1e6))
    assert verify(proto, "cpu", shapes=1).passed and not verify(proto, "cpu", against="float64", shapes=1).passed


@pytest.mark.parametrize("name", [name for name in PROGRAMS if name.startswith(("non_max", "if_", "loop"))])
def test_float64_widens_branches_and_loops_and_leaves_alone_what_it_cannot(name):
    assert verify(PROGRAMS[name].onnx(), "ref", against="float64", shapes=1).passed


def test_the_first_fp16_overflow_is_named():
    proto = onnx_model(
        """(float[n, 8] x) => (float[n, 8] y) <float nine = {9}> {
            s = Sigmoid(x)  t = Add(s, nine)  e = Exp(t)
            first = MatMul(e, up)  second = MatMul(first, up)  y = MatMul(second, up)
        }""",
        up=2.5 * np.eye(8, dtype=np.float32),
    )
    harness, recipe, report = examined(proto, precision="fp16")
    assert diagnosis.first_overflow(harness, recipe, report.failures[0].inputs).nodes == ("second",)


@pytest.mark.parametrize(("plant", "op"), [(faults.wrong_rewrite, "Relu"), (faults.unwritten_tail, "Tanh")])
def test_reduce_leaves_the_one_node_that_fails(monkeypatch, tmp_path, plant, op):
    plant(monkeypatch)
    harness, recipe, report = examined(proto := chain())
    reduce(proto, harness, recipe, report.model, report.failures[0]).write(tmp_path)
    onnx.checker.check_model(reduced := onnx.load(tmp_path / "model.onnx"))
    inputs = read_inputs(anyshape.parse_onnx(reduced).inputs, [str(tmp_path / "test_data_set_0")])
    assert [node.op_type for node in reduced.graph.node] == [op] and all(len(x) <= 3 for x in inputs.values())
    assert not verify(reduced, "cpu", inputs=inputs).passed
    monkeypatch.undo()
    assert verify(reduced, "cpu", inputs=inputs).passed


def test_a_run_that_fails_or_writes_out_of_place_is_a_mismatch(monkeypatch):
    program = anyshape.parse_onnx(chain())
    harness, model = Harness.of(program), anyshape.compile(program, "ref")
    sound = executable_of(model).run

    def fails(inputs, out):
        raise anyshape.Error("the device is on fire")

    def writes_input(inputs, out):
        inputs[0][0] = 7

    def overruns(inputs, out):
        if out:
            np.lib.stride_tricks.as_strided(out[0], (out[0].size + 1,), (4,))[-1] = 0

    for misdeed, complaint in [(fails, "on fire"), (writes_input, "'x' was written"), (overruns, "outside output 'y'")]:
        monkeypatch.setattr(executable_of(model), "run", lambda *x, then=misdeed: (sound(*x), then(*x[:2]))[0])
        assert complaint in harness.trial(model, harness.space.small).faults[0]


def test_comparing_nothing_is_not_a_pass():
    proto = onnx_model("(int64[n] x) => (int64[n] y) { zero = Sub(x, x) y = Div(x, zero) }")
    with pytest.raises(anyshape.Error, match=r"nothing was compared.*division by zero"):
        verify(proto, "cpu", inputs={"x": np.arange(3)})


def test_the_sweep_reaches_several_variants_and_reports_those_that_really_ran(compiled_target):
    proto = onnx_model(
        """(float[m, 32] x) => (float[m, 32] y) {
            q = MatMul(x, w)  keys = Transpose(x)  scores = MatMul(q, keys)  odds = Softmax(scores)  y = MatMul(odds, x)
        }""",
        w=normal(32, 32) / 8,
    )
    harness, _, report = examined(proto, compiled_target)
    model, kernels = report.model, build_of(report.model).kernels
    assert report.passed and sum(report.variants.values()) >= 2
    for trial in report.trials:
        launched = {kernels[timing.kernel] for timing in executable_of(model).profile(harness.feeds.at(trial.sizes))}
        assert {kernel for kernel in launched if kernel.name in report.variants} == trial.kernels


@pytest.mark.parametrize("outlier", [0.5, 1e9, -3.4e38])
def test_an_outlier_that_winograd_spreads_is_told_with_the_switch(outlier):
    g = Sketch()
    program = anyshape.parse_onnx(g.model([g.Conv(g.input(1, 16, 14, 14), g.weight(16, 16, 3, 3, terms=144))]))
    x = np.random.default_rng(0).standard_normal((1, 16, 14, 14), np.float32)
    x[0, 0, 5, 5] = outlier
    finding = diagnosis.first_wrong_kernel(Harness.of(program, None), Recipe.of("cpu"), [x])
    assert ("ANYSHAPE_WINOGRAD=off" in finding.text) == (outlier != 0.5)
