"""Deferred groups: those that the launch after them may compute for itself, at sizes where a launch costs the most.

A target marks the candidates. Here is what the memory plan and the build must agree on.
"""

from __future__ import annotations

from itertools import pairwise

from anyshape.compiler.builder import Builder
from anyshape.compiler.ir import Instruction, Module
from anyshape.ops import Fused, Reshape, View
from anyshape.ops.views import view_chain


def sole_readers(module: Module) -> dict[Instruction, Instruction]:
    """Each group whose one result goes only to the very next launch, through reshapes at most, with that launch."""

    def reader(ins: Instruction) -> Instruction | None:
        user = module.sole_user(ins)
        return reader(user) if user and isinstance(user.op, Reshape) else user

    steps = [ins for ins in module.instructions if (ins.inputs or ins.op.modules) and not isinstance(ins.op, View)]
    return {
        ins: after
        for ins, after in pairwise(steps)
        if isinstance(ins.op, Fused) and isinstance(after.op, Fused) and len(ins.shapes) == 1 and reader(ins) is after
    }


def deferred_readers(module: Module) -> dict[Instruction, Instruction]:
    marked = {ins for ins in module.instructions if isinstance(ins.op, Fused) and ins.op.deferred}
    pairs = sole_readers(module).items() if marked else ()
    return {ins: reader for ins, reader in pairs if ins in marked and reader not in marked}


def joint_body(ins: Instruction, reader: Instruction) -> Module:
    """Both groups as one. It takes the operands of the first and then those of its reader, of which it skips some."""
    assert isinstance(ins.op, Fused) and isinstance(reader.op, Fused)
    body = Builder()
    parameters = [body.parameter(f"x{at}", x.shape) for at, x in enumerate((*ins.inputs, *reader.inputs))]
    (result,) = body.inline(ins.op.body, parameters[: len(ins.inputs)])
    operands = [
        body(Reshape(x.dims), result) if view_chain(x)[0] is ins else parameter
        for x, parameter in zip(reader.inputs, parameters[len(ins.inputs) :])
    ]
    return body.finish(body.inline(reader.op.body, operands))
