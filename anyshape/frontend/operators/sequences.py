"""Sequences and optionals. A sequence stays a list of tensors while its length and positions are fixed."""

from __future__ import annotations

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.symbolic import Dim
from anyshape.errors import ModelError
from anyshape.frontend.node import Node
from anyshape.frontend.operators.control import Step, carry
from anyshape.frontend.operators.rearranging import merge_axes
from anyshape.frontend.operators.selection import true_positions
from anyshape.frontend.operators.slicing import consecutive_slices
from anyshape.frontend.registry import operator
from anyshape.frontend.values import (
    Maybe,
    Stack,
    TensorList,
    Value,
    content_of,
    mapped,
    nothing,
    stack_of,
    tensor_of,
)
from anyshape.ops.folding import uniform_value
from anyshape.ops.sequential import Cumulative
from anyshape.ops.subgraphs import Subgraph
from anyshape.ops.tracing import Tensor

_ONE_RANK = "where the length or a position is not fixed, the items must have one rank"
_LONGEST_LIST = 64  # beyond this, the equal parts of a split are a stack, whose size in the IR does not grow with them


def _sequence(value: Value) -> TensorList | Stack:
    if isinstance(content := content_of(value), Tensor):
        raise ModelError(f"it takes a sequence, but is given the tensor {content}")
    return content


def _length(sequence: TensorList | Stack) -> Dim:
    return sequence.count if isinstance(sequence, Stack) else len(sequence)


def _position(node: Node, position: Tensor | None, length: Dim, last: Dim) -> Dim:
    """A position from 0 to `last`, by default the last. A negative one counts back from `length`."""
    stated = last if position is None else node.read_one(position, "position")
    place = stated + length * (1 - sym.is_nonnegative(stated)) if position is not None else stated
    if isinstance(place, int) and isinstance(last, int):
        node.check(0 <= place <= last, f"a sequence of {length} tensors has no position {stated}")
    node.tracer.require(place, "<=", last, "the position in the sequence")
    return node.size(place, "the position in the sequence")


def _spliced(sequence: TensorList | Stack, place: Dim, removed: int, *added: Tensor) -> TensorList | Stack:
    if isinstance(sequence, TensorList) and (isinstance(place, int) or not sequence):
        at = place if isinstance(place, int) else 0
        return TensorList([*sequence[:at], *added, *sequence[at + removed :]])
    stack = stack_of([sequence])
    return stack_of(
        [stack.part(0, place), *added, stack.part(place + removed, sym.maximum(stack.count - place - removed, 0))]
    )


@operator("SequenceConstruct", "SequenceEmpty")
def construct(node: Node, *items: Tensor) -> TensorList:
    return TensorList(items)


@operator("SplitToSequence")
def split_to_sequence(node: Node, x: Tensor, split: Tensor | None = None) -> TensorList | Stack:
    axis, resolve = x.axis(node.integer("axis", 0)), node.tracer.equalities.resolve
    extent, keep = resolve(x.dims[axis]), split is not None or node.flag("keepdims", True)
    if split is not None and split.rank:
        if isinstance(count := resolve(split.elements), int) and count <= _LONGEST_LIST:
            sizes = node.sizes(split, "split")
            node.tracer.require(sym.total(sizes), "==", extent, "the sum of the parts")
            return TensorList(consecutive_slices(x, axis, sizes))
        if (each := uniform_value(split.ins)) is not None:
            return _equal_parts(x, axis, count, node.size(int(each), "the size of a part"))
        return _split_by_lengths(node, x, axis, split.cast(DType.i64).reshape([count]))
    chunk = 1 if split is None else node.read_one(split, "split")
    node.tracer.require(1, "<=", chunk, "the size of a part")
    if isinstance(extent, int) and isinstance(chunk, int) and extent <= chunk * _LONGEST_LIST:
        parts = consecutive_slices(x, axis, [min(chunk, extent - start) for start in range(0, extent, chunk)])
        return TensorList(parts if keep else [y.squeeze(axis) for y in parts])
    if not keep:
        return Stack(x.moveaxis(axis, 0))
    chunk = sym.maximum(chunk, 1)
    if (whole := sym.exact_quotient(extent, chunk)) is not None:
        return _equal_parts(x, axis, whole, chunk)
    starts = node.tracer.iota(sym.ceildiv(extent, chunk)) * chunk
    return _ragged_parts(x, axis, starts, (extent - starts).apply("min", chunk), sym.minimum(chunk, extent))


def _equal_parts(x: Tensor, axis: int, count: Dim, size: Dim) -> Stack:
    before, after = x.dims[:axis], x.dims[axis + 1 :]
    whole = x.assume([*before, count * size, *after], "the sum of the parts")
    return Stack(whole.reshape([*before, count, size, *after]).moveaxis(axis, 0))


