"""Resizing along one axis. Where the scale is a ratio of sizes, the coordinates are exact fractions."""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.symbolic import Dim
from anyshape.ops.decompositions.elements import clamp
from anyshape.ops.tracing import Operand, Tensor, Tracer


@dataclass(frozen=True)
class Stretch:
    """How an axis goes from `old` elements to `new`. The scale is `up / down`; `up` is a float tensor if unknown."""

    old: Dim
    new: Dim
    up: Tensor | Dim
    down: Dim = 1

    @staticmethod
    def between(old: Dim, new: Dim) -> Stretch:
        if isinstance(factor := sym.exact_quotient(new, old), int) and factor > 0:
            return Stretch(old, new, factor)
        return Stretch(old, new, sym.maximum(new, 1), sym.maximum(old, 1))

    @property
    def is_identity(self) -> bool:
        return (self.up, self.down) == (1, 1)

    def source(self, positions: Tensor, transform: str, dtype: DType = DType.f32) -> tuple[Tensor, Tensor]:
        """Where in the input some output elements lie, as a whole part and a fraction. `transform` is ONNX's name."""
        tracer, old, new, down = positions.tracer, self.old, self.new, self.down
        up = tracer.tensor(self.up, DType.i64)
        i = positions.cast(up.dtype)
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
                top, bottom = positions * (old - 1), tracer.sizes(sym.maximum(new - 1, 1))
        if top.dtype.is_float:
            return whole_and_fraction(top / bottom)
        whole = (top + bottom) / bottom - 1  # no coordinate is below -1, so this rounds down
        return whole, (top - whole * bottom).cast(dtype) / bottom.cast(dtype)

    def clamped(self, places: Tensor) -> Tensor:
        """The nearest places that the input has."""
        return clamp(places, 0, self.old - 1)


def whole_and_fraction(x: Tensor) -> tuple[Tensor, Tensor]:
    return x.apply("floor").cast(DType.i64), x - x.apply("floor")


def cubic_weight(distance: Tensor, a: float) -> Tensor:
    """Keys's kernel, at a distance that is not negative."""
    near = (distance * (a + 2) - (a + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return (distance <= 1).where(near, (distance < 2).where(far, 0))


def weighted(x: Tensor, axis: int, places: Tensor, weights: Tensor) -> Tensor:
    """The elements at some places along an axis, times their weights. An infinity with no weight gives 0, not NaN."""
    weights = weights.cast(x.dtype).reshape(weights.dims + (1,) * (x.rank - axis - 1))
    return weights.apply("eq", 0).where(0, x.gather(axis, places) * weights)


@dataclass(frozen=True)
class Filter:
    """Linear interpolation, or cubic with the coefficient `cubic`."""

    cubic: float | None = None
    antialias: bool = False
    exclude_outside: bool = False

    def _reach(self, tracer: Tracer, stretch: Stretch) -> tuple[Dim, Operand]:
        """How far the kernel reaches to each side, and the factor on distances that widens it for shrinking."""
        radius = 1 if self.cubic is None else 2
        if not self.antialias:
            return radius, 1
        narrowing = (tracer.tensor(stretch.up, DType.f32) / stretch.down).apply("min", 1)
        if not isinstance(stretch.up, Tensor):
            return sym.maximum(sym.ceildiv(radius * stretch.down, stretch.up), radius), narrowing
        reach = (stretch.up > 0).where((radius / narrowing).apply("ceil"), radius).cast(DType.i64)
        return tracer.read_size(reach.apply("min", stretch.old * 2 * radius + radius), "taps"), narrowing

    def interpolate(self, x: Tensor, axis: int, stretch: Stretch, whole: Tensor, fraction: Tensor) -> Tensor:
        reach, narrowing = self._reach(x.tracer, stretch)

        def tap(whole: Tensor, fraction: Tensor, offset: Tensor) -> tuple[Tensor, Tensor]:
            """The elements at an offset from the whole part, times their weights, and the weights."""
            places = whole + offset
            distance = (fraction - offset.cast(fraction.dtype)).apply("abs") * narrowing
            weight = (1 - distance).apply("relu") if self.cubic is None else cubic_weight(distance, self.cubic)
            if self.exclude_outside:
                weight = ((places >= 0) & (places < stretch.old)).where(weight, 0)
            return weighted(x, axis, stretch.clamped(places), weight), weight.cast(x.dtype)

        if isinstance(reach, int) and reach <= 2:  # few enough to be pointwise
            taps = [tap(whole, fraction, x.tracer.sizes(offset)) for offset in range(1 - reach, 1 + reach)]
            y, total = (reduce(Tensor.__add__, (pair[side] for pair in taps)) for side in (0, 1))
        else:
            terms, weights = tap(whole.unsqueeze(1), fraction.unsqueeze(1), x.tracer.iota(2 * reach) + (1 - reach))
            y, total = terms.reduce("add", [axis + 1]).squeeze(axis + 1), weights.reduce("add", [1]).squeeze(1)
        if self.antialias or self.exclude_outside:
            y = y / total.apply("eq", 0).where(1, total).reshape(total.dims + (1,) * (x.rank - axis - 1))
        return y
