"""The `calibration` of a 16-bit compile: from the caller's sample inputs to the nodes that stay in fp32."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping, Sequence
from itertools import count, takewhile
from typing import TYPE_CHECKING, Any

import numpy as np

from anyshape.api import draws
from anyshape.api.calls import Call
from anyshape.api.model import Values, with_draws
from anyshape.compiler.builder import Builder
from anyshape.compiler.dtype import HALVES, Array
from anyshape.compiler.ir import Instruction, Module, Port, Program
from anyshape.compiler.kinds import Declared
from anyshape.compiler.pipeline import run_passes
from anyshape.compiler.rewrite import transform
from anyshape.errors import BrokenGuard, InputError
from anyshape.targets import signature

if TYPE_CHECKING:
    from anyshape.api.recipe import Recipe
    from anyshape.frontend import Imported
    from anyshape.frontend.loading import ModelFile

_log = logging.getLogger("anyshape")

_LEFT_OUT = ("place_state", "persist_loops")  # the samples have a state's tensors, and the second pass rounds


def checked(calibration: Iterable[Values], precision: str | None) -> tuple[Values, ...]:
    """The samples on the host, in a form that has a fingerprint."""

    def plain(name: str, x: Any) -> Any:
        if isinstance(x, list | tuple):
            return [plain(name, item) for item in x]
        return x if isinstance(x, int | float | None) else np.asarray(signature.on_host(name, x))

    def sample(inputs: Values) -> Values:
        if isinstance(inputs, Mapping):
            return {name: plain(name, x) for name, x in inputs.items()}
        if isinstance(inputs, list | tuple):
            return [plain(f"input {at}", x) for at, x in enumerate(inputs)]
        raise InputError(f"each item of calibration is a dict by name or a list of inputs, not {type(inputs).__name__}")

    if precision not in HALVES:
        raise InputError("calibration needs precision='fp16' or 'bf16' (--fp16 or --bf16), or else is for quantising")
    if isinstance(calibration, Mapping) or not isinstance(calibration, Iterable):
        raise InputError("calibration is a list of inputs, so put a single set of them in a list")
    if not (samples := tuple(map(sample, calibration))):
        raise InputError("calibration needs at least one set of inputs")
    return samples


def named(program: Program) -> Program:
    """Calibration speaks of nodes, so where a program has none, as in IR text, each instruction becomes one."""
    numbers = count()

    def visit(module: Module) -> Module:
        return transform(module, name)

    def name(ins: Instruction, inputs: list[Instruction], build: Builder) -> list[Instruction]:
        build.nodes = ins.nodes or (f"{ins.op.mnemonic}.{next(numbers)}",)
        return build.results(build(ins.op.mapped(Module, visit), *inputs))

    return program if all(x.nodes or not x.inputs for x in program.main) else program.with_main(visit(program.main))


def _wide_nodes(recipe: Recipe, program: Program, samples: Sequence[Values]) -> frozenset[str]:
    from anyshape.passes.calibrate import calibrate

    early = takewhile(lambda step: step.name != "precision", recipe.passes)
    program = draws.seeded(program, recipe.seed or 0)  # so that the outcome repeats
    program = run_passes(program, [step for step in early if step.name not in _LEFT_OUT])
    ports, bound, half = program.inputs, [], HALVES[recipe.options.precision]

    def array(port: Port, x: Any) -> Array:
        """A model without `keep_io_types` is given 16-bit inputs, which its source takes as fp32."""
        is_narrowed = port.dtype == np.float32 and getattr(x, "dtype", None) == half.numpy
        return signature.host_array(port, x.astype(np.float32) if is_narrowed else x)

    for run, inputs in enumerate(samples):
        arrays = list(map(array, ports, with_draws([port.name for port in ports], inputs, run)))
        bound.append((arrays, signature.bind(ports, [x.shape for x in arrays])))
    found = calibrate(program.main, half, bound)
    _log.info(
        "calibration keeps %d nodes in fp32, which do %.0f%% of the work, and leaves an error of %.1e",
        *(len(found.wide), 100 * found.share, found.error),
    )
    return found.wide


def for_program(recipe: Recipe, program: Program) -> Recipe:
    """The recipe that the samples of one come to. The program must be `named`."""
    try:
        return recipe.keeping_wide(_wide_nodes(recipe, program, recipe.calibration))
    except InputError as error:
        raise InputError(f"calibration: {error}") from None


def for_onnx(recipe: Recipe, file: ModelFile, inputs: Sequence[Declared]) -> Recipe:
    """The samples may be of several kinds. Their nodes are the same, so the outcome serves every later kind too."""
    try:
        calls = [Call(inputs, sample) for sample in recipe.calibration]
        return recipe.keeping_wide(_of_calls(recipe, file, calls, {}))
    except InputError as error:
        raise InputError(f"calibration: {error}") from None


def _of_calls(recipe: Recipe, file: ModelFile, calls: Sequence[Call], known: Mapping[str, bool]) -> set[str]:
    from anyshape.api.specialise import broken_guard, import_for  # which imports this module

    def suits(imported: Imported, call: Call) -> bool:
        return call.is_of(imported.kind) and not broken_guard(imported.program, call.sizes(imported.kind))

    wide: set[str] = set()
    while calls:
        imported = import_for(file, calls[0], (), known)
        own = [call for call in calls if call is calls[0] or suits(imported, call)]
        calls, choices = [call for call in calls if call not in own], imported.kind.choices
        tensors = [call.tensors(imported.kind, imported.program.inputs) for call in own]
        try:
            wide |= _wide_nodes(recipe, imported.program, tensors)
        except BrokenGuard as broken:  # a choice turns on data
            if broken.reason not in choices or broken.reason in known:
                raise
            other = {**known, broken.reason: not choices[broken.reason]} if len(own) == 1 else known
            wide = wide.union(*(_of_calls(recipe, file, [call], other) for call in own))
    return wide
