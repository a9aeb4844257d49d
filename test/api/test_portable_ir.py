"""What a saved file relies on, for every verify program: the final IR reads back, and compiles again elsewhere."""

import pytest

import anyshape
from anyshape.api.recipe import Recipe
from anyshape.api.version1.unfuse import unfuse
from anyshape.compiler.pipeline import run_passes
from anyshape.compiler.printer import Printer
from anyshape.verify.harness import Harness
from anyshape.verify.programs import PROGRAMS

ROUTES = [("cpu", "gpu:gfx942"), ("gpu:sm_90", "cpu")]


@pytest.mark.parametrize(("number", "name"), list(enumerate(PROGRAMS)), ids=list(PROGRAMS))
def test_final_ir_survives_text_and_another_pipeline(number, name):
    sample, (first, second) = PROGRAMS[name], ROUTES[number % 2]
    program, printer = anyshape.parse_onnx(sample.onnx()), Printer(stored=True)
    final = run_passes(program, Recipe.of(first, sample.precision).passes)
    read = anyshape.Program.parse(printer.program(final), printer.constants)
    assert str(read) == str(final)
    again = run_passes(read.with_main(unfuse(read.main)), Recipe.of(second).passes, check=True)
    report = Harness.of(program, sample.precision).sweep(anyshape.compile(again, "ref"), 1)
    assert report.passed, report
