"""Scalar ops, casts and broadcasting."""

from __future__ import annotations

import math

from onnx import TensorProto

from anyshape.compiler.dtype import DType
from anyshape.verify.programs.sample import Outputs, sample
from anyshape.verify.sketch import Sketch


@sample("f32", "f16", "bf16", "f64", launches=1)
def pointwise_chain(g: Sketch) -> Outputs:
    x, y = g.input("batch", "seq", 24), g.input("batch", "seq", 24)
    return g.Relu(g.Sigmoid(x + y) * y - 0.25)


@sample("f32", "f64")
def transcendentals(g: Sketch) -> Outputs:
    x = g.input("n")
    unit, positive = g.Tanh(x) * 0.9, g.Abs(x) + 1.5
    return [
        *(g.node(op, x) for op in ("Exp", "Erf", "Sin", "Cos", "Atan", "Sinh", "Cosh", "Asinh")),
        *(g.node(op, unit) for op in ("Tan", "Asin", "Acos", "Atanh")),
        *(g.node(op, positive) for op in ("Log", "Sqrt", "Acosh", "Reciprocal")),
        g.Pow(positive, x),
    ]


@sample("f32", "f16")
def activations(g: Sketch) -> Outputs:
    x = g.input("rows", "n")
    names = ("LeakyRelu", "Elu", "Selu", "Softplus", "Softsign", "HardSigmoid", "HardSwish", "Mish", "Gelu")
    return [*(g.node(op, x) for op in names), g.Gelu(x, approximate="tanh"), g.Clip(x, -0.5, 1.0)]


@sample("f32", "f16")
def rounding(g: Sketch) -> Outputs:
    x = g.input("n") * 4
    return [
        *(g.node(op, x) for op in ("Floor", "Ceil", "Round", "Sign")),
        g.Mod(x, 1.5, fmod=1),
        g.Round(g.Floor(x) / 2),
    ]


@sample("f32", "bf16")
def nan_and_infinity(g: Sketch) -> Outputs:
    x, y = g.input("n"), g.input("n")
    odd = g.Where(x > 1, math.nan, g.Where(x < -1, -math.inf, x))
    return [
        g.Max(odd, y),
        g.Min(y, odd),
        g.Relu(odd),
        g.Exp(odd),
        g.Tanh(odd),
        g.IsNaN(odd),
        g.IsInf(odd),
        odd * 0,
        odd < y,
    ]


@sample("i8", "u8", "i16", "i32", "u32", "i64", "u64")
def integer_arithmetic(g: Sketch) -> Outputs:
    x, y = g.input("rows", "n") * 23, g.input("n")
    divisor = g.Where(g.Equal(y, 0), 7, y)
    return [x * x - y, x / divisor, g.Mod(x, divisor), g.Mod(x, divisor, fmod=1), g.Abs(x), g.Max(x, y), x < y]


@sample("u8", "u16", "u64")
def bits(g: Sketch) -> Outputs:
    x, y = g.input("n") * 29, g.input("n")
    shifts = [g.BitShift(x, y, direction=direction) for direction in ("LEFT", "RIGHT")]
    return [*shifts, g.BitwiseAnd(x, y), g.BitwiseOr(x, g.BitwiseNot(y)), g.BitwiseXor(x, y)]


@sample("i32")
def integer_power(g: Sketch) -> Outputs:
    return g.Pow(g.input("n"), g.Abs(g.input("n")))


@sample("bool")
def logic(g: Sketch) -> Outputs:
    x, y = g.input("rows", "n"), g.input("rows", 1)
    return [g.And(x, g.Not(y)), g.Or(x, y), g.Xor(x, y), g.Where(x, g.input("n", dtype=DType.f32), 0.5)]


@sample("f32", "f16", "i64", "u8", "bool")
def casts(g: Sketch) -> Outputs:
    x = g.input("n")
    x = g.Abs(x) if x.dtype.is_float else x
    return [x.cast(dtype) for dtype in DType if dtype != x.dtype and not dtype.is_fp8]


@sample()
def casts_through_fp8(g: Sketch) -> Outputs:
    """Some values are subnormal, and some saturate. The results are integers, so they must be equal."""
    x = g.input("rows", 24) * g.constant([2.0**power for power in (-14, -8, -6, 0, 8, 15)] * 4)
    codes = (TensorProto.FLOAT8E4M3FN, TensorProto.FLOAT8E5M2)
    return [(g.Cast(g.Cast(x, to=code), to=TensorProto.FLOAT) * 2.0**16).cast(DType.i64) for code in codes]


@sample("f32", "f16", launches=1)
def broadcast_every_way(g: Sketch) -> Outputs:
    return g.input("a", 1, "c") * g.input("b", 1) + g.input("c") - g.input()


@sample(launches=1)
def broadcast_unrelated_symbols(g: Sketch) -> Outputs:
    return g.input("a", "b") + g.input("c", "d")


@sample(launches=1)
def channel_scale_and_shift(g: Sketch) -> Outputs:
    scale, shift, mean = (g.weight(5) for _ in range(3))
    return g.BatchNormalization(g.input("batch", 5, "h", "w"), scale, shift, mean, g.Abs(g.weight(5)) + 0.5)


@sample()
def sizes_as_values(g: Sketch) -> Outputs:
    x = g.input("rows", "n")
    positions = g.Range(g.constant(0, DType.i64), g.Squeeze(x.size(1)), 1)
    return [x / g.Sqrt((x.size(1) + 1).cast(DType.f32)) + positions.cast(DType.f32), g.Shape(x), g.Trilu(x, upper=0)]


@sample("f32", "f16")
def quantise_and_back(g: Sketch) -> Outputs:
    scale, zero = g.constant(0.0625), g.constant(3, DType.i8)
    levels = g.QuantizeLinear(g.input("rows", "n"), scale, zero)
    return [levels, g.DequantizeLinear(levels, scale, zero)]
