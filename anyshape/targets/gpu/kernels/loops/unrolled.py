"""What the pointwise families share whose threads each take many elements, in straight-line code."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import partial, reduce

from anyshape import ops
from anyshape.compiler import symbolic as sym
from anyshape.compiler.ir import Instruction
from anyshape.compiler.shape import Index
from anyshape.compiler.symbolic import Dim, Symbol
from anyshape.targets.codegen import ir
from anyshape.targets.codegen.emitter import Emitter, Mask
from anyshape.targets.codegen.group import Group
from anyshape.targets.codegen.lowering import Lowering
from anyshape.targets.gpu.codegen.hoisting import flow


class Unbranched(Lowering):
    """Keeps its faults until `report_all`, since no load would pass the branch of an earlier report.

    Its kernel is valid only where `has_tables`, and so a gather needs no mask.
    """

    def __init__(self, emit: Emitter, group: Group) -> None:
        super().__init__(emit, group)
        self._faults: dict[int, dict[ir.Value, None]] = defaultdict(dict)

    def indexed(
        self, axis: int, data: Instruction, indices: Sequence[Instruction], index: Index, mask: Mask
    ) -> tuple[Index, Mask]:
        return super().indexed(axis, data, indices, index, mask)[0], None

    def report(self, kind: int, bad: ir.Value, mask: Mask) -> None:
        self._faults[kind][self.emit.combine("max", self.emit.both(bad, mask) or bad)] = None

    def report_all(self) -> None:
        for kind, faults in self._faults.items():
            super().report(kind, reduce(partial(self.emit, "or"), faults), None)
        self._faults.clear()


def has_tables(group: Group) -> Dim:
    """Nonnegative where no gather reads an empty tensor."""
    return sym.minimum(0, *(x.inputs[0].shape.elements - 1 for x in group.body if isinstance(x.op, ops.Gather)))


def indexed_axes(group: Group, values: Sequence[Instruction]) -> set[int]:
    """The axes of some values of equal dims along which the indices of their gathers change."""
    emit, index = Emitter(), tuple(Symbol(f"i{axis}'", extent=dim) for axis, dim in enumerate(values[0].dims))
    lower = Unbranched(emit, group)
    for x in values:
        lower.value(x, index)
    axes: dict[object, set[int]] = {i: {axis} for axis, i in enumerate(index)}
    for made, needed in map(flow, emit.body):
        axes[made] = {axis for x in needed or () for axis in axes.get(x, ())}
    return {axis for x in emit.body if isinstance(x, ir.Define) for axis in axes[x.symbol]}
