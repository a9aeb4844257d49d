"""Put the bodies of fused groups back in line, so that a compiled program can go through a pipeline again."""

from __future__ import annotations

from anyshape.compiler.builder import Builder
from anyshape.compiler.ir import Instruction, Module
from anyshape.compiler.rewrite import transform
from anyshape.ops import Fused


def unfuse(module: Module) -> Module:
    def replace(ins: Instruction, inputs: list[Instruction], build: Builder) -> Instruction | list[Instruction] | None:
        if isinstance(ins.op, Fused):
            return build.inline(unfuse(ins.op.body), inputs)
        return build(ins.op.mapped(Module, unfuse), *inputs) if ins.op.modules else None

    return transform(module, replace)
