"""A rotary embedding goes in its product's epilogue, and what only looks like one keeps its meaning."""

import numpy as np
import pytest
from models import normal, onnx_model

import anyshape
from anyshape.api.recipe import Recipe
from anyshape.compiler.pipeline import run_passes
from anyshape.ops.interpreter import evaluate_module
from anyshape.targets import signature
from anyshape.targets.plan.abi import site_groups
from anyshape.verify.programs import PROGRAMS

PASSES = Recipe.of("gpu:sm_90").passes
HEADS = """p = MatMul(x, w)  shape = Constant<value_ints = [0, 0, 4, 16]>()  h = Reshape(p, shape)
    a, b = Split<axis = -1, num_outputs = 2>(h)  m = Neg(b)  t = Concat<axis = -1>(m, a)"""
ROTATION = f"{HEADS}  u = Mul(h, c)  v = Mul(t, c)  y = Add(u, v)"


@pytest.mark.parametrize("name", [name for name in PROGRAMS if name.startswith("rotated_projections")])
def test_only_copies_of_the_outputs_follow_the_product(name):
    lowered = run_passes(anyshape.parse_onnx(PROGRAMS[name].onnx()), PASSES, check=True)
    groups = [ins.op for ins in site_groups(lowered.main)]
    after = groups[[group.kind for group in groups].index("dot") + 1 :]
    assert not any(x.op.mnemonic == "pointwise" for group in after for x in group.body)


@pytest.mark.parametrize(
    ("table", "body", "fused"),
    [
        ("n, s, 1, 16", f"{ROTATION}  z = Relu(y)", True),
        ("n, s, 1, 16", f"{HEADS}  e = Cos(c)  u = Mul(h, e)  y = Add(u, t)  z = Relu(y)", True),
        ("n, s, 4, 16", f"{ROTATION}  z = Relu(y)", False),
        ("n, s, 1, 16", f"{ROTATION}  z = Softmax(h)", False),
        ("n, s, 1, 16", f"{ROTATION}  z = Softmax(u)", False),
    ],
    ids=["plain", "late table", "table for each head", "input is read", "a step is read"],
)
def test_results(table, body, fused):
    text = f"(float[n, s, 32] x, float[{table}] c) => (float[] y, float[] z) {{ {body} }}"
    graph = onnx_model(text, w=normal(32, 64))
    lowered = run_passes(anyshape.parse_onnx(graph), PASSES, check=True)
    (dot,) = (ins.op for ins in site_groups(lowered.main) if ins.op.kind == "dot")
    assert any(x.op.mnemonic == "concat" for x in dot.body) == fused
    inputs = [normal(2, 3, 32), normal(2, 3, int(table.split(", ")[2]), 16, seed=1)]
    got = evaluate_module(lowered.main, inputs, signature.bind(lowered.inputs, [x.shape for x in inputs]))
    for y, want in zip(got, anyshape.compile(graph, "ref").run(inputs), strict=True):
        np.testing.assert_allclose(y, want, rtol=1e-4, atol=1e-5)


def test_the_reordered_weights_are_saved_once(tmp_path):
    text = f"(float[n, s, 4096] x, float[n, s, 1, 16] c) => (float[] y) {{ {ROTATION} }}"
    anyshape.compile(onnx_model(text, w=(w := normal(4096, 64))), "emu:gfx942").save(tmp_path / "m.anyshape")
    assert (tmp_path / "m.anyshape").stat().st_size < 1.5 * w.nbytes
