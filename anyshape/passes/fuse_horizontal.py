"""Products of one tensor with several weights, such as Q, K and V, become one product and slices of it."""

from __future__ import annotations

from collections import defaultdict

from anyshape.compiler.builder import Builder
from anyshape.compiler.ir import Instruction, Module, merged_nodes
from anyshape.compiler.rewrite import transform
from anyshape.ops import Dot, Elementwise, Pointwise, Slice
from anyshape.passes.shared.outline import is_byte_product, rounds_to_codes
from anyshape.passes.shared.projections import Projection


def _is_activated(module: Module, part: Projection) -> bool:
    """Whether an activation or a requantisation follows: free as an epilogue, and a launch of its own after a slice."""
    user = module.sole_user(part.chain[-1])
    if user and isinstance(user.op, Pointwise) and len(user.inputs) == 1:
        return True
    while user and isinstance(user.op, Elementwise) and not rounds_to_codes(user):
        user = module.sole_user(user)
    ends = filter(None, (user, part.chain[-1]))
    return any(map(rounds_to_codes, ends)) and is_byte_product(part.chain[0])


def _merged(build: Builder, x: Instruction, parts: list[Projection]) -> Instruction:
    whole = Projection.joined(parts)
    build.nodes = merged_nodes(whole.chain)
    return whole.finished(build, build(Dot(), x, whole.weights.operand(build, x.dims[:-2])))


def fuse_horizontal(module: Module) -> Module:
    siblings: dict[object, list[Projection]] = defaultdict(list)
    for ins in module.instructions:
        if (part := Projection.of(module, ins)) and not _is_activated(module, part):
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
