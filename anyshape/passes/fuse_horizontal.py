"""Products of one tensor with several weights, such as Q, K and V, become one product and slices of it."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from anyshape.compiler.builder import Builder
from anyshape.compiler.dtype import Array
from anyshape.compiler.ir import Instruction, Module, merged_nodes
from anyshape.compiler.rewrite import transform
from anyshape.ops import Broadcast, Cast, Dot, Elementwise, Pointwise, Slice
from anyshape.passes.shared.outline import repeated_constant
from anyshape.passes.shared.weights import Weights


@dataclass(frozen=True)
class _Projection:
    """`cast(x @ weights) + bias`, where the cast and the bias are optional. `chain` holds its instructions."""

    chain: list[Instruction]
    weights: Weights
    bias: Array | None


def _projection(module: Module, dot: Instruction) -> _Projection | None:
    if (weights := Weights.of(dot)) is None:
        return None
    chain = [dot]
    if (user := module.sole_user(dot)) and isinstance(user.op, Cast):
        chain.append(user)
    if (user := module.sole_user(chain[-1])) and user.op == Pointwise("add"):
        for x in user.inputs:
            if (bias := repeated_constant(x, 1)) is not None:
                return _Projection([*chain, user], weights, bias)
    return _Projection(chain, weights, None)


def _is_activated(module: Module, part: _Projection) -> bool:
    """Whether an activation or a requantisation follows: free as an epilogue, and a launch of its own after a slice."""
    user = module.sole_user(part.chain[-1])
    if user and isinstance(user.op, Pointwise) and len(user.inputs) == 1:
        return True
    while user and isinstance(user.op, Elementwise) and user.op != Pointwise("round"):
        user = module.sole_user(user)
    return user is not None and user.op == Pointwise("round") and part.chain[0].dtype.is_integer


def _merged(build: Builder, x: Instruction, parts: list[_Projection]) -> Instruction:
    build.nodes = merged_nodes(ins for part in parts for ins in part.chain)
    weights = Weights.joined([part.weights for part in parts])
    y, dtype = build(Dot(), x, weights.operand(build, x.dims[:-2])), parts[0].chain[-1].dtype
    y = y if y.dtype == dtype else build(Cast(dtype), y)
    if all(part.bias is None for part in parts):
        return y
    nothing = [np.full((*(1,) * (x.shape.rank - 1), part.weights.columns), -0.0, dtype.numpy) for part in parts]
    biases = [zeros if part.bias is None else part.bias for part, zeros in zip(parts, nothing)]
    bias = build.constant(np.concatenate(biases, -1))
    return build(Pointwise("add"), y, bias if bias.dims == y.dims else build(Broadcast(y.dims), bias))


def fuse_horizontal(module: Module) -> Module:
    siblings: dict[object, list[_Projection]] = defaultdict(list)
    for ins in module.instructions:
        if (part := _projection(module, ins)) and not _is_activated(module, part):
            siblings[ins.inputs[0], part.weights.kind, part.chain[-1].dtype].append(part)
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
