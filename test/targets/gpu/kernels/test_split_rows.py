"""Long rows that several blocks share, in phases."""

from dataclasses import replace

import numpy as np
import pytest
from models import normal, onnx_model

import anyshape
from anyshape.api.model import build_of, executable_of
from anyshape.api.recipe import Recipe
from anyshape.verify.harness import Harness
from anyshape.verify.programs import PROGRAMS

pytestmark = pytest.mark.needs("g++")


@pytest.mark.parametrize(
    "name",
    [
        "sum_axis0_i64",
        "sum_axis2_f64",
        "extremes_bool",
        "argmax_f32",
        "softmax_axis1_f32",
        "softmax_axis2_f16",
        "layer_norm_spelled_out_f32",
        "masked_mean_f32",
    ],
)
def test_every_kind_of_reduction_may_be_split(name):
    program, precision = anyshape.parse_onnx(PROGRAMS[name].onnx()), PROGRAMS[name].precision
    recipe = Recipe.of("emu:gfx1100", precision)
    model = replace(recipe, options=replace(recipe.options, all_variants=True)).compile(program)
    executable_of(model).costs.pin(x for x in build_of(model).kernels if x.variant.startswith("split_rows"))
    report = Harness.of(program, precision).sweep(model, 5)
    assert report.passed, report
    assert any("_split" in kernel.name for trial in report.trials for kernel in trial.kernels)


def test_phases_come_only_with_few_long_rows_and_survive_a_growing_workspace():
    """The second norm needs more workspace than the first, whose launches are recorded by then."""
    text = """(float[b, n, 8] x, float[b, n, 264] z) => (float[] y, float[] w) {
        y = MeanVarianceNormalization<axes = [1]>(x)  w = Softmax<axis = 1>(z)
    }"""
    graph = onnx_model(text)
    model, reference = anyshape.compile(graph, "emu:gfx942"), anyshape.compile(graph, "ref")
    for n, split in [(1000, True), (3, False), (4099, True)]:
        inputs = [normal(1, n, 8) + 1, normal(1, n, 264, seed=1)]
        for _ in range(3):
            for got, want in zip(model.run(inputs), reference.run(inputs)):
                np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5)
            executable_of(model).poison()
        assert (len(executable_of(model).profile(inputs)) > len(model.launches)) == split


@pytest.mark.parametrize("dims", [(2, 3001, 8), (2, 8, 50004)], ids=["across", "along"])
def test_a_norm_reads_twice_and_stays_accurate_far_from_zero(dims):
    """The difference of two sums would lose all of this variance. A first element far out must not matter either."""
    axis, shape = np.argmax(dims), ", ".join("n" if dim > 8 else str(dim) for dim in dims)
    text = f"""(float[{shape}] x) => (float[] y) {{
        m = ReduceMean(x, axes)  d = Sub(x, m)  q = Mul(d, d)  v = ReduceMean(q, axes)  s = Sqrt(v)  y = Div(d, s)
    }}"""
    model = anyshape.compile(onnx_model(text, axes=np.array([axis])), "emu:gfx942")
    x = normal(*dims) + 3000
    np.moveaxis(x, axis, 0)[0, 0] = 0
    exact = x.astype(np.float64)
    want = (exact - exact.mean(axis, keepdims=True)) / exact.std(axis, keepdims=True)
    assert len(executable_of(model).profile([x])) == 2
    for kernel in build_of(model).kernels:
        executable_of(model).costs.pin([kernel])
        (got,) = model.run([x])
        np.testing.assert_allclose(got.std(axis, dtype=np.float64), 1, rtol=1e-4)
        np.testing.assert_allclose(got, want, atol=1e-2)  # a sum of 10⁷ in fp32 leaves the mean a few 10⁻³ out
