"""Resize, one axis at a time. Where sizes or constant scales are given, the coordinates are exact fractions."""

from __future__ import annotations

from dataclasses import dataclass
from fractions import Fraction
from functools import reduce

import numpy as np

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.symbolic import Dim
from anyshape.frontend.node import Node
from anyshape.frontend.operators.activation import clamp
from anyshape.frontend.operators.indexing import take
from anyshape.frontend.operators.slicing import distinct_axes
from anyshape.frontend.registry import operator
from anyshape.ops.tracing import Operand, Tensor
from anyshape.ops.views import replaced

_TRANSFORMS = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
)


@dataclass(frozen=True)
class Stretch:
    """How an axis goes from `old` elements to `new`. The scale is `up / down`; `up` is a float tensor if unknown."""

    old: Dim
    new: Dim
    up: Tensor | Dim
    down: Dim = 1


def _to_size(old: Dim, new: Dim) -> Stretch:
    if isinstance(factor := sym.exact_quotient(new, old), int) and factor > 0:
        return Stretch(old, new, factor)
    return Stretch(old, new, sym.maximum(new, 1), sym.maximum(old, 1))


def _by_scale(node: Node, old: Dim, scale: Tensor) -> Stretch:
    if (value := scale.value) is None:
        return Stretch(old, node.tracer.read_size((scale * old).cast(DType.i64).apply("max", 0), "resized"), scale)
    node.check(2.0**-20 <= float(value) <= 2.0**20, f"the scale {value} is out of range")
    # A float such as 0.7 stands for the simple fraction nearest to it, so that 10 elements become 7 and not 6.
    exact = Fraction(float(value))
    ratio = simple if np.float32(simple := exact.limit_denominator(4096)) == value else exact
    return Stretch(old, old * ratio.numerator // ratio.denominator, ratio.numerator, ratio.denominator)


def _keeping_aspect(node: Node, old: list[Dim], sizes: Tensor, combiner: str) -> list[Stretch]:
    extents = node.tracer.sizes(old, DType.f64)
    scale = (sizes.cast(DType.f64) / extents).reduce(combiner, [0]).reshape([])
    new = node.sizes((extents * scale + 0.5).cast(DType.i64), "resized")
    return [Stretch(*pair, scale.cast(DType.f32)) for pair in zip(old, new)]


def _stretches(node: Node, old: list[Dim], scales: Tensor | None, sizes: Tensor | None) -> list[Stretch]:
    if sizes is not None and sizes.elements != 0:
        sizes = sizes.assume([len(old)], "the number of sizes")
        policy = node.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
        if policy != "stretch":
            return _keeping_aspect(node, old, sizes, "min" if policy == "not_larger" else "max")
        return list(map(_to_size, old, node.sizes(sizes, "resized")))
    node.check(scales is not None, "it needs either scales or sizes")
    assert scales is not None
    scales = scales.assume([len(old)], "the number of scales").cast(DType.f32)
    return [_by_scale(node, size, take(scales, 0, k)) for k, size in enumerate(old)]


def _source(node: Node, stretch: Stretch, transform: str) -> tuple[Tensor, Tensor]:
    """Where in the input each output element lies, as a whole part and a fraction."""
    old, new, down = stretch.old, stretch.new, stretch.down
    up = node.tracer.tensor(stretch.up, DType.i64)
    i = node.tracer.iota(new).cast(up.dtype)
    top, bottom = (i * 2 + 1) * down - up, up * 2
    match transform:
        case "half_pixel_symmetric":
            top = top + (up * old - new * down)
        case "pytorch_half_pixel":
            top = top * sym.clamp(new - 1, 0, 1)
        case "tf_half_pixel_for_nn":
            top = top + up
        case "asymmetric":
            top, bottom = i * down, up
        case "align_corners":
            top, bottom = node.tracer.iota(new) * (old - 1), node.tracer.sizes(sym.maximum(new - 1, 1))
    if top.dtype.is_float:
        return whole_and_fraction(top / bottom)
    whole = (top + bottom) / bottom - 1  # no coordinate is below -1, so this rounds down
    return whole, (top - whole * bottom).cast(DType.f32) / bottom.cast(DType.f32)


def whole_and_fraction(x: Tensor) -> tuple[Tensor, Tensor]:
    return x.apply("floor").cast(DType.i64), x - x.apply("floor")


def _cropped_source(node: Node, stretch: Stretch, start: Tensor, end: Tensor) -> Tensor:
    span, steps = (end - start) * (stretch.old - 1), node.tracer.sizes(stretch.new - 1, DType.f32)
    i = node.tracer.iota(stretch.new).cast(DType.f32)
    return (steps > 0).where(i * span / steps, span / 2) + start * (stretch.old - 1)


def _nearest(node: Node, stretch: Stretch, whole: Tensor, fraction: Tensor) -> Tensor:
    mode = node.choice("nearest_mode", "round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
    if node.opset < 11:  # it rounds down where it enlarges, and up where it shrinks
        rises = (fraction > 0) & (node.tracer.tensor(stretch.up, DType.f32) < stretch.down)
    elif mode == "floor":
        return whole
    else:
        rises = fraction >= 0.5 if mode == "round_prefer_ceil" else fraction > (0 if mode == "ceil" else 0.5)
    return whole + rises.cast(DType.i64)


def cubic_weight(distance: Tensor, a: float) -> Tensor:
    """Keys's kernel, at a distance that is not negative."""
    near = (distance * (a + 2) - (a + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return (distance <= 1).where(near, (distance < 2).where(far, 0))


def _antialiased(node: Node, stretch: Stretch, radius: int) -> tuple[Dim, Operand]:
    """How far the kernel reaches once it is widened for shrinking, and the factor that widens it."""
    narrowing = (node.tracer.tensor(stretch.up, DType.f32) / stretch.down).apply("min", 1)
    if isinstance(stretch.up, Tensor):
        reach = (stretch.up > 0).where((radius / narrowing).apply("ceil"), radius)
        return node.tracer.read_size(
            reach.cast(DType.i64).apply("min", stretch.old * 2 * radius + radius), "taps"
        ), narrowing
    return sym.maximum(sym.ceildiv(radius * stretch.down, stretch.up), radius), narrowing


def _interpolated(node: Node, x: Tensor, axis: int, stretch: Stretch, whole: Tensor, fraction: Tensor) -> Tensor:
    cubic = node.text("mode") == "cubic"
    reach, narrowing = _antialiased(node, stretch, 1 + cubic) if node.flag("antialias") else (1 + cubic, 1)

    def tap(whole: Tensor, fraction: Tensor, offset: Tensor) -> tuple[Tensor, Tensor]:
        """The elements at an offset from the whole part, times their weights, and the weights."""
        places = whole + offset
        distance = (fraction - offset.cast(DType.f32)).apply("abs") * narrowing
        weight = cubic_weight(distance, node.number("cubic_coeff_a", -0.75)) if cubic else (1 - distance).apply("relu")
        if node.flag("exclude_outside"):
            weight = ((places >= 0) & (places < stretch.old)).where(weight, 0)
        weight = weight.cast(x.dtype).reshape(weight.dims + (1,) * (x.rank - axis - 1))
        # An infinity that has no weight must not become a NaN.
        return weight.apply("eq", 0).where(0, x.gather(axis, clamp(places, 0, stretch.old - 1)) * weight), weight

    if isinstance(reach, int) and reach <= 2:  # few enough to be pointwise
        taps = [tap(whole, fraction, node.tracer.sizes(offset)) for offset in range(1 - reach, 1 + reach)]
        y, total = (reduce(Tensor.__add__, (pair[side] for pair in taps)) for side in (0, 1))
    else:
        terms, weights = tap(whole.unsqueeze(1), fraction.unsqueeze(1), node.tracer.iota(2 * reach) + (1 - reach))
        y, total = terms.reduce("add", [axis + 1]).squeeze(axis + 1), weights.reduce("add", [1]).squeeze(1)
    if node.flag("antialias") or node.flag("exclude_outside"):
        y = y / total.apply("eq", 0).where(1, total)
    return y


@operator("Resize", "Upsample")
def resize(
    node: Node, x: Tensor, roi: Tensor | None = None, scales: Tensor | None = None, sizes: Tensor | None = None
) -> Tensor:
    transform = node.choice("coordinate_transformation_mode", *_TRANSFORMS)
    if node.opset < 11 or node.op_type == "Upsample":
        transform, scales = "asymmetric", roi or node.tracer.constant(node.numbers("scales"), DType.f32)
    nearest = node.choice("mode", "nearest", "linear", "bilinear", "cubic") == "nearest"
    axes = distinct_axes(node, x, node.axes(None) or None)
    if transform == "tf_crop_and_resize":
        node.check(roi is not None, "it needs a region of interest")
    y = x if nearest else x.cast(DType.f64 if x.dtype.size > 2 and x.dtype != DType.f32 else DType.f32)
    outside = []
    for k, (axis, stretch) in enumerate(zip(axes, _stretches(node, [x.dims[axis] for axis in axes], scales, sizes))):
        if transform == "tf_crop_and_resize" and roi is not None:
            ends = roi.reshape([2 * len(axes)]).cast(DType.f32)
            place = _cropped_source(node, stretch, take(ends, 0, k), take(ends, 0, len(axes) + k))
            outside.append(
                ((place < 0) | (place > stretch.old - 1)).reshape(replaced((1,) * x.rank, axis, stretch.new))
            )
            whole, fraction = whole_and_fraction(place)
        elif (stretch.up, stretch.down) == (1, 1):
            continue
        else:
            whole, fraction = _source(node, stretch, transform)
        if nearest:
            y = y.gather(axis, clamp(_nearest(node, stretch, whole, fraction), 0, stretch.old - 1))
        else:
            y = _interpolated(node, y, axis, stretch, whole, fraction)
    if outside:
        y = reduce(Tensor.__or__, outside).where(node.number("extrapolation_value", 0.0), y)
    return (y.apply("round") if y.dtype.is_float and not x.dtype.is_float else y).cast(x.dtype)
