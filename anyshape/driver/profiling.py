"""Where a run's time goes: each launch's time, beside the least that its IR asks for."""

from __future__ import annotations

import json
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from anyshape.api.model import Model, build_of, executable_of
from anyshape.compiler.dtype import Array
from anyshape.compiler.ir import Program
from anyshape.driver.floors import Floor
from anyshape.driver.sites import Placed, Sites
from anyshape.targets.base import Kernel, Timing
from anyshape.verify.sizes import Sizes
from anyshape.verify.steps import primed

_RUNS, _SECONDS = 15, 1.0


@dataclass(frozen=True)
class Measured:
    """One launch of a kernel, with all its phases. `kernel` is its name among those of `model.launches[site]`."""

    kernel: str
    variant: str
    site: int
    shapes: str
    nodes: tuple[str, ...]
    notes: tuple[str, ...]
    floor: Floor | None  # None only where a size is unknown, as in a launch that is expected and not run
    seconds: float

    @property
    def bytes(self) -> int | None:
        return self.floor.bytes if self.floor else None

    @property
    def flops(self) -> int | None:
        return self.floor.operations if self.floor else None

    def json(self) -> dict[str, object]:
        fields = {name: value for name, value in vars(self).items() if name != "floor"}
        return fields | {"bytes": self.bytes, "flops": self.flops}

    @staticmethod
    def of(placed: Placed, sizes: Sizes, seconds: float = 0) -> Measured:
        kernel, nodes = placed.kernel, tuple(placed.group.nodes)
        described = placed.shapes(sizes), nodes, placed.notes, placed.work.at(sizes)
        return Measured(kernel.name, kernel.variant, placed.site, *described, seconds)


def repeated(model: Model, program: Program, arrays: Sequence[Array]) -> tuple[Callable[[], object], list[Any]]:
    """For the inputs of `program`: what makes the same run again and again, and what the executable gets in it."""
    inputs, state = primed(model, program, arrays)
    if state is None:
        return partial(model.run, inputs), inputs
    rewind, operands = state._rehearsed(inputs)
    return lambda: (model.run(inputs, state=state), rewind()), operands


def measure(model: Model, inputs: Sequence[Array]) -> list[Measured]:
    """The launches of a run, in order, each with its median time over a few runs."""
    build, runs, deadline = build_of(model), [executable_of(model).profile(inputs)], time.perf_counter() + _SECONDS
    while len(runs) < _RUNS and time.perf_counter() < deadline:
        runs.append(executable_of(model).profile(inputs))
    sites, kernels, symbols = Sites(build), build.kernels, build.plan.symbols if build.plan else ()

    @cache
    def described(site: int, kernel: int, values: tuple[int, ...]) -> Measured:
        return Measured.of(sites.placed(site, kernels[kernel]), dict(zip(symbols, values)))

    return [
        replace(
            described(first.site, first.kernel, first.symbols),
            seconds=statistics.median(x.seconds for x in (first, *others)),
        )
        for first, *others in zip(*(_whole(run, kernels) for run in runs))
    ]


def expect(model: Model, sizes: Sizes) -> list[Measured]:
    """With no run and no times: a launch for each site. An absent GPU counts as a typical card of its kind."""
    build, executable = build_of(model), executable_of(model)
    return [Measured.of(x, sizes) for x in Sites(build).expected(executable.costs, sizes, executable.units)]


def _whole(timings: Sequence[Timing], kernels: Sequence[Kernel]) -> Iterator[Timing]:
    """One for all the phases of each launch."""
    at = 0
    while at < len(timings):
        phases = timings[at : at + len(kernels[timings[at].kernel].phases)]
        yield replace(phases[0], seconds=sum(x.seconds for x in phases))
        at += len(phases)


def trace(launches: Sequence[Measured]) -> str:
    """The launches laid end to end, in the trace event format, whose times are microseconds."""
    events, now = [], 0.0
    for x in launches:
        details = {"nodes": ", ".join(x.nodes), "shapes": x.shapes, "bytes": x.bytes, "flops": x.flops}
        events.append(
            {"name": x.kernel, "ph": "X", "ts": now, "dur": x.seconds * 1e6, "pid": 0, "tid": 0, "args": details}
        )
        now += x.seconds * 1e6
    return json.dumps({"traceEvents": events})
