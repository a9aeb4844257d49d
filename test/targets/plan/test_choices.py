"""How a run picks among variants and among a region's sequences, and how the cost table steers it."""

import numpy as np
import pytest
from models import normal

import anyshape
from anyshape.api.model import build_of, executable_of
from anyshape.ops import Region

pytestmark = pytest.mark.needs("g++")

TEXT = "main(x: f32[n, 64]) { %0 = pointwise[tanh](x); %1 = reduce[add, [1]](%0); %2 = broadcast[[n, 64]](%1); "
TEXT += "%3 = pointwise[mul](x, %2); %w = constant[@w](); %y = dot(%3, %w); return %y }"
WEIGHTS = normal(64, 512, seed=1)


@pytest.fixture
def model():
    return anyshape.compile(anyshape.Program.parse(TEXT, {"w": WEIGHTS}), "emu:gfx942")


def launched(model, rows):
    x = normal(rows, 64)
    np.testing.assert_allclose(model.run([x])[0], x * np.tanh(x).sum(1, keepdims=True) @ WEIGHTS, rtol=1e-3, atol=1e-3)
    return [build_of(model).kernels[timing.kernel].variant for timing in executable_of(model).profile([x])]


def test_a_region_is_one_launch_for_a_row_and_two_for_many(model):
    assert [len(launched(model, rows)) for rows in (1, 300)] == [1, 2]


def test_a_region_prints_as_text_that_parses_back(model):
    program = build_of(model).program
    assert any(isinstance(ins.op, Region) for ins in program.main.instructions)
    assert str(anyshape.Program.parse(str(program), {"c0": WEIGHTS.T})) == str(program)


def test_rates_change_the_choice_with_no_compile(model):
    costs, best = executable_of(model).costs, launched(model, 300)[-1]
    rates = next(x.estimate.rates for x in build_of(model).kernels if x.variant == best)
    costs.rate({best: [1000 * rate for rate in rates]})
    assert launched(model, 300)[-1] != best
    costs.rate({best: rates})
    assert launched(model, 300)[-1] == best
    with pytest.raises(anyshape.Error, match="rates, not 0"):
        costs.rate({best: []})
