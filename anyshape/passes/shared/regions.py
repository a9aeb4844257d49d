"""Making regions of adjacent groups, for the passes that offer a run another way to launch them."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from itertools import pairwise

from anyshape.compiler.builder import Builder
from anyshape.compiler.ir import Constant, Instruction, Module, merged_nodes
from anyshape.compiler.rewrite import transform
from anyshape.ops import Fused, Region, Reshape, View
from anyshape.ops.region import updated_operand
from anyshape.ops.views import view_chain


def has_own_results(ins: Instruction) -> bool:
    """Whether it is a group that writes into no operand, as those of a region must be."""
    return isinstance(ins.op, Fused) and not any(updated_operand(ins, at) for at in range(len(ins.shapes)))


def steps_of(module: Module) -> list[Instruction]:
    """The instructions that do some work."""
    return [ins for ins in module.instructions if (ins.inputs or ins.op.modules) and not isinstance(ins.op, View)]


def either(build: Builder, ways: Sequence[Sequence[Instruction]], outside: Container[Instruction]) -> list[Instruction]:
    """The results of a region with a sequence for each way to compute them, from constants and values `outside`."""
    operands: dict[Instruction, None] = {}

    def visit(x: Instruction, found: dict[Instruction, None]) -> None:
        if (base := view_chain(x)[0]) in outside or isinstance(base.op, Constant):
            operands[x] = None
        elif x not in found:
            for operand in x.inputs:
                visit(operand, found)
            found[x] = None

    members, sequences = [dict[Instruction, None]() for _ in ways], []
    for outputs, found in zip(ways, members):
        for x in outputs:
            visit(x, found)
    for outputs, found in zip(ways, members):
        inner = Builder()
        new = {x: inner.parameter(f"x{at}", x.shape) for at, x in enumerate(operands)}
        for ins in found:
            new[ins] = inner.copy(ins, [new[x] for x in ins.inputs])
        sequences.append(inner.finish(new[x] for x in outputs))
    return build.results(build(Region(tuple(sequences)), *operands))[: len(ways[0])]


def sole_readers(module: Module) -> dict[Instruction, Instruction]:
    """Each group whose one result goes only to the very next group, through reshapes at most, with that group."""

    def reader(ins: Instruction) -> Instruction | None:
        user = module.sole_user(ins)
        return reader(user) if user and isinstance(user.op, Reshape) else user

    return {
        ins: after
        for ins, after in pairwise(steps_of(module))
        if has_own_results(ins) and has_own_results(after) and len(ins.shapes) == 1 and reader(ins) is after
    }


def _pair(first: Instruction, second: Instruction, operands: list[Instruction], joined: bool) -> Module:
    """Two groups on the `operands` of both: one after the other, or `joined` into one."""
    assert isinstance(first.op, Fused) and isinstance(second.op, Fused)
    build = Builder()
    new = {x: build.parameter(f"x{at}", x.shape) for at, x in enumerate(operands)}

    def apply(ins: Instruction, body: Module, inputs: list[Instruction]) -> list[Instruction]:
        return build.inline(body, inputs) if joined else build.results(build.copy(ins, inputs))

    (result,) = apply(first, first.op.body, [new[x] for x in first.inputs])
    inputs = [new.get(x) or (result if x is first else build(Reshape(x.dims), result)) for x in second.inputs]
    module = build.finish(apply(second, second.op.body, inputs))
    if not joined:
        return module
    outer = Builder()
    outer.nodes, group = merged_nodes([first, second]), Fused(f"{first.op.kind}+{second.op.kind}", module)
    parameters = [outer.parameter(f"x{at}", x.shape) for at, x in enumerate(operands)]
    return outer.finish(outer.results(outer(group, *parameters)))


def join_pairs(module: Module, pairs: Mapping[Instruction, Instruction]) -> Module:
    """Make a region of each of some `sole_readers`, in which they may also run as one group."""
    firsts = {second: first for first, second in pairs.items()}
    renamed: dict[Instruction, Instruction] = {}

    def join(ins: Instruction, inputs: list[Instruction], build: Builder) -> Instruction | None:
        if ins in pairs or ins in firsts:
            renamed.update(zip(ins.inputs, inputs))
        if not (first := firsts.get(ins)):
            return None
        operands = list(dict.fromkeys(x for x in (*first.inputs, *ins.inputs) if view_chain(x)[0] is not first))
        build.nodes = merged_nodes([first, ins])
        sequences = tuple(_pair(first, ins, operands, joined) for joined in (False, True))
        return build(Region(sequences), *(renamed[x] for x in operands))

    return transform(module, join) if pairs else module
