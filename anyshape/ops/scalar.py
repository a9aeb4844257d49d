"""The scalar ops, one row each.

A row gives the types that an op takes and its NumPy meaning. It reaches the compiled targets in one of three ways:
as a function of the C maths library (`libm`), as a formula over other rows (`formula`), or, with neither, as an
instruction that both kernel printers know.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from anyshape.compiler.dtype import Array, DType
from anyshape.errors import InputError

# fp8 is only moved, cast and multiplied as matrices.
FLOATS = frozenset(t for t in DType if t.is_float and not t.is_fp8)
INTEGERS = frozenset(t for t in DType if t.is_integer)
NUMBERS = FLOATS | INTEGERS
BITS = INTEGERS | {DType.bool}
ANY = frozenset(DType)


@dataclass(frozen=True)
class Scalar:
    name: str
    arity: int
    types: frozenset[DType]
    numpy: Callable[..., Any]
    libm: str | None = None
    formula: Callable[..., Any] | None = None  # takes `f`, which applies a row by name, and then the operands
    predicate: bool = False  # the result is a bool

    @property
    def is_costly(self) -> bool:
        """Whether storing a result beats computing it many times."""
        return self.name in ("div", "rem", "pow", "sigmoid") or self.libm not in (None, "floor", "ceil", "rint")


def _divisor(b: Array) -> Array:
    if b.dtype.kind != "f" and not b.all():
        raise InputError("integer division by zero")
    return b


def _divide(a: Array, b: Array) -> Any:
    """Integers round towards zero."""
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, _divisor(b))) // b


def _power(a: Array, b: Array) -> Any:
    """A negative power of an integer rounds towards zero."""
    if a.dtype.kind == "f":
        return np.power(a, b)
    return np.where(b < 0, np.where(np.abs(a) == 1, np.power(a, b & 1), 0), np.power(a, np.maximum(b, 0)))


def _erf(x: Array) -> Any:
    return np.fromiter(map(math.erf, x.ravel().tolist()), np.float64, x.size).reshape(x.shape)


_ROWS = [
    Scalar("add", 2, NUMBERS, np.add),
    Scalar("sub", 2, NUMBERS, np.subtract),
    Scalar("mul", 2, NUMBERS, np.multiply),
    Scalar("fma", 3, NUMBERS, lambda a, b, c: a * b + c),  # a target may round the product or not
    Scalar("div", 2, NUMBERS, _divide),
    Scalar("rem", 2, NUMBERS, lambda a, b: np.fmod(a, _divisor(b))),  # has the sign of the dividend
    Scalar("pow", 2, NUMBERS, _power),
    Scalar("neg", 1, NUMBERS, np.negative),
    Scalar("abs", 1, NUMBERS, np.abs),
    Scalar("min", 2, ANY, np.minimum),  # NaN wins
    Scalar("max", 2, ANY, np.maximum),
    Scalar("and", 2, BITS, np.bitwise_and),
    Scalar("or", 2, BITS, np.bitwise_or),
    Scalar("xor", 2, BITS, np.bitwise_xor),
    Scalar("not", 1, BITS, np.invert),
    Scalar("shl", 2, INTEGERS, np.left_shift),  # a count that is negative or the width or more shifts every bit out
    Scalar("shr", 2, INTEGERS, np.right_shift),
    Scalar("eq", 2, ANY, np.equal, predicate=True),
    Scalar("lt", 2, NUMBERS, np.less, predicate=True),
    Scalar("le", 2, NUMBERS, np.less_equal, predicate=True),
    Scalar("where", 3, ANY, np.where),
    Scalar("isnan", 1, FLOATS, np.isnan, formula=lambda f, x: f("not", f("eq", x, x)), predicate=True),
    Scalar("relu", 1, NUMBERS, lambda x: np.maximum(x, 0), formula=lambda f, x: f("max", x, 0)),
    Scalar("sigmoid", 1, FLOATS, lambda x: 1 / (1 + np.exp(-x)), formula=lambda f, x: 1 / (1 + f("exp", -x))),
    Scalar("floor", 1, FLOATS, np.floor, libm="floor"),
    Scalar("ceil", 1, FLOATS, np.ceil, libm="ceil"),
    Scalar("round", 1, FLOATS, np.rint, libm="rint"),  # ties go to even
    Scalar("sqrt", 1, FLOATS, np.sqrt, libm="sqrt"),
    Scalar("exp", 1, FLOATS, np.exp, libm="exp"),
    Scalar("expm1", 1, FLOATS, np.expm1, libm="expm1"),
    Scalar("log", 1, FLOATS, np.log, libm="log"),
    Scalar("log1p", 1, FLOATS, np.log1p, libm="log1p"),
    Scalar("erf", 1, FLOATS, _erf, libm="erf"),
    Scalar("sin", 1, FLOATS, np.sin, libm="sin"),
    Scalar("cos", 1, FLOATS, np.cos, libm="cos"),
    Scalar("tan", 1, FLOATS, np.tan, libm="tan"),
    Scalar("asin", 1, FLOATS, np.arcsin, libm="asin"),
    Scalar("acos", 1, FLOATS, np.arccos, libm="acos"),
    Scalar("atan", 1, FLOATS, np.arctan, libm="atan"),
    Scalar("sinh", 1, FLOATS, np.sinh, libm="sinh"),
    Scalar("cosh", 1, FLOATS, np.cosh, libm="cosh"),
    Scalar("tanh", 1, FLOATS, np.tanh, libm="tanh"),
    Scalar("asinh", 1, FLOATS, np.arcsinh, libm="asinh"),
    Scalar("acosh", 1, FLOATS, np.arccosh, libm="acosh"),
    Scalar("atanh", 1, FLOATS, np.arctanh, libm="atanh"),
]
SCALARS = {row.name: row for row in _ROWS}
