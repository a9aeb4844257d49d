"""The tune command: time the kernel variants on the card that is present, and keep the costs that fit the times."""

import json as json_text
import math
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from anyshape.api.model import Model, build_of, executable_of
from anyshape.api.recipe import Recipe
from anyshape.compiler import symbolic as sym
from anyshape.compiler.ir import Program
from anyshape.driver.fitting import Contest, Measurement, fit, loss
from anyshape.driver.flags import InputFlags, Json, ModelFlags, TargetFlags
from anyshape.driver.output import complain, counted, progress, say, say_json
from anyshape.driver.sources import open_model
from anyshape.driver.verifying import runnable
from anyshape.errors import InputError
from anyshape.targets import cache
from anyshape.targets.base import Kernel
from anyshape.targets.codegen.group import UNITS
from anyshape.targets.gpu.runtime import tuned
from anyshape.verify.harness import typed
from anyshape.verify.inputs import Feeds
from anyshape.verify.sizes import Sizes, SizeSpace, estimate, multiply_adds
from anyshape.verify.variants import pinnings, with_all_variants

_SECONDS = 80  # after which no further built-in workload or size is started
_TUNED = ("gemm", "gemv", "conv", "attention")  # the families whose costs are times. Other costs only rank
_HOPELESS = 6  # times the least built-in estimate, beyond which a variant could take seconds and would never win
_MODEL_SIZES, _MOST_WORK, _MOST_ELEMENTS = 12, 2e11, 5e7
_MOST_CONTESTS = 2000  # that are kept, the latest last


def tune(model: ModelFlags, target: TargetFlags, inputs: InputFlags, json: Json = False) -> None:
    """Time the kernel variants on this GPU, so that every model that is compiled or loaded here chooses well.

    With a MODEL, its kernels are timed, and that adds to what was measured before.

    Example: anyshape tune
    """
    if cache.folder() is None:
        raise InputError("tune keeps its result in the cache, and ANYSHAPE_CACHE is off")
    start = time.perf_counter()
    last, contests = _of_model(model, target, inputs) if model.model else _of_workloads(target, start + _SECONDS)
    if not contests:
        raise InputError("there is nothing to tune: no product, convolution or attention was launched")
    name, units = last.target, executable_of(last).units
    before, key = tuned.read(name, units), tuned.cache_key("tuning measurements", name, units)
    kept = [*_earlier(key if model.model else None, contests), *contests][-_MOST_CONTESTS:]
    tuned.write(name, units, costs := fit(kept))
    if tuned.read(name, units) != costs:
        raise InputError(f"the costs cannot be written to the cache in '{cache.folder()}'")
    cache.store(key, json_text.dumps(kept).encode())
    lost = loss(contests, before.rates if before else {}), loss(contests, costs.rates)
    variants, seconds = len({x for contest in contests for x in contest}), time.perf_counter() - start
    if json:
        found = {"target": name, "variants": variants, "cases": len(contests), "seconds": seconds}
        say_json(found | {"loss_before": lost[0], "loss_after": lost[1]})
        return
    say(f"timed {counted(variants, 'variant')} in {counted(len(contests), 'case')} on {name}, in {seconds:.0f} s")
    say(f"the variants chosen were {lost[0]:.1%} slower than the best, and are now {lost[1]:.1%} slower")
    say(f"models that are compiled or loaded for this card now read these costs from {cache.folder()}")


def _earlier(key: Sequence[str] | None, latest: Sequence[Contest]) -> list[Contest]:
    """What was measured before, without the variants whose cost models have changed since."""
    rates = {name: list(x.built_in) for contest in latest for name, x in contest.items()}
    earlier: list[Contest] = []
    for stored in json_text.loads((key and cache.lookup(key)) or b"[]"):
        contest = {name: Measurement(*fields) for name, fields in stored.items()}
        if all(x.built_in == rates.get(name, x.built_in) for name, x in contest.items()):
            earlier.append(contest)
    return earlier


def _on_a_card(recipe: Recipe) -> Recipe:
    if not recipe.target.name.startswith(("gpu", "emu")):
        raise InputError(f"tune measures a GPU, and the target is {recipe.target.name}")
    return runnable(recipe)


