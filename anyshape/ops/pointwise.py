"""Ops that compute each element from the elements at the same index. Operands have equal dims."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from anyshape.compiler.dtype import FP8_LARGEST, Array, DType
from anyshape.compiler.ir import Op
from anyshape.compiler.shape import Shape
from anyshape.ops.scalar import SCALARS, Scalar


def widened(x: Array) -> Array:
    """An array in the type that arithmetic on it uses."""
    return x.astype(DType.of(x.dtype).arithmetic.numpy, copy=False)


@dataclass(frozen=True)
class Elementwise(Op):
    pass


@dataclass(frozen=True)
class Pointwise(Elementwise):
    """A row of the scalar table."""

    name: str

    @property
    def scalar(self) -> Scalar:
        return SCALARS[self.name]

    def shape(self, *operands: Shape) -> Shape:
        self.require(self.name in SCALARS, f"there is no scalar op '{self.name}'")
        self.require(len(operands) == self.scalar.arity, f"{self.name} takes {self.scalar.arity} operands")
        last = operands[-1]
        wanted = [DType.bool if self.name == "where" else last.dtype, last.dtype, last.dtype]
        if last.dtype not in self.scalar.types or any(
            (x.dtype, x.dims) != (t, last.dims) for x, t in zip(operands, wanted)
        ):
            self.require(False, f"{self.name} does not take {', '.join(map(str, operands))}")
        return Shape.dense(DType.bool if self.scalar.predicate else last.dtype, last.dims)

    def evaluate(self, *operands: Array) -> Array:
        result = np.asarray(self.scalar.numpy(*map(widened, operands)))
        return result if self.scalar.predicate else result.astype(operands[-1].dtype, copy=False)


@dataclass(frozen=True)
class Cast(Elementwise):
    """Convert to another type.

    A float becomes an integer by rounding towards zero and saturating, and NaN becomes 0. Integers wrap.
    A number becomes fp8 by way of fp32, to the nearest, and it saturates, even if it is infinite.
    Where it is `watched`, a kernel reports any element that is not finite as fp16.
    """

    dtype: DType
    watched: bool = False

    def shape(self, x: Shape) -> Shape:
        return Shape.dense(self.dtype, x.dims)

    def evaluate(self, x: Array) -> Array:
        if x.dtype != self.dtype.numpy and (DType.of(x.dtype).is_fp8 or self.dtype.is_fp8):
            x = x.astype(np.float32)
            if largest := FP8_LARGEST.get(self.dtype):
                x = np.asarray(x.clip(-largest, largest))
        if not (DType.of(x.dtype).is_float and self.dtype.is_integer):
            return x.astype(self.dtype.numpy)
        x, to = x.astype(np.float64), self.dtype
        inside = np.where((x > to.lowest) & (x < to.highest), x, 0).astype(to.numpy)
        lowest, highest = np.array([to.lowest, to.highest], to.numpy)
        return np.where(x <= to.lowest, lowest, np.where(x >= to.highest, highest, inside))


@dataclass(frozen=True)
class Bitcast(Elementwise):
    """The same bits as another type of the same size."""

    dtype: DType

    def shape(self, x: Shape) -> Shape:
        fits = x.dtype.size == self.dtype.size and DType.bool not in (x.dtype, self.dtype)
        self.require(fits, f"the bits of {x.dtype} are not those of {self.dtype}")
        return Shape.dense(self.dtype, x.dims)

    def evaluate(self, x: Array) -> Array:
        return x.view(self.dtype.numpy)
