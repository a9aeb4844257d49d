"""What code generation needs to know about each GPU."""

from __future__ import annotations

import re
import warnings
from dataclasses import dataclass

from anyshape.errors import InputError


@dataclass(frozen=True)
class Card:
    name: str
    wave: int  # threads that run in lockstep
    shared: int  # the most shared memory (LDS) that a block may have, in bytes
    matrix: str | None = None  # the family of its matrix instructions
    lookahead: int = 0  # how far ahead in the weights, in bytes, products fetch into the L2 cache

    @property
    def is_nvidia(self) -> bool:
        return self.name.startswith("sm_")

    @property
    def overlaps(self) -> bool:
        """Whether a kernel may start while the one before it runs."""
        return self.is_nvidia and int(self.name[3:]) >= 90


_KIB = 1024
CARDS = {
    card.name: card
    for card in [
        Card("gfx90a", 64, 64 * _KIB, "mfma"),
        Card("gfx942", 64, 64 * _KIB, "mfma"),
        Card("gfx1030", 32, 64 * _KIB),
        *(Card(name, 32, 64 * _KIB, "wmma") for name in ("gfx1100", "gfx1101", "gfx1102", "gfx1151")),
        *(Card(name, 32, 64 * _KIB, "wmma12") for name in ("gfx1200", "gfx1201")),
        Card("sm_80", 32, 163 * _KIB, "mma"),
        Card("sm_86", 32, 99 * _KIB, "mma"),
        Card("sm_87", 32, 163 * _KIB, "mma"),
        Card("sm_89", 32, 99 * _KIB, "mma"),
        Card("sm_90", 32, 227 * _KIB, "wgmma", lookahead=8 << 20),
    ]
}


def find_card(name: str) -> Card:
    """A card that is not in the table gets the portable kernels."""
    if name in CARDS:
        return CARDS[name]
    if not re.fullmatch(r"gfx[0-9a-f]{3,4}|sm_[0-9]{2,3}", name):
        raise InputError(f"'{name}' is no GPU architecture: they are named like gfx942 or sm_90")
    warnings.warn(f"{name} is not a known card, so it gets portable kernels with no matrix cores", stacklevel=2)
    return Card(name, 64 if re.fullmatch(r"gfx[0-9a-f]{3}", name) else 32, 48 * _KIB)
