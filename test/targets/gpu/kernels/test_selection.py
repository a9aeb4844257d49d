"""Top-k without a sort of the whole row, and scatters without one of the updates."""

import numpy as np
import pytest
from models import onnx_model

import anyshape
from anyshape.api.model import build_of, executable_of

pytestmark = pytest.mark.needs("g++")
cards = pytest.mark.parametrize("card", ["gfx942", "gfx1100"])

RNG = np.random.default_rng(0)


def run(model, variant, *inputs):
    executable, kernels = executable_of(model), build_of(model).kernels
    executable.costs.pin(x for x in kernels if x.variant.endswith(variant))
    assert any(kernels[x.kernel].variant.endswith(variant) for x in executable.profile(list(inputs)))
    executable.poison()
    return model.run(list(inputs))[0]


def top_k(card):
    text = "main(x: f32[rows, n], like: u8[k]) { %0 = top_k[k, largest=true](x); return %0 }"
    return anyshape.compile(anyshape.Program.parse(text), f"emu:{card}")


def assert_best(model, variant, x, k):
    places = run(model, variant, x.astype(np.float32), np.zeros(k, np.uint8))
    np.testing.assert_array_equal(places, np.argsort(-x, kind="stable")[:, :k])


@cards
def test_top_k_of_short_rows(card):
    model = top_k(card)
    for team, rows, n, k in [(8, 70, 64, 4), (8, 3, 5, 5), (32, 9, 253, 8), (128, 3, 1024, 3), (128, 1, 257, 40)]:
        assert_best(model, f"rounds{team}", RNG.integers(-20, 20, (rows, n)), k)


@cards
def test_top_k_of_long_rows_in_any_order(card):
    model, places = top_k(card), np.arange(9001)
    rows = [RNG.integers(-999, 999, 9001), places, -places, 0 * places, places % 1024 < 16]
    for k in (1, 50, 1100):
        assert_best(model, "filtered", np.stack(rows), k)


def scatter_elements(kind, reduction):
    text = f"""({kind}[m, n] x, int64[m, p] i, {kind}[m, p] u) => ({kind}[m, n] y) {{
        y = ScatterElements<axis = 1, reduction = "{reduction}">(x, i, u)
    }}"""
    return onnx_model(text)


@cards
@pytest.mark.parametrize("reduction", ["add", "none"])
def test_updates_within_a_row_are_applied_in_order(card, reduction):
    model, reference = (anyshape.compile(scatter_elements("float", reduction), x) for x in (f"emu:{card}", "ref"))
    for m, n, p in [(3, 1027, 256), (2, 7, 300), (1, 4096, 1), (2, 5, 0)]:
        inputs = [RNG.standard_normal((m, n), "f"), RNG.integers(-n, n, (m, p)), RNG.standard_normal((m, p), "f")]
        np.testing.assert_array_equal(run(model, "shared", *inputs), reference.run(inputs)[0])
    with pytest.raises(anyshape.Error, match="out of range"):
        run(model, "shared", np.zeros((1, 4), "f"), np.int64([[4]]), np.zeros((1, 1), "f"))


@pytest.mark.parametrize(
    ("kind", "dtype", "reduction"),
    [("float", "f", "max"), ("float16", "e", "min"), ("uint32", "I", "max"), ("int8", "b", "min")],
)
def test_the_extreme_update_wins(kind, dtype, reduction):
    model, reference = (anyshape.compile(scatter_elements(kind, reduction), x) for x in ("emu:gfx942", "ref"))
    x, u = (RNG.integers(-128, 128, (3, count)).astype(dtype) for count in (41, 90))
    if kind.startswith("float"):
        x[0, :9], u[1, :3], u[2, :9] = np.nan, [np.nan, -np.nan, np.inf], -np.inf
    inputs = [x, RNG.integers(0, 41, u.shape), u]
    np.testing.assert_array_equal(run(model, "claims", *inputs), reference.run(inputs)[0])


@pytest.mark.parametrize(
    "node",
    ["CumSum(x, zero)", "CumSum(x, one)", "ScatterElements(x, i, u)", 'ScatterElements<reduction = "add">(x, i, u)'],
)
def test_scans_and_scatters_convert_their_own_16_bit_tensors(node):
    text = f"(float[m, 40] x, int64[p, 40] i, float[p, 40] u) => (float[m, 40] y) {{ y = {node} }}"
    graph = onnx_model(text, zero=np.int64(0), one=np.int64(1))
    model, reference = (
        anyshape.compile(graph, x, precision="fp16", keep_io_types=False) for x in ("emu:gfx942", "ref")
    )
    x, u = (RNG.integers(-500, 500, (count, 40)).astype(np.float16) for count in (70, 200))
    inputs = [x, RNG.integers(0, 3, u.shape), u]
    (site,) = model.launches
    for kernel in site.kernels:
        executable_of(model).costs.pin([kernel])
        np.testing.assert_array_equal(model.run(inputs)[0], reference.run(inputs)[0])
