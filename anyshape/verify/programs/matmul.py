"""Matrix products, with their epilogues and layouts."""

from __future__ import annotations

from onnx import TensorProto

from anyshape.compiler.dtype import DType
from anyshape.verify.programs.sample import Outputs, sample
from anyshape.verify.sketch import Sketch, Term


def linear(g: Sketch, x: Term, width: int) -> Term:
    depth = x.dims[-1]
    assert isinstance(depth, int)
    return x @ g.weight(depth, width, terms=depth) + g.weight(width)


@sample("f32", "f16", launches=1)
def dot_add_relu(g: Sketch) -> Outputs:
    return g.Relu(g.input("batch", 3, "k") @ g.input("batch", "k", 5) + g.input(1, 3, 5))


@sample("f32", "f16", "bf16", "to_fp16", k=128, n=192)
@sample("f32", "f16", "bf16", k=67, n=45)
@sample("f16", k=72, n=33)
@sample("f16", k=131, n=130)
@sample("f16", "bf16", k=35, n=64)
@sample("f16", k=1096, n=40)
@sample("f16", k=64, n=776)
@sample("f64", k=19, n=7)
def linear_gelu(g: Sketch, k: int, n: int) -> Outputs:
    return g.Gelu(linear(g, g.input("batch", "seq", k), n))


@sample("f32", "f16", "bf16", "f64", "i32", "i64", launches=1)
def dot_of_unknown_sizes(g: Sketch) -> Outputs:
    return g.input("m", "k") @ g.input("k", "n")


@sample("f32", "f16", a=1, b=0)
@sample("f32", "f16", a=0, b=1)
@sample("bf16", a=1, b=1)
def gemm_transposed(g: Sketch, a: int, b: int) -> Outputs:
    left, right = g.input(*("m", 64)[:: 1 - 2 * a]), g.input(*(64, "n")[:: 1 - 2 * b])
    return g.Gemm(left, right, g.input("n"), alpha=0.125, beta=2.0, transA=a, transB=b)


@sample("f32", "f16", launches=1)
def dot_with_broadcast_batches(g: Sketch) -> Outputs:
    return g.input("batch", 1, "m", 16) @ g.input(3, 16, "n")


@sample("f16")
def dot_of_heads_within_rows(g: Sketch) -> Outputs:
    return g.input("batch", "m", 3, 24).transpose(0, 2, 1, 3) @ g.input(1, "n", 3, 24).transpose(0, 2, 3, 1)


@sample("f16", launches=1)
def tiny_products(g: Sketch) -> Outputs:
    return g.Relu(g.input("batch", "m", 9) @ g.input("batch", 9, 2))


@sample("f32", "f16")
def matrix_times_vector(g: Sketch) -> Outputs:
    x = g.input("m", "k")
    return [x @ g.input("k"), g.input("m") @ x]


@sample("f32", "f16", launches=1)
def weight_on_the_left(g: Sketch) -> Outputs:
    return g.weight(24, 40, terms=40) @ g.input("batch", 40, "n")


@sample("f32", "f16", launches=1)
def dot_of_slices(g: Sketch) -> Outputs:
    return g.Slice(g.input("m", 70), [3], [67], [1]) @ g.Slice(g.input(64, "n"), [0], [1 << 62], [1], [2])


@sample("f32", "f16", launches=1)
def dot_into_heads(g: Sketch) -> Outputs:
    x = g.input("batch", "seq", 64)
    return g.Tanh(linear(g, x, 96).reshape(x.size(0), x.size(1), 3, 32).transpose(0, 2, 1, 3))


@sample("f32", "f16", launches=1)
def dot_with_residual(g: Sketch) -> Outputs:
    x = g.input("rows", 64)
    return linear(g, x, 64) + x


@sample("f32", "f16")
def dot_with_two_readers(g: Sketch) -> Outputs:
    y = linear(g, g.input("rows", 32), 48)
    return [g.Relu(y), g.Softmax(y), y.transpose(1, 0)]


@sample("f32", "f16", "to_bf16")
def gated_mlp(g: Sketch) -> Outputs:
    x = g.input("batch", "seq", 64)
    gate = x @ g.weight(64, 80, terms=64)
    return linear(g, gate * g.Sigmoid(gate) * linear(g, x, 80), 64)


@sample("f32", "f16", "to_fp16", width=96)
@sample("f16", width=13)
def gated_halves(g: Sketch, width: int) -> Outputs:
    x = g.input("batch", "seq", 64)
    value, gate = g.Split(linear(g, x, 2 * width), axis=-1, num_outputs=2, results=2)
    return value * g.Gelu(gate) + g.input("batch", "seq", width)


