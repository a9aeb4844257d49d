"""The choices that descriptors offer. Wherever a member is asked for, its name will do, in any case."""

from __future__ import annotations

from enum import Enum, auto
from typing import Any, TypeVar

import numpy as np

from anyshape.compiler.dtype import DType
from anyshape.errors import InputError

Choice = TypeVar("Choice", bound=Enum)


class DataType(Enum):
    NOT_SET = None
    FLOAT = DType.f32
    DOUBLE = DType.f64
    HALF = DType.f16
    BFLOAT16 = DType.bf16
    INT8 = DType.i8
    UINT8 = DType.u8
    INT32 = DType.i32
    INT64 = DType.i64
    BOOLEAN = DType.bool


class NanPropagation(Enum):
    PROPAGATE_NAN = auto()
    NOT_PROPAGATE_NAN = auto()


class ConvolutionMode(Enum):
    CROSS_CORRELATION = auto()
    CONVOLUTION = auto()


class ReductionMode(Enum):
    ADD = auto()
    MUL = auto()
    MIN = auto()
    MAX = auto()
    AMAX = auto()
    AVG = auto()
    NORM1 = auto()
    NORM2 = auto()
    MUL_NO_ZEROS = auto()


class ResampleMode(Enum):
    MAXPOOL = auto()
    AVGPOOL_INCLUDE_PADDING = auto()
    AVGPOOL_EXCLUDE_PADDING = auto()


class InterpolationMode(Enum):
    NEAREST = auto()
    BILINEAR = auto()


class PaddingMode(Enum):
    ZEROS = auto()
    BORDER = auto()
    REFLECTION = auto()


class RNNMode(Enum):
    RELU = auto()
    TANH = auto()
    GRU = auto()
    LSTM = auto()


class NormFwdPhase(Enum):
    INFERENCE = auto()
    TRAINING = auto()


class DiagonalAlignment(Enum):
    TOP_LEFT = auto()
    BOTTOM_RIGHT = auto()


class HeuristicMode(Enum):
    A = auto()
    B = auto()
    FALLBACK = auto()


class BuildPlanPolicy(Enum):
    HEURISTICS_CHOICE = auto()
    ALL = auto()


def member(kind: type[Choice], value: object, what: str) -> Choice:
    if isinstance(value, kind):
        return value
    if isinstance(value, str) and value.upper() in kind.__members__:
        return kind[value.upper()]
    raise InputError(f"{what} must be a {kind.__name__} ({', '.join(kind.__members__)}), not {value!r}")


def data_type_of(value: Any) -> DataType:
    """A member, its name, None for NOT_SET, or a type of NumPy's or PyTorch's."""
    scalar_type = isinstance(value, type) and issubclass(value, np.generic)
    name = value.__name__ if scalar_type else str(value).removeprefix("torch.")
    same = (x for x in DataType if (x.value.value if x.value else "None") == name)
    return next(same, None) or member(DataType, value, "a data type")
