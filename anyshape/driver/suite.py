"""`verify --suite`: every built-in verify program on one target, with a report fit to paste into a bug."""

from __future__ import annotations

import time
import traceback
from dataclasses import asdict, dataclass

from anyshape.driver.catalogue import environment
from anyshape.driver.output import say, say_json
from anyshape.errors import InputError
from anyshape.verify.programs import PROGRAMS, Sample

SHAPES = 6


@dataclass(frozen=True)
class Outcome:
    name: str
    fault: str  # empty if it passed
    shapes: int = 0
    variants: int = 0
    variants_run: int = 0


def _attempt(sample: Sample, target: str, precision: str | None, shapes: int) -> Outcome:
    """Whatever goes wrong in one program, the others still run."""
    try:
        report = sample.verify(target, shapes, precision)
    except Exception as error:
        return Outcome(sample.name, "".join(traceback.format_exception(error, limit=-1, chain=False)[-2:]).strip())
    compared = sum(not trial.refusal for trial in report.trials)
    fault = "\n".join(map(str, report.failures[:2]))
    return Outcome(sample.name, fault, compared, len(report.variants), sum(report.variants.values()))


def run_suite(target: str, precision: str | None, part: str, shapes: int | None, json: bool) -> bool:
    """Run the programs with `part` in their names, and say whether all passed."""
    if not (samples := [sample for name, sample in PROGRAMS.items() if part in name]):
        raise InputError(f"no verify program has '{part}' in its name")
    start, outcomes = time.perf_counter(), []
    facts = {"target": " ".join(filter(None, [target, precision]))} | environment()
    if not json:  # first, so that it is there even if a driver takes the process down
        say("".join(f"{key:19}{value}\n" for key, value in facts.items()))
    for sample in samples:
        outcomes.append(outcome := _attempt(sample, target, precision, shapes or SHAPES))
        if not json:
            say(f"{'FAIL' if outcome.fault else 'ok':6}{outcome.name}")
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
