"""Judging random graphs."""

from __future__ import annotations

import traceback
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from anyshape import ops
from anyshape.api.compilation import parse_onnx
from anyshape.api.model import Model
from anyshape.api.recipe import Recipe
from anyshape.compiler.dtype import Array, DType
from anyshape.compiler.ir import Instruction, Program
from anyshape.compiler.pipeline import run_passes
from anyshape.errors import InputError, TargetError
from anyshape.ops.interpreter import evaluate_module
from anyshape.targets import signature
from anyshape.verify.diagnosis import first_overflow
from anyshape.verify.fuzz.graphs import random_bounds, random_model
from anyshape.verify.fuzz.verdicts import FAILED, PASSED, Verdict
from anyshape.verify.harness import Harness, Trial
from anyshape.verify.references import Reference, interpreted
from anyshape.verify.sizes import estimate

SHAPES = 8
_EFFORT = 4 * 10**6  # for one shape, in the reference's nanoseconds
_SLIGHT = 0.01  # the largest difference that jitter may excuse, since it can also flip a comparison


def judge(seed: int, target: str, precision: str | None = None, against: str = "ref", shapes: int = SHAPES) -> Verdict:
    """Compile a seed's graph once, and compare it with a reference at several shapes."""
    recipe = Recipe.of(target, precision)
    try:
        return _judge(seed, recipe, against, shapes)
    except Exception:
        return Verdict(FAILED, traceback.format_exc(limit=-3).strip())


def _judge(seed: int, recipe: Recipe, against: str, shapes: int) -> Verdict:
    bounds = random_bounds(source := random_model(seed), seed)
    program = parse_onnx(source, dims=bounds)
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
    trials = [trial for trial in report.trials if not trial.refusal]
    if against == "onnxruntime":  # it answers 0 for a mean of nothing, and has faults of its own on empty tensors
        trials = [
            trial for trial in trials if all(estimate(x.shape.elements, trial.sizes) for x in program.main.walk())
        ]
    differing = [trial for trial in trials if trial.faults]
    stable = [trial for trial in differing if not _is_unstable(harness, model, trial, recipe.options.precision)]
    if failures := [trial for trial in stable if not _only_overflows(harness, model, trial, recipe)]:
        return Verdict(FAILED, str(failures[0]) + "".join(f" --dim {k}={lo}:{hi}" for k, (lo, hi) in bounds.items()))
    if stable:
        return Verdict("excused: a value overflows fp16, and the kernels do just as the IR does", str(stable[0]))
    if differing:
        return Verdict("ill-conditioned", str(differing[0]))
    return Verdict(PASSED if trials else "beyond the reference", shapes=len(trials))


def _is_unstable(harness: Harness, model: Model, trial: Trial, precision: str | None) -> bool:
    """Whether rounding alone moves the outputs that differ about as far.

    The reference shows that by running again in float64, on inputs that are off by a rounding of their own, and by
    running with its sums jittered.
    """
    if trial.error:
        return False
    rounded = [x.astype(_coarsest(precision)) if x.dtype == DType.f32.numpy else x for x in trial.inputs]
    rounded = [x * (1 + 2**-52) if x.dtype == DType.f64.numpy else x for x in rounded]
    usual = Reference.named("ref", harness.program).run(trial.inputs)
    other = Reference.named("float64", harness.program).run(rounded)
    shifts = harness.differences(usual, other, model.outputs)
    jitters = harness.differences(usual, _jittered(harness.program, trial.inputs, precision), model.outputs)
    return all(
        shift.fault or 0 < found.rms < 8 * shift.rms or found.largest < min(4 * jitter.largest, _SLIGHT)
        for found, shift, jitter in zip(trial.differences, shifts, jitters)
        if found.fault
    )


def _jittered(program: Program, inputs: Sequence[Array], precision: str | None) -> list[Array]:
    """The outputs if each sum is off by a rounding. That shows a cancellation which no change of the inputs undoes."""
    rng = np.random.default_rng(0)

    def jitter(ins: Instruction, operands: list[Array], results: list[Array]) -> None:
        if ins.dtype.is_float and _rounds(ins):
            step = np.spacing(np.ones((), _coarsest(precision) if ins.dtype == DType.f32 else ins.dtype.numpy))
            terms = operands[0].size / max(results[0].size, 1) if isinstance(ins.op, ops.Reduce) else 1
            signs = rng.choice([-1.0, 1.0], results[0].shape) * (1 if ins.dtype.is_half else terms**0.5)
            results[0] = np.asarray(results[0] * (1 + signs * float(step))).astype(results[0].dtype)

    sizes = signature.bind(program.inputs, [x.shape for x in inputs])
    return evaluate_module(program.main, inputs, sizes, jitter)


def _only_overflows(harness: Harness, model: Model, trial: Trial, recipe: Recipe) -> bool:
    """Whether a value is too large for fp16, and the IR after the passes, run by NumPy, goes wrong in just that way."""
    if trial.error or recipe.options.precision != "fp16" or not first_overflow(harness, recipe, trial.inputs):
        return False
    meant = interpreted(run_passes(harness.program, recipe.passes))(trial.inputs)
    return not any(x.fault for x in harness.differences(model.run(trial.inputs), meant, model.outputs))


def _rounds(ins: Instruction) -> bool:
    match ins.op:
        case ops.Dot() | ops.Conv() | ops.Reduce("add") | ops.Pointwise("add" | "sub"):
            return True
    return isinstance(ins.op, ops.Cast) and ins.dtype.is_half and ins.inputs[0].dtype.is_float


def _coarsest(precision: str | None) -> np.dtype[Any]:
    """The type to which a model at this precision rounds fp32."""
    return {None: DType.f32, "bf16": DType.bf16}.get(precision, DType.f16).numpy
