"""Store each weight matrix with its K axis innermost, and each filter with its channels, as the kernels read them."""

from __future__ import annotations

from anyshape.compiler.builder import Builder
from anyshape.compiler.ir import Constant, Instruction, Module
from anyshape.compiler.rewrite import transform
from anyshape.ops import Broadcast, Cast, Dot, Fused, Pointwise, Transpose, Window
from anyshape.ops.folding import constant_value
from anyshape.passes.shared.outline import Body
from anyshape.passes.shared.repack import Form, innermost, replace_operands


def _packed(build: Builder, x: Instruction) -> Instruction:
    source = x.inputs[0] if isinstance(x.op, Broadcast) else x
    if not isinstance(source.op, Constant):
        return x
    rank = x.shape.rank
    swap = Transpose((*range(rank - 2), rank - 1, rank - 2))
    packed = build(swap, build.constant(swap.evaluate(source.op.value)))
    return packed if source is x else build(x.op, packed)


def _filter_form(body: Module, user: Instruction, x: Instruction) -> Form | None:
    """The channels-last form of `x`, if it weighs the taps of a window, as in a depthwise convolution."""
    value = constant_value(x.inputs[0] if isinstance(x.op, Broadcast) else x)
    taps = sum(isinstance(ins.op, Window) for ins in body.instructions)
    if value is None or not isinstance(user.op, Pointwise | Cast) or not 0 < taps < value.ndim:
        return None
    channels = value.ndim - taps - 1
    return innermost(value, channels, x.dims) if value.size > value.shape[channels] > 1 else None


def pack_weights(module: Module) -> Module:
    def replace(ins: Instruction, inputs: list[Instruction], build: Builder) -> list[Instruction] | None:
        if not (isinstance(ins.op, Fused) and ins.op.kind == "dot"):
            return None
        old, body = ins.op.body, Body()
        weights = next(inner for inner in old.instructions if isinstance(inner.op, Dot)).inputs[1]
        operands = [_packed(build, x) if own is weights else x for own, x in zip(old.parameters, inputs)]
        return body.close(build, "dot", body.inline(old, [body.operand(x) for x in operands]))

    return replace_operands(transform(module, replace), lambda body, user, at, x: _filter_form(body, user, x))
