"""The fp32 functions and the 8- and 16-bit conversions that the LLVM printer expands in line, written in kernel IR.

They work on any vector, and only rare operands need the C library. The tables are minimax fits of relative error,
listed from the constant term up.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

from anyshape.compiler.dtype import FP8_LARGEST, DType
from anyshape.ops.storage import FP8
from anyshape.targets.codegen.decoding import minifloat
from anyshape.targets.codegen.emitter import Emitter
from anyshape.targets.codegen.ir import Value

_LN2_HIGH = 355 / 512  # so short that its product with any exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROUNDER = 1.5 * 2**23 + 127  # adding it rounds to an integer, which then stands in the low bits as a biased exponent

_EXP = (1.0, 1.0, 0.49999994, 0.1666652, 0.041668396, 0.008368797, 0.0013814459)  # on ±ln(2)/2
_SHORT_EXP = (1.0, 0.9999997, 0.49999145, 0.1666764, 0.041898496, 0.0082902275)
_EXPM1 = (0.49999997, 0.16666543, 0.0416672, 0.00836658, 0.001388251)  # (expm1(x) - x) / x², likewise
_ATAN = (-0.33333153, 0.19993773, -0.14211056, 0.10666004, -0.075522125, 0.043211836, -0.016367914, 0.0029206886)
_LOG = (-0.49999988, 0.33333308, -0.25001523, 0.20003009, -0.16611104, 0.14163588, -0.13209338, 0.13004191, -0.07821093)
_SIN = (-0.1666666, 0.0083330665, -0.0001980959, 2.6057505e-06)  # (sin(x) - x) / x³ in x², on ±π/2
_PI_HIGH = round(math.pi * 2**28) / 2**28  # its product with half-integers below `_FARTHEST` is exact in fp64
_PI_LOW = math.pi - _PI_HIGH + math.sin(math.pi)  # the sine is what fp64's π lacks
_FARTHEST = 2.0**20
_ERF = (  # erf(x)/x as a ratio of polynomials in x², up to x = 4
    (1.1283791, 0.19354568, 0.05310183, 0.0038833714, 0.0002845667, 1.9867796e-06),
    (1.0, 0.50485796, 0.115350254, 0.015207306, 0.0011855782, 3.7420188e-05),
)
_TANH = (  # likewise, up to x = 9.1
    (1.0, 0.13374476, 0.0034878114, 2.0481191e-05, 1.31775275e-08),
    (1.0, 0.46707788, 0.02584739, 0.00032729207, 7.704049e-07),
)


def _polynomial(f: Emitter, coefficients: Sequence[float], x: Value) -> Value:
    result = f.value(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        result = f("fma", result, x, coefficient)
    return result


def _clamp(f: Emitter, x: Value, low: float, high: float) -> Value:
    return f("min", f("max", x, low), high)


def _power_of_two(f: Emitter, biased: Value) -> Value:
    """It is 0 for an exponent of -127."""
    return f.bitcast(f("shl", f.bitcast(biased, DType.i32), 23), DType.f32)


def _reduced(f: Emitter, x: Value) -> tuple[Value, Value, Value]:
    """`x` as `n log 2 + r`: the sum of `n` and `_ROUNDER`, `n` itself, and `r`."""
    rounded = f("fma", x, 1 / math.log(2), _ROUNDER)
    n = f("sub", rounded, _ROUNDER)
    return rounded, n, f("fma", n, -_LN2_LOW, f("fma", n, -_LN2_HIGH, x))


def exp(f: Emitter, x: Value) -> Value:
    """The power of two comes in two factors, to reach both infinity and the subnormals.

    At the lower clamp one of them is 0. So a masked score causes no underflow, which is slow on many machines.
    """
    rounded, _, r = _reduced(f, _clamp(f, x, -253 * math.log(2), 89.0))
    y = _polynomial(f, _EXP, r)
    normal = _clamp(f, rounded, _ROUNDER - 126, _ROUNDER + 127)
    excess = f("add", f("sub", f.bitcast(rounded, DType.i32), f.bitcast(normal, DType.i32)), 127)
    return f("mul", f("mul", y, _power_of_two(f, excess)), _power_of_two(f, normal))


def exp_of_nonpositive(f: Emitter, x: Value) -> Value:
    """A cheaper `exp` for a softmax. It has no subnormals, and its error grows with `-x`, as that of `x` does."""
    if x.dtype != DType.f32:
        return f("exp", x)
    x = f("max", x, -127 * math.log(2))
    rounded = f("fma", x, 1 / math.log(2), _ROUNDER)
    y = _polynomial(f, _SHORT_EXP, f("fma", f("sub", rounded, _ROUNDER), -math.log(2), x))
    return f("mul", y, _power_of_two(f, rounded))


def sigmoid(f: Emitter, x: Value) -> Value:
    """One power of two does here: a tiny exponential is lost beside 1, and a huge one may as well be infinite."""
    rounded, _, r = _reduced(f, _clamp(f, f("neg", x), -30.0, 89.0))
    return f("div", 1, f("fma", _polynomial(f, _EXP, r), _power_of_two(f, rounded), 1))


def log(f: Emitter, x: Value) -> Value:
    tiny = f("lt", x, 2.0**-126)
    bits = f.bitcast(f("where", tiny, f("mul", x, 2.0**23), x), DType.i32)
    exponent = f("shr", f("sub", bits, 0x3F3504F3), 23)  # leaves a significand between √½ and √2
    r = f("sub", f.bitcast(f("sub", bits, f("shl", exponent, 23)), DType.f32), 1)
    n = f.cast(f("where", tiny, f("sub", exponent, 23), exponent), DType.f32)
    small = f("fma", f("mul", r, r), _polynomial(f, _LOG, r), f("mul", n, _LN2_LOW))
    y = f("fma", n, _LN2_HIGH, f("add", r, small))
    y = f("where", f("lt", 0, x), y, f("where", f("eq", x, 0), f.value(-math.inf, x.dtype), math.nan))
    return f("where", f("eq", x, math.inf), x, y)


def power(f: Emitter, x: Value, y: Value) -> Value:
    """`2^(y log₂ x)`, by Taylor series in fp64. A negative base, an infinity or a NaN goes to the C library."""
    wide = f.cast(x, DType.f64)
    exponent = f("shr", f("sub", bits := f.bitcast(wide, DType.i64), 0x3FE6A09E667F3BCD), 52)  # as in `log`
    m = f.bitcast(f("sub", bits, f("shl", exponent, 52)), DType.f64)
    s = f("div", f("sub", m, 1), f("add", m, 1))
    series = _polynomial(f, [2 / math.log(2) / n for n in range(1, 14, 2)], f("mul", s, s))
    log2 = f("where", f("eq", x, 0), -1e200, f("fma", s, series, f.cast(f.cast(exponent, DType.i32), DType.f64)))
    t = _clamp(f, f("mul", f.cast(y, DType.f64), log2), -200, 200)
    rounded = f("add", t, rounder := 1.5 * 2**52 + 1023)
    r = f("sub", t, f("sub", rounded, rounder))
    scale = f.bitcast(f("shl", f.bitcast(rounded, DType.i64), 52), DType.f64)
    near = _polynomial(f, [math.log(2) ** n / math.factorial(n) for n in range(10)], r)
    result = f.variable(f.cast(f("mul", near, scale), DType.f32))
    odd = f("not", f("and", f("lt", f.bitcast(x, DType.u32), 0x7F800000), f("lt", f("abs", y), math.inf)))
    with f.when(f.combine("max", odd)):
        f.assign(result, f("where", odd, f.cast(f("pow", wide, f.cast(y, DType.f64)), DType.f32), f.read(result)))
    return f.read(result)


def expm1(f: Emitter, x: Value) -> Value:
    """With `x = n log 2 + r`, it is `2ⁿ expm1(r) + (2ⁿ - 1)`. That is worked out in halves, not to overflow early."""
    rounded, n, r = _reduced(f, _clamp(f, x, -20.0, 89.0))
    small, half = f("fma", f("mul", r, r), _polynomial(f, _EXPM1, r), r), _power_of_two(f, f("sub", rounded, 1))
    large = f("mul", f("fma", small, half, f("sub", half, 0.5)), 2)
    return f("where", f("eq", n, 0), f("where", f("eq", x, 0), x, small), large)


def log1p(f: Emitter, x: Value) -> Value:
    """The logarithm of the rounded sum, and a first-order term for what the rounding lost."""
    total = f("add", x, 1)
    lost = f("div", f("sub", x, f("sub", total, 1)), total)
    usual = f("and", f("lt", 0, total), f("lt", x, 2.0**24))
    return f("where", f("eq", total, 1), x, f("add", f("log", total), f("where", usual, lost, 0)))


def atan(f: Emitter, x: Value) -> Value:
    """The fit is of `(atan(r) - r) / r³` in `r²`, on ±1."""
    far = f("lt", 1, f("abs", x))
    r = f("where", far, f("div", -1, x), x)
    y = f("mul", r, _polynomial(f, (1.0, *_ATAN), f("mul", r, r)))
    return f("where", far, f("add", y, f("where", f("lt", x, 0), f.value(-math.pi / 2, x.dtype), math.pi / 2)), y)


def _odd_ratio(f: Emitter, x: Value, fit: Sequence[Sequence[float]], reach: float) -> Value:
    """A function that saturates at ±1. Past its range a fit keeps rising, so at `reach` the last clamp has hold."""
    x = _clamp(f, x, -reach, reach)
    above, below = (_polynomial(f, coefficients, f("mul", x, x)) for coefficients in fit)
    return _clamp(f, f("div", f("mul", x, above), below), -1, 1)


def _wave(f: Emitter, x: Value, name: str) -> Value:
    """The sine of the distance to the nearest zero, which is worked out in fp64."""
    wide, phase = f.cast(x, DType.f64), 0.5 * (name == "cos")
    rounded = f("add", f("fma", wide, 1 / math.pi, phase), 1.5 * 2**52)
    zero = f("sub", f("sub", rounded, 1.5 * 2**52), phase)
    r = f.cast(f("fma", zero, -_PI_LOW, f("fma", zero, -_PI_HIGH, wide)), DType.f32)
    y = f("fma", f("mul", square := f("mul", r, r), r), _polynomial(f, _SIN, square), r)
    flip = f("shl", f.cast(f.bitcast(rounded, DType.i64), DType.i32), 31)
    y = _clamp(f, f.bitcast(f("xor", f.bitcast(y, DType.i32), flip), DType.f32), -1, 1)
    result, far = f.variable(y if phase else f("where", f("eq", x, 0), x, y)), f("lt", _FARTHEST, f("abs", x))
    with f.when(f.combine("max", far)):
        f.assign(result, f("where", far, f.cast(f(name, wide), DType.f32), f.read(result)))
    return f.read(result)


def f16_to_f32(f: Emitter, x: Value) -> Value:
    bits = f.cast(f.bitcast(x, DType.u16), DType.u32)
    moved = f("shl", f("and", bits, 0x7FFF), 13)
    finite = f.bitcast(f("mul", f.bitcast(moved, DType.f32), 2.0**112), DType.u32)
    magnitude = f("where", f("lt", moved, 0x7C00 << 13), finite, f("or", moved, 0x7F800000))
    return f.bitcast(f("or", magnitude, f("shl", f("and", bits, 0x8000), 16)), DType.f32)


def _without_low_bits(f: Emitter, bits: Value, count: int) -> Value:
    """Shift right, rounding to nearest and ties to even."""
    return f("shr", f("add", f("add", bits, (1 << count - 1) - 1), f("and", f("shr", bits, count), 1)), count)


def f32_to_f16(f: Emitter, x: Value) -> Value:
    size = f("abs", x)
    normal = f("min", _without_low_bits(f, f("sub", f.bitcast(size, DType.u32), 112 << 23), 13), 0x7C00)
    subnormal = f("and", f.bitcast(f("add", size, 0.5), DType.u32), 0x7FF)  # at 0.5, a float's last bit is f16's
    bits = f("where", f("isnan", x), 0x7E00, f("where", f("lt", size, 2.0**-14), subnormal, normal))
    sign = f("and", f("shr", f.bitcast(x, DType.u32), 16), 0x8000)
    return f.bitcast(f.cast(f("or", bits, sign), DType.u16), DType.f16)


def bf16_to_f32(f: Emitter, x: Value) -> Value:
    return f.bitcast(f("shl", f.cast(f.bitcast(x, DType.u16), DType.u32), 16), DType.f32)


def f32_to_bf16(f: Emitter, x: Value) -> Value:
    bits = f("where", f("isnan", x), 0x7FC0, _without_low_bits(f, f.bitcast(x, DType.u32), 16))
    return f.bitcast(f.cast(bits, DType.u16), DType.bf16)


def _from_fp8(f: Emitter, x: Value) -> Value:
    return minifloat(f, FP8[x.dtype], f.cast(f.bitcast(x, DType.u8), DType.i32))


def _to_fp8(f: Emitter, x: Value, dtype: DType) -> Value:
    storage, size = FP8[dtype], f("min", f("abs", x), FP8_LARGEST[dtype])
    rebiased = f("sub", f.bitcast(size, DType.u32), 127 - storage.bias << 23)
    normal = _without_low_bits(f, rebiased, 23 - storage.mantissa)
    subnormal = f("and", f.bitcast(f("add", size, storage.least * 2**23), DType.u32), 0xF)
    bits = f("where", f("isnan", x), 0x7F, f("where", f("lt", size, 2.0 ** (1 - storage.bias)), subnormal, normal))
    sign = f("and", f("shr", f.bitcast(x, DType.u32), 24), 0x80)
    return f.bitcast(f.cast(f("or", bits, sign), DType.u8), dtype)


EXPANSIONS: dict[str, Callable[..., Value]] = {
    "sin": lambda f, x: _wave(f, x, "sin"),
    "cos": lambda f, x: _wave(f, x, "cos"),
    "erf": lambda f, x: _odd_ratio(f, x, _ERF, 4.5),
    "tanh": lambda f, x: _odd_ratio(f, x, _TANH, 12.0),
    "pow": power,
    **{f"{dtype}_to_f32": _from_fp8 for dtype in FP8},
    **{f"f32_to_{dtype}": partial(_to_fp8, dtype=dtype) for dtype in FP8},
    **{x.__name__: x for x in (exp, expm1, log, log1p, atan, f16_to_f32, f32_to_f16, bf16_to_f32, f32_to_bf16)},
}
