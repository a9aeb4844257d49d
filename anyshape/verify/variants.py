"""Running every kernel variant of a model, whatever it costs, by pinning each at sizes where it is valid."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from anyshape.api.model import Model, build_of, executable_of
from anyshape.api.recipe import Recipe
from anyshape.compiler.dtype import Array
from anyshape.errors import Error, InputError
from anyshape.targets.base import Kernel
from anyshape.verify.harness import Harness, Report, Trial, chosen_kernels, typed
from anyshape.verify.references import Reference
from anyshape.verify.sizes import Sizes, estimate

_TIMES = 2  # the sizes at which each variant runs
_FIRST, _MOST = 24, 100  # of a sweep's sizes: those among which the largest goes first, and those that are searched


def with_all_variants(recipe: Recipe) -> Recipe:
    return replace(recipe, options=replace(recipe.options, all_variants=True))


def sweep_variants(harness: Harness, report: Report, watch: Callable[[Trial], object] | None = None) -> Report:
    """A sweep's report, with further trials in which each variant is pinned, and is replayed from a patched graph."""
    model, trials, runs = report.model, list(report.trials), Counter[Kernel]()
    if not (build := build_of(model)).plan:
        return report
    wanted, earlier = _TIMES if harness.space.free else 1, list[Array]()
    idle = (kernel for kernel in build.kernels if not runs[kernel])  # lazily, so after all the other sizes
    for sizes in itertools.chain(_candidates(harness, model), _where_valid(harness, model, idle)):
        if all(runs[kernel] >= wanted for kernel in build.kernels):
            break
        case = None
        for pinned in pinnings(model, sizes, lambda kernel: runs[kernel] < wanted):
            if not (case := case or _case(harness, model, sizes)):
                break
            trial = _pinned_trial(case[0], model, sizes, case[1], earlier or case[1])
            if trial.faults:
                names = ", ".join(sorted(kernel.name for kernel in pinned))
                trial = replace(trial, error=f"{trial.error or 'a result is wrong'}, with these variants: {names}")
            trials.append(trial)
            runs.update(trial.kernels or pinned)
            if watch:
                watch(trial)
        earlier = case[1] if case else earlier
    return replace(report, trials=tuple(trials))


def pinnings(
    model: Model, sizes: Sizes, is_wanted: Callable[[Kernel], bool] = lambda _: True
) -> Iterator[frozenset[Kernel]]:
    """Pin variants until each wanted one that can run at these sizes has been picked, and yield the picks each time.

    Many sites' variants are pinned at once. A region's sequences compete, so those that lose are then pinned alone.
    """
    costs, sites = executable_of(model).costs, dict.fromkeys(site.kernels for site in model.launches)
    lines = [[kernel for kernel in kernels if is_wanted(kernel)] for kernels in sites]
    lone = frozenset(build_of(model).kernels) - {kernel for kernels in sites if kernels[1:] for kernel in kernels}
    together = ([x for x in column if x] for column in itertools.zip_longest(*lines))
    seen = set[Kernel]()
    try:
        for pins in itertools.chain(together, ([kernel] for line in lines for kernel in line)):
            if fresh := set(pins) - seen:
                costs.pin(fresh)
                if fresh & (picks := chosen_kernels(model, sizes) | lone):
                    seen |= picks
                    yield picks
    finally:
        costs.pin([])


def _candidates(harness: Harness, model: Model) -> Iterator[Sizes]:
    """First large sizes, which fill several tiles, and then the sweep's own order. At empty ones nothing runs."""
    sweep = (sizes for sizes in harness.sizes(model) if 0 not in sizes.values())
    first = list(itertools.islice(sweep, _FIRST))
    elements = [x.shape.elements for x in (*harness.program.main.parameters, *harness.program.main.outputs)]
    largest = sorted(first, key=lambda sizes: -sum(map(partial(estimate, sizes=sizes), elements)))[:1]
    return itertools.chain(largest, (sizes for sizes in first if sizes not in largest), itertools.islice(sweep, _MOST))


def _where_valid(harness: Harness, model: Model, kernels: Iterable[Kernel]) -> Iterator[Sizes]:
    """Sizes for variants that are nowhere the cheapest. With one pinned, a sweep finds where it starts to be valid."""
    costs = executable_of(model).costs
    for kernel in kernels:
        costs.pin([kernel])
        sweep = itertools.islice(harness.sizes(model, frozenset([kernel])), _FIRST)
        found = list(itertools.islice((x for x in sweep if kernel in chosen_kernels(model, x)), _TIMES))
        costs.pin([])
        yield from found


def _case(harness: Harness, model: Model, sizes: Sizes) -> tuple[Harness, list[Array]] | None:
    """Inputs that the reference accepts, and a harness that remembers its answer."""
    for attempt in range(3):
        inputs = typed(harness.feeds.at(sizes, attempt), model.inputs)
        try:
            expected = harness.reference.run(inputs)
        except InputError:
            continue
        break
    else:
        return None
    return replace(harness, reference=Reference(harness.reference.name, lambda _: expected)), inputs


def _pinned_trial(
    harness: Harness, model: Model, sizes: Sizes, inputs: Sequence[Array], decoy: Sequence[Array]
) -> Trial:
    """Its kernels are those that were seen to be launched, and no forecast."""
    if (trial := harness.judge(model, sizes, inputs)).faults:
        return trial
    try:
        launched, (plain, *others) = executable_of(model).run_each_way(inputs, decoy)
    except Error as error:
        return replace(trial, error=f"the run failed: {error}", inputs=inputs)
    kernels = build_of(model).kernels
    trial = replace(trial, kernels=frozenset(kernels[number] for number in launched))
    for way, outputs in zip(("a second run", "a patched graph", "a replayed graph"), others):
        if any(x.tobytes() != y.tobytes() for x, y in zip(outputs, plain)):
            if way == "a second run":  # it draws random numbers, so the reference alone can judge it
                break
            return replace(trial, error=f"{way} gives other results than plain launches", inputs=inputs)
    return trial
