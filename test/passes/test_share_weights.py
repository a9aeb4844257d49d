import numpy as np
import pytest
from models import normal, onnx_model

import anyshape
from anyshape.api.model import build_of
from anyshape.targets.plan.abi import stored_constants


def weight_bytes(model):
    return sum(x.value.nbytes for x in stored_constants(build_of(model).program.main))


@pytest.mark.parametrize("target", ["cpu", pytest.param("emu:gfx942", marks=pytest.mark.needs("g++"))])
def test_layers_that_share_their_weights_hold_and_save_them_once(target, tmp_path):
    layer = "a{0} = MatMul(x{0}, u)  b{0} = MatMul(x{0}, v)  c{0} = Add(a{0}, b{0})  x{1} = Tanh(c{0})"
    text = f"(float[n, 64] x0) => (float[] x6) {{ {' '.join(layer.format(i, i + 1) for i in range(6))} }}"
    u, v, x = normal(64, 64) / 8, normal(64, 64, seed=1) / 8, normal(5, 64)
    anyshape.compile(onnx_model(text, u=u, v=v), target).save(tmp_path / "model.anyshape")
    model = anyshape.load(tmp_path / "model.anyshape")
    (got,) = model.run([x])
    for _ in range(6):
        x = np.tanh(x @ u + x @ v)
    np.testing.assert_allclose(got, x, atol=1e-4)
    assert weight_bytes(model) == u.nbytes + v.nbytes


def test_weights_that_differ_in_one_bit_stay_apart():
    plus, minus = np.zeros((2, 4096), np.float32)
    minus[1] = -0.0
    graph = onnx_model("(float[4096] x) => (float[] y, float[] z) { y = Div(x, a)  z = Div(x, b) }", a=plus, b=minus)
    y, z = anyshape.compile(graph, "cpu").run([np.ones(4096, np.float32)])
    assert (y[1], z[1]) == (np.inf, -np.inf)
