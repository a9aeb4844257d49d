"""Picking and bounding elements."""

from __future__ import annotations

from anyshape.compiler.symbolic import Dim
from anyshape.ops.tracing import Operand, Tensor


def take(x: Tensor, axis: int, position: Dim) -> Tensor:
    """`x[..., position, ...]` for a position that is known to be in range."""
    return x.slice(axis, position, 1).squeeze(axis)


def reverse(x: Tensor, axis: int) -> Tensor:
    return x.slice(axis, x.dims[axis] - 1, x.dims[axis], -1)


def clamp(x: Tensor, low: Operand, high: Operand) -> Tensor:
    return x.apply("max", low).apply("min", high)
