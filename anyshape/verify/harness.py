"""Running one compiled model at many sizes, beside a reference."""

from __future__ import annotations

import itertools
import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from anyshape.api.model import Model, build_of, executable_of
from anyshape.compiler.dtype import Array, DType
from anyshape.compiler.ir import Port, Program
from anyshape.errors import Error, InputError
from anyshape.targets.base import Kernel
from anyshape.targets.codegen.group import UNITS
from anyshape.verify.comparison import Difference, Tolerance, compare
from anyshape.verify.inputs import Feeds
from anyshape.verify.references import Reference
from anyshape.verify.sizes import Sizes, SizeSpace, estimate, sizes_text

SHAPES = 16
ATTEMPTS = 3  # at inputs that the reference accepts
_EFFORT, _EMULATED_EFFORT = 5 * 10**8, 3 * 10**6  # the most work for one shape, in the reference's nanoseconds
_MARGIN = 256  # poisoned bytes on each side of an output


@dataclass(frozen=True)
class Trial:
    """One comparison. `refusal` is why the reference took no inputs at these sizes, and then nothing was compared."""

    sizes: Sizes
    differences: tuple[Difference, ...] = ()
    error: str = ""  # what the model did wrong other than compute a wrong value
    refusal: str = ""
    kernels: frozenset[Kernel] = frozenset()
    attempt: int = 0  # which of the generated inputs it used
    inputs: Sequence[Array] = field(default=(), repr=False)  # kept only for a failure

    @property
    def faults(self) -> list[str]:
        return [self.error] * bool(self.error) + [str(x) for x in self.differences if x.fault]

    @property
    def rms(self) -> float:
        return max((x.rms for x in self.differences), default=0.0)

    def __str__(self) -> str:
        where = sizes_text(self.sizes)
        if self.refusal:
            return f"skip  {where}  (the reference refuses: {textwrap.shorten(self.refusal, 160)})"
        if faults := self.faults:
            more = [f"and {len(faults) - 4} more outputs"] * (len(faults) > 4)
            return "\n      ".join([f"FAIL  {where}", *faults[:4], *more])
        compared = any(x.compared for x in self.differences)
        return f"ok    {where}  ({f'RMS error {self.rms:.1e}' if compared else 'no finite element to compare'})"


@dataclass(frozen=True)
class Report:
    """The trials of one compiled model. `str` gives a line for each."""

    model: Model
    reference: str
    trials: tuple[Trial, ...]

    @property
    def failures(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.faults]

    @property
    def passed(self) -> bool:
        return not self.failures

    @property
    def variants(self) -> dict[str, bool]:
        """For each kernel of a launch site that has several, whether some trial ran it."""
        ran = frozenset[Kernel]().union(*(trial.kernels for trial in self.trials))
        return {k.name: k in ran for site in self.model.launches if len(site.kernels) > 1 for k in site.kernels}

    @property
    def summary(self) -> str:
        count = sum(not trial.refusal for trial in self.trials)
        shapes = f"{count} shape{'s' * (count != 1)}"
        verdict = "matches" if self.passed else "DIFFERS from"
        where = shapes if self.passed else f"{len(self.failures)} of {shapes}"
        lines = [f"{self.model.target} {verdict} {self.reference} at {where}"]
        if variants := self.variants:
            idle = [name for name, ran in variants.items() if not ran]
            listed = f"; not reached: {', '.join(idle[:6])}{', ...' * (len(idle) > 6)}" * bool(idle)
            lines.insert(0, f"{len(variants) - len(idle)} of {len(variants)} kernel variants ran{listed}")
        return "\n".join(lines)

    def __str__(self) -> str:
        return "\n".join([*map(str, self.trials), self.summary])


