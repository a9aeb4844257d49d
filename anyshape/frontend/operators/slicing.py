"""Ops that cut or extend axes."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.symbolic import Dim
from anyshape.frontend.node import Node
from anyshape.frontend.operators.creation import steps_between
from anyshape.frontend.registry import MICROSOFT, operator
from anyshape.ops.tracing import Tensor


def distinct_axes(node: Node, x: Tensor, axes: tuple[int, ...] | None, count: int | None = None) -> list[int]:
    """Axes of `x`, by default its first `count` or all."""
    chosen = [x.axis(axis) for axis in (range(x.rank if count is None else count) if axes is None else axes)]
    node.check(len(set(chosen)) == len(chosen), f"the axes {chosen} repeat")
    return chosen


@operator("Slice")
def strided_slice(
    node: Node,
    x: Tensor,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    axes: Tensor | None = None,
    steps: Tensor | None = None,
) -> Tensor:
    starts, ends, axes, steps = _of_one_length(node, starts, ends, axes, steps)
    firsts = node.integers("starts") if starts is None else node.read(starts, "start")
    stops = node.integers("ends") if ends is None else node.read(ends, "end")
    strides = (1,) * len(firsts) if steps is None else node.read(steps, "step")
    chosen = distinct_axes(node, x, node.axes(axes), len(firsts))
    node.check(
        len(firsts) == len(stops) == len(strides) == len(chosen), "starts, ends, axes and steps differ in length"
    )
    for axis, start, stop, step in zip(chosen, firsts, stops, strides):
        x = _slice_axis(node, x, axis, start, stop, step)
    return x


def _of_one_length(node: Node, *lists: Tensor | None) -> list[Tensor | None]:
    """A bound that is itself a slice, as `offsets[i:i + 1]` is, has a length that only a run shows."""
    lengths = [node.tracer.equalities.resolve(x.elements) for x in lists if x]
    if not (unknown := [length for length in lengths if not isinstance(length, int)]):
        return list(lists)
    count = next((length for length in lengths if isinstance(length, int)), None)
    if count is None and unknown[0].symbols - node.scope.model.symbols:
        count = 1 if node.decide(unknown[0], "==", 1, "it cuts one axis", True) else None
    return [x if x is None or count is None else x.reshape([count]) for x in lists]


def _slice_axis(node: Node, x: Tensor, axis: int, start: Dim, stop: Dim, step: Dim) -> Tensor:
    resolve = node.tracer.equalities.resolve
    extent, start, stop = resolve(x.dims[axis]), resolve(start), resolve(stop)
    if not isinstance(step, int) or _is_endless(step):
        step = sym.clamp(step, -(1 << 40), 1 << 40)  # so that the arithmetic on it cannot overflow
    backwards = 1 - sym.is_nonnegative(step)
    if backwards != 0 and (isinstance(stop, int) or any(symbol.lo < 0 for symbol in sym.symbols(stop))):
        # onnxruntime takes the largest int32 or int64 for "all the way", whichever way that is.
        is_largest = sym.minimum(backwards, sym.is_zero(stop - (2**31 - 1)) + sym.is_nonnegative(stop - (1 << 61)))
        stop = -(1 << 48) if is_largest == 1 else sym.choose(is_largest, -extent - 1, stop)
    first = _position(start, extent, 0, extent - backwards)
    last = _position(stop, extent, -backwards, extent - backwards)
    if step == 1 and last == extent and sym.upper(start) < 0 and not _is_endless(start):
        size = sym.minimum(extent, -start)  # the same as below, in the form that guards can use
    elif backwards == 0:  # the clamps that only matter to an empty slice are left out, as a convolution leaves them
        size = steps_between(node, _position(start, extent, 0, None), _position(stop, extent, None, extent), step)
    else:
        size = steps_between(node, first, _position(stop, extent, -1, None) if backwards == 1 else last, step)
    return x if (first, size, step) == (0, extent, 1) else x.slice(axis, first, size, step)


def _is_endless(bound: Dim) -> bool:
    """Whether a bound is one of the numbers that exporters write for "as far as it goes"."""
    return isinstance(bound, int) and (abs(bound) >= 1 << 48 or bound in (2**31 - 1, 1 - 2**31, -(2**31)))


def _position(bound: Dim, extent: Dim, lo: Dim | None, hi: Dim | None) -> Dim:
    """A slice's bound, which may count from the end, as a position that is held to those limits that are given."""
    if _is_endless(bound) and not isinstance(extent, int):
        position = extent if sym.lower(bound) > 0 else -1
    elif sym.provably_nonnegative(bound):
        position = bound
    else:
        if any(symbol.lo < 0 for symbol in sym.symbols(bound)):
            bound = sym.clamp(bound, -extent - 1, extent)  # a value read back may be near the ends of int64
        position = bound + extent * (1 - sym.is_nonnegative(bound))
    position = position if lo is None else sym.maximum(position, lo)
    return position if hi is None else sym.minimum(position, hi)


