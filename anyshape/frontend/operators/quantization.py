"""Quantised ops. Their integer arithmetic is exact."""

from __future__ import annotations

from onnx import TensorProto

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.errors import ModelError
from anyshape.frontend.node import Node
from anyshape.frontend.operators.activation import clamp
from anyshape.frontend.operators.conversion import convert, integer_range
from anyshape.frontend.operators.convolution import add_bias, convolve
from anyshape.frontend.operators.layout import merge_axes
from anyshape.frontend.registry import MICROSOFT, operator
from anyshape.frontend.tensors import carrier_of, code_of, type_name, typed
from anyshape.ops.tracing import Tensor
from anyshape.ops.views import replaced


def _is_zero(x: Tensor | None) -> bool:
    return x is None or ((value := x.value) is not None and not value.any())


def by_block(parameter: Tensor, x: Tensor, axis: int, block: int) -> Tensor:
    """A parameter that has an element for each block along an axis, with one for each element of `x`."""
    blocks = sym.ceildiv(x.dims[axis], block)
    parameter = parameter.assume(replaced(x.dims, axis, blocks), "the dims of a blocked scale or zero point")
    repeated = parameter.unsqueeze(axis + 1).broadcast((*parameter.dims[: axis + 1], block, *x.dims[axis + 1 :]))
    repeated = merge_axes(repeated, axis, axis + 2)
    return repeated if repeated.dims == x.dims else repeated.slice(axis, 0, x.dims[axis])


def _spread(node: Node, parameter: Tensor, x: Tensor) -> Tensor:
    """A scale or zero point, ready to broadcast against `x`."""
    if parameter.elements == 1:
        return parameter.reshape([])
    axis = x.axis(node.integer("axis", 1))
    if node.integer("block_size", 0):
        return by_block(parameter, x, axis, node.positive("block_size"))
    return node.of_rank(parameter, "a scale or zero point", 1).reshape(replaced((1,) * x.rank, axis, parameter.dims[0]))


def _saturated(x: Tensor, zero_point: Tensor | None, code: int) -> Tensor:
    """Scaled floats as integers of the given ONNX type."""
    if not carrier_of(code).is_integer:
        raise ModelError(f"a result of type {type_name(code)} is not supported")
    y = x.widen().apply("round")
    y = y if zero_point is None else y + zero_point.cast(y.dtype).broadcast(y.dims)
    return typed(clamp(y, *integer_range(code)).cast(carrier_of(code)), code)


@operator("QuantizeLinear")
@operator("QuantizeLinear", domain=MICROSOFT)
def quantize(node: Node, x: Tensor, scale: Tensor, zero_point: Tensor | None = None) -> Tensor:
    code = node.integer("output_dtype", 0) or TensorProto.UINT8 if zero_point is None else code_of(zero_point)
    precision = node.dtype("precision", scale.dtype if x.dtype in (scale.dtype, DType.i32) else DType.f32)
    y = x.cast(precision) / _spread(node, scale, x).cast(precision).broadcast(x.dims)
    offset = None if zero_point is None else _spread(node, zero_point, x)
    if carrier_of(code).is_integer:
        return _saturated(y, offset, code)
    return convert(node, y if offset is None else y + offset.cast(precision).broadcast(x.dims), code)


@operator("DequantizeLinear")
@operator("DequantizeLinear", domain=MICROSOFT)
def dequantize(node: Node, x: Tensor, scale: Tensor, zero_point: Tensor | None = None) -> Tensor:
    dtype = node.dtype("output_dtype", scale.dtype)
    y = x.cast(dtype.arithmetic)
    if zero_point is not None and not _is_zero(zero_point):
        y = y - _spread(node, zero_point, x).cast(y.dtype).broadcast(x.dims)
    return (y * _spread(node, scale, x).cast(y.dtype).broadcast(x.dims)).cast(dtype)


@operator("DynamicQuantizeLinear")
def dynamic_quantize(node: Node, x: Tensor) -> list[Tensor]:
    low, high = (x.reduce(end, range(x.rank)).reshape([]).apply(end, 0) for end in ("min", "max"))
    scale = high.apply("eq", low).where(1, (high - low) / 255)
    zero_point = _saturated(-low / scale, None, TensorProto.UINT8)
    return [_saturated(x / scale, zero_point, TensorProto.UINT8), scale, zero_point]


def _by_row(parameter: Tensor) -> Tensor:
    """A scale or zero point of a product's left operand, which as a vector has an element for each row."""
    return parameter.unsqueeze(1) if parameter.rank == 1 else parameter


