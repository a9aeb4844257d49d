"""Where a run's time goes: each launch's time, beside the bytes and arithmetic that its IR asks for."""

from __future__ import annotations

import json
import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from anyshape import ops
from anyshape.api.model import Model, build_of, executable_of
from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import Array
from anyshape.compiler.ir import Instruction
from anyshape.compiler.symbolic import Dim
from anyshape.driver.output import table
from anyshape.ops.update import written
from anyshape.ops.views import view_chain
from anyshape.targets import signature
from anyshape.targets.base import Kernel
from anyshape.targets.plan.abi import site_groups
from anyshape.verify.sizes import Sizes, multiply_adds

_RUNS, _SECONDS = 15, 1.0


@dataclass(frozen=True)
class Measured:
    """One launch. `bytes` and `flops` are None where they depend on data."""

    kernel: str
    nodes: tuple[str, ...]
    seconds: float
    bytes: int | None
    flops: int | None


def measure(model: Model, inputs: Sequence[Array], sizes: Sizes) -> list[Measured]:
    """The launches of a run, in order, each with its median time over a few runs."""
    build, runs, deadline = build_of(model), [executable_of(model).profile(inputs)], time.perf_counter() + _SECONDS
    while len(runs) < _RUNS and time.perf_counter() < deadline:
        runs.append(executable_of(model).profile(inputs))
    sites = site_groups(build.program.main)
    kernels = build.kernels
    sizes = sizes | signature.bind(build.program.inputs, [x.shape for x in inputs])  # with a state's capacity
    joined = {
        kernel: step.site
        for choice in (build.plan.choices if build.plan else ())
        for option in choice.options[1:]
        for step in (option if isinstance(option, tuple) else ())
        for kernel in step.choice.options
    }

    def nodes(site: int, kernel: Kernel) -> tuple[str, ...]:
        """A kernel of joined groups does the work of the sites before its own too."""
        return sum((x.nodes for x in build.launches[site - joined.get(kernel, 0) : site + 1]), ())

    def value(x: Dim) -> int | None:
        return sym.evaluate(x, sizes) if sym.symbols(x) <= sizes.keys() else None

    return [
        Measured(
            kernels[first.kernel].name,
            nodes(first.site, kernels[first.kernel]),
            statistics.median(x.seconds for x in (first, *others)),
            *map(value, _demands(sites[first.site])),
        )
        for first, *others in zip(*runs)
    ]


def _demands(launch: Instruction) -> tuple[Dim, Dim]:
    """The bytes of the distinct elements read and written, and the arithmetic of the products."""
    assert isinstance(launch.op, ops.Fused)
    body = launch.op.body
    gathered = {view_chain(x.inputs[0])[0]: x.shape.bytes for x in body.instructions if isinstance(x.op, ops.Gather)}
    gathered |= {x.inputs[0]: 0 for x in body.outputs if isinstance(x.op, ops.Update)}  # which are not read at all
    traffic = [written(x).shape.bytes for x in body.outputs]
    for x, operand in zip(body.parameters, launch.inputs):
        distinct = sym.product(dim for dim, stride in zip(x.dims, x.shape.strides) if stride != 0) * x.dtype.size
        traffic.append(sym.minimum(distinct, view_chain(operand)[0].shape.bytes, gathered.get(x, distinct)))
    return sym.total(traffic), 2 * sym.total(map(multiply_adds, body.instructions))


def summary(launches: Sequence[Measured]) -> str:
    """A row for each kernel, the slowest first."""
    by_kernel: dict[str, list[Measured]] = defaultdict(list)
    for launch in launches:
        by_kernel[launch.kernel].append(launch)
    times = {name: sum(x.seconds for x in own) for name, own in by_kernel.items()}

    def rate(amounts: list[int | None], seconds: float) -> str:
        return f"{sum(filter(None, amounts)) / seconds / 1e9:.1f}" if all(amounts) and seconds else "-"

    rows = []
    for name, seconds in sorted(times.items(), key=lambda item: -item[1]):
        own, share = by_kernel[name], seconds / (sum(times.values()) or 1)
        rates = rate([x.bytes for x in own], seconds), rate([x.flops for x in own], seconds)
        rows.append([name, len(own), f"{seconds * 1e3:.3f}", f"{share:.0%}", *rates])
    return table(["kernel", "launches", "ms", "share", "GB/s", "GFLOP/s"], rows, right="12345")


def trace(launches: Sequence[Measured]) -> str:
    """The launches laid end to end, in the trace event format, whose times are microseconds."""
    events, now = [], 0.0
    for x in launches:
        details = {"nodes": ", ".join(x.nodes), "bytes": x.bytes, "flops": x.flops}
        events.append(
            {"name": x.kernel, "ph": "X", "ts": now, "dur": x.seconds * 1e6, "pid": 0, "tid": 0, "args": details}
        )
        now += x.seconds * 1e6
    return json.dumps({"traceEvents": events})
