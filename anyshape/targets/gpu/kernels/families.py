"""The register of kernel families, and which of them a group gets on a card.

A family is a function from a request to the variants that it offers. If it cannot take the group, it raises
`Declined` with the reason. Every module of this package is imported, so a new one needs no entry anywhere.
"""

from __future__ import annotations

import logging
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cache
from importlib import import_module
from typing import TypeAlias

from anyshape.errors import ModelError
from anyshape.targets.base import Kernel, Options
from anyshape.targets.codegen.group import Group
from anyshape.targets.gpu.cards import Card
from anyshape.targets.gpu.codegen.source import Source

log = logging.getLogger("anyshape")


class Tier(IntEnum):
    """Of the families above SPECIAL, only the highest that takes a group is compiled for it."""

    SPECIAL = 0  # the best at some sizes only, so it competes by its cost with whatever else there is
    PORTABLE = 1  # takes any group of its kinds, on any card
    TUNED = 2
    ASYNCHRONOUS = 3  # needs copies that bypass the registers


class Declined(Exception):
    """Says what a family needs, in words that follow its name: "needs a static K"."""


class Foreign(Declined):
    """The family is for other cards or types. The group misses nothing by that, so the reason makes no note."""


@dataclass(frozen=True)
class Request:
    name: str  # unique in the build, and the start of each variant's
    group: Group
    card: Card
    options: Options

    def source(self, suffix: str = "", *headers: str) -> Source:
        return Source(f"{self.name}_{suffix}" if suffix else self.name, self.group, self.card, headers)


Offer: TypeAlias = Callable[[Request], list[Kernel]]


@dataclass(frozen=True)
class Family:
    """`is_total` says whether its variants cover every size. If not, the portable family's first is added to them.

    `slow` says what is lost where a group falls to this family, and starts the notes that its kernels then get.
    """

    offer: Offer
    kinds: tuple[str, ...]
    tier: Tier
    is_total: Callable[[Request], bool]
    slow: str

    def variants(self, request: Request, reasons: list[str]) -> list[Kernel]:
        """They have their source, and are yet to be compiled.

        `reasons` says why the families above this one declined. If it declines too, it adds its own.
        """
        name, notes = self.offer.__name__, tuple(f"{self.slow}: {reason}" for reason in reasons[-1:])
        try:
            drafts = self.offer(request)
        except Declined as reason:
            log.debug("%s: %s %s", request.name, name, reason)
            reasons += [] if isinstance(reason, Foreign) else [f"{name} {reason}"]
            return []
        return [
            replace(x, variant=f"{name}/{x.name[len(request.name) + 1 :]}".rstrip("/"), notes=notes + x.notes)
            for x in drafts
        ]


_REGISTER: list[Family] = []


def family(
    *kinds: str, tier: Tier, is_total: Callable[[Request], bool] = lambda _: True, slow: str = "a slower family"
) -> Callable[[Offer], Offer]:
    """Register a function as a family for these kinds of group."""

    def register(offer: Offer) -> Offer:
        _REGISTER.append(Family(offer, kinds, tier, is_total, slow))
        return offer

    return register


@cache
def families() -> list[Family]:
    """From the highest tier down."""
    for module in pkgutil.walk_packages(import_module(__package__).__path__, f"{__package__}."):
        import_module(module.name)
    return sorted(_REGISTER, key=lambda x: (-x.tier, x.offer.__name__))


def variants(request: Request) -> list[Kernel]:
    if not (own := [x for x in families() if request.group.kind in x.kinds]):
        raise ModelError(f"the GPU target has no kernel for {request.group.kind}")
    special = [draft for x in own if x.tier == Tier.SPECIAL for draft in x.variants(request, [])]
    general, reasons = [x for x in own if x.tier != Tier.SPECIAL], list[str]()
    for candidate in general:
        if drafts := candidate.variants(request, reasons):
            gap = [f"{candidate.offer.__name__} does not take these sizes"]
            is_enough = candidate is general[-1] or candidate.is_total(request)
            return special + drafts + ([] if is_enough else general[-1].variants(request, gap)[:1])
    return special
