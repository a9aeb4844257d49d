"""A product or a convolution of dequantised bytes and dequantised weights becomes one of the codes themselves.

That is what a QDQ graph means. The codes are integers or fp8. The scales then multiply the sum, in the epilogue.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from anyshape.compiler import symbolic as sym
from anyshape.compiler.builder import Builder
from anyshape.compiler.dtype import Array, DType
from anyshape.compiler.ir import Instruction, Module
from anyshape.compiler.rewrite import transform
from anyshape.ops import Broadcast, Cast, Conv, Dequantize, Dot, Pointwise, View
from anyshape.ops.decompositions.integer_products import integer_conv, integer_dot
from anyshape.ops.dequantize import compressed, traced_index
from anyshape.ops.folding import constant_operands, uniform_value
from anyshape.ops.scalar import FLOATS
from anyshape.ops.storage import FP8, STORAGE
from anyshape.ops.tracing import Tensor, Tracer
from anyshape.ops.views import concrete, view_chain
from anyshape.passes.shared.outline import with_views
from anyshape.passes.simplify import simplify

LONGEST_SUM = (1 << 31) // 255**2  # terms, whose sum surely fits 32 bits
_CODES = {STORAGE["int8"]: DType.i8, STORAGE["uint8"]: DType.u8} | {storage: dtype for dtype, storage in FP8.items()}


class _StaysFloat(Exception):
    """Says why."""


@dataclass(frozen=True)
class _Bytes:
    """`(codes - zero) * scale`, under some views."""

    codes: Instruction
    views: list[Instruction]
    parameters: dict[str, Instruction]  # the scale and the zero point, by the op that applies each

    @staticmethod
    def of(x: Instruction) -> _Bytes | None:
        (base, views), parameters = view_chain(x), {}
        if isinstance(base.op, Cast) and base.dtype.is_half and base.inputs[0].dtype in FLOATS:
            (base,) = base.inputs
        for name in ("mul", "sub"):
            if base.op == Pointwise(name):
                base, parameters[name] = base.inputs
        is_bytes = isinstance(base.op, Cast) and base.inputs[0].dtype.is_byte
        return _Bytes(base.inputs[0], views, parameters) if is_bytes else None

    def scale_and_zero(self) -> tuple[float, int]:
        numbers = {"mul": 1, "sub": 0} | {name: uniform_value(x) for name, x in self.parameters.items()}
        scale, zero, dtype = numbers["mul"], numbers["sub"], self.codes.dtype
        if dtype.is_fp8 and zero != 0:
            raise _StaysFloat("its input is fp8 with a zero point")
        if scale is None or zero is None or zero % 1 or not dtype.lowest <= zero <= dtype.highest:
            raise _StaysFloat("its input has no single, constant scale and zero point")
        return scale, int(zero)


def _weights(ins: Instruction, other: DType) -> tuple[Array, Array, Array]:
    """The codes with the dims of the operand, less its repeats, and the scale and zero point of each output.

    `other` is the type of the codes that they multiply.
    """
    x = ins.inputs[1]
    if not (source := compressed(x)) or not (arrays := constant_operands(source)):
        raise _StaysFloat("its second operand is not quantised weights")
    (cells, scales, zeros), op = arrays, source.op
    assert isinstance(op, Dequantize)
    if not (dtype := _CODES.get(op.type)) or dtype.is_fp8 != other.is_fp8:
        raise _StaysFloat(f"its weights are {op.storage}, and its input is {other}")
    if zeros.any() if dtype.is_fp8 else zeros.dtype.itemsize != 1:
        raise _StaysFloat(f"its weights have zero points that {op.storage} does not allow")
    (index, (row, _)), axis = traced_index(x), 0 if isinstance(ins.op, Conv) else -1
    if all(uniform_value(y) is not None for y in source.inputs[1:]):
        rows = [0]
    elif op.blocks == 1 and sym.symbols(row) <= (output := sym.symbols(index[axis])) and isinstance(x.dims[axis], int):
        rows = [sym.evaluate(row, dict.fromkeys(output, at)) for at in range(concrete(x.dims[axis]))]
    else:
        raise _StaysFloat("the scales of its weights change along the sum or the batch")
    codes = op.codes(cells).view(dtype.numpy)
    for view in view_chain(x)[1]:
        assert isinstance(view.op, View)
        if view is x and isinstance(view.op, Broadcast) and view.dims[-2:] == codes.shape[-2:]:
            break
        if view.shape.symbols:
            raise _StaysFloat("which of its weights it reads depends on a size")
        codes = np.asarray(view.op.evaluate(codes))
    return codes, scales[rows, 0].astype(np.float32), zeros[rows, 0].astype(np.int32)


def _of_codes(build: Builder, ins: Instruction, operand: _Bytes) -> Instruction:
    (scale, zero), (codes, scales, zeros) = operand.scale_and_zero(), _weights(ins, operand.codes.dtype)
    terms = codes[0].size if isinstance(ins.op, Conv) else codes.shape[-2]
    if operand.codes.dtype.is_integer and terms > LONGEST_SUM:
        raise _StaysFloat("its sums might not fit 32 bits")
    tracer = Tracer.on(build)
    x = Tensor(tracer, with_views(build, operand.codes, operand.views))
    w = tracer.constant(codes)
    if x.dtype.is_fp8:
        y = tracer(ins.op, x, w) if isinstance(ins.op, Conv) else x.dot(w)
    else:
        operands = x, w, tracer.constant(zero, x.dtype), tracer.constant(zeros)
        y = integer_conv(ins.op, *operands) if isinstance(ins.op, Conv) else integer_dot(*operands)
    return (y.cast(ins.dtype) * tracer.constant(scale * scales, ins.dtype)).ins


def _is_quantized(ins: Instruction) -> bool:
    if not (isinstance(ins.op, Dot | Conv) and ins.dtype.is_float):
        return False
    x, w = ins.inputs
    return bool(_Bytes.of(x) and (compressed(w) or _Bytes.of(w)))


def byte_products(module: Module, types: Collection[DType] = (DType.i8, DType.u8), machine: str = "the CPU") -> Module:
    """With codes of any but these `types`, the machine is better off with floats."""

    def replace(ins: Instruction, inputs: list[Instruction], build: Builder) -> Instruction | None:
        if ins not in products or not (operand := _Bytes.of(inputs[0])):
            return None
        try:
            if (dtype := operand.codes.dtype) not in types:
                raise _StaysFloat(f"{machine} has no matrix instructions for {'fp8' if dtype.is_fp8 else 'bytes'}")
            return _of_codes(build, Instruction(ins.op, tuple(inputs)), operand)
        except _StaysFloat as reason:
            build.note(f"computed in floats: {reason}")
            return build(ins.op, *inputs)

    products = set(filter(_is_quantized, module.instructions))
    return simplify(transform(module, replace)) if products else module