@sample("f16", "to_fp16", "to_bf16", kind="layer")
@sample("f16", "to_fp16", kind="gated")
def norm_between_products(g: Sketch, kind: str) -> Outputs:
    x = g.input("batch", "seq", 416)
    x = x + linear(g, x, 416)
    if kind == "layer":
        y = g.LayerNormalization(x, g.weight(416), g.weight(416))
        return g.Gelu(linear(g, y, 72))
    y = g.RMSNormalization(x, g.weight(416))
    return [g.Sigmoid(linear(g, y, 40)) * linear(g, y, 40), x * 2]


@sample("f32", "f16")
def dot_of_last_rows(g: Sketch) -> Outputs:
    return linear(g, g.Slice(g.input("batch", "seq", 64), [-2], [1 << 62], [1]), 40)


@sample("to_fp16", norm="rms", k=1160)
@sample(norm="layer", k=40)
def dot_of_normed_rows(g: Sketch, norm: str, k: int) -> Outputs:
    x = g.input("batch", "seq", k)
    normed = (g.RMSNormalization if norm == "rms" else g.LayerNormalization)(x, g.weight(k))
    return linear(g, normed, k if k < 100 else 37) + g.Slice(x, [0], [k if k < 100 else 37], [2])


@sample("u8", "i8")
def integer_matmul(g: Sketch) -> Outputs:
    return g.MatMulInteger(g.input("batch", "m", 70) * 13, g.weight(70, 36, dtype=DType.i8) * 14, g.constant(5))


def quantized(g: Sketch, x: Term, scale: float, dtype: DType) -> Term:
    """A scale that is a power of two keeps every step exact, so that results must be equal."""
    return g.QuantizeLinear(x, g.constant(scale, DType.f32), g.constant(0, dtype))


@sample()
def quantized_linear(g: Sketch) -> Outputs:
    """Its K is long enough to split, and its epilogue takes in and gives out bytes."""
    x = quantized(g, g.input("rows", 752), 2**-6, DType.i8)
    y = g.MatMulInteger(x, g.weight(752, 96, dtype=DType.u8) * 28) + g.weight(96, dtype=DType.i32)
    y = y.cast(DType.f32) * g.constant([2.0**-12, 2.0**-13] * 48) + g.Slice(x, [0], [96], [1]).cast(DType.f32)
    return quantized(g, y, 1, DType.i8)


@sample(to="u8")
@sample(to="i8")
def relu_to_bytes(g: Sketch, to: str) -> Outputs:
    x = g.Relu(g.input("rows", 64) * 64)
    return [quantized(g, x, 1, DType[to]), g.Clip(x, 0, 100).cast(DType[to])]


def in_fp8(g: Sketch, x: Term, scale: Term, to: str = "e4m3", axis: int = 1) -> Term:
    code = {"e4m3": TensorProto.FLOAT8E4M3FN, "e5m2": TensorProto.FLOAT8E5M2}[to]
    return g.DequantizeLinear(g.QuantizeLinear(x, scale, output_dtype=code, axis=axis), scale, axis=axis)


def small_integers(g: Sketch, x: Term) -> Term:
    """Their sums are exact even in the short accumulators that fp8 has, so that results must be equal."""
    return g.Clip(g.Round(x * 2), -4, 4)


@sample()
def quantized_fp8_linear(g: Sketch) -> Outputs:
    """Its operands differ in format, and its K is long enough that sums are promoted."""
    x = in_fp8(g, small_integers(g, g.input("rows", 2304)), g.constant(0.25), "e5m2")
    w = in_fp8(g, small_integers(g, g.weight(2304, 224)), g.constant([0.25, 1] * 112))
    return (x @ w).cast(DType.i32)


@sample("to_fp16", k=160)
def gated_with_4_bits(g: Sketch, k: int) -> Outputs:
    def product(x: Term) -> Term:
        codes = g.Cast(g.weight(k, 21) * 4, to=TensorProto.INT4)
        return x @ g.DequantizeLinear(codes, g.weight(k // 32, 21, terms=16 * k), axis=0, block_size=32)

    x = g.RMSNormalization(g.input("batch", "seq", k), g.weight(k))
    return g.Sigmoid(product(x)) * product(x)


@sample()
def einsum(g: Sketch) -> Outputs:
    return g.Einsum(g.input("batch", "m", 3, 6), g.input("n", 6, 3), equation="bmij,nji->nbm")
