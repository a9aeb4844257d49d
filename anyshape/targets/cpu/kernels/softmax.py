"""The short cuts that a whole softmax allows, and that its parts alone would not."""

from __future__ import annotations

from collections.abc import Sequence

from anyshape import ops
from anyshape.compiler.dtype import DType
from anyshape.compiler.ir import Instruction, Module
from anyshape.targets.codegen.emitter import Mask
from anyshape.targets.codegen.ir import Value
from anyshape.targets.codegen.llvm_math import exp_of_nonpositive
from anyshape.targets.codegen.lowering import Lowering


def _spread_reduction(x: Instruction, combiner: str, of: Instruction) -> Instruction | None:
    match x:
        case Instruction(ops.Broadcast(), [Instruction(ops.Reduce(name), [source]) as reduction]):
            return reduction if name == combiner and source is of else None
    return None


def softmax_parts(body: Module) -> set[Instruction]:
    """The maximum, the exponential and the division of each fp32 softmax whose inner values nothing else reads."""
    parts = set()
    for ins in body.instructions:
        match ins:
            case Instruction(
                ops.Pointwise("div"),
                [Instruction(ops.Pointwise("exp"), [Instruction(ops.Pointwise("sub"), [x, shift]) as low]) as e, total],
            ) if ins.dtype == DType.f32:
                row_max, weight = _spread_reduction(shift, "max", x), _spread_reduction(total, "add", e)
                if row_max and weight and [body.uses(y) for y in (row_max, shift, low, e)] == [1, 1, 1, 2]:
                    parts |= {row_max, e, ins}
    return parts


class SoftmaxLowering(Lowering):
    """The exponent is never positive, and the sum is at least 1. A NaN may skip the maximum, as it reaches the sum."""

    def __init__(self, plain: Lowering, parts: set[Instruction]) -> None:
        super().__init__(plain.emit, plain.group)
        self._parts = parts

    def compute(self, ins: Instruction, operands: Sequence[Value], mask: Mask = None) -> Value:
        if ins not in self._parts:
            return super().compute(ins, operands, mask)
        if len(operands) == 1:
            return exp_of_nonpositive(self.emit, operands[0])
        return self.emit("mul", operands[0], self.emit("div", 1, operands[1]))
