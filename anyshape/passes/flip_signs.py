"""Change the input of a product of bytes from signed to unsigned, or back, where that is faster.

A flip of the top bit does it, and adds or takes 128. Signed bytes after a ReLU have a zero point of -128, which then
becomes 0, and so a convolution's own padding. And x86 multiplies bytes four at a time only if their signs differ. The
input's other readers take the flipped bytes too, so that the kernel that makes them stores only those.
"""

from __future__ import annotations

from anyshape.compiler.builder import Builder
from anyshape.compiler.dtype import DType
from anyshape.compiler.ir import Instruction, Module
from anyshape.compiler.rewrite import transform
from anyshape.ops import Bitcast, Broadcast, Cast, Conv, Dot, Pad, View
from anyshape.ops.decompositions.integer_products import integer_conv, integer_dot
from anyshape.ops.folding import constant_value, uniform_value
from anyshape.ops.tracing import Tensor, Tracer
from anyshape.passes.simplify import simplify

_OTHER = {DType.i8: DType.u8, DType.u8: DType.i8}


def _weights(ins: Instruction) -> Instruction | None:
    """Those of a product of bytes, without their repeats."""
    if not (isinstance(ins.op, Dot | Conv) and ins.inputs[0].dtype in _OTHER):
        return None
    w = ins.inputs[1]
    w = w.inputs[0] if isinstance(ins.op, Dot) and isinstance(w.op, Broadcast) else w
    return w if w.dims[-2:] == ins.inputs[1].dims[-2:] and constant_value(w) is not None else None


def _gains(product: Instruction, mixed: bool) -> bool:
    x, w = product.inputs
    if mixed and not (isinstance(product.op, Conv) and product.op.is_depthwise(w.dims)):
        return x.dtype == w.dtype
    return isinstance(x.op, Pad) and uniform_value(x.inputs[1]) == _middle(x.dtype)


def _middle(byte: DType) -> float:
    """The number that has only the top bit."""
    return byte.lowest or 128


def _source(x: Instruction) -> Instruction:
    return _source(x.inputs[0]) if isinstance(x.op, View | Pad) else x


def _flipped(tracer: Tracer, x: Instruction) -> Tensor:
    if isinstance(x.op, View | Pad):
        return tracer(x.op, *(_flipped(tracer, y) for y in x.inputs))
    return tracer(Bitcast(_OTHER[x.dtype]), Tensor(tracer, x).apply("xor", _middle(x.dtype)))


def flip_signs(module: Module, mixed: bool = False) -> Module:
    """`mixed` says that the machine wants one signed and one unsigned operand."""
    sources = {_source(ins.inputs[0]) for ins in module.instructions if _weights(ins) and _gains(ins, mixed)}

    def flip(ins: Instruction, inputs: list[Instruction], build: Builder) -> Instruction | None:
        is_widening = isinstance(ins.op, Cast) and ins.dtype.arithmetic in (DType.i32, DType.f32)
        if not (is_widening or _weights(ins)) or _source(ins.inputs[0]) not in sources:
            return None
        x = _flipped(tracer := Tracer.on(build), inputs[0])
        zero = tracer.constant(_middle(x.dtype), x.dtype)  # which a 0 has become
        if not (w := _weights(Instruction(ins.op, tuple(inputs)))):
            return (x.cast(ins.dtype) - zero.cast(ins.dtype)).ins
        if isinstance(ins.op, Conv):
            return integer_conv(ins.op, x, Tensor(tracer, w), zero, None).ins
        return integer_dot(x, Tensor(tracer, w), zero, None).ins

    return simplify(transform(module, flip)) if sources else module
