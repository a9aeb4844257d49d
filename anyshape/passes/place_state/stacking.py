"""Keys and values that one tensor holds: a stack of caches that each grow becomes a stack that grows."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate

from anyshape.compiler.builder import Builder
from anyshape.compiler.ir import Instruction, Module
from anyshape.compiler.shape import Dims
from anyshape.ops import Concat, Reshape, Slice, Transpose, View
from anyshape.ops.views import is_alias, replaced, view_chain
from anyshape.passes.shared.outline import with_views


def _moved(axis: int, view: Instruction) -> int | None:
    """Where an axis is after a view that only reorders axes, or adds and drops those of size 1."""
    before = view.inputs[0].dims
    if isinstance(view.op, Transpose):
        return view.op.order.index(axis)
    if not isinstance(view.op, Reshape) or view.op.regroups(before) or before[axis] == 1:
        return None
    return [at for at, dim in enumerate(view.dims) if dim != 1][sum(dim != 1 for dim in before[:axis])]


@dataclass(frozen=True)
class _Layer:
    """One part of a stack: `views` of `join`, which is `concat(past, new)`."""

    join: Instruction
    views: list[Instruction]
    axes: list[int]  # along which it grows, before and after each view

    @staticmethod
    def of(part: Instruction) -> _Layer | None:
        join, views = view_chain(part)
        if not isinstance(join.op, Concat) or len(join.inputs) != 2:
            return None
        axes = [join.op.axis]
        for view in views:
            if (axis := _moved(axes[-1], view)) is None:
                return None
            axes.append(axis)
        return _Layer(join, views, axes)

    def stacked(self, build: Builder, x: Instruction) -> Instruction:
        """An operand of the join, with its axes as the stack has them."""
        size = x.dims[self.axes[0]]
        for view, axis in zip(self.views, self.axes[1:]):
            x = build(view.op if isinstance(view.op, Transpose) else Reshape(replaced(view.dims, axis, size)), x)
        return x

    def unstacked(self, build: Builder, x: Instruction) -> Instruction:
        """The join, given its part of the stack."""
        for view in reversed(self.views):
            x = build(view.op.inverse if isinstance(view.op, Transpose) else Reshape(view.inputs[0].dims), x)
        return x


def _places(x: Instruction) -> object:
    """Equal for two values that have the same elements of the same buffer."""
    base, views = view_chain(x)
    strides = [stride for dim, stride in zip(x.dims, x.shape.strides) if dim != 1]
    return base, all(map(is_alias, views)), x.dims, strides, x.shape.offset


@dataclass(frozen=True)
class _Stack:
    past: Instruction
    present: Instruction
    axis: int  # along which the layers lie
    layers: list[_Layer]

    @staticmethod
    def of(past: Instruction, present: Instruction) -> _Stack | None:
        if not isinstance(present.op, Concat):
            return None
        layers = [layer for part in present.inputs if (layer := _Layer.of(part))]
        growing = {layer.axes[-1] for layer in layers}
        if len(layers) < len(present.inputs) or len(growing) > 1 or present.op.axis in growing:
            return None
        if past.dims[present.op.axis] != present.dims[present.op.axis]:
            return None
        stack, trial = _Stack(past, present, present.op.axis, layers), Builder()
        olds = [layer.stacked(trial, layer.join.inputs[0]) for layer in layers]
        own = [trial(cut, past) for cut in stack.cuts(past.dims)]
        return stack if list(map(_places, olds)) == list(map(_places, own)) else None

    def cuts(self, dims: Dims) -> list[Slice]:
        sizes = [x.dims[self.axis] for x in self.present.inputs]
        return [Slice.along(dims, self.axis, *span) for span in zip(accumulate(sizes, initial=0), sizes)]


def grow_stacks(module: Module, pairs: Iterable[tuple[Instruction, Instruction]]) -> Module:
    """`pairs` are inputs and outputs. A stack stays as it is if one layer is read before all have grown."""
    position = {ins: at for at, ins in enumerate(module.instructions)}
    first_read: dict[Instruction, int] = {}
    for ins in module.instructions:
        for x in () if isinstance(ins.op, View) else ins.inputs:
            first_read.setdefault(view_chain(x)[0], position[ins])
    stacks: dict[Instruction, _Stack] = {}  # by their last joins
    for stack in filter(None, (_Stack.of(*pair) for pair in pairs)):
        last = max((layer.join for layer in stack.layers), key=position.__getitem__)
        if all(first_read[layer.join] > position[last] for layer in stack.layers):
            stacks[last] = stack
    if not stacks:
        return module
    build, new = Builder(module.guards), {x: x for x in module.parameters}
    build.parameters = list(module.parameters)

    def value(x: Instruction) -> Instruction:
        base, views = view_chain(x)
        return with_views(build, new[base], views)

    for ins in module.instructions:
        if found := stacks.get(ins):
            build.nodes = ins.nodes
            fresh = build(Concat(found.axis), *(x.stacked(build, value(x.join.inputs[1])) for x in found.layers))
            new[found.present] = whole = build(Concat(found.layers[0].axes[-1]), found.past, fresh)
            for layer, cut in zip(found.layers, found.cuts(whole.dims)):
                new[layer.join] = layer.unstacked(build, build(cut, whole))
        elif ins not in new and not isinstance(ins.op, View):
            new[ins] = build.copy(ins, list(map(value, ins.inputs)))
    return build.finish(map(value, module.outputs))