@dataclass(frozen=True)
class Harness:
    """What a program's compiled models are judged by. `program` is the graph as imported."""

    program: Program
    reference: Reference
    tolerance: Tolerance
    feeds: Feeds
    space: SizeSpace
    effort: int = _EFFORT

    @staticmethod
    def of(program: Program, precision: str | None = None) -> Harness:
        """With the default reference, tolerances and inputs."""
        reference, tolerance = Reference.named("ref", program), Tolerance().within(program, precision)
        return Harness(program, reference, tolerance, Feeds(program), SizeSpace(program))

    def sizes(self, model: Model, among: frozenset[Kernel] | None = None) -> Iterator[Sizes]:
        """They include both sides of each change in the variants that run, or in those `among` some."""
        effort = min(self.effort, _EMULATED_EFFORT) if model.target.startswith("emu") else self.effort
        chosen = partial(chosen_kernels, model)
        return self.space.sweep(effort, chosen if among is None else lambda sizes: chosen(sizes) & among)

    def sweep(self, model: Model, count: int = SHAPES, watch: Callable[[Trial], object] | None = None) -> Report:
        """Try the model at up to `count` sizes. `watch` sees each trial as it ends."""
        trials = []
        for sizes in itertools.islice(self.sizes(model), count):
            trials.append(self.trial(model, sizes))
            if watch:
                watch(trials[-1])
        if all(trial.refusal for trial in trials):
            reason = trials[0].refusal if trials else "no shape was asked for"
            raise InputError(f"nothing was compared, since no inputs were found that the model accepts: {reason}")
        return Report(model, self.reference.name, tuple(trials))

    def trial(self, model: Model, sizes: Sizes) -> Trial:
        for attempt in range(ATTEMPTS):
            inputs = typed(self.feeds.at(sizes, attempt), build_of(model).program.inputs)
            if not (trial := self.judge(model, sizes, inputs)).refusal:
                break
        return replace(trial, attempt=attempt)

    def judge(self, model: Model, sizes: Sizes, inputs: Sequence[Array]) -> Trial:
        """Run twice: as a user would, and then with the outputs and the arena poisoned."""
        try:
            expected = self.reference.run(inputs)
        except InputError as refusal:
            return Trial(sizes, refusal=str(refusal))
        trial, given = Trial(sizes, kernels=chosen_kernels(model, sizes)), [x.copy() for x in inputs]
        try:
            trial = replace(trial, differences=self.differences(outputs := model.run(given), expected, model.outputs))
            if not trial.faults:
                outputs, overrun = poisoned_run(model, given, outputs)
                trial = replace(trial, differences=self.differences(outputs, expected, model.outputs), error=overrun)
        except Error as error:
            trial = replace(trial, error=f"the run failed: {error}")
        for port, before, after in zip(model.inputs, inputs, given):
            if before.tobytes() != after.tobytes():
                trial = replace(trial, error=f"input '{port.name}' was written to")
        return replace(trial, inputs=inputs) if trial.faults else trial

    def differences(self, got: Sequence[Array], want: Sequence[Array], ports: Sequence[Port]) -> tuple[Difference, ...]:
        return tuple(
            compare(port.name, x, y, self.tolerance, port.dtype if DType.of(y.dtype).is_float else None)
            for port, x, y in zip(ports, got, want, strict=True)
        )


def typed(inputs: Sequence[Array], ports: Sequence[Port]) -> list[Array]:
    """Inputs in the types that a model takes, which a precision may have narrowed."""
    return [x.astype(port.dtype, copy=False) for x, port in zip(inputs, ports, strict=True)]


def poisoned_run(model: Model, inputs: Sequence[Array], like: Sequence[Array]) -> tuple[list[Array], str]:
    """The outputs, and a complaint if the run wrote beside one. What it left unwritten is NaN, or far from zero."""
    poisons = [0xFF if DType.of(x.dtype).is_float else 0xA5 for x in like]
    blocks = [np.full(x.nbytes + 2 * _MARGIN, poison, np.uint8) for x, poison in zip(like, poisons)]
    outputs = [block[_MARGIN:-_MARGIN].view(x.dtype).reshape(x.shape) for block, x in zip(blocks, like)]
    executable_of(model).poison()
    model.run(list(inputs), out=outputs)
    for port, block, poison in zip(model.outputs, blocks, poisons):
        if (block[:_MARGIN] != poison).any() or (block[-_MARGIN:] != poison).any():
            return outputs, f"the run wrote outside output '{port.name}'"
    return outputs, ""


def chosen_kernels(model: Model, sizes: Sizes) -> frozenset[Kernel]:
    """The variants that the plan picks at these sizes, by its own rule: the cheapest of the valid ones."""
    if 0 in sizes.values():  # a launch with no results is left out, and which those are is not worked out here
        return frozenset()
    executable, plan = executable_of(model), build_of(model).plan
    if not plan:
        return frozenset()
    known, chosen = sizes | {UNITS: executable.units}, set[Kernel]()
    for choice, arguments in plan.uses:
        here = known | {symbol: estimate(value, known) for symbol, value in arguments}
        chosen.update(choice.pick(executable.costs, partial(estimate, sizes=here))[1])
    rivalled = {kernel for site in model.launches if len(site.kernels) > 1 for kernel in site.kernels}
    return frozenset(chosen & rivalled)
