"""A scan along an outer axis keeps its operand's layout, so that vectors run across the rows that it scans."""

from __future__ import annotations

from anyshape.compiler.builder import Builder
from anyshape.compiler.ir import Instruction, Module
from anyshape.compiler.rewrite import transform
from anyshape.ops import Cumulative, Transpose
from anyshape.passes.shared.outline import Body
from anyshape.targets.cpu.codegen.walks import innermost


def scan_in_place(module: Module) -> Module:
    def replace(ins: Instruction, inputs: list[Instruction], build: Builder) -> Instruction | None:
        match ins.op, inputs:
            case Cumulative(), [Instruction(Transpose() as turn, [x])] if turn.order[-1] < innermost(x.dims):
                body = Body()
                scanned = body(turn.inverse, body(ins.op, body.operand(inputs[0])))
                return build(turn, body.close(build, ins.op.mnemonic, [scanned])[0])
        return None

    return transform(module, replace)
