"""Elementwise arithmetic, comparisons and logic."""

from __future__ import annotations

import math
from functools import reduce

import numpy as np
import onnx

from anyshape.compiler.dtype import DType
from anyshape.frontend.node import Node
from anyshape.frontend.norms import widened_norm
from anyshape.frontend.registry import operator
from anyshape.ops.folding import symbolic_value, uniform_value
from anyshape.ops.scalar import SCALARS
from anyshape.ops.tracing import Tensor

_FEW_OPERANDS = 4

# The ops that are a row of the scalar table. A row that has an ONNX op's name, in lower case, needs no entry.
_ROWS = {op: name for name in SCALARS if onnx.defs.has(op := name.capitalize()) and op not in ("Max", "Min", "Pow")}
_ROWS |= {
    "BitwiseAnd": "and",
    "BitwiseNot": "not",
    "BitwiseOr": "or",
    "BitwiseXor": "xor",
    "Equal": "eq",
    "IsNaN": "isnan",
    "Less": "lt",
    "LessOrEqual": "le",
}


@operator(*_ROWS)
def scalar_op(node: Node, x: Tensor, *others: Tensor) -> Tensor:
    row = SCALARS[_ROWS[node.op_type]]
    node.check(1 + len(others) == row.arity, f"it takes {row.arity} inputs, but has {1 + len(others)}")
    norm = widened_norm(row.name, x, *others) if row.name in ("mul", "div") else None
    return norm or x.apply(row.name, *others)


@operator("Greater")
def greater(node: Node, a: Tensor, b: Tensor) -> Tensor:
    return a > b


@operator("GreaterOrEqual")
def greater_or_equal(node: Node, a: Tensor, b: Tensor) -> Tensor:
    return a >= b


def _broadcast_together(node: Node, *operands: Tensor) -> list[Tensor]:
    """All at once: pair by pair, each partial result would have a size of its own, as long as the list so far."""
    if len(operands) <= _FEW_OPERANDS:  # the small ones among a few may meet before they are repeated
        return list(operands)
    dims = node.tracer.broadcast_dims(*(x.dims for x in operands))
    return [x.broadcast(dims) for x in operands]


@operator("Min", "Max")
def extreme(node: Node, x: Tensor, *others: Tensor) -> Tensor:
    return reduce(lambda a, b: a.apply(node.op_type.lower(), b), _broadcast_together(node, x, *others))


@operator("Sum", "Mean")
def total(node: Node, x: Tensor, *others: Tensor) -> Tensor:
    y = reduce(lambda a, b: a + b, _broadcast_together(node, *(y.widen() for y in (x, *others))))
    return (y if node.op_type == "Sum" else y / (1 + len(others))).cast(x.dtype)


@operator("Pow")
def power(node: Node, x: Tensor, exponent: Tensor) -> Tensor:
    if (n := uniform_value(exponent.ins)) in (1, 2, 3):
        wide = x.widen().broadcast(node.tracer.broadcast_dims(x.dims, exponent.dims))
        return reduce(lambda a, _: a * wide, range(int(n) - 1), wide).cast(x.dtype)
    if x.dtype.is_float:
        common = DType.f64 if exponent.dtype == DType.f64 else x.dtype.arithmetic
    else:
        common = DType.f64 if exponent.dtype.is_float else x.dtype if x.dtype == exponent.dtype else DType.i64
    return x.cast(common).apply("pow", exponent.cast(common)).cast(x.dtype)


@operator("Reciprocal")
def reciprocal(node: Node, x: Tensor) -> Tensor:
    return 1 / x


def floored_mod(a: Tensor, b: Tensor) -> Tensor:
    """The remainder that has the sign of the divisor."""
    rest = a.apply("rem", b)
    if not (a.dtype.is_signed or a.dtype.is_float):
        return rest
    rest = (((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0))).where(rest + b, rest)
    if not a.dtype.is_float:
        return rest
    return rest.apply("eq", 0).where((b < 0).where(a.tracer.constant(-0.0, a.dtype), 0.0), rest)


@operator("Mod")
def mod(node: Node, a: Tensor, b: Tensor) -> Tensor:
    if node.flag("fmod"):
        return a.apply("rem", b)
    sizes, divisor = symbolic_value(a.ins), uniform_value(b.ins)
    if sizes is not None and isinstance(divisor, int) and divisor > 0 and a.dtype == b.dtype == DType.i64:
        # In this form a size that is padded by its remainder is visibly a multiple.
        rest = node.tracer.sizes([size - size // divisor * divisor for size in sizes.flat]).reshape(a.dims)
        return rest.broadcast(node.tracer.broadcast_dims(a.dims, b.dims))
    return floored_mod(a, b)


@operator("Sign")
def sign(node: Node, x: Tensor) -> Tensor:
    if x.dtype.is_float or x.dtype.is_signed:
        x = (x < 0).where(-1, x)
    return (x > 0).where(1, x)


@operator("IsInf")
def is_inf(node: Node, x: Tensor) -> Tensor:
    node.check(x.dtype.is_float, f"it takes floats, but got {x}")
    above = x.apply("eq", math.inf if node.flag("detect_positive", True) else math.nan)
    return above | x.apply("eq", -math.inf if node.flag("detect_negative", True) else math.nan)


@operator("BitShift")
def bit_shift(node: Node, x: Tensor, count: Tensor) -> Tensor:
    return x.apply("shl" if node.choice("direction", "LEFT", "RIGHT") == "LEFT" else "shr", count)


@operator("Clip")
def clip(node: Node, x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    """Where the bounds are attributes, a missing one is the largest fp32, which in 16 bits rounds to an infinity."""
    is_size = symbolic_value(x.ins) is not None  # which is finite, and would no longer fold
    has_defaults = node.opset < 11 and x.dtype in (DType.f32, DType.f64) and not is_size
    for name, bound, combiner, sign in (("min", low, "max", -1), ("max", high, "min", 1)):
        if bound is not None:
            x = x.apply(combiner, bound.reshape([]))
        elif node.has(name):
            x = x.apply(combiner, node.number(name))
        elif has_defaults:
            x = x.apply(combiner, sign * float(np.finfo(np.float32).max))
    return x
