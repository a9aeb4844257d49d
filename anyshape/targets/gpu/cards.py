"""What code generation needs to know about each GPU: a row of capabilities. No schedule asks who made a card."""

from __future__ import annotations

import re
import warnings
from dataclasses import dataclass, replace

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
    deep_unrolling: bool = False  # whether many masked loads can be under way without spilling their masks
    wgmma: bool = False  # whether it has warpgroup matrix instructions, TMA and clusters
    dependent_launch: bool = False  # whether a kernel may start while the one before it runs
    lookahead: int = 0  # how far ahead in the weights, in bytes, products fetch into the L2 cache


_KIB = 1024
_CDNA = Card("gfx9", "amd", wave=64, shared=64 * _KIB, units=104, matrix="mfma")
_RDNA = Card("gfx10", "amd", wave=32, shared=64 * _KIB, units=80)
_AMPERE = Card("sm_8", "nvidia", 32, shared=99 * _KIB, units=84, most_threads=1024, matrix="mma", deep_unrolling=True)

CARDS = {
    card.name: card
    for card in [
        replace(_CDNA, name="gfx90a"),
        replace(_CDNA, name="gfx942", units=304),
        replace(_RDNA, name="gfx1030"),
        replace(_RDNA, name="gfx1100", units=96, matrix="wmma"),
        replace(_RDNA, name="gfx1101", units=60, matrix="wmma"),
        replace(_RDNA, name="gfx1102", units=32, matrix="wmma"),
        replace(_RDNA, name="gfx1151", units=40, matrix="wmma"),
        replace(_RDNA, name="gfx1200", units=32, matrix="wmma12"),
        replace(_RDNA, name="gfx1201", units=64, matrix="wmma12"),
        replace(_AMPERE, name="sm_80", shared=163 * _KIB, units=108),
        replace(_AMPERE, name="sm_86"),
        replace(_AMPERE, name="sm_87", shared=163 * _KIB, units=16),
        replace(_AMPERE, name="sm_89", units=128),
        replace(
            _AMPERE, name="sm_90", shared=227 * _KIB, units=132, wgmma=True, dependent_launch=True, lookahead=8 << 20
        ),
    ]
}


def find_card(name: str) -> Card:
    """A card that is not in the table gets the portable kernels."""
    if name in CARDS:
        return CARDS[name]
    if not re.fullmatch(r"gfx[0-9a-f]{3,4}|sm_[0-9]{2,3}", name):
        raise InputError(f"'{name}' is no GPU architecture: they are named like gfx942 or sm_90")
    warnings.warn(f"{name} is not a known card, so it gets portable kernels with no matrix cores", stacklevel=2)
    family = _AMPERE if name.startswith("sm_") else _CDNA if len(name) == len("gfx942") else _RDNA
    return replace(family, name=name, shared=48 * _KIB, matrix=None)
