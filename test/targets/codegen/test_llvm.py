"""The LLVM printer, through code that is compiled and run."""

import ctypes
import itertools

import numpy as np
import pytest

from anyshape import ops
from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.symbolic import Symbol
from anyshape.errors import TargetError
from anyshape.ops.scalar import SCALARS
from anyshape.targets.codegen import ir
from anyshape.targets.codegen.emitter import Emitter
from anyshape.targets.codegen.llvm_math import exp_of_nonpositive
from anyshape.targets.codegen.native import Library, Machine, compile_unit, host

PLAIN = Machine(host().triple)  # no extension: neither fma nor f16 conversion on x86
SPECIAL = [0.0, -0.0, np.inf, -np.inf, np.nan, 1.0, -1.0, 1e-40, -1e-40, 3e38, -3e38]


def run(emit, parameters, *arguments, **options):
    library = Library(compile_unit([emit.function("f", parameters)], **options).binary)
    words = [x.ctypes.data if isinstance(x, np.ndarray) else x for x in arguments]
    ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(words))(library.address("f"))(*words)


def mapped(functions, *arrays, lanes=8, **options):
    """The results of each function of the emitter and the arrays' elements."""
    emit, count = Emitter(), Symbol("n")
    inputs, outputs = [ir.Pointer(DType.of(x.dtype)) for x in arrays], []
    with emit.loop(sym.ceildiv(count, lanes)) as step:
        mask = emit.below(i := step * lanes + ir.lane(lanes), count)
        for function in functions:
            y = function(emit, *(emit.load(x, i, mask) for x in inputs))
            outputs.append(ir.Pointer(y.dtype, writable=True))
            emit.store(outputs[-1], i, y, mask)
    results = [np.zeros(len(arrays[0]), y.dtype.numpy) for y in outputs]
    run(emit, [*inputs, *outputs, count], *arrays, *results, len(arrays[0]), **options)
    return results


def samples(dtype):
    if dtype.is_float:
        return np.array([*SPECIAL, 0.5, 2.5, -3.5, 127.9, 300.0, -7e4, 2.0**31, -(2.0**63), 1e19], dtype.numpy)
    return np.array([0, 1, 2, 100, -3, dtype.lowest], np.int64).astype(dtype.numpy)


@pytest.fixture(autouse=True)
def _quiet():
    with np.errstate(all="ignore"):
        yield


@pytest.mark.parametrize("dtype", [DType.f32, DType.f64, DType.i8, DType.u16, DType.i64, DType.bool], ids=str)
def test_scalar_rows_mean_what_numpy_does(dtype):
    partial = () if dtype.is_float else ("div", "rem", "pow", "shl", "shr")
    rows = [row for row in SCALARS.values() if dtype in row.types and row.arity < 3 and row.name not in partial]
    xs = [x.ravel() for x in np.meshgrid(samples(dtype), samples(dtype))]
    results = mapped([lambda f, *v, row=row: f(row.name, *v[: row.arity]) for row in rows], *xs, lanes=4)
    for row, result in zip(rows, results):
        expected = row.numpy(*xs[: row.arity]).astype(result.dtype)
        if result.dtype.kind == "f":
            np.testing.assert_allclose(result, expected, rtol=1e-6, atol=1e-44, err_msg=row.name)
        else:
            np.testing.assert_array_equal(result, expected, err_msg=row.name)


@pytest.mark.parametrize("old", [DType.bool, DType.i8, DType.u8, DType.i32, DType.f16, DType.f32, DType.f64], ids=str)
def test_casts_saturate_wrap_and_round(old):
    x = samples(old)
    for new, result in zip(DType, mapped([lambda f, v, new=new: f.cast(v, new) for new in DType], x, lanes=4)):
        expected = ops.Cast(new).evaluate(x)
        np.testing.assert_array_equal(
            *(y.astype(float) if new.is_short_float else y for y in (result, expected)), str(new)
        )


@pytest.mark.parametrize("dtype", [DType.f16, DType.bf16], ids=str)
@pytest.mark.parametrize("machine", [host(), PLAIN], ids=["host", "plain"])
def test_every_16_bit_float_converts_exactly(dtype, machine):
    every = np.arange(1 << 16, dtype=np.uint16).view(dtype.numpy)
    (wide,) = mapped([lambda f, v: f.cast(v, DType.f32)], every, machine=machine)
    np.testing.assert_array_equal(wide, every.astype(np.float32))
    ties = (wide[1:] / 2 + wide[:-1] / 2).astype(np.float32)
    x = np.concatenate([wide, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), np.float32([65519, 65520, 1e9])])
    (narrow,) = mapped([lambda f, v: f.cast(v, dtype)], x, machine=machine)
    np.testing.assert_array_equal(narrow.astype(np.float32), x.astype(dtype.numpy).astype(np.float32))


