"""Seeing a loop as a recurrent layer: one product of a state by fixed weights, and then work on each unit alone."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from anyshape import ops
from anyshape.compiler import symbolic as sym
from anyshape.compiler.ir import Instruction, Module
from anyshape.compiler.shape import Index
from anyshape.compiler.symbolic import Dim
from anyshape.ops.scalar import FLOATS
from anyshape.targets.codegen.emitter import Emitter, Mask
from anyshape.targets.codegen.group import Group
from anyshape.targets.codegen.ir import Value
from anyshape.targets.codegen.lowering import Lowering


@dataclass(frozen=True)
class Recurrence:
    """The states and the stacked outputs are `[rows, units]`, and the product is `[rows, gates * units]`."""

    loop: ops.Loop
    operands: tuple[Instruction, ...]
    product: Instruction
    operand: int  # the state that is multiplied
    rows: Dim
    units: int
    gates: int

    @property
    def form(self) -> tuple[object, ...]:
        """Layers of one form can share a launch."""
        return self.rows, self.units, self.gates, self.loop.limit, self.product.inputs[0].dtype

    @staticmethod
    def of(ins: Instruction) -> Recurrence | None:
        if not isinstance(loop := ins.op, ops.Loop):
            return None
        body, states = loop.body, loop.body.parameters[: loop.carried]
        others = [x for x in body.instructions if not isinstance(x.op, _POINTWISE)]
        if loop.proceed != 1 or loop.symbols or body.guards or [x.op for x in others] != [ops.Dot()]:
            return None
        (product,) = others
        operand, weights = product.inputs
        while isinstance(operand.op, ops.Cast) and operand.dtype in FLOATS:
            (operand,) = operand.inputs
        if operand not in states or operand.shape.rank != 2 or any(x.dims != operand.dims for x in body.outputs):
            return None
        (rows, units), width, carried = operand.dims, product.dims[1], descendants(body, states)
        if not (isinstance(units, int) and isinstance(width, int) and 0 < units <= width and width % units == 0):
            return None
        timed = descendants(body, [x for x in body.instructions if loop.counter in sym.symbols(*x.op.expressions)])
        if weights in carried | timed or not all(_keeps_units(x, rows, units) for x in carried):
            return None
        return Recurrence(loop, ins.inputs, product, states.index(operand), rows, units, width // units)


_POINTWISE = (ops.Elementwise, ops.View, ops.Constant, ops.Sizes, ops.Iota)


def descendants(module: Module, sources: Sequence[Instruction]) -> set[Instruction]:
    found = set(sources)
    for ins in module.instructions:
        if not found.isdisjoint(ins.inputs):
            found.add(ins)
    return found


def _keeps_units(ins: Instruction, rows: Dim, units: int) -> bool:
    match ins.op:
        case ops.Slice((0, int(start)), (1, 1), (height, int(width))):
            return height == rows and start % units == 0 and width % units == 0
    return isinstance(ins.op, ops.Elementwise | ops.Dot | ops.Parameter)


class RoundLowering(Lowering):
    """Pulls values through the body of a group's loop. `sums` has the product's columns that the schedule supplies."""

    def __init__(self, emit: Emitter, group: Group, recurrence: Recurrence, sums: Mapping[Dim, Value]) -> None:
        super().__init__(emit, group)
        self._product, self._sums = recurrence.product, sums
        self._outer = dict(zip(recurrence.loop.body.parameters, recurrence.operands))

    def _pull(self, ins: Instruction, index: Index, mask: Mask) -> Value:
        if ins is self._product:
            return self._sums[index[1]]
        return self.value(self._outer[ins], index, mask) if ins in self._outer else super()._pull(ins, index, mask)
