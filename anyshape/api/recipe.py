"""The choices that, with a program, decide a compiled model."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from anyshape import ops, targets  # noqa: F401 - importing the ops registers them, which reading IR text relies on
from anyshape.api.model import Model
from anyshape.compiler.ir import Program
from anyshape.compiler.pipeline import Pass, run_passes
from anyshape.errors import InputError
from anyshape.targets.base import PRECISIONS, Options, Target


@dataclass(frozen=True)
class Recipe:
    """A target with its options and passes. The tools that compile many times, or step by step, hold one."""

    target: Target
    options: Options
    passes: tuple[Pass, ...]
    threads: int | None = None
    device: int = 0

    @staticmethod
    def of(
        target: str = "auto",
        precision: str | None = None,
        keep_io_types: bool = True,
        threads: int | None = None,
        device: int = 0,
    ) -> Recipe:
        """The recipe for the arguments of `anyshape.compile`."""
        if precision is not None and precision not in PRECISIONS:
            raise InputError(f"unknown precision '{precision}': use {', '.join(PRECISIONS)} or None")
        if not keep_io_types and precision not in ("fp16", "bf16"):
            raise InputError("keep_io_types=False needs precision='fp16' or 'bf16'")
        chosen, options = targets.resolve(target, device), Options(precision, keep_io_types)
        return Recipe(chosen, options, tuple(chosen.passes(options)), threads, device)

    def named(self, name: str) -> Pass:
        for step in self.passes:
            if step.name == name:
                return step
        known = ", ".join(dict.fromkeys(step.name for step in self.passes)) or "none"
        raise InputError(f"{self.target.name} has no pass '{name}'. Its passes are: {known}")

    def without(self, names: Iterable[str]) -> Recipe:
        gone = {self.named(name).name for name in names}
        return replace(self, passes=tuple(step for step in self.passes if step.name not in gone))

    def build(self, lowered: Program) -> Model:
        """The model of a program that has been through the passes."""
        return Model(self.target, self.target.build(lowered, self.options), threads=self.threads, device=self.device)

    def compile(self, program: Program) -> Model:
        return self.build(run_passes(program, self.passes))
