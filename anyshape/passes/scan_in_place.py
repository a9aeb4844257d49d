"""A scan along an outer axis keeps its operand's layout, so that vectors and waves run across its rows."""

from __future__ import annotations

from anyshape.compiler.builder import Builder
from anyshape.compiler.ir import Instruction, Module
from anyshape.compiler.rewrite import transform
from anyshape.ops import Cumulative, Fused, Transpose
from anyshape.passes.shared.outline import Body


def _scanned(ins: Instruction) -> Instruction | None:
    """The operand of a scan, which may be in a group with its casts."""
    if isinstance(ins.op, Fused) and ins.op.kind == "cumulative":
        (x,) = next(x for x in ins.op.body if isinstance(x.op, Cumulative)).inputs
        return dict(zip(ins.op.body.parameters, ins.inputs)).get(x, x)
    return ins.inputs[0] if isinstance(ins.op, Cumulative) else None


def scan_in_place(module: Module) -> Module:
    def replace(ins: Instruction, inputs: list[Instruction], build: Builder) -> Instruction | None:
        match _scanned(ins):
            case Instruction(Transpose() as turn, [x]) if set(x.dims[turn.order[-1] + 1 :]) - {1}:
                body = Body()
                operands = list(map(body.operand, inputs))
                (y,) = body.inline(ins.op.body, operands) if isinstance(ins.op, Fused) else [body(ins.op, *operands)]
                return build(turn, body.close(build, "cumulative", [body(turn.inverse, y)])[0])
        return None

    return transform(module, replace)
