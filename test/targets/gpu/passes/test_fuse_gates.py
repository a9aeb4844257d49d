"""A gate goes in its product's epilogue. The verify programs check the results."""

import pytest
from models import normal, onnx_model

import anyshape
from anyshape.api.recipe import Recipe
from anyshape.compiler.pipeline import run_passes
from anyshape.targets.plan.abi import site_groups

WEIGHTS = {"w": normal(64, 32), "v": normal(64, 32, seed=1), "bias": normal(32)}
HALVES = "a, b = Split<axis = -1, num_outputs = 2>(h)"


@pytest.mark.parametrize(
    ("body", "kinds"),
    [
        ("a = MatMul(x, w)  s = Sigmoid(a)  g = Mul(a, s)  b = MatMul(x, v)  y = Mul(g, b)", ["dot"]),
        ("a = MatMul(x, w)  g = Relu(a)  c = MatMul(x, v)  b = Add(c, bias)  y = Mul(g, b)", ["dot"]),
        (f"p = MatMul(x, w)  h = Add(p, bias)  {HALVES}  g = Gelu(b)  y = Mul(a, g)", ["dot"]),
        (f"h = MatMul(x, w)  {HALVES}  s = Softmax(b)  y = Mul(a, s)", ["dot", "reduce"]),
    ],
    ids=["swiglu", "reglu", "geglu", "not elementwise"],
)
def test_launches(body, kinds):
    program = anyshape.parse_onnx(onnx_model(f"(float[n, s, 64] x) => (float[] y) {{ {body} }}", **WEIGHTS))
    lowered = run_passes(program, Recipe.of("gpu:sm_90").passes, check=True)
    assert [ins.op.kind for ins in site_groups(lowered.main)] == kinds
