"""Whether arithmetic on sizes, which symbolic integers do exactly, fits the type that a model does it in.

A symbol need have no bounds, so little can be proved. A value is folded if it fits at every ordinary size, and a guard
then catches the extraordinary ones. Any other value is left to a kernel, which wraps or rounds as the type does.
"""

from __future__ import annotations

import math
from collections import Counter

import ml_dtypes
import numpy as np

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.ir import Guard
from anyshape.compiler.symbolic import Dim

# Ordinary sizes: one of them is this long, and the others are up to _SHORT.
_LONG = {DType.i32: 1 << 18, DType.i64: 1 << 24, DType.f32: 1 << 13, DType.f64: 1 << 24}
_SHORT = 1 << 7
_DEGREE = 8  # the most factors in a term
_LARGEST_FACTOR = 1 << 31  # of a symbol with no bounds, so that only a size beyond 2³² can overflow int64


def _range(dtype: DType) -> tuple[int, int]:
    """The whole numbers that a type holds with no gaps."""
    if dtype.is_float:
        most = 2 << ml_dtypes.finfo(dtype.numpy).nmant  # type: ignore[no-untyped-call]
        return -most, most
    return (0, 1) if dtype == DType.bool else (int(np.iinfo(dtype.numpy).min), int(np.iinfo(dtype.numpy).max))


def _ordinary_reach(x: Dim, long: int) -> float:
    reach = 0.0
    for monomial, c in sym.terms(x).items():
        powers = [(max(-atom.lo, atom.hi), power) for atom, power in Counter(monomial).items()]
        short = math.prod(min(bound, _SHORT) ** power for bound, power in powers)
        gain = max(((min(bound, long) / min(bound, _SHORT)) ** power for bound, power in powers if bound), default=1)
        reach += abs(c) * short * gain
    return reach


def fits(x: Dim, dtype: DType) -> bool:
    lo, hi = _range(dtype)
    if lo <= sym.lower(x) and sym.upper(x) <= hi:
        return True
    modest = all(abs(c) <= _LARGEST_FACTOR for c in sym.terms(x).values()) and len(next(iter(sym.terms(x)))) <= _DEGREE
    return dtype in _LONG and modest and _ordinary_reach(x, _LONG[dtype]) <= hi


def overflow_guards(x: Dim, dtype: DType, nodes: tuple[str, ...]) -> list[Guard]:
    """For a value that `fits`. Only int32 has any: a float merely rounds, and the host checks guards in int64."""
    if dtype != DType.i32:
        return []
    lo, hi = _range(dtype)
    reason = "".join(f"node '{node}', " for node in nodes[:1]) + "arithmetic on sizes in int32"
    return [Guard(lo, "<=", x, reason)] * (sym.lower(x) < lo) + [Guard(x, "<=", hi, reason)] * (sym.upper(x) > hi)
