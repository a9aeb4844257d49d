"""Give a product of bytes one signed and one unsigned operand, which is what x86 multiplies four at a time.

The input changes its type by a flip of its top bit, which adds or takes 128. Its other readers take the flipped bytes
too, so that the kernel that makes them stores only those.
"""

from __future__ import annotations

from anyshape.compiler.builder import Builder
from anyshape.compiler.dtype import DType
from anyshape.compiler.ir import Instruction, Module
from anyshape.compiler.rewrite import transform
from anyshape.ops import Bitcast, Broadcast, Cast, Conv, Dot, Pad, View
from anyshape.ops.decompositions.integer_products import integer_conv, integer_dot
from anyshape.ops.folding import constant_value
from anyshape.ops.tracing import Tensor, Tracer
from anyshape.passes.simplify import simplify

_OTHER = {DType.i8: DType.u8, DType.u8: DType.i8}


def _weights(ins: Instruction) -> Instruction | None:
    """Those of a product whose operands are bytes of one sign, without their repeats."""
    if not (isinstance(ins.op, Dot | Conv) and ins.inputs[0].dtype == ins.inputs[1].dtype in _OTHER):
        return None
    w = ins.inputs[1]
    w = w.inputs[0] if isinstance(ins.op, Dot) and isinstance(w.op, Broadcast) else w
    is_whole = w.dims[-2:] == ins.inputs[1].dims[-2:] and constant_value(w) is not None
    return w if is_whole and not (isinstance(ins.op, Conv) and ins.op.is_depthwise(w.dims)) else None


def _source(x: Instruction) -> Instruction:
    return _source(x.inputs[0]) if isinstance(x.op, View | Pad) else x


def _flipped(tracer: Tracer, x: Instruction) -> Tensor:
    if isinstance(x.op, View | Pad):
        return tracer(x.op, *(_flipped(tracer, y) for y in x.inputs))
    return tracer(Bitcast(_OTHER[x.dtype]), Tensor(tracer, x).apply("xor", x.dtype.lowest or 128))


def flip_signs(module: Module) -> Module:
    sources = {_source(ins.inputs[0]) for ins in module.instructions if _weights(ins)}

    def flip(ins: Instruction, inputs: list[Instruction], build: Builder) -> Instruction | None:
        is_widening = isinstance(ins.op, Cast) and ins.dtype.arithmetic in (DType.i32, DType.f32)
        if not (is_widening or _weights(ins)) or _source(ins.inputs[0]) not in sources:
            return None
        x = _flipped(tracer := Tracer.on(build), inputs[0])
        zero = tracer.constant(x.dtype.lowest or 128, x.dtype)  # which a 0 has become
        if not (w := _weights(Instruction(ins.op, tuple(inputs)))):
            return (x.cast(ins.dtype) - zero.cast(ins.dtype)).ins
        if isinstance(ins.op, Conv):
            return integer_conv(ins.op, x, Tensor(tracer, w), zero, None).ins
        return integer_dot(x, Tensor(tracer, w), zero, None).ins

    return simplify(transform(module, flip)) if sources else module
