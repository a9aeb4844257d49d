"""Cost models that are linear in a few counts, and the choice of the variants that are worth compiling.

A family's rates are nanoseconds for each of its counts. `bench/gpu_tiles.py` measures and fits them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol, TypeVar

from anyshape.compiler import symbolic as sym
from anyshape.compiler.symbolic import Dim
from anyshape.targets.base import Cost

W = TypeVar("W", contravariant=True)

BANDWIDTH = 20  # bytes a nanosecond between memory and one unit, while all are busy
_CLOSE_ENOUGH = 1.004


class Costed(Protocol[W]):
    @property
    def rates(self) -> tuple[int, ...]: ...

    def counts(self, work: W, units: Dim) -> Sequence[Dim]:
        """In sixteenths."""


Variant = TypeVar("Variant", bound=Costed)  # type: ignore[type-arg]


def cost(variant: Costed[W], work: W, units: Dim) -> Cost:
    return Cost(tuple(variant.counts(work, units)), variant.rates)


def fewest(size: Dim) -> int:
    """The value of a size when no symbol is larger than it must be for a tensor to have elements."""
    return sym.evaluate(size, {x: int(min(max(x.lo, 1), x.hi)) for x in sym.symbols(size)})


def samples(size: Dim, ladder: Sequence[int]) -> list[int]:
    """The likely values of a size, as far as its bounds allow them."""
    return sorted({int(min(max(x, sym.lower(size), 1), max(sym.upper(size), 1))) for x in ladder})


def shortlist(variants: Sequence[Variant], cases: Sequence[object], most: int, units: int) -> list[Variant]:
    """A few variants, chosen so that in every case one of them costs little more than the best of all."""
    costs = {variant: [sym.upper(cost(variant, case, units).nanoseconds) for case in cases] for variant in variants}
    best = [min(column) for column in zip(*costs.values())]

    def loss(chosen: list[Variant]) -> float:
        return sum(min(costs[x][at] for x in chosen) / least for at, least in enumerate(best)) / len(best)

    chosen: list[Variant] = []
    while variants and len(chosen) < most and (not chosen or loss(chosen) > _CLOSE_ENOUGH):
        chosen.append(min(variants, key=lambda variant: loss([*chosen, variant])))
    return chosen
