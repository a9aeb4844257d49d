"""What code generation needs to know about each GPU: a row of capabilities. No schedule asks who made a card."""

from __future__ import annotations

import re
import warnings
from dataclasses import dataclass, replace

from anyshape.compiler.dtype import DType
from anyshape.errors import InputError


@dataclass(frozen=True)
class Card:
    name: str
    platform: str  # the package that has its compiler, its runtime and its intrinsics
    wave: int  # threads that run in lockstep
    shared: int  # the most shared memory (LDS) that a block may have, in bytes
    units: int  # the multiprocessors of a typical such card, for which variants are shortlisted
    most_threads: int = 256  # that a loop kernel's block gains by having
    matrix: str | None = None  # the family of a wave's matrix instructions, which names its atom's header
    matrix_types: tuple[DType, ...] = ()  # the operands that they take as they are
    tf32: bool = False  # whether they take fp32 rounded to tf32
    int8: bool = False  # whether they take bytes, in any mix of signs, and give exact i32 sums
    fp8: bool = False  # whether they take e4m3 and e5m2, in any mix
    dot4: str = "plain_dot4"  # its instruction for the sum of four products of bytes, as its bytes.hpp names it
    deep_unrolling: bool = False  # whether many masked loads can be under way without spilling their masks
    async_copies: bool = False  # whether it has cp.async
    wgmma: bool = False  # whether it has warpgroup matrix instructions, TMA and clusters
    dependent_launch: bool = False  # whether a kernel may start while the one before it runs
    dies: int = 1  # to which adjacent blocks are dealt in turn, each with an L2 cache of its own
    lookahead: int = 0  # how far ahead in the weights, in bytes, products fetch into the L2 cache
    cost_error: float = 0.3  # the fraction by which `anyshape tune` may change a cost; 0 if they were fitted on it

    @property
    def matrix_bytes(self) -> tuple[DType, ...]:
        """The 8-bit operands that its matrix instructions take."""
        return BYTES * self.int8 + (DType.e4m3, DType.e5m2) * self.fp8


BYTES = (DType.i8, DType.u8)
_KIB = 1024
_HALVES = (DType.f16, DType.bf16)
_GCN = Card("GCN", "amd", wave=64, shared=64 * _KIB, units=60)
_CDNA = replace(
    _GCN, name="CDNA", units=104, matrix="mfma", matrix_types=(*_HALVES, DType.f32), int8=True, dot4="sdot4"
)
_RDNA = Card("RDNA", "amd", wave=32, shared=64 * _KIB, units=80)
_RDNA3 = replace(_RDNA, name="RDNA 3", matrix="wmma", matrix_types=_HALVES, int8=True, dot4="sudot4")
_RDNA4 = replace(_RDNA3, name="RDNA 4", matrix="wmma12", fp8=True)
_TURING = Card(
    "Turing", "nvidia", 32, 64 * _KIB, 40, 1024, "mma", (DType.f16,), int8=True, dot4="dp4a", deep_unrolling=True
)
_AMPERE = replace(
    _TURING, name="Ampere", shared=99 * _KIB, units=84, matrix_types=_HALVES, tf32=True, async_copies=True
)
_HOPPER = replace(_AMPERE, name="Hopper", fp8=True, wgmma=True, dependent_launch=True, lookahead=4 << 20)
_BLACKWELL = replace(_AMPERE, name="Blackwell", units=170, fp8=True, dependent_launch=True)

CARDS = {
    card.name: card
    for card in [
        replace(_CDNA, name="gfx908", units=120),
        replace(_CDNA, name="gfx90a"),
        replace(_CDNA, name="gfx942", units=304, dies=8, fp8=True),
        replace(_CDNA, name="gfx950", shared=160 * _KIB, units=256, dies=8, fp8=True),
        replace(_RDNA, name="gfx1030", dot4="sdot4"),
        replace(_RDNA3, name="gfx1100", units=96),
        replace(_RDNA3, name="gfx1101", units=60),
        replace(_RDNA3, name="gfx1102", units=32),
        replace(_RDNA3, name="gfx1103", units=12),
        replace(_RDNA3, name="gfx1150", units=16),
        replace(_RDNA3, name="gfx1151", units=40),
        replace(_RDNA3, name="gfx1152", units=8),
        replace(_RDNA3, name="gfx1153", units=4),
        replace(_RDNA4, name="gfx1200", units=32),
        replace(_RDNA4, name="gfx1201", units=64),
        replace(_TURING, name="sm_75"),
        replace(_AMPERE, name="sm_80", shared=163 * _KIB, units=108),
        replace(_AMPERE, name="sm_86"),
        replace(_AMPERE, name="sm_87", shared=163 * _KIB, units=16),
        replace(_AMPERE, name="sm_89", units=128, fp8=True),
        replace(_HOPPER, name="sm_90", shared=227 * _KIB, units=132, cost_error=0),
        replace(_BLACKWELL, name="sm_100", shared=227 * _KIB, units=148),
        replace(_BLACKWELL, name="sm_103", shared=227 * _KIB, units=148),
        replace(_BLACKWELL, name="sm_120"),
        replace(_BLACKWELL, name="sm_121", units=48),
    ]
}

_FAMILIES = {  # the first whose pattern matches. Each has only what all of its members have
    r"gfx9[45][0-9a-f]": _CDNA,
    r"gfx[0-9a-f]{3}": _GCN,
    r"gfx11[0-5][0-9a-f]": _RDNA3,
    r"gfx120[0-9a-f]": _RDNA4,
    r"gfx[0-9a-f]{4}": _RDNA,
    r"sm_7[5-9]": _TURING,
    r"sm_8[0-9]": _AMPERE,
    r"sm_(9|[1-9][0-9])[0-9]": _BLACKWELL,
}


def find_card(name: str) -> Card:
    """A card that is not in the table gets its family's kernels."""
    if name in CARDS:
        return CARDS[name]
    for pattern, family in _FAMILIES.items():
        if re.fullmatch(pattern, name):
            cores = "" if family.matrix else ", with no matrix cores"
            warnings.warn(f"{name} is not a known card, so it gets the kernels for {family.name}{cores}", stacklevel=2)
            return replace(family, name=name)
    if re.fullmatch(r"sm_[0-9]{2}", name):
        raise InputError(f"{name} is too old: CUDA 13 starts at sm_75")
    raise InputError(f"'{name}' is no GPU architecture: they are named like gfx942 or sm_90")
