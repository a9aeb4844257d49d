"""Reductions."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from anyshape.compiler.dtype import Array, DType
from anyshape.compiler.ir import Op
from anyshape.compiler.shape import Shape
from anyshape.ops.pointwise import widened
from anyshape.ops.scalar import SCALARS

COMBINERS = ("add", "mul", "max", "min")


def identity(combiner: str, dtype: DType) -> int | float:
    """What a reduction over nothing gives."""
    return {"add": 0, "mul": 1, "max": dtype.lowest, "min": dtype.highest}[combiner]


@dataclass(frozen=True)
class Reduce(Op):
    """Combine the elements along `axes`, which stay as axes of size 1. 16-bit floats accumulate in fp32."""

    combiner: str
    axes: tuple[int, ...]

    def shape(self, x: Shape) -> Shape:
        self.require(self.combiner in COMBINERS and x.dtype in SCALARS[self.combiner].types, "cannot reduce {}", x)
        self.require(list(self.axes) == sorted(set(self.axes) & set(range(x.rank))), "bad axes {} for {}", self.axes, x)
        return Shape.dense(x.dtype, [1 if axis in self.axes else dim for axis, dim in enumerate(x.dims)])

    def evaluate(self, x: Array) -> Array:
        dtype, combine = DType.of(x.dtype), SCALARS[self.combiner].numpy
        assert isinstance(combine, np.ufunc)
        wide = x.astype(np.float64) if dtype.is_float and self.combiner == "add" else widened(x)
        start = wide.dtype.type(identity(self.combiner, dtype))
        return np.asarray(combine.reduce(wide, self.axes, wide.dtype, keepdims=True, initial=start)).astype(x.dtype)
