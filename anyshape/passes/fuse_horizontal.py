"""Products of one tensor with several weights, such as Q, K and V, become one product and slices of it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from anyshape.compiler.builder import Builder
from anyshape.compiler.dtype import Array
from anyshape.compiler.ir import Instruction, Module, Op, merged_nodes
from anyshape.compiler.rewrite import transform
from anyshape.ops import Broadcast, Cast, Dot, Elementwise, Pointwise, Slice
from anyshape.ops.folding import uniform_value
from anyshape.ops.views import concrete
from anyshape.passes.shared.outline import is_byte_product, repeated_constant, rounds_to_codes
from anyshape.passes.shared.weights import Weights


@dataclass(frozen=True)
class _Projection:
    """`steps(x @ weights) + bias`, where the steps and the bias are optional. `chain` holds its instructions.

    The steps are a cast, and for bytes the zero point and the scales before it. Each has an op, and its constants.
    """

    chain: list[Instruction]
    weights: Weights
    steps: dict[Op, list[Array]]
    bias: Array | None


def _column_constant(x: Instruction) -> Array | None:
    """The value of each column, if all rows have the same."""
    if (number := uniform_value(x)) is not None:
        return np.full((*(1,) * (x.shape.rank - 1), *concrete(x.dims[-1:])), number, x.dtype.numpy)
    return repeated_constant(x, 1)


def _projection(module: Module, dot: Instruction) -> _Projection | None:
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
                return _Projection([*chain, user], weights, steps, bias)
    return _Projection(chain, weights, steps, None)


def _is_activated(module: Module, part: _Projection) -> bool:
    """Whether an activation or a requantisation follows: free as an epilogue, and a launch of its own after a slice."""
    user = module.sole_user(part.chain[-1])
    if user and isinstance(user.op, Pointwise) and len(user.inputs) == 1:
        return True
    while user and isinstance(user.op, Elementwise) and not rounds_to_codes(user):
        user = module.sole_user(user)
    ends = filter(None, (user, part.chain[-1]))
    return any(map(rounds_to_codes, ends)) and is_byte_product(part.chain[0])


def _joined(build: Builder, constants: Sequence[Array], like: Instruction) -> Instruction:
    x = build.constant(np.concatenate(constants, -1))
    return x if x.dims == like.dims else build(Broadcast(like.dims), x)


def _merged(build: Builder, x: Instruction, parts: list[_Projection]) -> Instruction:
    build.nodes = merged_nodes(ins for part in parts for ins in part.chain)
    weights = Weights.joined([part.weights for part in parts])
    y, dtype = build(Dot(), x, weights.operand(build, x.dims[:-2])), parts[0].chain[-1].dtype
    for op in parts[0].steps:
        y = build(op, y, *(_joined(build, constants, y) for constants in zip(*(part.steps[op] for part in parts))))
    if all(part.bias is None for part in parts):
        return y
    nothing = [np.full((*(1,) * (x.shape.rank - 1), part.weights.columns), -0.0, dtype.numpy) for part in parts]
    biases = [zeros if part.bias is None else part.bias for part, zeros in zip(parts, nothing)]
    return build(Pointwise("add"), y, _joined(build, biases, y))


def fuse_horizontal(module: Module) -> Module:
    siblings: dict[object, list[_Projection]] = defaultdict(list)
    for ins in module.instructions:
        if (part := _projection(module, ins)) and not _is_activated(module, part):
            siblings[ins.inputs[0], part.weights.kind, *part.steps].append(part)
    places = {
        part.chain[0]: (parts, number)
        for parts in siblings.values()
        if len(parts) > 1
        for number, part in enumerate(parts)
    }
    products: dict[Instruction, Instruction] = {}
    slices: dict[Instruction, Instruction] = {}

    def replace(ins: Instruction, inputs: list[Instruction], build: Builder) -> Instruction | None:
        if ins in places:
            parts, number = places[ins]
            if number == 0:
                products[ins] = _merged(build, inputs[0], parts)
            whole, start = products[parts[0].chain[0]], sum(part.weights.columns for part in parts[:number])
            cut = Slice.along(whole.dims, whole.shape.rank - 1, start, ins.dims[-1])
            slices[parts[number].chain[-1]] = build(cut, whole)
        return slices.get(ins)

    return transform(module, replace) if places else module
