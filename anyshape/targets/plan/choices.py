"""The ways in which a group or a region may run, and the rule by which a run picks one.

Each way is a sequence of launches with a validity and a cost: a kernel's phases, or a region's steps, each of which is
a choice in its turn. choosing.py writes the rule as native code, and `pick` applies it in Python for the tools.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from anyshape.compiler.symbolic import Dim, Symbol
from anyshape.targets.base import Kernel
from anyshape.targets.plan.costs import CostTable

Arguments: TypeAlias = "tuple[tuple[Symbol, Dim], ...]"  # a shared kernel's own symbols, and their values at one site


@dataclass(frozen=True, eq=False)
class Step:
    """A group within a region."""

    choice: Choice
    buffers: tuple[int, ...]  # its operands and results, as positions among the region's
    site: int  # counted from the region's first


@dataclass(frozen=True, eq=False)
class Choice:
    """Equal groups, and equal regions, share one."""

    options: tuple[Kernel | tuple[Step, ...], ...]
    buffers: int  # how many operands and results it has
    sizes: tuple[Symbol, ...]  # the symbols that it depends on, in the order in which a kernel takes them
    elements: Dim  # of its results; with none, nothing is launched

    def pick(self, costs: CostTable, value: Callable[[Dim], int]) -> tuple[float, list[Kernel]]:
        """The cost and the kernels of the cheapest valid option, given what evaluates a size."""
        offers: list[tuple[float, list[Kernel]]] = []
        for option in self.options:
            if not isinstance(option, Kernel):
                picks = [step.choice.pick(costs, value) for step in option]
                offers.append((sum(cost for cost, _ in picks), [x for _, kernels in picks for x in kernels]))
            elif value(option.valid) >= 0:
                offers.append((value(costs[option].nanoseconds), [option]))
        return min(offers, key=lambda offer: offer[0], default=(math.inf, []))
