"""The scan, scatter and top-k kernels against NumPy, at sizes that take a GPU's thread and block variants both."""

import functools

import numpy as np
import pytest

import anyshape

random = np.random.default_rng(0)


@functools.cache
def compiled(parameters, instruction, target):
    text = f"main({parameters}) {{ %0 = {instruction}; return %0 }}"
    return anyshape.compile(anyshape.Program.parse(text), target)


@pytest.mark.parametrize("shape", [(1, 1), (700, 3), (1, 255), (2, 257), (1, 5003), (0, 4), (4, 0)])
def test_scan(target, shape):
    x = random.integers(-99, 99, shape)
    (y,) = compiled("x: i64[rows, n]", "cumulative[add](x)", target).run([x])
    np.testing.assert_array_equal(y, x.cumsum(-1))


def scattered(target, combiner, data, updates, indices):
    parameters = "data: f32[2, n, width], updates: f32[2, picks, width], at: i64[picks]"
    return compiled(parameters, f"scatter[1, combiner={combiner}](data, updates, at)", target).run(
        [data, updates, indices]
    )[0]


@pytest.mark.parametrize("combiner", ["none", "add"])
@pytest.mark.parametrize(
    "n, picks, width", [(1, 1, 1), (5, 1500, 1), (9001, 700, 1), (40, 3, 70), (2, 5, 8200), (3, 0, 2)]
)
def test_updates_that_meet_apply_in_order(target, combiner, n, picks, width):
    data, updates = (random.standard_normal((2, rows, width), np.float32) for rows in (n, picks))
    indices, expected = random.integers(-n, n, picks), data.copy()
    for pick, at in enumerate(indices):
        expected[:, at] = updates[:, pick] + (expected[:, at] if combiner == "add" else 0)
    np.testing.assert_array_equal(scattered(target, combiner, data, updates, indices), expected)


@pytest.mark.parametrize("picks", [2, 1500])
@pytest.mark.parametrize("bad", [5, -6, 1 << 40])
def test_a_bad_index_is_an_error(target, picks, bad):
    data, updates, indices = (
        np.zeros((2, 5, 1), np.float32),
        np.ones((2, picks, 1), np.float32),
        np.zeros(picks, np.int64),
    )
    with pytest.raises(anyshape.Error, match="out of range"):
        scattered(target, "add", data, updates, np.append(indices[1:], bad))
    assert scattered(target, "add", data, updates, indices)[0, 0, 0] == picks


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize(
    "rows, n, k", [(1, 1, 1), (300, 5, 5), (2, 255, 3), (1, 1000, 1000), (1, 50_257, 40), (2, 9, 0)]
)
def test_top_k_is_stable_and_puts_nan_above_infinity(target, largest, rows, n, k):
    ranks = random.integers(0, max(n // 3, 4), (rows, n))
    x = np.select([ranks == ranks.max(), ranks == ranks.max() - 1, ranks == 0], [np.nan, np.inf, -np.inf], ranks)
    ranks = np.where(x == -np.inf, -1, ranks)
    model = compiled("x: f32[rows, n], like: u8[k]", f"top_k[k, largest={str(largest).lower()}](x)", target)
    (places,) = model.run([x.astype(np.float32), np.zeros(k, np.uint8)])
    np.testing.assert_array_equal(places, np.argsort(-ranks if largest else ranks, kind="stable")[:, :k])
