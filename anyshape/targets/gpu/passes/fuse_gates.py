"""Put the gate of a gated layer, such as SwiGLU or GEGLU, in its product's epilogue.

The two products become one whose weights' columns alternate. A thread's accumulators are adjacent columns, so it then
holds each gate beside its value, and neither is ever stored.
"""

from __future__ import annotations

from collections import defaultdict
from itertools import combinations, pairwise

import numpy as np

from anyshape.compiler.builder import Builder
from anyshape.compiler.ir import Instruction, Module, merged_nodes
from anyshape.compiler.rewrite import transform
from anyshape.ops import Broadcast, Dot, Elementwise, Slice
from anyshape.ops.folding import uniform_value
from anyshape.passes.shared.epilogues import epilogue
from anyshape.passes.shared.outline import Cluster, outline, repeated, repeated_constant
from anyshape.passes.shared.weights import Weights

Pair = tuple[Instruction, Instruction]


def _weights(ins: Instruction) -> Weights | None:
    return Weights.of(ins) if ins.dtype.is_float else None


def _meet(module: Module, pair: Pair, position: dict[Instruction, int], taken: set[Instruction]) -> list[Instruction]:
    """The epilogue in which two values become one, or nothing if there is none."""
    members = epilogue(module, pair, position, taken)
    inside = all(x in members and x not in module.returned and set(module.users[x]) <= set(members) for x in pair)
    return members if inside else []


def _chain_to_halves(module: Module, dot: Instruction) -> tuple[list[Instruction], Pair] | None:
    """The instructions from a product on that treat each column apart, such as a bias, if two halves then follow."""
    chain = [dot]
    while (user := module.sole_user(chain[-1])) and isinstance(user.op, Elementwise):
        if not all(
            x is chain[-1] or uniform_value(x) is not None or repeated_constant(x, 1) is not None for x in user.inputs
        ):
            return None
        chain.append(user)
    half, axis = dot.dims[-1] // 2, dot.shape.rank - 1
    users = {user.op: user for user in module.users[chain[-1]]}
    low, high = (users.get(Slice.along(dot.dims, axis, start, half)) for start in (0, half))
    return (chain, (low, high)) if low and high and module.uses(chain[-1]) == 2 else None


def _split_halves(module: Module) -> Module:
    """A product that is cut in two halves, which then meet, becomes two products."""
    position = {ins: number for number, ins in enumerate(module.instructions)}
    found = (_chain_to_halves(module, ins) for ins in module.instructions if _weights(ins) is not None)
    chains = {x: chain for chain, pair in filter(None, found) if _meet(module, pair, position, set()) for x in pair}
    rows: dict[Instruction, Instruction] = {}

    def split(ins: Instruction, inputs: list[Instruction], build: Builder) -> Instruction | None:
        if isinstance(ins.op, Dot):
            rows[ins] = inputs[0]
        if not (chain := chains.get(ins)) or not isinstance(cut := ins.op, Slice):
            return None

        def half(x: Instruction) -> Instruction:
            if (number := uniform_value(x)) is not None:
                return build(
                    Broadcast((*x.dims[:-1], ins.dims[-1])),
                    build.constant(np.full((1,) * x.shape.rank, number), x.dtype),
                )
            value = repeated_constant(x, 1)
            assert value is not None
            return repeated(build, np.split(value, 2, -1)[cut.starts[-1] != 0], x)

        build.nodes = merged_nodes([*chain, ins])
        weights = _weights(chain[0])
        assert weights
        y = build(Dot(), rows[chain[0]], weights.half(cut.starts[-1] != 0).operand(build, ins.dims[:-2]))
        for before, step in pairwise(chain):
            y = build(step.op, *(y if x is before else half(x) for x in step.inputs))
        return y

    return transform(module, split) if chains else module


def _gated_pairs(module: Module) -> list[Pair]:
    position = {ins: number for number, ins in enumerate(module.instructions)}
    siblings: dict[object, list[Instruction]] = defaultdict(list)
    for ins in module.instructions:
        if weights := _weights(ins):
            siblings[ins.inputs[0], ins.dims, weights.kind].append(ins)
    pairs, taken = [], set[Instruction]()
    for pair in (pair for own in siblings.values() for pair in combinations(own, 2)):
        if taken.isdisjoint(pair) and (members := _meet(module, pair, position, taken)):
            pairs.append(pair)
            taken.update(members)
    return pairs


def fuse_gates(module: Module) -> Module:
    module = _split_halves(module)
    pairs = {x: pair for pair in _gated_pairs(module) for x in pair}
    products: dict[Pair, Instruction] = {}

    def interleave(ins: Instruction, inputs: list[Instruction], build: Builder) -> Instruction | None:
        if not (pair := pairs.get(ins)):
            return None
        if pair not in products:
            gate, value = filter(None, map(_weights, pair))
            build.nodes = merged_nodes(pair)
            products[pair] = build(Dot(), inputs[0], gate.interleaved(value).operand(build, ins.dims[:-2]))
        return build(
            Slice.along(products[pair].dims, ins.shape.rank - 1, pair.index(ins), ins.dims[-1], 2), products[pair]
        )

    if not pairs:
        return module
    module = transform(module, interleave)
    position = {ins: number for number, ins in enumerate(module.instructions)}
    clusters, taken = [], set[Instruction]()
    for product in dict.fromkeys(products.values()):
        even, odd = module.users[product]
        members = [x for x in _meet(module, (even, odd), position, taken) if x not in (even, odd)]
        clusters += [Cluster([product, *members], "dot")] if members else []
        taken.update(members)
    return outline(module, clusters)
