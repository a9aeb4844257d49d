"""Judging one random graph."""

from __future__ import annotations

import traceback
from dataclasses import dataclass, replace

from anyshape.api.compilation import parse_onnx
from anyshape.api.model import Model
from anyshape.api.recipe import Recipe
from anyshape.errors import InputError, TargetError
from anyshape.verify.fuzz.graphs import random_model
from anyshape.verify.harness import Harness, Trial
from anyshape.verify.references import Reference

SHAPES = 8
_EFFORT = 4 * 10**6  # for one shape, in the reference's nanoseconds


@dataclass(frozen=True)
class Verdict:
    """`outcome` is "passed", "FAILED", or the reason that the graph proves nothing."""

    outcome: str
    detail: str = ""
    shapes: int = 0


def judge(seed: int, target: str, precision: str | None = None, against: str = "ref", shapes: int = SHAPES) -> Verdict:
    """Compile a seed's graph once, and compare it with a reference at several shapes."""
    recipe = Recipe.of(target, precision)
    try:
        return _judge(seed, recipe, against, shapes)
    except Exception:
        return Verdict("FAILED", traceback.format_exc(limit=-3).strip())


def _judge(seed: int, recipe: Recipe, against: str, shapes: int) -> Verdict:
    program = parse_onnx(source := random_model(seed))
    try:
        reference = Reference.named(against, program, source)
    except TargetError as error:
        return Verdict("beyond the reference", str(error))
    harness = replace(Harness.of(program, recipe.options.precision), reference=reference, effort=_EFFORT)
    model = recipe.compile(program)
    try:
        report = harness.sweep(model, shapes)
    except InputError as error:
        return Verdict("with no valid input", str(error))
    if failures := [trial for trial in report.failures if not _is_unstable(harness, model, trial)]:
        return Verdict("FAILED", str(failures[0]))
    if report.failures:
        return Verdict("ill-conditioned", str(report.failures[0]))
    return Verdict("passed", shapes=sum(not trial.refusal for trial in report.trials))


def _is_unstable(harness: Harness, model: Model, trial: Trial) -> bool:
    """Whether the outputs that differ are ones that rounding alone moves as far: the reference in float64 shows it."""
    if trial.error:
        return False
    usual, wide = (Reference.named(name, harness.program).run(trial.inputs) for name in ("ref", "float64"))
    pairs = zip(trial.differences, harness.differences(usual, wide, model.outputs))
    return all(noise.fault or 0 < found.rms < 8 * noise.rms for found, noise in pairs if found.fault)
