"""Joins in which each block lies within one part."""

import numpy as np
import pytest
from models import normal, onnx_model

import anyshape
from anyshape.api.model import build_of, executable_of
from anyshape.verify.harness import poisoned_run

pytestmark = pytest.mark.needs("g++")


@pytest.mark.parametrize("axis", [1, 2])
def test_parts_of_any_length(axis):
    dims = ["b, m, 16", "b, n, 16"] if axis == 1 else ["b, m, 16", "b, m, 8"]
    text = f"""(float[{dims[0]}] x, float[{dims[1]}] z) => (float[] y) {{
        t = Tanh(z)  c = Concat<axis = {axis}>(x, t, x)  y = Neg(c)
    }}"""
    model = anyshape.compile(onnx_model(text), "emu:gfx942")
    (kernel,) = (x for x in build_of(model).kernels if x.variant.startswith("parts"))
    executable_of(model).costs.pin([kernel])
    for b, m, n in [(1, 1, 1), (3, 150, 1), (2, 0, 70), (2, 65, 0)]:
        x, z = normal(b, m, 16), normal(b, n, 16, seed=1) if axis == 1 else normal(b, m, 8)
        (y,), overrun = poisoned_run(model, [x, z], model.run([x, z]))
        np.testing.assert_allclose(y, -np.concatenate([x, np.tanh(z), x], axis), atol=1e-6)
        assert not overrun
