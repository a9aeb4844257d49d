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
    """`is_total` says whether its variants cover every size. If not, the portable family's first is added to them."""

    offer: Offer
    kinds: tuple[str, ...]
    tier: Tier
    is_total: Callable[[Request], bool]

    def variants(self, request: Request) -> list[Kernel]:
        """They have their source, and are yet to be compiled."""
        name = self.offer.__name__
        try:
            drafts = self.offer(request)
        except Declined as reason:
            log.debug("%s: %s %s", request.name, name, reason)
            return []
        return [replace(x, variant=f"{name}/{x.name[len(request.name) + 1 :]}".rstrip("/")) for x in drafts]


_REGISTER: list[Family] = []


def family(*kinds: str, tier: Tier, is_total: Callable[[Request], bool] = lambda _: True) -> Callable[[Offer], Offer]:
    """Register a function as a family for these kinds of group."""

    def register(offer: Offer) -> Offer:
        _REGISTER.append(Family(offer, kinds, tier, is_total))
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
    special = [draft for x in own if x.tier == Tier.SPECIAL for draft in x.variants(request)]
    general = [x for x in own if x.tier != Tier.SPECIAL]
    for candidate in general:
        if drafts := candidate.variants(request):
            return special + drafts + ([] if candidate.is_total(request) else general[-1].variants(request)[:1])
    return special
