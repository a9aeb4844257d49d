"""`verify --suite`: every built-in verify program on one target, with a report fit to paste into a bug."""

from __future__ import annotations

import time
import traceback
from dataclasses import asdict, dataclass

from anyshape.api.recipe import Recipe
from anyshape.driver.catalogue import environment
from anyshape.driver.output import say, say_json
from anyshape.errors import InputError
from anyshape.verify.programs import PROGRAMS, Sample
from anyshape.verify.variants import sweep_variants, with_all_variants

SHAPES = 6


@dataclass(frozen=True)
class Outcome:
    name: str
    fault: str  # empty if it passed
    shapes: int = 0
    variants: int = 0
    variants_run: int = 0
    not_reached: tuple[str, ...] = ()


def _pins(target: str, all_variants: bool) -> bool:
    """On a card the suite is its owner's proof, so there every variant always runs."""
    return all_variants or target.startswith("gpu")


def _attempt(sample: Sample, target: str, precision: str | None, shapes: int, all_variants: bool) -> Outcome:
    """Whatever goes wrong in one program, the others still run."""
    try:
        harness = sample.harness(precision := precision or sample.precision)
        recipe = Recipe.of(target, precision)
        report = harness.sweep((with_all_variants(recipe) if all_variants else recipe).compile(harness.program), shapes)
        if _pins(target, all_variants):
            report = sweep_variants(harness, report)
    except Exception as error:
        return Outcome(sample.name, "".join(traceback.format_exception(error, limit=-1, chain=False)[-2:]).strip())
    compared = sum(not trial.refusal for trial in report.trials)
    fault = "\n".join(map(str, report.failures[:2]))
    idle = tuple(name for name, ran in report.variants.items() if not ran)
    return Outcome(sample.name, fault, compared, len(report.variants), len(report.variants) - len(idle), idle)


def run_suite(
    target: str, precision: str | None, part: str, shapes: int | None, all_variants: bool, json: bool
) -> bool:
    """Run the programs with `part` in their names, and say whether all passed."""
    if not (samples := [sample for name, sample in PROGRAMS.items() if part in name]):
        raise InputError(f"no verify program has '{part}' in its name")
    start, outcomes, pins = time.perf_counter(), [], _pins(target, all_variants)
    facts = {"target": " ".join(filter(None, [target, precision]))} | environment()
    if not json:  # first, so that it is there even if a driver takes the process down
        say("".join(f"{key:19}{value}\n" for key, value in facts.items()))
    for sample in samples:
        outcomes.append(outcome := _attempt(sample, target, precision, shapes or SHAPES, all_variants))
        if not json:
            idle = f"  (not reached: {', '.join(outcome.not_reached)})" * bool(pins and outcome.not_reached)
            say(f"{'FAIL' if outcome.fault else 'ok':6}{outcome.name}{idle}")
    failed = [outcome for outcome in outcomes if outcome.fault]
    if json:
        say_json({"passed": not failed, "environment": facts, "programs": list(map(asdict, outcomes))})
        return not failed
    for outcome in failed:
        say(f"\n{outcome.name}\n{outcome.fault}")
    compared, variants, ran = (
        sum(column) for column in zip(*((x.shapes, x.variants, x.variants_run) for x in outcomes))
    )
    say(f"\n{compared} shapes and {ran} of {variants} kernel variants ran in {time.perf_counter() - start:.0f} s")
    say(f"{len(outcomes) - len(failed)} passed, {len(failed)} failed")
    return not failed
