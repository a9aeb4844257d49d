"""Leaving out the variants that a whole program can spare, since compiling them is most of a cold start.

A family offers what is best for one group. But a group that takes a hundredth of the run needs few of those, and two
families may be nearly as good at the same sizes. So the program's cost is estimated at many sizes, and variants go, the
least missed first, for as long as it grows by no more than `MOST_LOSS` at any of them.
"""

from __future__ import annotations

import zlib
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping

import numpy as np

from anyshape.compiler import symbolic as sym
from anyshape.compiler.ir import Instruction, Module
from anyshape.compiler.symbolic import Apply, Dim
from anyshape.targets.base import Kernel
from anyshape.targets.codegen.group import holds_unless_empty
from anyshape.targets.plan.choices import Choice
from anyshape.targets.plan.writer import Site
from anyshape.targets.samples import Column, Samples, sample

MOST_LOSS = 0.02
FEWEST = 24  # kernels. So many compile in a few seconds, which is not worth any loss
_INDEX_LIMIT = 1 << 30  # a condition with such a constant only keeps an index within 32 bits


def _kernels(choice: Choice) -> Iterator[Kernel]:
    for option in choice.options:
        yield from [option] if isinstance(option, Kernel) else (x for step in option for x in _kernels(step.choice))


def _cost(kernel: Kernel, at: Samples, error: float) -> Column:
    """Infinite where the kernel is not valid. With an `error`, each sample has one of its own for each variant."""
    cost = sum((rate * at(count) for rate, count in zip(kernel.estimate.rates, kernel.estimate.counts)), at(0)) / 16
    if error and kernel.regret == 0:
        cost *= (1 + error) ** np.random.default_rng(zlib.crc32(kernel.variant.encode())).uniform(-1, 1, len(cost))
    return np.where(at(kernel.valid) >= 0, cost, np.inf)


class _Use:
    """The `count` sites of one module that make the same choice at the same sizes."""

    def __init__(self, choice: Choice, count: int, at: Samples, error: float) -> None:
        self._choice, self._count, self._at = choice, count, at
        self.costs = {x: _cost(x, at, error) for x in _kernels(choice)}
        self._idle = (at(choice.elements) == 0) | np.isinf(self._cheapest(choice, ()))

    def time(self, dropped: Collection[Kernel]) -> Column:
        """In nanoseconds. It is 0 where nothing is launched, or nothing can be."""
        return np.where(self._idle, 0, self._count * self._cheapest(self._choice, dropped))

    def _cheapest(self, choice: Choice, dropped: Collection[Kernel]) -> Column:
        best, regret = self._at(0) + np.inf, self._at(0)
        for option in choice.options:
            if not isinstance(option, Kernel):
                best = np.minimum(best, sum(self._cheapest(step.choice, dropped) for step in option))
            elif option not in dropped:
                best = np.minimum(best, self.costs[option])
        for kernel in choice.options:
            if isinstance(kernel, Kernel) and kernel in dropped:
                regret = np.maximum(regret, self._at(kernel.regret) * (self.costs[kernel] < best))
        return best + regret


def _uses(module: Module, sites: Mapping[Instruction, Site], at: Samples, error: float) -> Iterator[list[_Use]]:
    """Of each module apart, since nothing says how often a branch or a loop's body runs."""
    if counts := Counter((sites[x].choice, sites[x].arguments) for x in module.instructions if x in sites):
        yield [_Use(choice, count, at.given(arguments), error) for (choice, arguments), count in counts.items()]
    for body in (body for ins in module.instructions if ins not in sites for body in ins.op.modules):
        yield from _uses(body, sites, at, error)


def _conditions(kernel: Kernel, elements: Dim) -> set[Dim]:
    parts = kernel.valid.args if isinstance(kernel.valid, Apply) and kernel.valid.function == "min" else [kernel.valid]
    return {x for x in parts if sym.terms(x).get((), 0) < _INDEX_LIMIT and not holds_unless_empty(x, elements)}


def _stand_ins(sites: Collection[Site]) -> dict[Kernel, list[Kernel]]:
    """For each kernel of a plain sequence, the others that are valid wherever it is, which no samples could show."""
    found = {}
    for choice in dict.fromkeys(site.choice for site in sites):
        plain = choice.options[0]
        for group in [choice] if isinstance(plain, Kernel) else [step.choice for step in plain]:
            conditions = {x: _conditions(x, group.elements) for x in _kernels(group)}
            for x, own in conditions.items():
                found[x] = [y for y, theirs in conditions.items() if y is not x and theirs <= own]
    return found


def spare_kernels(main: Module, sites: Mapping[Instruction, Site], units: int, error: float) -> set[Kernel]:
    """Those to leave out, on a device of `units` whose costs may each be wrong by the fraction `error`."""
    kernels = list(dict.fromkeys(x for site in sites.values() for x in _kernels(site.choice)))
    dropped: set[Kernel] = set()
    if len(kernels) <= FEWEST:
        return dropped
    modules = list(_uses(main, sites, sample(sites, units), error))
    times = {use: use.time(()) for uses in modules for use in uses}
    totals = np.maximum([np.sum([times[use] for use in uses], axis=0) for uses in modules], 1)
    users: dict[Kernel, dict[_Use, int]] = defaultdict(dict)  # each with the number of its module
    for number, uses in enumerate(modules):
        for use in uses:
            for x in use.costs:
                users[x][use] = number

    def further_loss(kernel: Kernel) -> Column:
        found = np.zeros_like(totals)
        for use, number in users[kernel].items():
            found[number] += (use.time({*dropped, kernel}) - times[use]) / totals[number]
        return found

    def is_spare(kernel: Kernel) -> bool:
        is_needed = kernel in stand_ins and dropped.issuperset(stand_ins[kernel])
        return not is_needed and bool((loss + further[kernel]).max() <= MOST_LOSS)

    loss, stand_ins = np.zeros_like(totals), _stand_ins(sites.values())
    further = {x: further_loss(x) for x in kernels}
    while len(kernels) - len(dropped) > FEWEST and (further := {x: further[x] for x in filter(is_spare, further)}):
        # What the losses' squares would gain, which spreads them. A source's length stands for its compile time.
        kernel = min(further, key=lambda x: np.vdot(2 * loss + further[x], further[x]) / len(x.source))
        loss += further.pop(kernel)
        dropped.add(kernel)
        times |= {use: use.time(dropped) for use in users[kernel]}
        further |= {x: further_loss(x) for x in {x for use in users[kernel] for x in use.costs} if x in further}
    return dropped
