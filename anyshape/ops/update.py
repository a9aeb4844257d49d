"""Writing into caches, and into the buffers that outlive a run."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from anyshape.compiler.dtype import Array, DType
from anyshape.compiler.ir import Instruction, Op
from anyshape.compiler.shape import Shape
from anyshape.compiler.symbolic import Dim
from anyshape.errors import InputError
from anyshape.ops.views import concrete, replaced


def _require_fit(op: Op, axis: int, whole: Shape, new: Shape) -> None:
    op.require(0 <= axis < whole.rank, "{} has no axis {}", whole, axis)
    alike = {(x.dtype, x.rank, replaced(x.dims, axis, 0)) for x in (whole, new)}
    op.require(len(alike) == 1, "cannot write {} into {}", new, whole)


@dataclass(frozen=True)
class WriteCache(Op):
    """`cache`, lengthened with zeros to `size` rows along an axis, with `new` from each sequence's start on.

    In the mode "linear" the new rows must fit, and in "circular" they wrap around. "last" is as "linear", but zeros
    replace the rows after them. Guards see to it that neither operand is longer than `size`.

    No kernel computes it: `place_state` makes updates of it, or else `simplify` decomposes it.
    """

    axis: int
    size: Dim
    mode: str

    def shape(self, cache: Shape, new: Shape, starts: Shape) -> Shape:
        _require_fit(self, self.axis, cache, new)
        self.require(self.mode in ("linear", "circular", "last"), "there is no mode {}", self.mode)
        fits = self.axis > 0 and (starts.dtype, starts.dims) == (DType.i64, cache.dims[:1])
        self.require(fits, "{} is not a start for each sequence of {}", starts, cache)
        return Shape.dense(cache.dtype, replaced(cache.dims, self.axis, self.size))

    def evaluate(self, cache: Array, new: Array, starts: Array) -> Array:
        size, count = concrete(self.size), new.shape[self.axis]
        result = np.zeros(concrete(replaced(cache.shape, self.axis, size)), cache.dtype)
        rows, old, fresh = (np.moveaxis(x, self.axis, 1) for x in (result, cache, new))
        rows[:, : old.shape[1]] = old
        for sequence, start in enumerate(starts.tolist()):
            if self.mode == "circular":
                rows[sequence, [(start + row) % size for row in range(count)]] = fresh[sequence]
                continue
            if count and not 0 <= start <= size - count:
                raise InputError(f"rows {start} to {start + count - 1} are out of range for a cache of {size}")
            rows[sequence, start : start + count] = fresh[sequence]
            if self.mode == "last":
                rows[sequence, start + count :] = 0
        return result


@dataclass(frozen=True)
class Update(Op):
    """`buffer` with `new` written from `start` on along an axis. A guard sees to it that it fits.

    With `rows`, each element goes that far past `start` instead. One that would miss the buffer is an error, and is
    not written.

    A kernel writes only `new`, and does so in the buffer itself. So the buffer belongs to a state, and its other
    readers keep to the part that is not written, or are earlier updates.
    """

    axis: int
    start: Dim

    def shape(self, buffer: Shape, new: Shape, rows: Shape | None = None) -> Shape:
        _require_fit(self, self.axis, buffer, new)
        self.require(buffer.is_dense, "cannot write into the view {}", buffer)
        self.require(rows is None or (rows.dtype, rows.dims) == (DType.i64, new.dims), "it needs a row an element")
        return buffer

    def evaluate(self, buffer: Array, new: Array, rows: Array | None = None) -> Array:
        result, start = buffer.copy(), concrete(self.start)
        if rows is None:
            result[(slice(None),) * self.axis + (slice(start, start + new.shape[self.axis]),)] = new
        elif ((rows < 0) | (rows >= buffer.shape[self.axis] - start)).any():
            raise InputError("a position is out of range for the cache")
        else:
            np.put_along_axis(result, start + rows, new, self.axis)
        return result


def written(x: Instruction) -> Instruction:
    """The elements that a kernel computes for `x`."""
    return x.inputs[1] if isinstance(x.op, Update) else x
