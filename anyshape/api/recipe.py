"""The choices that, with a program, decide a compiled model."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from anyshape import ops, targets  # importing the ops registers them, which reading IR text relies on
from anyshape.api import calibration, draws
from anyshape.api.model import Model, Values
from anyshape.api.options import RecipeOptions
from anyshape.api.stored import SourcedBuild
from anyshape.compiler.dtype import HALVES
from anyshape.compiler.ir import Program
from anyshape.compiler.pipeline import Pass, run_passes
from anyshape.errors import InputError
from anyshape.targets.base import PRECISIONS, Build, Target
from anyshape.targets.forking import no_fork


@dataclass(frozen=True)
class _Pipeline(Sequence[Pass]):
    """The passes, imported on first use: a model that is found in the cache needs none."""

    target: Target
    options: RecipeOptions

    @cached_property
    def _steps(self) -> tuple[Pass, ...]:
        target, options = self.target, self.options
        steps = [step for step in target.passes(options) if step.name not in options.disabled_passes]
        if not options.relay_inputs:
            from anyshape.passes import everywhere, lower_contiguous

            in_place = everywhere(partial(lower_contiguous, relay_inputs=False), "lower_contiguous")
            steps = [in_place if step.name == in_place.name else step for step in steps]
            steps = [step for step in steps if step.name != "separate_transposes"]  # which copies results likewise
        if options.state:
            from anyshape.passes import place_state

            steps.insert(0, Pass("place_state", partial(place_state, request=options.state)))
        return tuple(steps)

    @no_fork()
    def __getitem__(self, at: Any) -> Any:
        return self._steps[at]

    @no_fork()
    def __len__(self) -> int:
        return len(self._steps)


@dataclass(frozen=True)
class Recipe:
    """A target with its options and passes. The tools that compile many times, or step by step, hold one."""

    target: Target
    options: RecipeOptions
    passes: Sequence[Pass]
    threads: int | None = None
    device: int = 0
    seed: int | None = None
    calibration: tuple[Values, ...] = ()  # sample inputs that have yet to be turned into `options.wide`

    @staticmethod
    @no_fork()
    def of(
        target: str = "auto",
        precision: str | None = None,
        keep_io_types: bool = True,
        threads: int | None = None,
        device: int = 0,
        skip_padding: str | None = None,
    ) -> Recipe:
        """The recipe for the arguments of `anyshape.compile`."""
        if precision is not None and precision not in PRECISIONS:
            raise InputError(f"unknown precision '{precision}': use {', '.join(PRECISIONS)} or None")
        if not keep_io_types and precision not in ("fp16", "bf16"):
            raise InputError("keep_io_types=False needs precision='fp16' or 'bf16'")
        if not isinstance(skip_padding, str | None):
            raise InputError(
                f"skip_padding is the name of the mask input, such as 'attention_mask', not {skip_padding!r}"
            )
        options = RecipeOptions(precision, keep_io_types, skip_padding=skip_padding)
        return Recipe.with_options(targets.resolve(target, device), options, threads, device)

    @staticmethod
    def with_options(target: Target, options: RecipeOptions, threads: int | None = None, device: int = 0) -> Recipe:
        return Recipe(target, options, _Pipeline(target, options), threads, device)

    def with_state(self, state: str | Mapping[str, str] | None) -> Recipe:
        if state is None:
            return self
        pairs = tuple(state.items()) if isinstance(state, Mapping) else ()
        if state != "auto" and not (pairs and all(isinstance(name, str) for pair in pairs for name in pair)):
            raise InputError(f"state must be 'auto' or a dict of output names to input names, not {state!r}")
        options = replace(self.options, state=pairs or "auto")
        return Recipe.with_options(self.target, options, self.threads, self.device).seeded(self.seed)

    def seeded(self, seed: int | None) -> Recipe:
        return replace(self, seed=draws.checked_seed(seed))

    def with_calibration(self, samples: Iterable[Values] | None) -> Recipe:
        if samples is None:
            return self
        return replace(self, calibration=calibration.checked(samples, self.options.precision))

    def keeping_wide(self, nodes: Iterable[str]) -> Recipe:
        options = replace(self.options, wide=tuple(sorted(nodes)))
        return Recipe.with_options(self.target, options, self.threads, self.device).seeded(self.seed)

    def named(self, name: str) -> Pass:
        for step in self.passes:
            if step.name == name:
                return step
        known = ", ".join(dict.fromkeys(step.name for step in self.passes)) or "none"
        raise InputError(f"{self.target.name} has no pass '{name}'. Its passes are: {known}")

    def without(self, names: Iterable[str]) -> Recipe:
        if "place_state" in (gone := {self.named(name).name for name in names}):
            raise InputError("place_state cannot be left out of a model with state")
        options = replace(self.options, disabled_passes=tuple(sorted({*self.options.disabled_passes, *gone})))
        return replace(self, options=options, passes=tuple(step for step in self.passes if step.name not in gone))

    @no_fork()
    def make(self, source: Program, lowered: Program | None = None) -> Build:
        """The build of a program. `lowered` is what the passes made of it, if the caller has run them."""
        from anyshape.api.recovery import stored_source

        if any(isinstance(ins.op, ops.Update) for ins in source.main.walk()):
            raise InputError("an update would write into an input: compile the model from before place_state")
        lowered = lowered or run_passes(source, self.passes)
        stored = stored_source(source, lowered, HALVES.get(self.options.precision))
        return SourcedBuild.of(self.target.build(lowered, self.options), stored)

    def load(self, build: Build) -> Model:
        return Model(self.target, build, threads=self.threads, device=self.device)

    def build(self, lowered: Program) -> Model:
        """The model of a program that has been through the passes. It has no source, so it cannot be saved."""
        return self.load(self.target.build(lowered, self.options))

    def compile(self, program: Program) -> Model:
        if self.calibration:
            program = calibration.named(program)
            return calibration.for_program(self, program).compile(program)
        return self.load(self.make(draws.seeded(program, self.seed)))
