"""A card's measured costs, which `anyshape tune` keeps in the cache and each load reads."""

from __future__ import annotations

import json
import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from importlib import import_module

from anyshape.targets import cache
from anyshape.targets.base import Kernel

log = logging.getLogger("anyshape")


@dataclass(frozen=True)
class TunedCosts:
    """By variant: its fitted `rates`, and the `built_in` ones, which change whenever its cost model does.

    `scale` is a measured time over a built-in estimate, typically. It keeps the variants that were not timed in step.
    """

    rates: dict[str, list[int]]
    built_in: dict[str, list[int]]
    scale: float

    def rates_of(self, kernels: Sequence[Kernel]) -> dict[str, Sequence[int]]:
        def own(kernel: Kernel) -> Sequence[int]:
            if self.built_in.get(kernel.variant) == list(kernel.estimate.rates):
                return self.rates[kernel.variant]
            return [round(rate * self.scale) for rate in kernel.estimate.rates]

        return {kernel.variant: own(kernel) for kernel in kernels}


def cache_key(what: str, target: str, units: int) -> list[str]:
    """Cards of one architecture differ in their count of multiprocessors, and in their rates with it."""
    return [what, import_module("anyshape").__version__, target, str(units)]


def read(target: str, units: int) -> TunedCosts | None:
    if (data := cache.lookup(cache_key("tuned costs", target, units))) is None:
        return None
    log.debug("using the costs that `anyshape tune` measured for %s", target)
    return TunedCosts(**json.loads(data))


def write(target: str, units: int, costs: TunedCosts) -> None:
    cache.store(cache_key("tuned costs", target, units), json.dumps(asdict(costs)).encode())
