"""Turning what a caller passes into plain Python values, or into an error that names the argument."""

from __future__ import annotations

import numbers
from collections.abc import Iterable

import numpy as np

from anyshape.compiler.dtype import Array, DType
from anyshape.errors import InputError

_LARGEST = 1 << 63


def integer(value: object, what: str, least: int = -_LARGEST) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise InputError(f"{what} must be an integer, not {value!r}")
    if not least <= int(value) < _LARGEST:
        raise InputError(f"{what} must be at least {least} and fit in 64 bits, but is {value}")
    return int(value)


def items(values: object, what: str) -> list[object]:
    if isinstance(values, str | bytes | dict) or not isinstance(values, Iterable) or getattr(values, "ndim", 1) == 0:
        raise InputError(f"{what} must be a list, not {values!r}")
    return list(values)


def integers(values: object, what: str, least: int = -_LARGEST) -> tuple[int, ...]:
    return tuple(integer(value, f"each of {what}", least) for value in items(values, what))


def number(value: object, what: str) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise InputError(f"{what} must be a number, not {value!r}")
    return float(scalar(value if isinstance(value, int) else float(value), DType.f64, what))


def flag(value: object, what: str) -> bool:
    if not isinstance(value, int | np.bool_) or value not in (0, 1):
        raise InputError(f"{what} must be True or False, not {value!r}")
    return bool(value)


def text(value: object, what: str) -> str:
    if not isinstance(value, str):
        raise InputError(f"{what} must be a string, not {value!r}")
    return value


def scalar(value: object, dtype: DType, what: str) -> Array:
    """A number as an array of rank 0. A float is rounded, and an integer must be held exactly."""
    plain = value.item() if isinstance(value, np.generic) else value
    if not isinstance(plain, int | float):
        raise InputError(f"{what} must be a number, not {value!r}")
    fits = abs(plain) < 1 << 1023 or isinstance(plain, float)
    if not (fits if dtype.is_float else dtype.lowest <= plain <= dtype.highest and plain == int(plain)):
        raise InputError(f"{what} is {plain}, which is not a value of the type {dtype.value}")
    with np.errstate(over="ignore"):
        return np.array(float(plain) if dtype.is_float else int(plain)).astype(dtype.numpy)
