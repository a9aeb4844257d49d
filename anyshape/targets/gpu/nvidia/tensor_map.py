"""Tensor maps, which tell Hopper's TMA how a tensor lies. The launcher encodes them from these words."""

from __future__ import annotations

from dataclasses import dataclass

from anyshape.compiler.dtype import DType
from anyshape.compiler.shape import Dims
from anyshape.compiler.symbolic import Dim
from anyshape.ops.views import concrete

# Where each field starts among a map's words. From BOX on they are 32-bit arrays to the driver.
IM2COL, INPUT, OFFSET, TYPE, RANK, SWIZZLE, DIMS, STRIDES = 0, 1, 2, 3, 4, 5, 6, 11
BOX, STEPS, LOWER, UPPER, WORDS = 15, 20, 25, 28, 31

_SWIZZLE_CODES = {32: 1, 64: 2, 128: 3}  # by the bytes of a tile's row
_TYPE_CODES = {
    DType.u8: 0,
    DType.i8: 0,
    DType.e4m3: 0,
    DType.e5m2: 0,
    DType.f16: 6,
    DType.bf16: 9,
    DType.f32: 7,
}
_ROUNDS_TO_TF32 = 11


@dataclass(frozen=True)
class TensorMap:
    """Axes are innermost first, and the innermost has stride 1. A tile lands with a swizzle of its own width.

    With `corners`, the map is in im2col mode: `box` is (channels, pixels), and the windows' origins run from the
    lower corner to the upper one, in `steps`.
    """

    input: int
    dtype: DType
    offset: Dim
    dims: Dims
    strides: Dims
    box: Dims
    steps: tuple[int, ...] = ()
    corners: tuple[Dims, Dims] | None = None
    as_tf32: bool = False  # whether fp32 is rounded as it is copied

    @property
    def words(self) -> Dims:
        size = self.dtype.size
        fields = {
            IM2COL: (
                int(self.corners is not None),
                self.input,
                self.offset * size,
                _ROUNDS_TO_TF32 if self.as_tf32 else _TYPE_CODES[self.dtype],
                len(self.dims),
            ),
            SWIZZLE: (_SWIZZLE_CODES[concrete(self.box[0]) * size],),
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
