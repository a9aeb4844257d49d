"""The kernels that are built on the merge sort: top-k, and scatters that combine."""

import functools

import numpy as np
import pytest

import anyshape
from anyshape.api.model import build_of, executable_of
from anyshape.driver import profiling

pytestmark = [pytest.mark.needs("g++"), pytest.mark.parametrize("card", ["gfx942", "gfx1100"])]

RNG = np.random.default_rng(0)


@functools.cache
def sorting(card, parameters, instruction):
    program = anyshape.Program.parse(f"main({parameters}) {{ %0 = {instruction}; return %0 }}")
    model = anyshape.compile(program, f"emu:{card}")
    (kernel,) = (x for x in build_of(model).kernels if x.variant.endswith("/sorted"))
    executable_of(model).costs.pin([kernel])
    return model


def run(model, *inputs):
    executable_of(model).poison()
    return model.run(list(inputs))[0]


def scatter(card, dtype="f32", combiner="add"):
    parameters = f"data: {dtype}[b, n, width], updates: {dtype}[b, picks, width], at: i64[picks]"
    return sorting(card, parameters, f"scatter[1, combiner={combiner}](data, updates, at)")


@pytest.mark.parametrize("dtype", ["i64", "f64", "f32"])
def test_top_k_at_each_number_of_merges(card, dtype):
    model = sorting(card, f"x: {dtype}[rows, n], like: u8[k]", "top_k[k, largest=true](x)")
    cases = [(1100, 1, 1), (70, 33, 4), (3, 513, 513), (2, 1024, 7), (2, 1025, 1025), (2, 4097, 1030), (1, 16385, 50)]
    for rows, n, k in cases:
        ranks = RNG.integers(-99, 99, (rows, n)) << 33 | RNG.integers(0, 2, (rows, n)) * (dtype != "f32")
        places = run(model, ranks.astype(dtype[0] + str(int(dtype[1:]) // 8)), np.zeros(k, np.uint8))
        np.testing.assert_array_equal(places, np.argsort(-ranks, kind="stable")[:, :k])


def test_up_to_512_updates_to_a_place_are_added_in_order(card):
    at = RNG.permutation(np.repeat([0, 2, -2, 6], [511, 512, 1, 37]))
    data, updates = (RNG.standard_normal((2, rows, 5), np.float32) for rows in (7, len(at)))
    expected = data.copy()
    np.add.at(expected, (slice(None), at), updates)
    np.testing.assert_array_equal(run(scatter(card), data, updates, at), expected)


@pytest.mark.parametrize("counts", [[513], [31, 513, 0, 545, 1, 2100], [5, 66000, 700]])
def test_each_of_very_many_updates_to_a_place_counts_once(card, counts):
    at = RNG.permutation(np.repeat(np.arange(len(counts)), counts))
    batch, width = (1, 1) if len(at) > 9999 else (2, 3)
    data, updates = (RNG.integers(-(1 << 40), 1 << 40, (batch, rows, width)) for rows in (len(counts), len(at)))
    expected = data.copy()
    np.add.at(expected, (slice(None), at), updates)
    np.testing.assert_array_equal(run(scatter(card, "i64"), data, updates, at), expected)


def test_a_nan_wins_a_maximum(card):
    at, updates = np.arange(1200) % 2, RNG.standard_normal((1, 1200, 4)).astype(np.float16)
    updates[0, 601, 2] = np.nan
    got = run(scatter(card, "f16", "max"), np.zeros((1, 2, 4), np.float16), updates, at)
    np.testing.assert_array_equal(got, updates.reshape(1, 600, 2, 4).max(1))


def test_no_updates_and_a_bad_index(card):
    model, data = scatter(card), RNG.random((1, 3, 2), np.float32)
    np.testing.assert_array_equal(run(model, data, data[:, :0], np.int64([])), data)
    with pytest.raises(anyshape.Error, match="out of range"):
        run(model, data, data, np.int64([0, 1 << 32, 1]))


def test_phases_that_are_skipped_leave_graphs_and_profiles_whole(card):
    model, data = scatter(card), np.zeros((1, 3, 1), np.float32)
    few, many = ([data, np.ones((1, picks, 1), np.float32), np.arange(picks) % 3] for picks in (3, 1500))
    for inputs, decoy, total in ((few, many, 1), (many, few, 500)):
        assert all((y == total).all() for (y,) in executable_of(model).run_each_way(inputs, decoy)[1])
    assert [x.kernel for x in profiling.measure(model, few)] == ["scatter_0_sorted"]
