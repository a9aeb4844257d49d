"""The verify command."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

from anyshape.api.recipe import Recipe
from anyshape.driver.flags import InputFlags, Json, ModelFlags, TargetFlags
from anyshape.driver.output import complain, counted, progress, say, say_json
from anyshape.driver.running import sizes_json
from anyshape.driver.sources import Source, check_not_the_model, open_model
from anyshape.errors import InputError
from anyshape.targets import resolve
from anyshape.verify import diagnosis
from anyshape.verify.comparison import Tolerance
from anyshape.verify.diagnosis import Finding
from anyshape.verify.harness import SHAPES, Harness, Report, Trial
from anyshape.verify.references import Reference
from anyshape.verify.sizes import sizes_text
from anyshape.verify.steps import for_recipe
from anyshape.verify.variants import sweep_variants, with_all_variants

MISMATCH = 1
_LOSSES = {"int8": 0.1, "fp8": 0.1, "int4": 0.3}  # of RMS error, which alone is judged: single elements move far


class Against(StrEnum):
    ref = "ref"
    float64 = "float64"
    onnxruntime = "onnxruntime"


@dataclass(frozen=True)
class JudgingFlags:
    against: Annotated[Against, Option(help="What gives the expected results.")] = Against.ref
    shapes: Annotated[int | None, Option(min=1, metavar="N", help=f"The most shapes to try ({SHAPES}).")] = None
    atol: Annotated[float | None, Option(min=0, metavar="X", help="The absolute error allowed in an element.")] = None
    rtol: Annotated[float | None, Option(min=0, metavar="X", help="The relative error allowed in an element.")] = None
    rms_tol: Annotated[float | None, Option(min=0, metavar="X", help="The relative RMS error allowed.")] = None


@dataclass(frozen=True)
class DiagnosisFlags:
    bisect: Annotated[bool, Option("--bisect", help="Name the first pass that changes the result.")] = False
    per_instruction: Annotated[
        bool, Option("--per-instruction", help="Name the first wrong kernel, and the first fp16 overflow.")
    ] = False
    reduce: Annotated[Path | None, Option(metavar="DIR", help="Shrink a failing model, and write it there.")] = None


def verify(
    model: ModelFlags,
    target: TargetFlags,
    inputs: InputFlags,
    judging: JudgingFlags,
    diagnose: DiagnosisFlags,
    suite: Annotated[
        bool, Option("--suite", help="Run the built-in programs, or those with MODEL in their names.")
    ] = False,
    all_variants: Annotated[
        bool, Option("--all-variants", help="Compile every kernel variant, and run each where it is valid.")
    ] = False,
    json: Json = False,
) -> None:
    """Compare a compiled model with a reference at many shapes.

    The exit status is 1 if they differ.

    Example: anyshape verify model.onnx --gpu --fp16 --dim batch=2 --bisect
    """
    if suite:
        from anyshape.driver.suite import run_suite

        usual = ModelFlags(model.model), InputFlags(), JudgingFlags(shapes=judging.shapes), DiagnosisFlags()
        if (
            (model, inputs, judging, diagnose) != usual
            or target.disable_pass
            or target.threads
            or target.device
            or target.state
            or target.skip_padding
        ):
            raise InputError("--suite takes only a target, a precision, --shapes, --all-variants and --json")
        name = runnable(target.recipe()).target.name
        passed = run_suite(name, target.precision, model.model or "", judging.shapes, all_variants, json)
        raise Exit(0 if passed else MISMATCH)
    check_not_the_model(diagnose.reduce and diagnose.reduce / "model.onnx", model)
    source = open_model(model, fix=False, inputs=inputs.input)
    if diagnose.reduce and source.onnx is None:
        raise InputError("--reduce needs the model as an ONNX file")
    if model.quantized and diagnose != DiagnosisFlags():
        raise InputError("quantising has a loss, and there is no fault for --bisect and its like to find in that")
    program, recipe = source.unquantized or source.graph, runnable(source.recipe(target))
    recipe = with_all_variants(recipe) if all_variants else recipe
    if recipe.options.state and (all_variants or diagnose != DiagnosisFlags()):
        raise InputError(
            "--bisect, --all-variants and their like look into one run: use them on the model without state"
        )
    if recipe.options.skip_padding and diagnose.reduce:
        raise InputError("--reduce would cut the mask from its attention: use it on the model without --skip-padding")
    limits = [judging.atol, judging.rtol, judging.rms_tol]
    if model.quantized:
        defaults = (math.inf, 0.0, _LOSSES[model.quantized])
        limits = [usual if given is None else given for given, usual in zip(limits, defaults)]
    tolerance = Tolerance(limits[0], limits[1], limits[2]).within(program, recipe.options.precision)
    reference = Reference.named(judging.against, program, source.onnx)
    harness = for_recipe(Harness(program, reference, tolerance, *inputs.feeds(program, model.sizes)), recipe)
    compiled = source.compile(target, recipe)
    if compiled.target == judging.against and not recipe.passes:
        complain("warning: ref is being compared with itself; choose another target, or --against")
    if not json:
        say(f"compiled {source.name} once for {compiled.target}: {counted(len(compiled.launches), 'launch')}")
    watch = None if json else lambda trial: say(str(trial))
    report = harness.sweep(compiled, judging.shapes or SHAPES, watch)
    if all_variants:
        report = sweep_variants(harness, report, watch)
    if not json:
        say(report.summary)
        if model.quantized:
            worst = max(trial.rms for trial in report.trials)
            say(f"{model.quantized} loss against the float model: RMS error up to {worst:.2g}")
    findings = {}
    for mode, finding in _findings(source, harness, recipe, report, diagnose):
        findings[mode] = finding
        if not json:
            say(f"{mode}: {finding}")
    if json:
        say_json(report_json(report) | {"findings": {mode: asdict(finding) for mode, finding in findings.items()}})
    if not report.passed or ("kernels" in findings and findings["kernels"].culprit):
        raise Exit(MISMATCH)


def runnable(recipe: Recipe) -> Recipe:
    """A card that is absent is bad usage, and not a mismatch at every shape."""
    if (name := recipe.target.name).startswith("gpu") and (present := resolve("gpu", recipe.device).name) != name:
        raise InputError(f"nothing can run on {name}, since the card here is {present}")
    return recipe


def _findings(
    source: Source, harness: Harness, recipe: Recipe, report: Report, asked: DiagnosisFlags
) -> Iterator[tuple[str, Finding]]:
    """Look into the first failure. With none, the kernels can still be checked one by one."""
    trial = next(iter(report.failures or [trial for trial in report.trials if not trial.refusal]))
    inputs = trial.inputs or harness.feeds.at(trial.sizes, trial.attempt)
    if asked.bisect and trial.faults:
        yield "passes", diagnosis.bisect(harness, recipe, inputs)
    if asked.per_instruction:
        yield "kernels", diagnosis.first_wrong_kernel(harness, recipe, inputs)
        if overflow := diagnosis.first_overflow(harness, recipe, inputs):
            yield "fp16", overflow
    if asked.reduce and trial.faults and source.onnx is not None:
        from anyshape.verify.reduction import reduce

        with progress("reducing the model"):
            case = reduce(source.onnx, harness, recipe, report.model, trial)
        case.write(asked.reduce)
        nodes = case.proto.graph.node
        text = f"wrote {asked.reduce / 'model.onnx'}, {counted(len(nodes), 'node')} at {sizes_text(case.trial.sizes)}"
        yield "reduced", Finding("", f"{text}\n  {case.trial.faults[0]}", tuple(x.name or x.op_type for x in nodes))


def report_json(report: Report) -> dict[str, Any]:
    def described(trial: Trial) -> dict[str, Any]:
        status = "skipped" if trial.refusal else "failed" if trial.faults else "passed"
        reasons = trial.faults or [trial.refusal] * bool(trial.refusal)
        return {"sizes": sizes_json(trial.sizes), "status": status, "rms_error": trial.rms, "reasons": reasons}

    return {
        "passed": report.passed,
        "target": report.model.target,
        "against": report.reference,
        "shapes": list(map(described, report.trials)),
        "variants": report.variants,
    }
