"""A loop's states that never change."""

import numpy as np
from models import normal, onnx_model

import anyshape
from anyshape.api.model import build_of
from anyshape.ops import Loop

TEXT = """(float[n, 4] x, float[4, 4] w, int64 count) => (float[] same, float[] y, float[] all) {
    same, y, all = Loop<body = step (int64 i, bool go, float[4, 4] u, float[n, 4] h) =>
        (bool on, float[4, 4] v, float[n, 4] g, float[n, 4] layer) {
        on = Identity(go)  v = Identity(u)  p = MatMul(h, u)  g = Tanh(p)  layer = Neg(g)
    }>(count, , w, x)
}"""


def test_weights_that_are_passed_as_a_state_are_not_carried():
    model, reference = (anyshape.compile(onnx_model(TEXT), target) for target in ("cpu", "ref"))
    assert [x.op.carried for x in build_of(model).program.main if isinstance(x.op, Loop)] == [1]
    for count in (0, 3):
        inputs = [normal(2, 4), normal(4, 4, seed=1), np.array(count)]
        for got, want in zip(model.run(inputs), reference.run(inputs), strict=True):
            np.testing.assert_allclose(got, want, atol=1e-5)
