"""Where a caller's tensor lies in its buffer."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache

from anyshape.errors import InputError

_MOST_AXES = 16  # a window or a gather doubles the rank, which must stay within NumPy's


@dataclass(frozen=True)
class Layout:
    """Dims and strides, in elements."""

    dims: tuple[int, ...]
    strides: tuple[int, ...]

    @staticmethod
    @lru_cache(maxsize=1024)
    def packed(dims: tuple[int, ...], order: tuple[int, ...] | None = None) -> Layout:
        """With no gaps, and the axes in `order` from the outermost, or row-major."""
        order = order or tuple(range(len(dims)))
        steps = {axis: math.prod(dims[inner] for inner in order[at + 1 :]) for at, axis in enumerate(order)}
        return Layout(dims, tuple(steps[axis] for axis in range(len(dims))))

    @cached_property
    def order(self) -> tuple[int, ...]:
        """The axes from the outermost in memory."""
        return tuple(sorted(range(len(self.dims)), key=lambda axis: -self.strides[axis]))

    @cached_property
    def span(self) -> int:
        """How many elements a buffer must hold."""
        return 1 + sum((dim - 1) * stride for dim, stride in zip(self.dims, self.strides))

    @cached_property
    def is_packed(self) -> bool:
        return self.steps_like(Layout.packed(self.dims, self.order).strides)

    def steps_like(self, strides: tuple[int, ...]) -> bool:
        return all(dim == 1 or a == b for dim, a, b in zip(self.dims, self.strides, strides))

    def check(self, who: str, *, written: bool, ragged: bool) -> None:
        """Each axis of an output steps over all those within it, so that no two elements share a place."""
        said = f"{who} has dims {list(self.dims)} and strides {list(self.strides)}"
        if len(self.dims) != len(self.strides):
            raise InputError(f"{said}, which differ in rank")
        if len(self.dims) > _MOST_AXES:
            raise InputError(f"{said}, but a tensor may have at most {_MOST_AXES} axes")
        if ragged and len(self.dims) != 4:
            raise InputError(f"{said}, but a ragged tensor is [batch, heads, sequence, width]")
        if ragged and self.strides[2] < self.token.span:
            raise InputError(f"{said}, but the sequence axis of a ragged tensor must step over a whole token")
        if self.span >= 1 << 56:
            raise InputError(f"{said}, which no buffer can hold")
        inner, reach = self.token if ragged else self, 1
        for axis in reversed(inner.order) if written else ():
            if inner.dims[axis] > 1 and inner.strides[axis] < reach:
                raise InputError(f"{said}, but an output's axes may not overlap or interleave")
            reach += (inner.dims[axis] - 1) * inner.strides[axis]

    @property
    def token(self) -> Layout:
        """One position in one sequence of a ragged tensor."""
        return self.sequence(1)

    def sequence(self, length: int) -> Layout:
        return Layout((1, self.dims[1], length, self.dims[3]), self.strides)
