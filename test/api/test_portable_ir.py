"""A file that is compiled again gives what a fresh compile gives, for every verify program and for another card."""

import io
import os

import pytest

import anyshape
from anyshape.api import container, saving
from anyshape.api.recipe import Recipe
from anyshape.compiler.ir import Constant
from anyshape.compiler.printer import Printer
from anyshape.targets.base import Build
from anyshape.verify.harness import Harness, typed
from anyshape.verify.programs import PROGRAMS

# The target that a file is saved for, and the one that it is then compiled for.
ROUTES = [("cpu", "cpu"), ("gpu:sm_90", "gpu:gfx942"), ("cpu", "cpu"), ("gpu:gfx1100", "gpu:sm_90")]
WITH_KERNELS = ["gated_mlp_to_bf16", "conv_c64_o64_taps3_f32"]
NUMBERED = list(enumerate(PROGRAMS))[::3]
if os.environ.get("CI") == "true":
    NUMBERED = list(enumerate(PROGRAMS))
    WITH_KERNELS += ["encoder_layer_to_fp16", "recurrent_gru_reverse_to_fp16", *list(PROGRAMS)[::16]]


def again(build, recipe, monkeypatch):
    """The build that a later release makes of a saved one."""
    saving.write(build, file := io.BytesIO())
    with monkeypatch.context() as later:
        later.setattr(saving, "source_digest", lambda: "another")
        return saving.sole_program(container.copied(file.getvalue(), "it")).build_for(recipe.target)


def contents(program):
    text = (printer := Printer(stored=True)).program(program)
    return text, {name: (x.dtype, x.shape, x.tobytes()) for name, x in printer.constants.items()}


def launches(build):
    return [(x.name, x.nodes, [(k.name, k.source, k.binary, k.cost) for k in x.kernels]) for x in build.launches]


@pytest.mark.parametrize(("number", "name"), NUMBERED, ids=[name for _, name in NUMBERED])
def test_the_passes_make_the_same_of_a_file_as_of_the_model(number, name, monkeypatch):
    """Kernels follow from the lowered program alone, so they are left out here to make room for every program."""
    sample = PROGRAMS[name]
    program = anyshape.parse_onnx(sample.onnx())
    has_weights = any(isinstance(x.op, Constant) and x.op.value.size > 1000 for x in program.main.walk())
    for precision in dict.fromkeys([sample.precision, *[sample.precision or "fp16"] * has_weights]):
        first, second = (Recipe.of(target, precision) for target in ROUTES[number % len(ROUTES)])
        monkeypatch.setattr(type(first.target), "build", lambda self, x, options: Build(self.name, options, x))
        restored = again(first.make(program), second, monkeypatch)
        assert contents(restored.program) == contents(second.make(program).program)


def check_same_bits(name, first, second, monkeypatch):
    sample = PROGRAMS[name]
    program, recipe = anyshape.parse_onnx(sample.onnx()), Recipe.of(second, sample.precision)
    fresh = recipe.make(program)
    restored = again(
        fresh if first == second else Recipe.of(first, sample.precision).make(program), recipe, monkeypatch
    )
    assert restored.launches and launches(restored) == launches(fresh)
    assert restored.plan.binary == fresh.plan.binary
    harness, models = Harness.of(program, sample.precision), [recipe.load(x) for x in (restored, fresh)]
    trial = harness.trial(models[0], harness.space.small)
    assert not (trial.faults or trial.refusal), trial
    inputs = typed(harness.feeds.at(trial.sizes, trial.attempt), models[0].inputs)
    assert [x.tobytes() for x in models[0].run(inputs)] == [x.tobytes() for x in models[1].run(inputs)]


@pytest.mark.parametrize("name", dict.fromkeys(WITH_KERNELS))
def test_a_file_compiled_again_has_the_same_kernels_and_gives_the_same_bits(name, monkeypatch):
    check_same_bits(name, "cpu", "cpu", monkeypatch)


@pytest.mark.needs("g++")
def test_so_does_a_file_for_another_card(monkeypatch):
    check_same_bits("linear_gelu_k128_n192_to_fp16", "emu:gfx1100", "emu:gfx942", monkeypatch)
