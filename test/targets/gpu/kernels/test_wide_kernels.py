"""Scans, top-k, scatters and resizes at sizes where many threads share the work."""

import numpy as np
import pytest
from models import onnx_model

import anyshape
from anyshape.api.model import build_of, executable_of

RNG = np.random.default_rng(0)


def check(text, target, suffix, *cases, pinned=False, **constants):
    graph = onnx_model(text, **constants)
    model, reference = anyshape.compile(graph, target), anyshape.compile(graph, "ref")
    if pinned and target != "ref":
        executable_of(model).costs.pin(x for x in build_of(model).kernels if x.name.endswith(suffix))
    for inputs in map(list, cases):
        for got, want in zip(model.run(inputs), reference.run(inputs), strict=True):
            np.testing.assert_array_equal(got, want)
        executable_of(model).poison()
        timings, kernels = executable_of(model).profile(inputs), build_of(model).kernels
        chosen = any(kernels[timing.kernel].name.endswith(suffix) for timing in timings)
        assert chosen == target.startswith(("gpu", "emu"))


@pytest.mark.parametrize(
    ("suffix", "shapes"), [("_block", [(3, 1023), (2, 1025)]), ("_split", [(1, 300007), (5, 9217)])]
)
def test_a_scan(target, suffix, shapes):
    cases = [[RNG.integers(-9, 9, dims)] for dims in shapes]
    check("(int64[r, n] x) => (int64[] y) { y = CumSum(x, axis) }", target, suffix, *cases, axis=np.array(1))


@pytest.mark.parametrize(
    ("suffix", "shapes"), [("across_block", [(3, 65, 33), (70, 200, 3)]), ("across_split", [(1, 4099, 40), (2, 1, 1)])]
)
def test_a_scan_along_an_outer_axis(target, suffix, shapes):
    text, cases = (
        "(int64[b, n, c] x) => (int64[] y) { y = CumSum(x, axis) }",
        [[RNG.integers(-9, 9, x)] for x in shapes],
    )
    check(text, target, suffix, *cases, pinned=True, axis=np.array(1))


@pytest.mark.parametrize(("limit", "overlap"), [(1 << 62, 0.3), (300, 0.6), (3, 0.0)])
def test_suppression_over_several_tiles(target, limit, overlap):
    text = """(float[b, n, 4] boxes, float[b, 2, n] scores, int64[1] limit, float[1] overlap) => (int64[] y) {
        y = NonMaxSuppression<center_point_box = 1>(boxes, scores, limit, overlap, least)
    }"""
    boxes = np.concatenate([RNG.integers(0, 60, (2, 700, 2)), 2 * RNG.integers(0, 8, (2, 700, 2))], 2).astype("f")
    inputs = [boxes, RNG.random((2, 2, 700), "f") ** np.float32([[1], [4]]), np.int64([limit]), np.float32([overlap])]
    check(text, target, "_tiles", inputs, least=np.float32([0.1]))


@pytest.mark.parametrize(("kind", "dtype", "largest"), [("float", "f", 1), ("float16", "e", 0), ("int8", "b", 1)])
def test_top_k_keeps_the_earliest_of_equals(target, kind, dtype, largest):
    text = f"({kind}[r, n] x, int64[1] k) => ({kind}[] y, int64[] at) {{ y, at = TopK<largest = {largest}>(x, k) }}"
    x = RNG.integers(-3, 4, (2, 4099)).astype(dtype)
    if x.dtype.kind == "f":
        x[0, ::7], x[0, 5::501], x[0, 3::333] = -0.0, np.nan, -np.inf
        x[1] = RNG.standard_normal(4099)
    cases = [*([x, np.array([k])] for k in (1, 20, 2047)), [x[:, :300], np.array([300])]]
    check(text, target, "_radix", *cases, pinned=True)


@pytest.mark.parametrize("width", [3, 8])
def test_of_updates_to_one_place_the_last_wins(target, width):
    text = f"""(float[n, {width}] x, int64[m, 1] at, float[m, {width}] new) => (float[] y) {{
        y = ScatterND(x, at, new)
    }}"""
    cases = [
        [RNG.random((n, width), "f"), RNG.integers(-n, n, (m, 1)), RNG.random((m, width), "f")]
        for n, m in [(7, 1300), (1300, 700), (900, 0)]
    ]
    check(text, target, "_claims", *cases)


@pytest.mark.parametrize(("dims", "scales"), [("n, 8, h, w", [1, 1, 2, 1.5]), ("n, h, w, 32", [1, 0.7, 3, 1])])
def test_a_thread_resizes_several_channels(target, dims, scales):
    graph = onnx_model(
        f'(float[{dims}] x) => (float[] y) {{ y = Resize<mode = "linear">(x, , s) }}', s=np.float32(scales)
    )
    x = RNG.random([{"n": 2, "h": 5, "w": 7}.get(dim) or int(dim) for dim in dims.split(", ")], "f")
    (got,), (want,) = (anyshape.compile(graph, name).run([x]) for name in (target, "ref"))
    np.testing.assert_allclose(got, want, atol=1e-6)


def test_an_index_that_is_clamped_to_an_empty_axis_is_still_out_of_range(target):
    text = """(float[n] x, int64[m] at) => (float[] y) {
        n = Shape(x)  last = Sub(n, one)  raised = Max(at, zero)  held = Min(raised, last)  y = Gather(x, held)
    }"""
    model = anyshape.compile(onnx_model(text, one=np.int64([1]), zero=np.int64([0])), target)
    assert model.run([np.float32([1, 2, 3]), np.int64([-2, 1, 7])])[0].tolist() == [1, 2, 3]
    with pytest.raises(anyshape.Error, match="out of range"):
        model.run([np.float32([]), np.int64([0])])
