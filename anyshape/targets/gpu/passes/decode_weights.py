"""Offer a product with compressed weights two ways to run.

For a few rows, a GEMV decodes the weights in its registers. For many, one kernel decodes them into the arena and the
matrix cores then take them as they do plain weights.
"""

from __future__ import annotations

from dataclasses import replace

from anyshape import ops
from anyshape.compiler import symbolic as sym
from anyshape.compiler.builder import Builder
from anyshape.compiler.ir import Instruction, Module
from anyshape.compiler.rewrite import transform
from anyshape.ops.dequantize import compressed
from anyshape.passes.shared.outline import Body, matrix_operands
from anyshape.targets.codegen.group import Group
from anyshape.targets.codegen.problems import Matmul
from anyshape.targets.gpu.kernels.gemm import gemv_compressed

_FEW_ROWS = 8  # with no more than these, the arena needs no room for a decoded matrix
_LARGEST = 1 << 26  # weights. The arena is to hold no larger matrix, so the product's own loads decode that


def _sources(op: object) -> list[Instruction]:
    """The compressed operands of a product's group."""
    if not (isinstance(op, ops.Fused) and op.kind == "dot"):
        return []
    return list(dict.fromkeys(filter(None, (compressed(y) for x in op.body.instructions for y in matrix_operands(x)))))


def _decoded_first(ins: Instruction, inputs: list[Instruction], build: Builder) -> list[Instruction] | None:
    sources = [x for x in _sources(ins.op) if sym.upper(x.shape.elements) <= _LARGEST]
    if not sources or not isinstance(ins.op, ops.Fused):
        return None
    old, body = ins.op.body, Body()
    new = {x: body.operand(operand) for x, operand in zip(old.parameters, inputs)}
    for x in old.instructions:
        if x in sources:
            own = Body()
            matrix = own.inline(replace(old, outputs=(x,)), [own.operand(operand) for operand in inputs])
            new[x] = body.operand(own.close(build, "pointwise", matrix)[0])
        else:
            new[x] = body.copy(x, [new[y] for y in x.inputs])
    return body.close(build, "dot", [new[x] for x in old.outputs])


def _in_registers(ins: Instruction, inputs: list[Instruction], build: Builder) -> Instruction | None:
    if isinstance(ins.op, ops.Fused) and _has_gemv(ins.op):
        return build(replace(ins.op, kind=gemv_compressed.KIND), *inputs)
    return None


def _problem(op: object) -> Matmul:
    assert isinstance(op, ops.Fused)
    return Matmul.of(Group.of(op))


def _has_gemv(op: object) -> bool:
    return bool(_sources(op)) and gemv_compressed.takes(_problem(op))


def _alone(ins: Instruction) -> Module:
    build = Builder()
    parameters = [build.parameter(f"x{at}", x.shape) for at, x in enumerate(ins.inputs)]
    return build.finish(build.results(build.copy(ins, parameters)))


def decode_weights(module: Module) -> Module:
    def offer(ins: Instruction, inputs: list[Instruction], build: Builder) -> Instruction | list[Instruction] | None:
        if _has_gemv(ins.op):
            plain, others = _alone(ins), []
        elif isinstance(ins.op, ops.Region) and any(_has_gemv(x.op) for x in ins.op.sequences[0].instructions):
            plain, *others = ins.op.sequences
        else:
            return _decoded_first(ins, inputs, build)
        sequences = [transform(plain, _in_registers), *others]
        if any(_sources(x.op) and sym.upper(_problem(x.op).a.rows) > _FEW_ROWS for x in plain.instructions):
            sequences.insert(0, transform(plain, _decoded_first))
        return build(ops.Region(tuple(sequences)), *inputs) if sequences[1:] else build.inline(sequences[0], inputs)

    return transform(module, offer) if any(_sources(x.op) for x in module.walk()) else module
