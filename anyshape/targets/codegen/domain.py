"""The iteration space of a pointwise or reduce group, which each target's loop schedule walks."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from anyshape import ops
from anyshape.compiler import symbolic as sym
from anyshape.compiler.ir import Instruction
from anyshape.compiler.shape import Dims, Index, reindex
from anyshape.compiler.symbolic import Dim, Symbol
from anyshape.ops.update import written
from anyshape.targets.codegen.emitter import Mask
from anyshape.targets.codegen.group import Group
from anyshape.targets.codegen.ir import Value
from anyshape.targets.codegen.lowering import Lowering


@dataclass(frozen=True)
class Domain:
    """A group's `dims`, of which all its reductions run over the same `axes`. A row is one index of the other axes.

    For each row, a schedule takes the `stages` in turn: it combines each reduction's `operand` over the row and
    puts the result in `Lowering.given`. It then calls `store_row` once and `store_element` at each element.
    A pointwise group is the case of no axes and no stages.
    """

    group: Group

    @cached_property
    def stages(self) -> list[list[Instruction]]:
        """The reductions, gathered so that each depends only on those of earlier stages."""
        depth: dict[Instruction, int] = {}
        stages: list[list[Instruction]] = []
        for ins in self.group.body:
            depth[ins] = max((depth[x] for x in ins.inputs), default=0)
            if isinstance(ins.op, ops.Reduce):
                stages += [[]] * (depth[ins] == len(stages))
                stages[depth[ins]].append(ins)
                depth[ins] += 1
        return stages

    @cached_property
    def dims(self) -> Dims:
        return (self.stages[0][0].inputs[0] if self.stages else self.outputs[0][0]).dims

    @cached_property
    def axes(self) -> tuple[int, ...]:
        op = self.stages[0][0].op if self.stages else None
        return op.axes if isinstance(op, ops.Reduce) else ()

    @property
    def kept(self) -> tuple[int, ...]:
        return tuple(axis for axis in range(len(self.dims)) if axis not in self.axes)

    @property
    def row_dims(self) -> Dims:
        return tuple(self.dims[axis] for axis in self.kept)

    @property
    def column_dims(self) -> Dims:
        return tuple(self.dims[axis] for axis in self.axes)

    @property
    def reduces_innermost(self) -> bool:
        """Whether vectors should run along a row, because that is how the reduced operand lies, or across rows."""
        if not self.axes or sym.product(self.row_dims) == 1:
            return bool(self.axes)
        index = tuple(Symbol(f"i{axis}'", extent=dim) for axis, dim in enumerate(self.dims))
        offsets = _offsets(self.stages[0][0].inputs[0], index, tables=True)
        along, across = (
            sum((sym.linear_in(offset, index[axis]) or (0, 0))[0] == 1 for offset in offsets)
            for axis in (self.axes[-1], self.kept[-1])
        )
        return along > across if along != across else self.axes[-1] > self.kept[-1]

    @property
    def operand_strides(self) -> list[Dims]:
        """For each input that the first reduction reads, its stride along each axis, or 0 where it has none."""
        index = tuple(Symbol(f"i{axis}'", extent=dim) for axis, dim in enumerate(self.dims))
        offsets = sorted(_offsets(self.stages[0][0].inputs[0], index), key=str)
        return [tuple((sym.linear_in(offset, i) or (0, 0))[0] for i in index) for offset in offsets]

    def repeated_loads(self, axis: int) -> int:
        """How many addresses of a pointwise group's inputs stay the same along an axis, and change along others."""
        index = tuple(Symbol(f"i{at}'", extent=dim) for at, dim in enumerate(self.dims))
        offsets = {offset for x, _ in self.outputs if x.dims == self.dims for offset in _offsets(x, index)}
        return sum(index[axis] not in (own := sym.symbols(offset)) and not own.isdisjoint(index) for offset in offsets)

    @property
    def source_axis(self) -> int | None:
        """The axis along which a pointwise group's input lies, if one lies across the results, as in a transpose."""
        index = tuple(Symbol(f"i{axis}'", extent=dim) for axis, dim in enumerate(self.dims))
        results = [x for x, _ in self.outputs if x.dims == self.dims]
        for offset in sorted({offset for x in results for offset in _offsets(x, index)}, key=str):
            slopes = [(sym.linear_in(offset, i) or (0, 0))[0] for i in index]
            if 1 in slopes[:-1] and slopes[-1] not in (0, 1):
                return slopes.index(1)
        return None

    def index(self, row: Index, column: Index) -> Index:
        place = dict(zip(self.kept, row, strict=True)) | dict(zip(self.axes, column, strict=True))
        return tuple(place[axis] for axis in range(len(self.dims)))

    @cached_property
    def outputs(self) -> list[tuple[Instruction, list[Instruction]]]:
        """Each output as a value, and the views through which it is stored."""
        found = []
        for x in self.group.body.outputs:
            if isinstance(x.op, ops.Update):
                found.append((written(x), list[Instruction]()))
                continue
            x, views = x.inputs[1] if isinstance(x.op, ops.Fill) else x, []
            while isinstance(x.op, ops.Reshape | ops.Transpose):
                views.append(x)
                x = x.inputs[0]
            found.append((x, views[::-1]))
        return found

    def _selected(self, per_element: bool) -> Iterator[tuple[int, Instruction]]:
        elements: Dim = sym.product(self.dims)
        for position, (x, _) in enumerate(self.outputs):
            if (bool(self.axes) and x.shape.elements == elements != sym.product(self.row_dims)) == per_element:
                yield position, x

    @property
    def has_element_outputs(self) -> bool:
        return any(self._selected(per_element=True))

    @property
    def has_row_outputs(self) -> bool:
        return any(self._selected(per_element=False))

    def operand(self, lower: Lowering, reduction: Instruction, row: Index, column: Index, mask: Mask) -> Value:
        x = reduction.inputs[0]
        value = lower.value(x, reindex(self.index(row, column), self.dims, x.dims), mask)
        return lower.emit.cast(value, x.dtype.arithmetic)

    def store_row(self, lower: Lowering, row: Index, mask: Mask) -> None:
        """Store the outputs that have one element a row. In a pointwise group that is all of them."""
        self._store(lower, False, row, self.row_dims, mask)

    def store_element(self, lower: Lowering, row: Index, column: Index, mask: Mask, own: Mask = None) -> None:
        """Where `own` is false, the element exists but is another thread's to store."""
        self._store(lower, True, self.index(row, column), self.dims, mask, own)

    def _store(
        self, lower: Lowering, per_element: bool, index: Index, dims: Dims, mask: Mask, own: Mask = None
    ) -> None:
        for position, x in self._selected(per_element):
            place = reindex(index, dims, x.dims)
            value, output = lower.value(x, place, mask), self.group.body.outputs[position]
            if isinstance(output.op, ops.Update):
                place, live = lower.updated(output, place, mask)
            else:
                place, live = self.stored_at(position, place), mask
            lower.store(position, place, value, lower.emit.both(live, own))

    @property
    def has_updates(self) -> bool:
        return any(isinstance(x.op, ops.Update) for x in self.group.body.outputs)

    def stored_at(self, position: int, index: Index) -> Index:
        """Where an output that is no update has the element that its value has at `index`."""
        for view in self.outputs[position][1]:
            assert isinstance(view.op, ops.Reshape | ops.Transpose)
            index = view.op.result_index(index, view.inputs[0].dims)
        return index


def _offsets(value: Instruction, index: Index, tables: bool = False) -> set[Dim]:
    """The offsets at which the inputs are read for one element, as far as views and padding decide them.

    With `tables`, those within the first row of what is gathered from count too.
    """
    pending, seen, found = [(value, index)], set(), set()
    while pending:
        if (item := pending.pop()) in seen:
            continue
        seen.add(item)
        ins, index = item
        match ins.op:
            case ops.Parameter():
                found.add(ins.shape.address(index))
            case ops.View() as view:
                pending.append((ins.inputs[0], view.source_index(index, ins.inputs[0].dims)))
            case ops.Gather(axis) if tables:
                table, *indices = ins.inputs
                pending.append((table, (*index[:axis], *(0,) * len(indices), *index[axis + indices[0].shape.rank :])))
            case ops.Elementwise() | ops.Pad() | ops.Concat():
                pending += [(x, index) for x in ins.inputs if x.shape.rank == len(index)]
    return found
