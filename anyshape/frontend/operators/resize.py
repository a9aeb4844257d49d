"""Resize, one axis at a time."""

from __future__ import annotations

from fractions import Fraction
from functools import reduce

import numpy as np

from anyshape.compiler.dtype import DType
from anyshape.compiler.symbolic import Dim
from anyshape.frontend.node import Node
from anyshape.frontend.operators.slicing import distinct_axes
from anyshape.frontend.registry import operator
from anyshape.ops.decompositions.elements import take
from anyshape.ops.decompositions.resizing import Filter, Stretch, whole_and_fraction
from anyshape.ops.tracing import Tensor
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
        return list(map(Stretch.between, old, node.sizes(sizes, "resized")))
    node.check(scales is not None, "it needs either scales or sizes")
    assert scales is not None
    scales = scales.assume([len(old)], "the number of scales").cast(DType.f32)
    return [_by_scale(node, size, take(scales, 0, k)) for k, size in enumerate(old)]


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


def _filter(node: Node) -> Filter:
    cubic = node.number("cubic_coeff_a", -0.75) if node.text("mode") == "cubic" else None
    return Filter(cubic, node.flag("antialias"), node.flag("exclude_outside"))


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
        elif stretch.is_identity:
            continue
        else:
            whole, fraction = stretch.source(node.tracer.iota(stretch.new), transform)
        if nearest:
            y = y.gather(axis, stretch.clamped(_nearest(node, stretch, whole, fraction)))
        else:
            y = _filter(node).interpolate(y, axis, stretch, whole, fraction)
    if outside:
        y = reduce(Tensor.__or__, outside).where(node.number("extrapolation_value", 0.0), y)
    return (y.apply("round") if y.dtype.is_float and not x.dtype.is_float else y).cast(x.dtype)
