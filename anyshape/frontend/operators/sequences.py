"""Sequences whose lengths and positions are known at compile time, as exporters make for `split` and `unbind`."""

from __future__ import annotations

from anyshape.compiler import symbolic as sym
from anyshape.frontend.node import Node
from anyshape.frontend.operators.slicing import consecutive_slices
from anyshape.frontend.registry import TensorList, operator
from anyshape.ops.tracing import Tensor

_STATIC = "lengths and positions must be fixed; not as a graph's input or output"
_LONGEST = 10_000


def _position(node: Node, position: Tensor | None, last: int) -> int:
    """A position from 0 to `last`, by default the last."""
    stated = last if position is None else node.fixed_integer(position, "the position")
    place = stated + len(node.items) if stated < 0 else stated
    node.check(0 <= place <= last, f"a sequence of {len(node.items)} tensors has no position {stated}")
    return place


@operator("SequenceConstruct", "SequenceEmpty", limits=_STATIC)
def construct(node: Node, *items: Tensor) -> TensorList:
    return TensorList(items)


@operator("SplitToSequence", limits=_STATIC)
def split_to_sequence(node: Node, x: Tensor, split: Tensor | None = None) -> TensorList:
    axis = x.axis(node.integer("axis", 0))
    if split is not None and split.rank:
        sizes = node.sizes(split, "split")
        node.tracer.require(sym.total(sizes), "==", x.dims[axis], "the sum of the parts")
    else:
        extent = node.static(x.dims[axis], "the size of the axis")
        chunk = 1 if split is None else node.fixed_integer(split, "the split")
        node.check(chunk > 0 and extent <= chunk * _LONGEST, f"cannot split {extent} elements into parts of {chunk}")
        sizes = tuple(min(chunk, extent - start) for start in range(0, extent, chunk))
    parts = consecutive_slices(x, axis, sizes)
    return TensorList(parts if split is not None or node.flag("keepdims", True) else [y.squeeze(axis) for y in parts])


@operator("SequenceAt", limits=_STATIC, reads_sequence=True)
def sequence_at(node: Node, position: Tensor) -> Tensor:
    return node.items[_position(node, position, len(node.items) - 1)]


@operator("SequenceInsert", limits=_STATIC, reads_sequence=True)
def sequence_insert(node: Node, x: Tensor, position: Tensor | None = None) -> TensorList:
    place = _position(node, position, len(node.items))
    return TensorList([*node.items[:place], x, *node.items[place:]])


@operator("SequenceErase", limits=_STATIC, reads_sequence=True)
def sequence_erase(node: Node, position: Tensor | None = None) -> TensorList:
    place = _position(node, position, len(node.items) - 1)
    return TensorList([*node.items[:place], *node.items[place + 1 :]])


@operator("SequenceLength", limits=_STATIC, reads_sequence=True)
def sequence_length(node: Node) -> Tensor:
    return node.tracer.sizes(len(node.items))


@operator("ConcatFromSequence", limits=_STATIC, reads_sequence=True)
def concat_from_sequence(node: Node) -> Tensor:
    node.check(bool(node.items), "the sequence is empty")
    axis = node.integer("axis")
    if not node.flag("new_axis"):
        return node.tracer.concat(node.items, axis)
    return node.tracer.concat([x.unsqueeze(0).moveaxis(0, axis) for x in node.items], axis)
