"""Put the bodies of fused groups back in line, so that a compiled program can go through a pipeline again."""

from __future__ import annotations

from anyshape.compiler.builder import Builder
from anyshape.compiler.ir import Instruction, Module
from anyshape.compiler.rewrite import transform
from anyshape.ops import Fused
from anyshape.ops.region import without_regions


def unfuse(module: Module) -> Module:
    def replace(ins: Instruction, inputs: list[Instruction], build: Builder) -> Instruction | list[Instruction] | None:
        if isinstance(ins.op, Fused):
            body = unfuse(ins.op.body)
            new = dict(zip(body.parameters, inputs))
            for inner in body.instructions:  # built anew, so that each is credited to the group's ONNX nodes
                new[inner] = build(inner.op, *(new[x] for x in inner.inputs))
            return [new[x] for x in body.outputs]
        return build(ins.op.mapped(Module, unfuse), *inputs) if ins.op.modules else None

    return transform(without_regions(module), replace)