def _split_by_lengths(node: Node, x: Tensor, axis: int, lengths: Tensor) -> Stack:
    tracer, padded = node.tracer, lengths.pad([0], [1])  # so that there is a least and a most even of no lengths
    total, least, most = (node.read_one(padded.reduce(combiner, [0]), "split") for combiner in ("add", "min", "max"))
    tracer.require(0, "<=", least, "the size of a part")
    tracer.require(total, "==", x.dims[axis], "the sum of the parts")
    starts = tracer(Cumulative("add"), lengths) - lengths
    return _ragged_parts(x, axis, starts, lengths, sym.clamp(most, 0, x.dims[axis]))


def _ragged_parts(x: Tensor, axis: int, starts: Tensor, lengths: Tensor, room: Dim) -> Stack:
    places = (starts.unsqueeze(1) + x.tracer.iota(room, 1, 2)).apply("min", x.dims[axis] - 1)
    return Stack(x.gather(axis, places).moveaxis(axis, 0), {axis: lengths})


@operator("SequenceAt", limits=_ONE_RANK)
def sequence_at(node: Node, value: Value, position: Tensor) -> Tensor:
    length = _length(sequence := _sequence(value))
    place = _position(node, position, length, length - 1)
    if isinstance(sequence, TensorList) and isinstance(place, int):
        return sequence[place]
    return stack_of([sequence]).item(place)


@operator("SequenceInsert", limits=_ONE_RANK)
def sequence_insert(node: Node, value: Value, x: Tensor, position: Tensor | None = None) -> TensorList | Stack:
    length = _length(sequence := _sequence(value))
    return _spliced(sequence, _position(node, position, length, length), 0, x)


@operator("SequenceErase", limits=_ONE_RANK)
def sequence_erase(node: Node, value: Value, position: Tensor | None = None) -> TensorList | Stack:
    length = _length(sequence := _sequence(value))
    return _spliced(sequence, _position(node, position, length, length - 1), 1)


@operator("SequenceLength")
def sequence_length(node: Node, value: Value) -> Tensor:
    return node.tracer.sizes(_length(_sequence(value)))


@operator("ConcatFromSequence")
def concat_from_sequence(node: Node, value: Value) -> Tensor:
    sequence, axis, is_new = _sequence(value), node.integer("axis"), node.flag("new_axis")
    node.check(_length(sequence) != 0, "the sequence is empty")
    if isinstance(sequence, TensorList):
        return node.tracer.concat([x.unsqueeze(0).moveaxis(0, axis) if is_new else x for x in sequence], axis)
    node.tracer.require(1, "<=", sequence.count, "the length of the sequence")
    axis = sequence.items.axis(axis) if is_new else sequence.part(0, 1).items.squeeze(0).axis(axis)
    for other, extents in sequence.extents.items():
        if is_new or other != axis:
            least, most = (
                node.tracer.read_size(extents.reduce(combiner, [0]), "extent") for combiner in ("min", "max")
            )
            node.tracer.require(least, "==", most, f"the items' sizes along axis {other}")
            sequence = sequence.trimmed(other, most)
    if is_new:
        return sequence.items.moveaxis(0, axis)
    joined = merge_axes(sequence.items.moveaxis(0, axis), axis, axis + 2)
    if axis not in sequence.extents:
        return joined
    is_real = node.tracer.iota(sequence.items.dims[axis + 1], 1, 2) < sequence.extents[axis].unsqueeze(1)
    return joined.gather(axis, true_positions(merge_axes(is_real, 0, 2)))


@operator("SequenceMap", limits=_ONE_RANK)
def sequence_map(node: Node, first: Value, *others: Value) -> list[Value]:
    length, results = _length(_sequence(first)), [TensorList() for _ in node.graph("body").output]
    if length == 0:
        return list(results)
    operands = [x if isinstance(x, Tensor) else stack_of([x]) for x in map(content_of, (first, *others))]
    for x in operands:
        if isinstance(x, Stack):
            node.tracer.require(x.count, "==", length, "the lengths of the sequences")

    def step(body: Subgraph, number: Dim, states: list[Value]) -> Step:
        seen = [mapped(x, body.capture) for x in operands]
        outputs = node.subgraph(
            "body", body, [x.item(number) if isinstance(x, Stack) else x for x in seen], body.capture
        )
        lists, items = list(map(_sequence, states)), [tensor_of(y, "a result of its body") for y in outputs]
        return Step([_spliced(old, _length(old), 0, y) for old, y in zip(lists, items)])

    return carry(node.tracer, length, results, step, appended=range(len(results)))


@operator("Optional")
def optional(node: Node, value: Value | None = None) -> Value:
    return nothing(node.tracer) if value is None else value


@operator("OptionalHasElement")
def optional_has_element(node: Node, value: Value | None = None) -> Tensor:
    return value.present if isinstance(value, Maybe) else node.tracer.constant(value is not None)


@operator("OptionalGetElement")
def optional_get_element(node: Node, value: Value) -> Value:
    return content_of(value)
