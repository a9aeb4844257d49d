"""Tensor maps, which tell Hopper's TMA how a tensor lies. The launcher encodes them from these words."""

from __future__ import annotations

from dataclasses import dataclass

from anyshape.compiler.dtype import DType
from anyshape.compiler.shape import Dims
from anyshape.compiler.symbolic import Dim

# Where each field starts among a map's words. From BOX on they are 32-bit arrays to the driver.
IM2COL, INPUT, OFFSET, TYPE, RANK, DIMS, STRIDES, BOX, STEPS, LOWER, UPPER, WORDS = (
    0,
    1,
    2,
    3,
    4,
    5,
    10,
    14,
    19,
    24,
    27,
    30,
)

_TYPE_CODES = {
    DType.u8: 0,
    DType.i8: 0,
    DType.e4m3: 0,
    DType.e5m2: 0,
    DType.f16: 6,
    DType.bf16: 9,
    DType.f32: 11,
}  # the last rounds to tf32 as it copies


@dataclass(frozen=True)
class TensorMap:
    """Axes are innermost first, and the innermost has stride 1. Tiles land with the 128-byte swizzle.

    With `corners`, the map is in im2col mode: `box` is (channels, pixels), and the windows' origins run from the
    lower corner to the upper one, in `steps`.
    """

    input: int
    dtype: DType
    offset: Dim
    dims: Dims
    strides: Dims
    box: tuple[int, ...]
    steps: tuple[int, ...] = ()
    corners: tuple[Dims, Dims] | None = None

    @property
    def words(self) -> Dims:
        size = self.dtype.size
        fields = {
            IM2COL: (
                int(self.corners is not None),
                self.input,
                self.offset * size,
                _TYPE_CODES[self.dtype],
                len(self.dims),
            ),
            DIMS: self.dims,
            STRIDES: tuple(stride * size for stride in self.strides),
            BOX: self.box,
            STEPS: self.steps or (1,) * len(self.dims),
            **dict(zip((LOWER, UPPER), self.corners or ())),
        }
        words: list[Dim] = [0] * WORDS
        for start, values in fields.items():
            words[start : start + len(values)] = values
        return tuple(words)
