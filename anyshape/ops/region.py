"""A part of a program that may run as any of several sequences of groups."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from anyshape.compiler import symbolic as sym
from anyshape.compiler.builder import Builder
from anyshape.compiler.dtype import Array
from anyshape.compiler.ir import Instruction, Module, Result
from anyshape.compiler.rewrite import transform
from anyshape.compiler.shape import Shape
from anyshape.compiler.symbolic import Symbol
from anyshape.ops.fused import Fused
from anyshape.ops.interpreter import Inspector, Nested, evaluate_module
from anyshape.ops.joining import Allocate, Fill, Joined
from anyshape.ops.sizes import Bind
from anyshape.ops.update import Update
from anyshape.ops.views import View

Buffer: TypeAlias = tuple[Instruction, int]  # an instruction, and which of its results


def producer(x: Instruction) -> Buffer:
    return (x.inputs[0], x.op.position) if isinstance(x.op, Result) else (x, 0)


def updated_operand(ins: Instruction, at: int) -> Instruction | None:
    """The operand in whose buffer a result of a group lies, if that result updates or fills it."""
    if isinstance(ins.op, Fused) and isinstance((x := ins.op.body.outputs[at]).op, Update | Fill):
        return ins.inputs[ins.op.body.parameters.index(x.inputs[0])]
    return None


def buffers(module: Module) -> dict[Instruction, Buffer]:
    """The buffer in which each value lies."""
    found: dict[Instruction, Buffer] = {}
    for ins in module:
        if isinstance(ins.op, View | Bind | Joined):
            found[ins] = found[ins.inputs[0]]
        else:
            own = producer(ins)
            found[ins] = found[operand] if (operand := updated_operand(*own)) else own
    return found


def groups_of(module: Module) -> list[tuple[Instruction, Fused]]:
    return [(ins, ins.op) for ins in module.instructions if isinstance(ins.op, Fused)]


@dataclass(frozen=True)
class Region(Nested):
    """Modules of fused groups that all compute the same results. A run takes the cheapest that is valid at its sizes.

    The first is the plain one, which is always valid. After the results come the sequences' intermediate tensors,
    which nothing may read: they are results only so that `slots` gives them a place, as it does for a `Fused`.
    """

    sequences: tuple[Module, ...]
    slots: tuple[int | None, ...] = ()

    @property
    def places(self) -> list[dict[Buffer, int]]:
        """For each sequence, which result of the region each of its groups' buffers is."""
        found, count = [], len(self.sequences[0].outputs)
        for sequence in self.sequences:
            home = buffers(sequence)
            places = {home[x]: at for at, x in enumerate(sequence.outputs)}
            for buffer in ((ins, at) for ins, _ in groups_of(sequence) for at in range(len(ins.shapes))):
                if buffer not in places:
                    places[buffer], count = count, count + 1
            found.append(places)
        return found

    def shape(self, *operands: Shape) -> tuple[Shape, ...]:
        self.require(bool(self.sequences), "it has no sequence")
        for sequence in self.sequences:
            self.require(tuple(x.shape for x in sequence.parameters) == operands, "a sequence takes other operands")
            same = [x.shape for x in sequence.outputs] == [x.shape for x in self.sequences[0].outputs]
            self.require(same, "its sequences give different results")
        shapes = {place: ins.shapes[at] for own in self.places for (ins, at), place in own.items()}
        return tuple(shapes[place] for place in range(len(shapes)))

    def run(self, operands: list[Array], sizes: dict[Symbol, int], inspect: Inspector | None = None) -> list[Array]:
        """Takes the last sequence, since the plain one is what the program was before the region was made."""
        results = evaluate_module(self.sequences[-1], operands, sizes, inspect=inspect)
        unread = self.shape(*(x.shape for x in self.sequences[0].parameters))[len(results) :]
        return results + [np.zeros([sym.evaluate(dim, sizes) for dim in x.dims], x.dtype.numpy) for x in unread]


Tenant: TypeAlias = Fused | Region | Allocate  # the ops whose `slots` place their results in the arena


def without_regions(module: Module) -> Module:
    """Each region replaced by its plain sequence, whose groups keep their slots. Submodules stay as they are."""

    def inline(ins: Instruction, inputs: list[Instruction], build: Builder) -> list[Instruction] | None:
        if not isinstance(region := ins.op, Region):
            return None
        plain, places = region.sequences[0], region.places[0]
        new = dict(zip(plain.parameters, inputs))
        for inner in plain.instructions:
            op = inner.op
            if isinstance(op, Fused) and region.slots:
                op = replace(op, slots=tuple(region.slots[places[inner, at]] for at in range(len(inner.shapes))))
            new[inner] = build.copy(inner, [new[x] for x in inner.inputs], op)
        return [new[x] for x in plain.outputs]

    return transform(module, inline) if any(isinstance(ins.op, Region) for ins in module.instructions) else module
