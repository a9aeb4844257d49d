"""Finding the pass or the kernel that is at fault, given inputs on which a model differs from its reference."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from anyshape import ops
from anyshape.api.recipe import Recipe
from anyshape.compiler.builder import Builder
from anyshape.compiler.dtype import Array, DType
from anyshape.compiler.ir import Instruction, Program, Result
from anyshape.compiler.pipeline import run_passes, validate
from anyshape.errors import Error
from anyshape.ops.interpreter import evaluate_module
from anyshape.ops.overflow import diagnose
from anyshape.ops.region import updated_operand, without_regions
from anyshape.passes.lower_contiguous import dense_copy
from anyshape.targets import signature
from anyshape.targets.codegen.group import Group
from anyshape.targets.cpu.kernels.winograd import transformed_weights
from anyshape.verify.comparison import Tolerance, compare
from anyshape.verify.harness import Harness, poisoned_run, typed
from anyshape.verify.references import interpreted

_SPREAD = 0.05  # of a typical result: far above any rounding
_WINOGRAD = (
    "It uses Winograd's algorithm, which spreads a huge or non-finite input over whole tiles of outputs. "
    "Set ANYSHAPE_WINOGRAD=off to compile without it."
)


@dataclass(frozen=True)
class Finding:
    """`culprit` is the name of a pass or a kernel, or empty if none is at fault."""

    culprit: str
    text: str
    nodes: tuple[str, ...] = ()

    def __str__(self) -> str:
        listed = ", ".join(f"'{node}'" for node in self.nodes[:12]) + ", ..." * (len(self.nodes) > 12)
        return self.text + (f"\n  ONNX nodes: {listed}" if self.nodes else "")


def bisect(harness: Harness, recipe: Recipe, inputs: Sequence[Array]) -> Finding:
    """The first pass after which the IR, run by the ops' NumPy meanings, no longer matches the reference."""
    program, expected = harness.program, harness.reference.run(inputs)
    for step in (None, *recipe.passes):
        try:
            program = step(program) if step else program
            validate(program.main)
            outputs = harness.reference.blanked(inputs, interpreted(program)(inputs))
            differences = harness.differences(outputs, expected, program.outputs)
            fault = next((str(x) for x in differences if x.fault), "")
        except Error as error:
            fault = str(error)
        if fault and step:
            return Finding(step.name, f"the first pass that changes the result is {step.name}\n  {fault}")
        if fault:
            return Finding("import", f"the graph differs from {harness.reference.name} before any pass\n  {fault}")
    return Finding("", "no pass changes the result, so look at the generated code: try --per-instruction")


def first_wrong_kernel(harness: Harness, recipe: Recipe, inputs: Sequence[Array]) -> Finding:
    """The first launch whose results differ from its meaning, given the very operands that the target gave it.

    It runs the same kernels with every result made an output, so no result shares its memory with another.
    """
    names = [step.name for step in recipe.passes]
    cut = names.index("plan_memory") if "plan_memory" in names else len(names)
    program, launched = _exposed(run_passes(harness.program, recipe.passes[:cut]))
    model = recipe.build(run_passes(program, recipe.passes[cut:]))
    given = typed(inputs, program.inputs)
    outputs, overrun = poisoned_run(model, given, model.run(given))
    actual, findings = dict(zip(launched, outputs)), list[Finding]()

    def observe(ins: Instruction, operands: list[Array], results: list[Array]) -> None:
        for position, expected in enumerate(results):
            if (got := actual.get((ins, position))) is None:
                continue
            assert isinstance(ins.op, ops.Fused)
            fault = compare("", got, expected, harness.tolerance).fault
            if any(isinstance(x.op, ops.Conv) and transformed_weights(x) for x in ins.op.body):
                fault = (fault := fault or _spread_outlier(got, expected)) and f"{fault}\n  {_WINOGRAD}"
            if not findings and fault:
                name, number = Group(ins.op.kind, ins.op.body, (), 1).name, numbers[ins]
                text = f"the first wrong kernel is {name}, at launch {number}\n  result {position}: {fault}"
                findings.append(Finding(name, text, ins.nodes))
            if not findings:
                results[position] = got

    numbers = {ins: number for number, ins in enumerate(dict.fromkeys(ins for ins, _ in launched))}
    evaluate_module(program.main, given, signature.bind(program.inputs, [x.shape for x in given]), observe)
    if overrun:
        findings.append(Finding("", f"every kernel's results are right, but {overrun}"))
    return findings[0] if findings else Finding("", f"each of the {len(numbers)} launches is right on its own operands")


def _spread_outlier(got: Array, expected: Array) -> str:
    """How results of ordinary size differ. An outlier would set the usual tolerance so high as to hide them."""
    sizes = np.abs(expected[np.isfinite(expected) & (expected != 0)].astype(np.float64))
    atol = _SPREAD * float(np.median(sizes)) if sizes.size else None
    return compare("", got, expected, Tolerance(atol, _SPREAD, np.inf)).fault


def _exposed(program: Program) -> tuple[Program, list[tuple[Instruction, int]]]:
    """The program with the results of all its launches for outputs, and which launch and result each output is."""
    main = without_regions(program.main)
    later = {(x.inputs[0], x.op.position): x for x in main.instructions if isinstance(x.op, Result)}
    launches = [ins for ins in main.instructions if isinstance(ins.op, ops.Fused)]
    results = [(ins, at) for ins in launches for at in range(len(ins.shapes)) if at == 0 or (ins, at) in later]
    build = Builder.continuing(main)
    values = [later[ins, at] if at else ins for ins, at in results]
    outputs = [dense_copy(build, x) if updated_operand(*result) else x for x, result in zip(values, results)]
    names = tuple(f"{(ins.nodes or ('a copy',))[-1]}#{number}" for number, (ins, _) in enumerate(results))
    return Program(build.finish(outputs), program.input_dims, names), results


def first_overflow(harness: Harness, recipe: Recipe, inputs: Sequence[Array]) -> Finding | None:
    """The first place where a finite value becomes infinite by being stored as fp16."""
    program = run_passes(harness.program, recipe.passes)
    if not any(ins.dtype == DType.f16 for ins in program.main.walk()):
        return None
    given = typed(inputs, program.inputs)
    sizes = signature.bind(program.inputs, [x.shape for x in given])
    found = diagnose(without_regions(program.main), given, sizes).overflow
    return Finding(found.op, f"the first fp16 overflow: {found}", found.nodes) if found else None
