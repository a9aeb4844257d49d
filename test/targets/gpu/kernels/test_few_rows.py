"""Decoding: a GEMV that makes its own rows, and attention for a lone query."""

import numpy as np
import pytest
from models import normal, onnx_model

import anyshape
from anyshape.api.model import build_of, executable_of

pytestmark = pytest.mark.needs("g++")

CARD = "emu:gfx942"
WEIGHTS = {"g": normal(64), "w": normal(64, 64, seed=1) / 8, "v": normal(64, 64, seed=2) / 8}


def ran(model, inputs):
    kernels = build_of(model).kernels
    return [kernels[timing.kernel].name for timing in executable_of(model).profile(inputs)]


def agrees(model, graph, inputs):
    executable_of(model).poison()
    for got, want in zip(model.run(inputs), anyshape.compile(graph, "ref").run(inputs), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-4, rtol=1e-4)


def test_a_few_rows_save_the_launches_of_their_norms(tmp_path):
    """The first product's result dies at the norm, so the second's would take its slot if the two were no region."""
    text = """(float[b, s, 64] x) => (float[] y) {
        h = MatMul(x, v)  n = LayerNormalization(h, g)  p = MatMul(n, w)  q = LayerNormalization(p, g)  y = MatMul(q, v)
    }"""
    graph = onnx_model(text, **WEIGHTS)
    anyshape.compile(graph, CARD).save(tmp_path / "model.anyshape")
    model = anyshape.load(tmp_path / "model.anyshape")
    assert len(model.launches) == 5
    for dims, launches in [((1, 1), 3), ((1, 3), 3), ((2, 2), 3), ((9, 300), 5), ((0, 2), 0)]:
        agrees(model, graph, inputs := [normal(*dims, 64)])
        assert len(ran(model, inputs)) == launches


@pytest.mark.parametrize(
    "body",
    [
        "n = LayerNormalization(x, g)  p = MatMul(n, w)  y = Add(p, n)",
        "n = Softmax<axis = 0>(x)  y = MatMul(n, w)",
        "n = LayerNormalization(x, g)  t = Transpose(n)  y = MatMul(w, t)",
        "n = LayerNormalization(x, g)  t = Transpose(n)  y = MatMul(n, t)",
    ],
    ids=["read twice", "down the columns", "on the right", "on both sides"],
)
def test_a_group_that_does_not_just_make_rows_keeps_its_launch(body):
    graph = onnx_model(f"(float[m, 64] x) => (float[] y) {{ {body} }}", **WEIGHTS)
    model = anyshape.compile(graph, CARD)
    agrees(model, graph, inputs := [normal(2, 64)])
    assert len(ran(model, inputs)) == len(model.launches)


def test_rows_are_made_within_a_loop():
    text = """(int64 steps, float[m, 64] x) => (float[] y) {
        y = Loop(steps, , x)<body = step (int64 i, bool go, float[m, 64] h) => (bool on, float[] next) {
            on = Identity(go)  n = LayerNormalization(h, g)  next = MatMul(n, w)
        }>
    }"""
    model = anyshape.compile(graph := onnx_model(text, **WEIGHTS), CARD)
    agrees(model, graph, inputs := [np.array(3), normal(1, 64)])
    assert sum("sqrt_dot" in name for name in ran(model, inputs)) == 3


@pytest.mark.parametrize(("card", "d", "e"), [(CARD, 64, 64), ("emu:gfx1100", 20, 7), ("emu:gfx1030", 3, 128)])
def test_a_lone_query_sweeps_its_keys_in_steps(card, d, e):
    text = f"""(float[2, m, {d}] q, float[2, {d}, n] k, float[2, n, {e}] v, float[2, m, n] mask) => (float[] y) {{
        s = MatMul(q, k)  t = Add(s, mask)  p = Softmax(t)  y = MatMul(p, v)
    }}"""
    model = anyshape.compile(graph := onnx_model(text), card)
    for n in (1, 127, 129, 613):
        mask = np.zeros((2, 1, n), np.float32)
        mask[0, :, : n * 2 // 3], mask[1, :, n // 5 + 1 :] = -np.inf, -3e38
        agrees(model, graph, inputs := [normal(2, 1, d), normal(2, d, n, seed=1), normal(2, n, e, seed=2), mask])
        assert ran(model, inputs)[-1].endswith("_lone")
