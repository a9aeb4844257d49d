"""Ops that change the element type."""

from __future__ import annotations

import math

import ml_dtypes
import onnx

from anyshape.compiler.dtype import DType
from anyshape.frontend.node import Node
from anyshape.frontend.registry import operator
from anyshape.frontend.tensors import carrier_of, code_of, is_narrow, type_name, typed
from anyshape.ops.pointwise import Bitcast
from anyshape.ops.tracing import Tensor

_FP8: dict[int, DType] = {onnx.TensorProto.FLOAT8E4M3FN: DType.e4m3, onnx.TensorProto.FLOAT8E5M2: DType.e5m2}


def integer_range(code: int) -> tuple[int, int]:
    limits = ml_dtypes.iinfo(onnx.helper.tensor_dtype_to_np_dtype(code))  # type: ignore[no-untyped-call]
    return int(limits.min), int(limits.max)


def convert(node: Node, x: Tensor, code: int) -> Tensor:
    """`x` as any ONNX type. The result for a narrow one has just the values that the type can hold."""
    carrier = carrier_of(code)
    if not is_narrow(code):
        return typed(x.cast(carrier), code)
    if carrier.is_integer:
        lowest, highest = integer_range(code)
        return typed((((x.cast(DType.i64) - lowest) & (highest - lowest)) + lowest).cast(carrier), code)
    if code in _FP8 and node.flag("saturate", True):
        return typed(x.cast(_FP8[code]).cast(carrier), code)
    return typed(_rounded(node, x.cast(DType.f32), code).cast(carrier), code)


def _rounded(node: Node, x: Tensor, code: int) -> Tensor:
    node.check(code != onnx.TensorProto.FLOAT8E8M0, f"converting to {type_name(code)} is not supported")
    limits = ml_dtypes.finfo(onnx.helper.tensor_dtype_to_np_dtype(code))  # type: ignore[no-untyped-call]
    largest, saturates = float(limits.max), node.flag("saturate", True) or limits.bits < 8
    reach = largest if saturates else 2 * largest
    x = x.apply("max", -reach).apply("min", reach)
    binade = x.tracer(Bitcast(DType.f32), x.tracer(Bitcast(DType.u32), x) & 0x7F800000)
    step = binade.apply("max", float(limits.smallest_normal)) * float(limits.eps)
    y = (x / step).apply("round") * step
    overflow = y * math.inf if code == onnx.TensorProto.FLOAT8E5M2 else math.nan
    return y if saturates else (y.apply("abs") > largest).where(overflow, y)


@operator("Cast", limits="no strings; 2- to 8-bit types only within the graph")
def cast(node: Node, x: Tensor) -> Tensor:
    return convert(node, x, node.integer("to"))


@operator("CastLike", limits="as Cast")
def cast_like(node: Node, x: Tensor, like: Tensor) -> Tensor:
    return convert(node, x, code_of(like))


@operator("BitCast")
def bit_cast(node: Node, x: Tensor) -> Tensor:
    to = node.dtype("to")
    node.check(not is_narrow(code_of(x)), f"the bits of {type_name(code_of(x))} are not kept")
    x = x.cast(DType.u8) if x.dtype == DType.bool else x
    return node.tracer(Bitcast(DType.u8 if to == DType.bool else to), x).cast(to)
