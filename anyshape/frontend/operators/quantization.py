"""Quantised ops. Their integer arithmetic is exact."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from onnx import TensorProto

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.errors import ModelError
from anyshape.frontend import compressed
from anyshape.frontend.node import Node
from anyshape.frontend.operators.conversion import convert, integer_range
from anyshape.frontend.operators.convolution import add_bias, convolution
from anyshape.frontend.operators.rearranging import merge_axes, split_axis
from anyshape.frontend.registry import MICROSOFT, operator
from anyshape.frontend.tensors import carrier_of, code_of, is_narrow, type_name, typed
from anyshape.ops.decompositions.elements import clamp
from anyshape.ops.decompositions.integer_products import integer_conv, integer_dot, is_zero
from anyshape.ops.tracing import Tensor, Tracer
from anyshape.ops.views import replaced

Elementwise = Callable[..., Tensor]


def in_blocks(function: Elementwise, axis: int, block: int, x: Tensor, *parameters: Tensor) -> Tensor:
    """`function` of `x` and parameters that have one element for each block along an axis."""
    size, blocks, zeros = x.dims[axis], sym.ceildiv(x.dims[axis], block), (0,) * x.rank
    dims = replaced(x.dims, axis, blocks)
    whole = split_axis(x.pad(zeros, replaced(zeros, axis, blocks * block - size)), axis, blocks, block)
    spread = [p.assume(dims, "the dims of a blocked scale or zero point").unsqueeze(axis + 1) for p in parameters]
    y = merge_axes(function(whole, *spread), axis, axis + 2)
    return y if y.dims == x.dims else y.slice(axis, 0, size)


def _lined_up(node: Node, function: Elementwise, x: Tensor, *parameters: Tensor) -> Tensor:
    """`function` of `x` and its scale and zero point, which are for the tensor, for an axis or for blocks."""
    if parameters[0].elements == 1:
        return function(x, *(p.reshape([]) for p in parameters))
    axis = x.axis(node.integer("axis", 1))
    if node.integer("block_size", 0):
        return in_blocks(function, axis, node.positive("block_size"), x, *parameters)
    return function(x, *(p.reshape(replaced((1,) * x.rank, axis, p.elements)).broadcast(x.dims) for p in parameters))


def decoded(function: Elementwise, *operands: Tensor) -> Tensor:
    """`function` of its operands. For weights only the result is kept, since each step is as large as it."""
    values, scratch = [x.value for x in operands], Tracer()
    if all(value is not None for value in values):
        result = function(*map(scratch.constant, values)).value
        if result is not None:
            return operands[0].tracer.constant(result)
    return function(*operands)


def dequantized(dtype: DType, x: Tensor, scale: Tensor, zero_point: Tensor | None = None) -> Tensor:
    y = x.cast(dtype.arithmetic)
    y = y if zero_point is None or is_zero(zero_point) else y - zero_point.cast(y.dtype)
    return (y * scale.cast(y.dtype)).cast(dtype)


def saturated(x: Tensor, zero_point: Tensor | None, code: int) -> Tensor:
    """Scaled floats as integers of the given ONNX type."""
    if not carrier_of(code).is_integer:
        raise ModelError(f"a result of type {type_name(code)} is not supported")
    y = x.widen().apply("round")
    y = y if zero_point is None or is_zero(zero_point) else y + zero_point.cast(y.dtype).broadcast(y.dims)
    return typed((clamp(y, *integer_range(code)) if is_narrow(code) else y).cast(carrier_of(code)), code)


@operator("QuantizeLinear")
@operator("QuantizeLinear", domain=MICROSOFT)
def quantize(node: Node, x: Tensor, scale: Tensor, zero_point: Tensor | None = None) -> Tensor:
    code = node.integer("output_dtype", 0) or TensorProto.UINT8 if zero_point is None else code_of(zero_point)
    precision = node.dtype("precision", scale.dtype if x.dtype in (scale.dtype, DType.i32) else DType.f32)

    def quantized(x: Tensor, scale: Tensor, offset: Tensor | None = None) -> Tensor:
        y = x.cast(precision) / scale.cast(precision)
        if carrier_of(code).is_integer:
            return saturated(y, offset, code)
        return convert(node, y if offset is None or is_zero(offset) else y + offset.cast(precision), code)

    return typed(_lined_up(node, quantized, *filter(None, (x, scale, zero_point))), code)


@operator("DequantizeLinear")
@operator("DequantizeLinear", domain=MICROSOFT)
def dequantize(node: Node, x: Tensor, scale: Tensor, zero_point: Tensor | None = None) -> Tensor:
    dtype, parameters = node.dtype("output_dtype", scale.dtype), list(filter(None, (scale, zero_point)))
    if not compressed.is_weight(x, dtype):
        return decoded(partial(_lined_up, node, partial(dequantized, dtype)), x, *parameters)
    if scale.elements == 1:
        return compressed.by_slices(x, 0, dtype, *(p.reshape([]) for p in parameters))
    axis = x.axis(node.integer("axis", 1))
    if node.integer("block_size", 0):
        return compressed.by_blocks(x, axis, node.positive("block_size"), dtype, *parameters)
    return compressed.by_slices(
        x, axis, dtype, *(p.reshape([p.elements]).broadcast([x.dims[axis]]) for p in parameters)
    )


@operator("DynamicQuantizeLinear")
def dynamic_quantize(node: Node, x: Tensor) -> list[Tensor]:
    low, high = (x.reduce(end, range(x.rank)).reshape([]).apply(end, 0) for end in ("min", "max"))
    scale = high.apply("eq", low).where(1, (high - low) / 255)
    zero_point = saturated(-low / scale, None, TensorProto.UINT8)
    return [saturated(x / scale, zero_point, TensorProto.UINT8), scale, zero_point]


def _by_row(parameter: Tensor) -> Tensor:
    """A scale or zero point of a product's left operand, which as a vector has an element for each row."""
    return parameter.unsqueeze(1) if parameter.rank == 1 else parameter


@operator("MatMulInteger")
def matmul_integer(
    node: Node, a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    node.check(a.dtype.is_integer and b.dtype.is_integer, f"it multiplies integers, but got {a} and {b}")
    left, right = a.unsqueeze(0) if a.rank == 1 else a, b.unsqueeze(1) if b.rank == 1 else b
    y = integer_dot(left, right, a_zero and _by_row(a_zero), b_zero)
    return y.squeeze(*[-2] * (a.rank == 1), *[-1] * (b.rank == 1))


def rescaled(y: Tensor, a_scale: Tensor, b_scale: Tensor, y_scale: Tensor | None = None) -> Tensor:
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
    y = rescaled(matmul_integer(node, a, b, a_zero, b_zero), a_scale, b_scale, y_scale)
    return saturated(y, y_zero.reshape([]), code_of(y_zero))


def _integer_convolution(node: Node, x: Tensor, w: Tensor, x_zero: Tensor | None, w_zero: Tensor | None) -> Tensor:
    """Channels-last."""
    node.check(x.dtype.is_integer and w.dtype.is_integer, f"it convolves integers, but got {x} and {w}")
    return integer_conv(*convolution(node, x, w), x_zero, w_zero)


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
    y = rescaled(add_bias(_integer_convolution(node, x, w, x_zero, w_zero), bias), x_scale, w_scale, y_scale)
    return saturated(y, y_zero.reshape([]), code_of(y_zero)).moveaxis(-1, 1)
