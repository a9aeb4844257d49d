"""Where along one axis of an operand a weight lies, told from a hash of each of their cross-sections.

Passes join weights side by side, and interleave them so that a thread holds the columns that an epilogue combines.
Either way the positions are a sum of multiples of strides, which a few numbers describe.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np

from anyshape.compiler.dtype import Array

_PROBES = np.arange(32) * (5**0.5 - 1) / 2 % 1  # fractions of a length, in step with no axis
_FACTORS = np.cumprod(np.full(len(_PROBES), 0x9E3779B97F4A7C15, np.uint64))


def bits(x: Array) -> Array:
    return x.view(f"u{x.itemsize}")


@lru_cache(maxsize=256)
def _probes(length: int) -> Array:
    return np.unique((_PROBES * length).astype(np.intp))


def hashes(x: Array, dims: tuple[int, int, int], dtype: np.dtype[Any], count: int | None = None) -> Array:
    """With `x` read as `dims` of `dtype`: for the first positions of the middle axis, a hash of some elements there."""
    outer, length, inner = dims
    rows, columns = np.divmod(_probes(outer * inner), inner)
    places = (rows * length * inner + columns)[:, None] + np.arange(count or length) * inner
    probed = bits(x[np.unravel_index(places, x.shape)].astype(dtype))
    return np.asarray((probed * _FACTORS[: len(rows), None]).sum(0, np.uint64))


def run_of(wanted: Array, found: Array, free: Array) -> int | None:
    """The first free position from which the hashes `found` are those `wanted`."""
    starts = np.flatnonzero(free[: len(found) - len(wanted) + 1])
    for offset in _probes(len(wanted))[:8]:
        starts = starts[found[starts + offset] == wanted[offset]]
    return next((int(x) for x in starts if np.array_equal(found[x : x + len(wanted)], wanted)), None)


def lattice_of(wanted: Array, found: Array, free: Array) -> tuple[int, list[int], list[int]] | None:
    """A start, and counts and strides from the outermost on, that reach the `wanted` hashes at free positions."""
    order = np.flatnonzero(free)[np.argsort(found[free], kind="stable")]
    if len(order) < len(wanted):
        return None
    positions = order[np.minimum(np.searchsorted(found[order], wanted), len(order) - 1)]
    if not np.array_equal(found[positions], wanted):
        return None
    counts, strides = list[int](), list[int]()
    while len(positions) > 1:
        gaps = np.diff(positions)
        count = 1 + int(np.argmax(np.append(gaps != gaps[0], True)))
        if len(positions) % count or (np.diff(positions.reshape(-1, count)) != gaps[0]).any():
            return None
        counts.insert(0, count)
        strides.insert(0, int(gaps[0]))
        positions = positions[::count]
    return int(positions[0]), counts, strides