@operator("MatMulInteger")
def matmul_integer(
    node: Node, a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    """The 8-bit operands are multiplied as they are, and the zero points are made up for afterwards."""
    node.check(a.dtype.is_integer and b.dtype.is_integer, f"it multiplies integers, but got {a} and {b}")
    left, right = a.unsqueeze(0) if a.rank == 1 else a, b.unsqueeze(1) if b.rank == 1 else b
    y = left.dot(right)
    column_sums = right.cast(y.dtype).reduce("add", [-2])
    if b_zero is not None and not _is_zero(b_zero):
        y = y - (left.cast(y.dtype).reduce("add", [-1]) * b_zero.cast(y.dtype)).broadcast(y.dims)
        column_sums = column_sums - b_zero.cast(y.dtype) * right.dims[-2]
    if a_zero is not None and not _is_zero(a_zero):
        y = y - _by_row(a_zero).cast(y.dtype).broadcast(y.dims) * column_sums
    return y.squeeze(*[-2] * (a.rank == 1), *[-1] * (b.rank == 1))


def _rescaled(y: Tensor, a_scale: Tensor, b_scale: Tensor, y_scale: Tensor | None = None) -> Tensor:
    """An integer product in floats."""
    a_scale, b_scale = (x.reshape([]) if x.elements == 1 else x for x in (a_scale.widen(), b_scale.widen()))
    factor = _by_row(a_scale) * b_scale
    factor = factor if y_scale is None else factor / y_scale.widen().reshape([])
    return y.cast(factor.dtype) * factor.broadcast(y.dims)


@operator("QLinearMatMul", limits="8-bit integers only")
def qlinear_matmul(
    node: Node, a: Tensor, a_scale: Tensor, a_zero: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor,
    y_scale: Tensor, y_zero: Tensor,
) -> Tensor:  # fmt: skip
    y = _rescaled(matmul_integer(node, a, b, a_zero, b_zero), a_scale, b_scale, y_scale)
    return _saturated(y, y_zero.reshape([]), code_of(y_zero))


def _integer_convolution(node: Node, x: Tensor, w: Tensor, x_zero: Tensor | None, w_zero: Tensor | None) -> Tensor:
    """Channels-last. The operands stay 8-bit unless the weights have a zero point."""
    node.check(x.dtype.is_integer and w.dtype.is_integer, f"it convolves integers, but got {x} and {w}")
    if w_zero is not None and not _is_zero(w_zero):
        offsets = w_zero.cast(DType.i32).reshape([w_zero.elements, *[1] * (w.rank - 1)])
        x, w = x.cast(DType.i32), w.cast(DType.i32) - offsets.broadcast(w.dims)
    if x_zero is None or _is_zero(x_zero):
        return convolve(node, x, w)
    y = convolve(node, x, w, x_zero.cast(x.dtype))
    return y - w.cast(y.dtype).reduce("add", range(1, w.rank)).reshape(y.dims[-1:]) * x_zero.cast(y.dtype).reshape([])


@operator("ConvInteger")
def conv_integer(
    node: Node, x: Tensor, w: Tensor, x_zero: Tensor | None = None, w_zero: Tensor | None = None
) -> Tensor:
    return _integer_convolution(node, x, w, x_zero, w_zero).moveaxis(-1, 1)


@operator("QLinearConv")
def qlinear_conv(
    node: Node, x: Tensor, x_scale: Tensor, x_zero: Tensor, w: Tensor, w_scale: Tensor, w_zero: Tensor,
    y_scale: Tensor, y_zero: Tensor, bias: Tensor | None = None,
) -> Tensor:  # fmt: skip
    y = _rescaled(add_bias(_integer_convolution(node, x, w, x_zero, w_zero), bias), x_scale, w_scale, y_scale)
    return _saturated(y, y_zero.reshape([]), code_of(y_zero)).moveaxis(-1, 1)


@operator("MatMulIntegerToFloat", domain=MICROSOFT)
def matmul_integer_to_float(
    node: Node, a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor,
    a_zero: Tensor | None = None, b_zero: Tensor | None = None, bias: Tensor | None = None,
) -> Tensor:  # fmt: skip
    return add_bias(_rescaled(matmul_integer(node, a, b, a_zero, b_zero), a_scale, b_scale), bias).cast(a_scale.dtype)


@operator("DynamicQuantizeMatMul", domain=MICROSOFT)
def dynamic_quantize_matmul(
    node: Node, a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    codes, a_scale, a_zero = dynamic_quantize(node, a)
    return matmul_integer_to_float(node, codes, b, a_scale, b_scale, a_zero, b_zero, bias)


def _unpacked(node: Node, x: Tensor, bits: int) -> Tensor:
    """The codes in bytes along the last axis, the lowest bits first."""
    node.check(x.dtype == DType.u8 and bits in (2, 4, 8), f"cannot unpack {bits}-bit codes from {x}")
    if bits == 8:
        return x
    parts = [(x.apply("shr", shift) & ((1 << bits) - 1)).unsqueeze(-1) for shift in range(0, 8, bits)]
    return merge_axes(node.tracer.concat(parts, -1), x.rank - 1, x.rank + 1)


@operator("MatMulNBits", domain=MICROSOFT, limits="the weights are decoded to floats; no prepacked weights")
def matmul_n_bits(
    node: Node, a: Tensor, b: Tensor, scales: Tensor,
    zero_points: Tensor | None = None, groups: Tensor | None = None, bias: Tensor | None = None,
) -> Tensor:  # fmt: skip
    node.check(not node.flag("weight_prepacked"), "prepacked weights are not supported")
    columns, inner, block, bits = *map(node.positive, ("N", "K", "block_size")), node.positive("bits", 4)
    blocks = sym.ceildiv(inner, block)
    codes = _unpacked(node, b.reshape([columns, blocks * block * bits // 8]), bits).slice(1, 0, inner)

    def spread(x: Tensor) -> Tensor:
        x = x.reshape([columns, blocks]).cast(a.dtype.arithmetic)
        return by_block(x, codes, 1, block) if groups is None else x.gather(1, groups.reshape([inner]))

    if zero_points is not None and zero_points.dtype == DType.u8:
        zero_points = _unpacked(node, zero_points.reshape([columns, sym.ceildiv(blocks * bits, 8)]), bits)
        zero_points = zero_points.slice(1, 0, blocks)
    w = (codes.cast(a.dtype.arithmetic) - (1 << bits - 1 if zero_points is None else spread(zero_points))) * spread(
        scales
    )
    return add_bias(a.dot(w.cast(a.dtype).transpose([1, 0])), bias).cast(a.dtype)
