"""What the targets' passes that reorder weights have in common.

A constant operand gives way to a packed constant, and the group's body gets the views that make the old operand of
it. So the IR keeps its meaning, and a kernel can tell from the addresses that it needs no copy.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from anyshape import ops
from anyshape.compiler.builder import Builder
from anyshape.compiler.dtype import Array
from anyshape.compiler.ir import Instruction, Module
from anyshape.compiler.rewrite import transform
from anyshape.compiler.shape import Dims
from anyshape.passes.shared.outline import Body

Form: TypeAlias = tuple[list[Array], Callable[..., Instruction]]  # new constants, and what makes the old one of them


def innermost(value: Array, axis: int, dims: Dims) -> Form:
    """A constant that is broadcast to `dims`, stored with the axis along which vectors will run as its last."""
    order = (*range(axis), value.ndim - 1, *range(axis, value.ndim - 1))

    def restore(build: Builder, y: Instruction) -> Instruction:
        y = build(ops.Transpose(order), y)
        return y if y.dims == dims else build(ops.Broadcast(dims), y)

    return [np.ascontiguousarray(np.moveaxis(value, axis, -1))], restore


def replace_operands(
    module: Module, packed_form: Callable[[Module, Instruction, int, Instruction], Form | None]
) -> Module:
    """Offer `packed_form` each read of an outer value: the group's body, the reader, which operand, and the value."""

    def replace(ins: Instruction, inputs: list[Instruction], build: Builder) -> list[Instruction] | None:
        if not isinstance(ins.op, ops.Fused):
            return None
        old, outer = ins.op.body, dict(zip(ins.op.body.parameters, inputs))
        reads = [(x, at, outer[y]) for x in old.instructions for at, y in enumerate(x.inputs) if y in outer]
        if not (forms := {(x, at): form for x, at, y in reads if (form := packed_form(old, x, at, y))}):
            return None
        body = Body()
        new = {x: body.operand(operand) for x, operand in outer.items()}

        def restored(constants: list[Array], restore: Callable[..., Instruction]) -> Instruction:
            return restore(body, *(body.operand(build.constant(value)) for value in constants))

        for x in old.instructions:
            new[x] = body.copy(
                x, [restored(*forms[x, at]) if (x, at) in forms else new[y] for at, y in enumerate(x.inputs)]
            )
        return body.close(build, ins.op.kind, [new[x] for x in old.outputs])

    return transform(module, replace)
