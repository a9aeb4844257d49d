"""The memory in which a state keeps its tensors between runs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from anyshape.compiler.dtype import Array
from anyshape.targets.cpu.memory import zeroed_bytes


def with_size(shape: Sequence[int], axis: int, size: int) -> tuple[int, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])


class Storage:
    """Makes the tensors that an executable takes where they lie. These are in host memory; a GPU has its own.

    All have `shape` and `dtype`, and `np.asarray` reads them. No method changes a tensor that it is given.
    """

    def empty(self, shape: Sequence[int], dtype: np.dtype[Any]) -> Any:
        return zeroed_bytes(math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)

    def hollow(self, shape: Sequence[int]) -> Any:
        """A tensor of bytes that has a dim of 0, and so needs no memory."""
        return np.empty(shape, np.uint8)

    def placed(self, x: Array) -> Any:
        result = self.empty(x.shape, x.dtype)
        result[...] = x
        return result

    def resized(self, x: Any, axis: int, size: int, kept: int) -> Any:
        """A tensor of another `size` along an axis, which starts with `kept` places of `x`. The rest is undefined."""
        result, head = self.empty(with_size(x.shape, axis, size), x.dtype), (slice(None),) * axis + (slice(kept),)
        result[head] = x[head]
        return result

    def taken(self, x: Any, axis: int, indices: Sequence[int]) -> Any:
        """As `np.take`, for indices that are known to lie from 0 up to the axis's size."""
        result = self.empty(with_size(x.shape, axis, len(indices)), x.dtype)
        return np.take(x, np.asarray(indices, np.intp), axis, result, "clip")

    def for_caller(self, outputs: list[Any], inputs: Sequence[Any]) -> list[Any]:
        """A run's outputs as they would be if the caller's `inputs` had been its only ones."""
        return outputs
