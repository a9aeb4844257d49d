"""ONNX's sequences and optionals, as arrangements of tensors. The IR itself knows only tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.kinds import Packing
from anyshape.compiler.symbolic import Dim
from anyshape.errors import ModelError
from anyshape.ops.tracing import Tensor, Tracer


class TensorList(tuple[Tensor, ...]):
    """A sequence whose length is known at compile time. Its items need have nothing in common."""


@dataclass(frozen=True, eq=False)
class Stack:
    """A sequence of any length, as one tensor with a further first axis.

    Along a *ragged* axis the items may differ in size. There they are padded to one size, and `extents` has theirs.
    """

    items: Tensor
    extents: Mapping[int, Tensor] = field(default_factory=dict)  # by the items' axis, in order: an i64 for each item

    @property
    def count(self) -> Dim:
        return self.items.dims[0]

    @property
    def dims(self) -> tuple[Dim | None, ...]:
        """The items' dims, with None for the ragged ones."""
        return tuple(None if axis in self.extents else dim for axis, dim in enumerate(self.items.dims[1:]))

    def part(self, start: Dim, count: Dim) -> Stack:
        extents = {axis: x.slice(0, start, count) for axis, x in self.extents.items()}
        return Stack(self.items.slice(0, start, count), extents)

    def item(self, position: Dim) -> Tensor:
        """The item at a position that is known to be in range. Its size along a ragged axis is read back."""
        part = self.part(position, 1)
        for axis, extent in part.extents.items():
            part = part.trimmed(axis, part.items.tracer.read_size(extent, "extent"))
        return part.items.squeeze(0)

    def trimmed(self, axis: int, size: Dim) -> Stack:
        """Without the padding of a ragged axis along which every item has `size`."""
        self.items.tracer.require(size, "<=", self.items.dims[axis + 1])
        return Stack(self.items.slice(axis + 1, 0, size), {at: x for at, x in self.extents.items() if at != axis})

    def ragged(self, axes: Iterable[int]) -> Stack:
        """The same sequence, with these axes held as ragged too."""
        tracer, dims = self.items.tracer, self.items.dims[1:]
        extents = {axis: tracer.full([self.count], dims[axis], DType.i64) for axis in axes} | dict(self.extents)
        return Stack(self.items, dict(sorted(extents.items())))


@dataclass(frozen=True, eq=False)
class Maybe:
    """An optional that may be empty. One that is sure to be full is just its content."""

    present: Tensor  # a bool
    content: Tensor | TensorList | Stack | None  # meaningless where it is not present, and None if it never is


Value: TypeAlias = "Tensor | TensorList | Stack | Maybe"


def nothing(tracer: Tracer) -> Maybe:
    return Maybe(tracer.constant(False), None)


def content_of(value: Value) -> Tensor | TensorList | Stack:
    """A value, or what is in it if it is an optional, which a guard then requires to be full."""
    if not isinstance(value, Maybe):
        return value
    if value.content is None:
        raise ModelError("the optional is empty")
    tracer = value.present.tracer
    tracer.require(1, "<=", tracer.read_size(value.present, "present"), "whose optional must not be empty")
    return value.content


def tensor_of(value: Value, what: str) -> Tensor:
    if not isinstance(x := content_of(value), Tensor):
        raise ModelError(f"{what} is a sequence, where a tensor is needed")
    return x


def stack_of(parts: Iterable[Tensor | TensorList | Stack]) -> Stack:
    """Tensors and sequences, one after another. At least one must say what the items are like."""
    flat = [x for part in parts for x in (part if isinstance(part, TensorList) else [part])]
    stacks = [x if isinstance(x, Stack) else Stack(x.unsqueeze(0)) for x in flat]
    if not stacks:
        raise ModelError("the sequence is empty")
    first, *others = stacks = [x for x in stacks if x.count != 0] or stacks[:1]
    for other in others:
        _check_alike(first, other)
    tracer = first.items.tracer
    columns = [[x.items.dims[axis] for x in stacks] for axis in range(1, first.items.rank)]
    differing = {axis for axis, sizes in enumerate(columns) if len(set(map(tracer.equalities.resolve, sizes))) > 1}
    ragged = sorted(differing.union(*(x.extents for x in stacks)))
    rooms = {axis + 1: sym.maximum(*columns[axis]) for axis in ragged}

    def padded(x: Tensor) -> Tensor:
        return x.pad([0] * x.rank, [rooms.get(axis, dim) - dim for axis, dim in enumerate(x.dims)])

    extents = {axis: tracer.concat([x.ragged([axis]).extents[axis] for x in stacks], 0) for axis in ragged}
    return Stack(tracer.concat([padded(x.items) for x in stacks], 0), extents)


