"""What the pointwise families need to know of a group's gathers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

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


class Unmasked(Lowering):
    """For a kernel that is valid only where it `has_tables`, and whose gathers therefore need no mask."""

    def indexed(
        self, axis: int, data: Instruction, indices: Sequence[Instruction], index: Index, mask: Mask
    ) -> tuple[Index, Mask]:
        return super().indexed(axis, data, indices, index, mask)[0], None


def has_tables(group: Group) -> Dim:
    """Nonnegative where no gather reads an empty tensor."""
    return sym.minimum(0, *(x.inputs[0].shape.elements - 1 for x in group.body if isinstance(x.op, ops.Gather)))


def indexed_axes(group: Group, values: Sequence[Instruction]) -> set[int]:
    """The axes of some values of equal dims along which the indices of their gathers change."""
    emit, index = Emitter(), tuple(Symbol(f"i{axis}'", extent=dim) for axis, dim in enumerate(values[0].dims))
    lower = Unmasked(emit, group)
    for x in values:
        lower.value(x, index)
    axes: dict[object, set[int]] = {i: {axis} for axis, i in enumerate(index)}
    for statement in emit.body:
        made, needed = flow(replace(statement, mask=None) if isinstance(statement, ir.Load) else statement)
        axes[made] = {axis for x in needed or () for axis in axes.get(x, ())}
    return {axis for x in emit.body if isinstance(x, ir.Define) for axis in axes[x.symbol]}
