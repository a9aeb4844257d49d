"""Writing into a buffer that outlives a run."""

from __future__ import annotations

from dataclasses import dataclass

from anyshape.compiler.dtype import Array
from anyshape.compiler.ir import Instruction, Op
from anyshape.compiler.shape import Dims, Index, Shape
from anyshape.compiler.symbolic import Dim
from anyshape.ops.views import concrete, replaced


@dataclass(frozen=True)
class Update(Op):
    """`buffer` with `new` written from `start` on along an axis. A guard sees to it that it fits.

    A kernel writes only `new`, and does so in the buffer itself. So the buffer is an input that belongs to a state,
    and its other readers keep to the part before `start`.
    """

    axis: int
    start: Dim

    def shape(self, buffer: Shape, new: Shape) -> Shape:
        self.require(0 <= self.axis < buffer.rank, "{} has no axis {}", buffer, self.axis)
        alike = {(x.dtype, x.rank, replaced(x.dims, self.axis, 0)) for x in (buffer, new)}
        self.require(buffer.is_dense and len(alike) == 1, "cannot write {} into {}", new, buffer)
        return buffer

    def evaluate(self, buffer: Array, new: Array) -> Array:
        result, start = buffer.copy(), concrete(self.start)
        result[(slice(None),) * self.axis + (slice(start, start + new.shape[self.axis]),)] = new
        return result

    def result_index(self, index: Index, source: Dims) -> Index:
        """Where an element of `new` goes."""
        return replaced(index, self.axis, self.start + index[self.axis])


def written(x: Instruction) -> Instruction:
    """The elements that a kernel computes for `x`."""
    return x.inputs[1] if isinstance(x.op, Update) else x
