"""Products of bytes on AMD's matrix cores and in GEMV, and the conversion of floats to bytes, on the emulator."""

import itertools
from unittest import mock

import numpy as np
import pytest

import anyshape
from anyshape import ops
from anyshape.api.model import build_of, executable_of
from anyshape.compiler.dtype import DType
from anyshape.compiler.symbolic import Symbol
from anyshape.ops.tracing import Tracer
from anyshape.targets.gpu.kernels.gemm import gemm_matrix

pytestmark = pytest.mark.needs("g++")
M, N, K = map(Symbol, "mnk")
BYTES = (DType.i8, DType.u8)


def products(card, family, k, transposed=False):
    """All four mixes of signs, with only that family's kernels in use."""
    tracer = Tracer()
    left, right = (
        [tracer.parameter(f"{name}{dtype}", dtype, [k, rows] if transposed else [rows, k]) for dtype in BYTES]
        for name, rows in (("a", M), ("b", N))
    )
    results = [
        a.transpose((1, 0)).dot(b) if transposed else a.dot(b.transpose((1, 0)))
        for a, b in itertools.product(left, right)
    ]
    model = anyshape.compile(tracer.program((f"y{at}", y) for at, y in enumerate(results)), f"emu:{card}")
    kernels = [x for x in build_of(model).kernels if x.variant.startswith(family)]
    assert len(kernels) == 4
    executable_of(model).costs.pin(kernels)
    return model


def assert_exact(model, m, n, k, transposed=False):
    rng = np.random.default_rng(0)
    inputs = [rng.integers(0, 256, (rows, k)).astype(dtype.numpy) for rows in (m, n) for dtype in BYTES]
    results = model.run([x.T for x in inputs] if transposed else inputs)
    for y, (a, b) in zip(results, itertools.product(inputs[:2], inputs[2:]), strict=True):
        np.testing.assert_array_equal(y, a.astype(np.int32) @ b.astype(np.int32).T, f"{a.dtype} by {b.dtype}")


def only_tile(name):
    tilings = gemm_matrix._tilings
    return mock.patch.object(gemm_matrix, "_tilings", lambda *x: [t for t in tilings(*x) if str(t) == name])


@pytest.mark.parametrize(
    ("card", "tile", "transposed"),
    [
        ("gfx90a", "32", True),
        ("gfx942", "64_split", False),
        ("gfx950", "128x64", False),
        ("gfx1100", "64", True),
        ("gfx1201", "128x64", False),
    ],
)
def test_each_instruction_is_exact_in_each_mix_of_signs(card, tile, transposed):
    with only_tile(tile):
        model = products(card, "gemm_matrix", K, transposed)
    for sizes in [(1, 1, 1), (131, 67, 77), (17, 40, 531), (5, 9, 0)]:
        assert_exact(model, *sizes, transposed)


@pytest.mark.parametrize(
    "card", ["gfx942", "gfx1100", pytest.param("gfx900", marks=pytest.mark.filterwarnings("ignore"))]
)
def test_gemv_is_exact_in_each_mix_of_signs(card):
    with only_tile("32"):
        assert_exact(products(card, "gemv/gemv4", 304), 5, 19, 304)


@pytest.mark.parametrize(("channels", "groups", "family"), [(17, 1, "gemm_matrix"), (3, 2, "gemm_fma")])
def test_a_convolution_whose_pixels_are_no_whole_words_is_padded_or_declined(channels, groups, family):
    tracer, rng = Tracer(), np.random.default_rng(0)
    w = tracer.constant(rng.integers(-128, 128, (10, 3, channels), np.int8))
    y = tracer(ops.Conv((2,), (1,), (1,), (2,), groups), tracer.parameter("x", DType.u8, [2, M, channels * groups]), w)
    program, x = tracer.program([("y", y)]), rng.integers(0, 256, (2, 41, channels * groups), np.uint8)
    model = anyshape.compile(program, "emu:gfx942")
    kernel = model.launches[-1].kernels[0]
    assert kernel.variant.startswith(family)
    assert any("multiple of four channels" in note for note in kernel.notes) == (family == "gemm_fma")
    np.testing.assert_array_equal(model.run([x])[0], anyshape.compile(program, "ref").run([x])[0])


def test_a_conversion_takes_the_place_only_of_steps_that_it_does_itself():
    tracer = Tracer()
    x, *others = (tracer.parameter(f"x{at}", DType.f32, [M, 16]) for at in range(7))
    ranges = [(DType.u8, 0, 0, 255), (DType.i8, 0, -128, 127), (DType.i8, 3, -127, 127), (DType.u8, 0, 0, 15)]
    ranges += [(DType.i8, -127, -128, 127), (DType.u8, 2.5, 0, 255)]
    results = [
        (y.apply("round") + zero).apply("max", low).apply("min", high).cast(t)
        for y, (t, zero, low, high) in zip(others, ranges)
    ]
    results.append(x.cast(DType.i8))
    program = tracer.program((f"y{at}", y) for at, y in enumerate(results))
    model = anyshape.compile(program, "emu:gfx942")
    text = "".join(kernel.source for kernel in build_of(model).kernels)
    assert all(f"to_bytes<{t}, {rounds}>" in text for t in BYTES for rounds in ("true", "false"))
    assert text.count(">(rounded_plus(") == 1
    values = np.r_[np.nan, np.inf, -np.inf, 1e10, -1e10, np.arange(-539, 1040) / 4].astype("f").reshape(-1, 16)
    for got, wanted in zip(model.run([values] * 7), anyshape.compile(program, "ref").run([values] * 7), strict=True):
        np.testing.assert_array_equal(got, wanted)