@pytest.mark.parametrize(
    ("name", "ulps"),
    [("exp", 2), ("log", 2), ("erf", 8), ("tanh", 8), ("sin", 3), ("cos", 3), ("expm1", 3), ("log1p", 3), ("atan", 3)],
)
@pytest.mark.parametrize("machine", [host(), PLAIN], ids=["host", "plain"])
def test_expansions_keep_their_error_bounds(name, ulps, machine):
    x = np.arange(0, 1 << 32, 20011).astype(np.uint32).view(np.float32)
    x = np.concatenate([x, np.linspace(-13, 13, 200001), np.linspace(-105, 90, 50001), SPECIAL], dtype=np.float32)
    (result,) = mapped([lambda f, v: f(name, v)], x, machine=machine)
    exact = SCALARS[name].numpy(x.astype(np.float64))
    finite = np.isfinite(rounded := exact.astype(np.float32))
    np.testing.assert_array_equal(result[~finite], rounded[~finite])
    assert (np.abs(result - exact) / np.spacing(np.abs(rounded)))[finite].max() <= ulps
    if name in ("erf", "tanh"):
        assert np.abs(result[finite]).max() == 1
        np.testing.assert_array_equal(result[np.abs(x) > 12], np.sign(x[np.abs(x) > 12]))


def test_the_softmax_exp_gives_exact_zeros_and_keeps_nan():
    x = np.concatenate([np.linspace(-87, 0, 10001), [-89, -3e38, -np.inf, np.nan]], dtype=np.float32)
    (result,) = mapped([exp_of_nonpositive], x)
    assert np.abs(result[:-4] / np.exp(x[:-4].astype(float)) - 1).max() < 2**-21  # half an ulp of a score of 8
    np.testing.assert_array_equal(result[-4:], [0, 0, 0, np.nan])


