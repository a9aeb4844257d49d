"""Element types."""

from __future__ import annotations

from enum import Enum
from functools import cache, cached_property
from typing import Any, TypeAlias

import numpy as np

from anyshape.errors import ModelError

Array: TypeAlias = np.ndarray[Any, Any]


class DType(Enum):
    """An element type, named as in IR text."""

    bool = "bool"
    i8 = "int8"
    i16 = "int16"
    i32 = "int32"
    i64 = "int64"
    u8 = "uint8"
    u16 = "uint16"
    u32 = "uint32"
    u64 = "uint64"
    e4m3 = "float8_e4m3fn"
    e5m2 = "float8_e5m2"
    f16 = "float16"
    bf16 = "bfloat16"
    f32 = "float32"
    f64 = "float64"

    def __init__(self, name: str) -> None:
        self.is_fp8 = name.startswith("float8")
        self.size = 1 if self.is_fp8 else np.dtype(name.replace("bfloat", "float")).itemsize
        self.is_float = "float" in name
        self.is_integer = "int" in name
        self.is_signed = name.startswith("int")
        self.is_half = self.is_float and self.size == 2
        self.is_short_float = self.is_half or self.is_fp8
        self.is_byte = self.size == 1 and name != "bool"  # a quantised code, be it an integer or a float

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        if self is DType.bf16 or self.is_fp8:
            import ml_dtypes  # noqa: F401 - it teaches NumPy the name; late, as its release 0.7.0 takes seconds to import
        return np.dtype(str(self.value))

    @staticmethod
    @cache  # NumPy works a type's name out in Python, each time that it is asked
    def of(dtype: np.dtype[Any]) -> DType:
        try:
            return DType(dtype.name)
        except ValueError:
            raise ModelError(f"the element type {dtype.name} is not supported") from None

    @property
    def arithmetic(self) -> DType:
        """The type in which kernels compute: 8- and 16-bit floats are only a storage format."""
        return DType.f32 if self.is_short_float else self

    @property
    def accumulator(self) -> DType:
        """The type in which products of this type are summed."""
        return DType.i32 if self.is_integer and self.size < 4 else self.arithmetic

    @property
    def lowest(self) -> int | float:
        return -np.inf if self.is_float else int(np.iinfo(self.numpy).min) if self.is_integer else 0

    @property
    def highest(self) -> int | float:
        return np.inf if self.is_float else int(np.iinfo(self.numpy).max) if self.is_integer else 1

    def __repr__(self) -> str:
        return self.name

    __str__ = __repr__


FP8_LARGEST = {DType.e4m3: 448.0, DType.e5m2: 57344.0}  # finite, and so where a cast saturates
HALVES: dict[str | None, DType] = {"fp16": DType.f16, "bf16": DType.bf16}  # by precision
