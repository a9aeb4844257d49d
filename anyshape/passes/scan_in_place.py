"""A scan along an outer axis keeps its operand's layout, so that vectors and waves run across its rows."""

from __future__ import annotations

from anyshape.compiler.builder import Builder
from anyshape.compiler.ir import Instruction, Module
from anyshape.compiler.rewrite import transform
from anyshape.ops import Cumulative, Transpose
from anyshape.passes.shared.outline import Body


def scan_in_place(module: Module) -> Module:
    def replace(ins: Instruction, inputs: list[Instruction], build: Builder) -> Instruction | None:
        match ins.op, inputs:
            case Cumulative(), [Instruction(Transpose() as turn, [x])] if set(x.dims[turn.order[-1] + 1 :]) - {1}:
                body = Body()
                scanned = body(turn.inverse, body(ins.op, body.operand(inputs[0])))
                return build(turn, body.close(build, ins.op.mnemonic, [scanned])[0])
        return None

    return transform(module, replace)
