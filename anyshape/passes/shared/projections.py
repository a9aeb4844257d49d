"""A product with constant weights, and the steps after it that treat each column apart."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from anyshape.compiler.builder import Builder
from anyshape.compiler.dtype import Array
from anyshape.compiler.ir import Instruction, Module, Op
from anyshape.ops import Cast, Pointwise
from anyshape.ops.folding import uniform_value
from anyshape.ops.views import concrete
from anyshape.passes.shared.outline import is_byte_product, repeated, repeated_constant
from anyshape.passes.shared.weights import Weights


@dataclass(frozen=True)
class Projection:
    """`steps(x @ weights) + bias`, where the steps and the bias are optional. `chain` holds its instructions.

    The steps are a cast, and for bytes the zero point and the scales before it. Each has an op, and its constants.
    """

    chain: list[Instruction]
    weights: Weights
    steps: dict[Op, list[Array]]
    bias: Array | None

    @staticmethod
    def of(module: Module, dot: Instruction) -> Projection | None:
        if (weights := Weights.of(dot)) is None:
            return None
        chain, steps = [dot], dict[Op, list[Array]]()
        for name in ("sub", "cast", "mul", "cast") if is_byte_product(dot) else ("cast",):
            if not (user := module.sole_user(chain[-1])) or user.inputs[0] is not chain[-1] or user.op in steps:
                break
            if name == "cast" and isinstance(user.op, Cast):
                steps[user.op] = []
                chain.append(user)
            elif user.op == Pointwise(name) and (constant := _column_constant(user.inputs[1])) is not None:
                steps[user.op] = [constant]
                chain.append(user)
        if (user := module.sole_user(chain[-1])) and user.op == Pointwise("add"):
            for x in user.inputs:
                if (bias := repeated_constant(x, 1)) is not None:
                    return Projection([*chain, user], weights, steps, bias)
        return Projection(chain, weights, steps, None)

    @staticmethod
    def joined(parts: Sequence[Projection]) -> Projection:
        """Those with the same steps and kind of weights, side by side."""
        first, bias = parts[0], None
        steps = {op: [np.concatenate(x, -1) for x in zip(*(part.steps[op] for part in parts))] for op in first.steps}
        if any(part.bias is not None for part in parts):
            ones, dtype = (1,) * (first.chain[0].shape.rank - 1), first.chain[-1].dtype.numpy
            own = [np.full((*ones, x.weights.columns), -0.0, dtype) if x.bias is None else x.bias for x in parts]
            bias = np.concatenate(own, -1)
        chain = [ins for part in parts for ins in part.chain]
        return Projection(chain, Weights.joined([part.weights for part in parts]), steps, bias)

    def finished(self, build: Builder, y: Instruction, columns: Array | slice = slice(None)) -> Instruction:
        """`y` holds those columns of the product. Apply the steps and the bias to it."""
        for op, constants in self.steps.items():
            y = build(op, y, *(repeated(build, x[..., columns], y) for x in constants))
        return y if self.bias is None else build(Pointwise("add"), y, repeated(build, self.bias[..., columns], y))


def _column_constant(x: Instruction) -> Array | None:
    """The value of each column, if all rows have the same."""
    if (number := uniform_value(x)) is not None:
        return np.full((*(1,) * (x.shape.rank - 1), *concrete(x.dims[-1:])), number, x.dtype.numpy)
    return repeated_constant(x, 1)
