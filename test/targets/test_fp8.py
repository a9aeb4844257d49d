"""Casts to and from fp8, by each target's own code, and products of fp8 on AMD's matrix cores."""

import itertools

import numpy as np
import pytest
from targets.gpu.kernels.test_bytes import only_tile
from targets.gpu.nvidia.test_hopper_model import M, check

import anyshape
from anyshape.api.model import build_of, executable_of
from anyshape.compiler.dtype import FP8_LARGEST, DType
from anyshape.ops import Bitcast, Cast
from anyshape.ops.tracing import Tracer

FORMATS = (DType.e4m3, DType.e5m2)
CODES = np.arange(256, dtype=np.uint8)


def hard_floats():
    """Every value of both formats, every tie, the floats beside those, and some beyond all limits."""
    values = [np.unique(CODES.view(dtype.numpy).astype("f")) for dtype in FORMATS]
    exact = np.concatenate(
        [*values, *((x[1:] + x[:-1]) / 2 for x in values), [464, 61440, 1e30, 1e-40, -0.0]], dtype="f"
    )
    return np.resize(np.concatenate([exact, np.nextafter(exact, np.inf), np.nextafter(exact, -np.inf)]), (200, 16))


def casts():
    """As bits, so that the sign of zero counts. A NaN's do not."""
    tracer = Tracer()
    x, codes = tracer.parameter("x", DType.f32, [M, 16]), tracer.parameter("codes", DType.u8, [M, 16])
    results = [x.apply("isnan").where(0, tracer(Bitcast(DType.u8), x.cast(t)).cast(DType.i32)) for t in FORMATS]
    results += [x.cast(t).widen().apply("isnan").cast(DType.i32) for t in FORMATS]
    for y in (tracer(Bitcast(t), codes).widen() for t in FORMATS):
        results.append(y.apply("isnan").where(1, tracer(Bitcast(DType.i32), y)))
    return tracer, tracer.concat(results, 0)


def draw(dtype, dims):
    return hard_floats() if dtype == np.float32 else np.resize(CODES, dims)


@pytest.mark.parametrize("dtype", FORMATS, ids=str)
def test_a_cast_saturates_and_keeps_nan(dtype):
    got = Cast(dtype).evaluate(np.float64([1e30, -np.inf, 1e5, np.nan, 1.0625, 1.1875 if dtype == DType.e4m3 else 1.2]))
    largest = FP8_LARGEST[dtype]
    np.testing.assert_array_equal(got.astype("f"), [largest, -largest, largest, np.nan, 1, 1.25])


@pytest.mark.parametrize("where", ["cpu", pytest.param("emu:gfx942", marks=pytest.mark.needs("g++"))])
def test_casts_are_exact(where):
    tracer, y = casts()
    program, inputs = tracer.program([("y", y)]), [draw(dtype, (200, 16)) for dtype in (np.float32, np.uint8)]
    np.testing.assert_array_equal(*(anyshape.compile(program, x).run(inputs)[0] for x in (where, "ref")))


@pytest.mark.needs("g++")
def test_casts_are_exact_by_the_instructions_of_sm_89(tmp_path):
    check(*casts(), [(1, 200)], tmp_path, 1, "narrowed<e4m3>", card="sm_89", draw=draw)


@pytest.mark.needs("g++")
@pytest.mark.parametrize("card", ["gfx942", "gfx950", "gfx1201"])
def test_matrix_cores_multiply_every_code_by_every_other(card):
    """Row i holds code i, so no sum rounds. gfx942's own formats differ, and have no infinity."""
    tracer = Tracer()
    left, right = ([tracer.parameter(f"{name}{t}", t, [256, 32]) for t in FORMATS] for name in "ab")
    program = tracer.program(
        (f"y{at}", a.dot(b.transpose((1, 0)))) for at, (a, b) in enumerate(itertools.product(left, right))
    )
    with only_tile("64"):
        model = anyshape.compile(program, f"emu:{card}")
    executable_of(model).costs.pin(kernels := [x for x in build_of(model).kernels if "gemm_matrix" in x.variant])
    assert len(kernels) == 4
    a, b = np.zeros((2, 256, 32), np.uint8)
    a[CODES, CODES % 4], b[:, :4] = CODES, CODES[:, None]
    inputs = [x.view(t.numpy) for x in (a, b) for t in FORMATS]
    for got, wanted in zip(model.run(inputs), anyshape.compile(program, "ref").run(inputs), strict=True):
        np.testing.assert_array_equal(got, np.where(np.isinf(wanted) & (card == "gfx942"), np.nan, wanted))


def test_the_cpu_multiplies_fp8_as_floats():
    tracer, values = Tracer(), np.arange(-48, 48).reshape(4, 24) % 9 / 2 - 2
    y = tracer.parameter("x", DType.e4m3, [M, 24]).dot(tracer.constant(values.T, DType.e5m2))
    (got,) = anyshape.compile(tracer.program([("y", y)]), "cpu").run([values.astype(DType.e4m3.numpy)])
    np.testing.assert_array_equal(got, values @ values.T)