@operator("Split")
def split(node: Node, x: Tensor, lengths: Tensor | None = None) -> list[Tensor]:
    axis, count = x.axis(node.integer("axis", 0)), len(node.outputs)
    extent = x.dims[axis]
    if lengths is not None:
        sizes = list(node.sizes(lengths.assume([count], "the number of lengths"), "split"))
    elif node.has("split"):
        sizes = [node.size(size, "the split") for size in node.integers("split")]
    else:
        node.check(node.integer("num_outputs", count) == count, f"num_outputs differs from its {count} outputs")
        chunk = sym.ceildiv(extent, count)
        sizes = [chunk] * count
        if node.opset >= 18:
            sizes[-1] = node.size(extent - chunk * (count - 1), "the last part")
    node.check(len(sizes) == count, f"it has {len(sizes)} lengths for {count} outputs")
    node.tracer.require(sym.total(sizes), "==", extent, "the sum of the parts")
    return consecutive_slices(x, axis, sizes)


def consecutive_slices(x: Tensor, axis: int, sizes: Sequence[Dim]) -> list[Tensor]:
    return [x.slice(axis, end - size, size) for size, end in zip(sizes, accumulate(sizes))]


@operator("Pad")
def pad(
    node: Node, x: Tensor, pads: Tensor | None = None, fill: Tensor | None = None, axes: Tensor | None = None
) -> Tensor:
    chosen = distinct_axes(node, x, node.axes(axes))
    amounts = node.integers("pads") if pads is None else node.read(pads.reshape([2 * len(chosen)]), "pad")
    node.check(len(amounts) == 2 * len(chosen), f"it has {len(amounts)} pads for {len(chosen)} axes")
    before: list[Dim] = [0] * x.rank
    after: list[Dim] = [0] * x.rank
    for axis, head, tail in zip(chosen, amounts, amounts[len(chosen) :]):
        before[axis], after[axis] = head, tail
        node.tracer.require(0, "<=", head + x.dims[axis] + tail, f"the padded size of axis {axis}")
    mode = node.choice("mode", "constant", "reflect", "edge", "wrap")
    if mode == "constant":
        return x.pad(before, after, node.number("value", 0.0) if fill is None or fill.elements == 0 else fill)
    for axis in chosen:
        x = _pad_from_within(node, x, axis, before[axis], after[axis], mode)
    return x


def _pad_from_within(node: Node, x: Tensor, axis: int, before: Dim, after: Dim, mode: str) -> Tensor:
    """Negative amounts crop first, and the rest is filled from what is left."""
    head, tail = sym.maximum(-before, 0), sym.maximum(-after, 0)
    kept = node.size(x.dims[axis] - head - tail, f"what is left of axis {axis}")
    if (head, tail) != (0, 0):
        x = x.slice(axis, head, kept)
    before, after = sym.maximum(before, 0), sym.maximum(after, 0)
    if (before, after) == (0, 0):
        return x
    positions = node.tracer.iota(before + kept + after) - before
    return x.gather(axis, folded_into(positions, kept, mode))


def folded_into(positions: Tensor, extent: Dim, mode: str) -> Tensor:
    """Integer positions outside an axis as the ones inside that "edge", "wrap" or "reflect" gives."""
    assert positions.dtype == DType.i64
    if mode == "edge":
        return positions.apply("min", extent - 1).apply("max", 0)
    if mode == "wrap":
        period = sym.maximum(extent, 1)
        return (positions.apply("rem", period) + period).apply("rem", period)
    period = sym.maximum(2 * extent - 2, 1)
    phase = positions.apply("abs").apply("rem", period)
    return phase.apply("min", period - phase)


@operator("Trilu")
@operator("Trilu", domain=MICROSOFT)
def trilu(node: Node, x: Tensor, k: Tensor | None = None) -> Tensor:
    node.check(x.rank >= 2, f"it needs matrices, but got {x}")
    offsets = node.tracer.iota(x.dims[-1], 1, 2) - node.tracer.iota(x.dims[-2], 0, 2)
    diagonal = 0 if k is None else k.reshape([]).cast(DType.i64)
    return (offsets >= diagonal if node.flag("upper", True) else offsets <= diagonal).where(x, 0)