def _of_workloads(target: TargetFlags, deadline: float) -> tuple[Model, list[Contest]]:
    from anyshape.driver.workloads import TUNING

    recipe, contests = with_all_variants(_on_a_card(target.recipe("gpu"))), list[Contest]()
    with progress("tuning") as doing:
        for workload in TUNING:
            doing(f"timing {workload.name}")
            model, space = recipe.compile(program := workload.program()), SizeSpace(program)
            sizes = (space.named(named).small for named in workload.sizes if time.perf_counter() < deadline)
            contests += measure(model, Feeds(program), sizes)
            if time.perf_counter() > deadline:
                complain(f"warning: time ran out at '{workload.name}'; a second tune finds these kernels compiled")
                break
    return model, contests


def _of_model(flags: ModelFlags, target: TargetFlags, inputs: InputFlags) -> tuple[Model, list[Contest]]:
    source = open_model(flags, fix=False, inputs=inputs.input)
    if source.recipe(target).options.state:
        raise InputError("tune times single runs: give it the model without state")
    model = source.compile(target, _on_a_card(source.recipe(target)))
    feeds, space = inputs.feeds(source.graph, flags.sizes)
    with progress(f"timing {source.name}"):
        return model, list(measure(model, feeds, _spread(source.graph, space)))


def _spread(program: Program, space: SizeSpace) -> Iterable[Sizes]:
    """Sizes from small to large, with each symbol's logarithm drawn evenly."""
    rng, found = random.Random(0), {tuple(space.small.values()): space.small}
    work = sym.total(map(multiply_adds, program.main.walk()))
    elements = sym.total(x.shape.elements for x in (*program.main.parameters, *program.main.outputs))
    for _ in range(20 * _MODEL_SIZES):
        sizes = space.near({symbol: int(2 ** rng.uniform(0, 10)) for symbol in space.free})
        if sizes and estimate(work, sizes) <= _MOST_WORK and estimate(elements, sizes) <= _MOST_ELEMENTS:
            found[tuple(sizes.values())] = sizes
        if len(found) == _MODEL_SIZES:
            break
    return found.values()


def measure(model: Model, feeds: Feeds, all_sizes: Iterable[Sizes]) -> Iterator[Contest]:
    """For each distinct site and each of the sizes, the times of the variants that may win there."""
    executable, kernels = executable_of(model), build_of(model).kernels
    for sizes in all_sizes:
        rivals = list(_rivals(model, sizes))
        wanted, inputs = {x for _, counts in rivals for x in counts}, typed(feeds.at(sizes), model.inputs)
        times: dict[tuple[int, Kernel], float] = {}
        for _ in pinnings(model, sizes, wanted.__contains__):
            launches: dict[tuple[int, Kernel], list[float]] = defaultdict(list)
            for timing in executable.profile(inputs):
                launches[timing.site, kernels[timing.kernel]].append(timing.seconds)
            for (site, kernel), own in launches.items():  # several come from phases, or from a loop's iterations
                nanoseconds = 1e9 * statistics.fmean(own) * len(kernel.phases)
                times[site, kernel] = min(nanoseconds, times.get((site, kernel), math.inf))
        for site, counts in rivals:
            timed = [kernel for kernel in counts if (site, kernel) in times]
            if contest := {x.variant: Measurement(times[site, x], counts[x], x.estimate.rates) for x in timed}:
                yield contest


def _rivals(model: Model, sizes: Sizes) -> Iterator[tuple[int, dict[Kernel, list[int]]]]:
    """A site's number, and its tuned variants with their counts, once for the sites that are alike."""
    plan, known = build_of(model).plan, sizes | {UNITS: executable_of(model).units}
    assert plan
    sites = [site.kernels for site in model.launches]
    shared = {choice for choice, arguments in plan.uses if arguments}  # a launch's counts there depend on its site
    for choice in (x for x in plan.choices if x not in shared):
        steps = [step.choice for step in choice.options[0]] if isinstance(choice.options[0], tuple) else [choice]
        for options in (step.options for step in steps):
            value, own = partial(estimate, sizes=known), [x for x in options if isinstance(x, Kernel)]
            valid = [x for x in own if x.variant.startswith(_TUNED) and value(x.valid) >= 0]
            if valid and all(sym.symbols(x.cost) <= known.keys() for x in valid):  # or the sizes depend on data
                limit = _HOPELESS * min(value(x.cost) for x in valid)
                site = next(number for number, kernels in enumerate(sites) if own[0] in kernels)
                yield site, {x: list(map(value, x.estimate.counts)) for x in valid if value(x.cost) <= limit}