@pytest.mark.parametrize("optimize", [True, False])
def test_indices_floor_and_never_trap(optimize):
    a, b, n = Symbol('a\0"é', -np.inf), Symbol("a b", -np.inf), Symbol("n")
    dims = [a // b, a % b, a // 4, a % 8, a // 3, a % 3, n // 3, a // n, (n + 5) % n, sym.minimum(a, b), 3 * a * b - n]
    emit, rows, out = Emitter(), ir.Pointer(DType.i64), ir.Pointer(DType.i64, writable=True)
    cases = [*itertools.product((-7, -4, 0, 9), (-3, -1, 2, 5), (1, 4)), (-(2**63), -1, 0), (1, 0, 0)]
    with emit.loop(len(cases)) as i:
        for position, symbol in enumerate((a, b, n)):
            emit.emit(ir.Define(symbol, emit.load(rows, 3 * i + position)))
        for position, dim in enumerate(dims):
            emit.store(out, len(dims) * i + position, dim)
    results = np.zeros((len(cases), len(dims)), np.int64)
    run(emit, [rows, out], np.array(cases), results, optimize=optimize)
    assert results[:-2].tolist() == [[sym.evaluate(x, dict(zip((a, b, n), case))) for x in dims] for case in cases[:-2]]


@pytest.mark.parametrize("stride", [0, 1, 3])
def test_strided_and_masked_accesses(stride):
    emit, step, lane = Emitter(), Symbol("step"), ir.lane(4)
    x, out = ir.Pointer(DType.f32), ir.Pointer(DType.f32, writable=True)
    live, never = emit.below(lane, 3), emit("lt", step, 0)
    emit.store(out, 2 * lane, emit.load(x, step * lane + 1, live), live)
    emit.store(out, 8 + lane, emit.load(x, lane - (1 << 40), never))
    emit.store(out, 12 + lane, emit.load(x, 5, live))
    emit.store(out, 16, emit.combine("add", emit.load(x, lane)))
    emit.store(out, lane + (1 << 40), 1, never)
    result = np.full(17, -1, np.float32)
    run(emit, [x, out, step], np.arange(8, dtype=np.float32), result, stride)
    assert result.tolist() == [1, -1, 1 + stride, -1, 1 + 2 * stride, -1, -1, -1, 0, 0, 0, 0, 5, 5, 5, 0, 6]


@pytest.mark.parametrize("pattern", [lambda i: 2 * i, lambda i: 7 - i, lambda i: i // 4 * 4 + 1, lambda i: 50 * i])
@pytest.mark.parametrize("live", [0, 5, 8])
def test_lanes_at_fixed_distances(pattern, live):
    emit, count, lane = Emitter(), Symbol("count"), ir.lane(8)
    x, out = ir.Pointer(DType.i32), ir.Pointer(DType.i32, writable=True)
    emit.store(out, 3 * lane, emit.load(x, pattern(lane) + count, mask := emit.below(lane, count)), mask)
    run(emit, [x, out, count], np.arange(400, dtype=np.int32), result := np.full(24, -1, np.int32), live)
    assert result.tolist() == [y for i in range(8) for y in (pattern(i) + live if i < live else -1, -1, -1)]


@pytest.mark.parametrize("dtype", [DType.f32, DType.i64], ids=str)
def test_a_register_with_no_live_lane_reads_nothing(dtype):
    emit, n, lane = Emitter(), Symbol("n"), ir.lane(32)
    x, out = ir.Pointer(dtype), ir.Pointer(dtype, writable=True)
    emit.store(out, lane, emit.load(x, lane, emit.both(emit.below(lane, 5), emit.below(0, n))))
    run(emit, [x, out, n], np.ones(32, dtype.numpy), result := np.full(32, 7, dtype.numpy), 1)
    assert result.tolist() == [1] * 5 + [0] * 27


@pytest.mark.parametrize("dtype", [DType.i8, DType.i16, DType.i32], ids=str)
@pytest.mark.parametrize("live", [1, 2, 15])
def test_a_narrowing_store_writes_only_its_live_lanes(dtype, live):
    emit, lane = Emitter(), ir.lane(16)
    x, out = ir.Pointer(DType.i64 if dtype == DType.i32 else DType.i32), ir.Pointer(dtype, writable=True)
    emit.store(out, lane, emit("shr", emit.load(x, lane), 1), emit("lt", emit.value(lane, DType.i32), live))
    run(emit, [x, out], np.full(16, 2, x.dtype.numpy), result := np.full(16, 7, dtype.numpy))
    assert result.tolist() == [1] * live + [7] * (16 - live)


def test_what_may_fault_stays_under_its_condition_when_code_leaves_loops():
    emit, n, out = Emitter(), Symbol("n"), ir.Pointer(DType.i64, writable=True)
    nowhere = emit.locate(0, DType.i64, writable=False)
    with emit.loop(3) as i:
        with emit.when(emit("lt", 0, n)):
            emit.store(out, i, emit("div", emit.load(nowhere, 0), n))
        with emit.loop(n):
            emit.store(out, i, emit.load(nowhere, 1))
        emit.store(out, i, i + n)
        emit.break_if(emit("eq", n, 0))
        emit.store(out, i, emit.load(nowhere, 2))
    run(emit, [out, n], result := np.full(3, -1), 0)
    assert result.tolist() == [0, -1, -1]


@pytest.mark.parametrize("optimize", [True, False])
def test_control_flow_and_calls(optimize):
    inner, x = Emitter(), ir.Value(DType.i64)
    count = inner.variable(inner.value(0))
    with inner.forever():
        inner.break_if(inner("le", x, inner("mul", inner.read(count), inner.read(count))))
        inner.assign(count, inner("add", inner.read(count), 1))
    inner.leave(inner.read(count))
    outer, n, callback = Emitter(), Symbol("n"), Symbol("callback")
    with outer.when(outer("eq", n, 0)):
        outer.leave(outer.call("seven", DType.i64))
    root = outer.call("root é", DType.i64, outer.call("labs", DType.i64, n))
    outer.leave(outer.call(outer.value(callback), DType.i64, root))
    functions = [inner.function("root é", [x], x), outer.function("f", [n, callback], x)]
    library = Library(compile_unit(functions, optimize=optimize, prelude="define i64 @seven() { ret i64 7 }").binary)
    f = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 3)(library.address("f"))
    negate = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(lambda value: -value)
    assert [f(n, ctypes.cast(negate, ctypes.c_void_p).value) for n in (0, -50, 9)] == [7, -8, -3]
    with pytest.raises(TargetError, match="no function 'g'"):
        library.address("g")
