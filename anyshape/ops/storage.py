"""Storage types: codes of a few bits that stand for numbers. They take no arithmetic, and only `Dequantize` reads them.

Codes fill the cells of an integer tensor along its last axis, the lowest bits first.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from anyshape.compiler.dtype import Array, DType


@dataclass(frozen=True, eq=False)
class Storage:
    bits: int

    def value(self, code: int) -> float:
        raise NotImplementedError

    @cached_property
    def values(self) -> Array:
        """Of all the codes, in order."""
        return np.array([self.value(code) for code in range(1 << self.bits)], np.float32)


@dataclass(frozen=True, eq=False)
class Integer(Storage):
    signed: bool

    @property
    def middle(self) -> int:
        return 1 << self.bits - 1

    def value(self, code: int) -> float:
        return (code ^ self.middle) - self.middle if self.signed else code


@dataclass(frozen=True, eq=False)
class Minifloat(Storage):
    """A sign, an exponent and a mantissa, with subnormals. The codes in `special` are exceptions."""

    mantissa: int
    bias: int
    special: dict[int, float] = field(default_factory=dict)

    @property
    def least(self) -> float:
        """The step between subnormals."""
        return 2.0 ** (1 - self.bias - self.mantissa)

    def value(self, code: int) -> float:
        sign, magnitude = divmod(code, 1 << self.bits - 1)
        exponent, fraction = divmod(magnitude, 1 << self.mantissa)
        steps = (fraction + (1 << self.mantissa)) << exponent - 1 if exponent else fraction
        return self.special.get(code, (-self.least if sign else self.least) * steps)


@dataclass(frozen=True, eq=False)
class Codebook(Storage):
    entries: tuple[float, ...]

    def value(self, code: int) -> float:
        return self.entries[code]


_E5M2 = {0x7C: math.inf, 0xFC: -math.inf} | {top + low: math.nan for top in (0x7C, 0xFC) for low in (1, 2, 3)}
_BNB_FP4 = (0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4)
_NF4 = (
    -1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0,
    0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1,
)  # fmt: skip

FP8 = {  # those that are element types too, since matrix units multiply them
    DType.e4m3: Minifloat(8, 3, 7, {0x7F: math.nan, 0xFF: math.nan}),
    DType.e5m2: Minifloat(8, 2, 15, _E5M2),
}

# Under ONNX's names, and then the two types of bitsandbytes.
STORAGE: dict[str, Storage] = {
    **{f"{'u' * (not signed)}int{bits}": Integer(bits, signed) for bits in (2, 4, 8) for signed in (False, True)},
    "float4e2m1": Minifloat(4, 1, 1),
    "float8e4m3fn": FP8[DType.e4m3],
    "float8e4m3fnuz": Minifloat(8, 3, 8, {0x80: math.nan}),
    "float8e5m2": FP8[DType.e5m2],
    "float8e5m2fnuz": Minifloat(8, 2, 16, {0x80: math.nan}),
    "fp4": Codebook(4, (*_BNB_FP4, *(-x for x in _BNB_FP4))),
    "nf4": Codebook(4, _NF4),
}


def unpack(cells: Array, bits: int) -> Array:
    """The codes in some cells, a byte each."""
    whole = cells.view(np.uint8) if cells.itemsize == 1 else np.ascontiguousarray(cells).view(np.uint8)
    if bits == 8:
        return whole
    parts = [whole >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return np.stack(parts, -1).reshape(*whole.shape[:-1], whole.shape[-1] * len(parts))


def pack(codes: Array, bits: int) -> Array:
    """The low bits of some bytes, in 32-bit cells. Codes of 8 bits are their own cells."""
    if bits == 8:
        return codes
    cells = np.zeros((*codes.shape[:-1], -(-codes.shape[-1] * bits // 32) * 4), np.uint8)
    for at in range(8 // bits):
        part = codes[..., at :: 8 // bits].view(np.uint8)
        cells[..., : part.shape[-1]] |= (part & (1 << bits) - 1) << at * bits
    return cells.view(np.uint32)