def _check_alike(a: Stack, b: Stack) -> None:
    if (a.items.dtype, a.items.rank) != (b.items.dtype, b.items.rank):
        kinds = " and ".join(f"{x.items.dtype} of rank {len(x.dims)}" for x in (a, b))
        raise ModelError(f"a sequence whose length or positions vary needs one type and rank, but has {kinds}")


# Values as the tensors that cross the boundary of a branch, a loop or the program


def mapped(value: Value, function: Callable[[Tensor], Tensor]) -> Value:
    """A value with each of its tensors replaced, in the order that its `Packing` gives."""
    match value:
        case TensorList():
            return TensorList(map(function, value))
        case Stack(items, extents):
            items = function(items)
            return Stack(items, {axis: function(x).assume(items.dims[:1]) for axis, x in extents.items()})
        case Maybe(present, content):
            return Maybe(function(present), None if content is None else content_of(mapped(content, function)))
    return function(value)


def tensors_of(values: Iterable[Value]) -> list[Tensor]:
    found: list[Tensor] = []

    def note(x: Tensor) -> Tensor:
        found.append(x)
        return x

    for value in values:
        mapped(value, note)
    return found


def rebuilt(values: Iterable[Value], tensors: Sequence[Tensor]) -> list[Value]:
    """Values like these, made of other tensors."""
    supply = iter(tensors)
    return [mapped(value, lambda _: next(supply)) for value in values]


def packing_of(value: Value) -> Packing:
    optional, content = (True, value.content) if isinstance(value, Maybe) else (False, value)
    if isinstance(content, Stack):
        return Packing(optional, ragged=tuple(content.extents))
    return Packing(optional) if isinstance(content, Tensor) else Packing(optional, len(content or ()))


def form_of(value: Value) -> object:
    """Equal for two values if one arrangement of tensors, with sizes left open, holds either."""
    return packing_of(value), [(x.dtype, x.rank) for x in tensors_of([value])]


def widened(tracer: Tracer, value: Value, other: Value, is_visible: Callable[[Dim], bool]) -> Value:
    """`value`, which belongs to `tracer`, in a form that could hold `other` as well, if there is one.

    This is where control flow joins: the two are a branch's results, or a loop's state before and after a round.
    `is_visible` says whether a dim means the same on both sides.
    """
    if isinstance(value, Maybe) or isinstance(other, Maybe):
        present, ours = (value.present, value.content) if isinstance(value, Maybe) else (tracer.constant(True), value)
        if (theirs := other.content if isinstance(other, Maybe) else other) is None:
            return Maybe(present, ours)

        def blank(x: Tensor) -> Tensor:
            return tracer.full([sym.maximum(dim, 0) if is_visible(dim) else 0 for dim in x.dims], 0, x.dtype)

        return Maybe(
            present, content_of(widened(tracer, mapped(theirs, blank) if ours is None else ours, theirs, is_visible))
        )
    if isinstance(value, Tensor) or isinstance(other, Tensor):
        return value
    if isinstance(value, TensorList) and form_of(value) == form_of(other):
        return value
    like = stack_of([other if other != () else value])
    if value == ():
        dims = [dim if dim is not None and is_visible(dim) else 0 for dim in like.dims]
        stack = Stack(tracer.full([0, *(sym.maximum(dim, 0) for dim in dims)], 0, like.items.dtype))
    else:
        _check_alike(stack := stack_of([value]), like)
    resolve, pairs = tracer.equalities.resolve, enumerate(zip(stack.dims, like.dims))
    return stack.ragged(
        at for at, (a, b) in pairs if a is None or b is None or resolve(a) != resolve(b) or not is_visible(a)
    )
