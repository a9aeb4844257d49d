"""The perf command."""

import time
from collections.abc import Callable, Mapping
from dataclasses import asdict
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Option

from anyshape.driver import profiling
from anyshape.driver.cliffs import Survey
from anyshape.driver.flags import InputFlags, Json, ModelFlags, TargetFlags, assignments
from anyshape.driver.output import progress, say, say_json, table
from anyshape.driver.running import sizes_json
from anyshape.driver.sources import check_not_the_model, open_model, write_file
from anyshape.errors import InputError
from anyshape.verify.references import onnxruntime_runner
from anyshape.verify.sizes import Sizes, SizeSpace, sizes_text

_SECONDS, _FEWEST, _MOST = 1.0, 5, 2000  # for each runner at each shape, when no count is given
_WARM_UP, _TURN = 3, 5  # runs
_SWEEP_POINTS, _BAR = 10, 40


class Peer(StrEnum):
    onnxruntime = "onnxruntime"


def latencies(runners: Mapping[str, Callable[[], object]], count: int | None) -> dict[str, dict[str, float]]:
    """Percentiles of wall time in milliseconds. The runners take turns, so that a busy spell slows them alike."""
    samples: dict[str, list[float]] = {name: [] for name in runners}
    for run in list(runners.values()) * _WARM_UP:
        run()
    deadline, done = time.perf_counter() + _SECONDS * len(runners), 0
    while done < (count or _FEWEST) or (count is None and done < _MOST and time.perf_counter() < deadline):
        turn = min(_TURN, (count or _MOST) - done)
        for name, run in runners.items():
            for _ in range(turn):
                start = time.perf_counter()
                run()
                samples[name].append((time.perf_counter() - start) * 1e3)
        done += turn
    shares = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}
    return {
        name: {"runs": len(times), **{key: float(np.percentile(times, share)) for key, share in shares.items()}}
        for name, times in samples.items()
    }


def perf(
    model: ModelFlags,
    target: TargetFlags,
    inputs: InputFlags,
    iterations: Annotated[
        int | None,
        Option("--iterations", "-n", min=1, metavar="N", help="How many runs to time; by default, a second's."),
    ] = None,
    sweep: Annotated[str | None, Option(metavar="NAME=LO:HI", help="Plot latency against a symbol.")] = None,
    against: Annotated[Peer | None, Option(help="Time a peer too, on the CPU, in turns with anyshape.")] = None,
    trace: Annotated[Path | None, Option(metavar="FILE.json", help="Write the kernels' times for Perfetto.")] = None,
    json: Json = False,
) -> None:
    """Time a model, from host arrays to host arrays, and each kernel beside the machine's ceilings.

    Example: anyshape perf model.onnx --dim batch=8 --sweep seq=1:512
    """
    if sweep and trace:
        raise InputError("--trace is of one shape, so it does not go with --sweep")
    check_not_the_model(trace, model)
    source = open_model(model, fix=False, inputs=inputs.input)
    feeds, space = inputs.feeds(source.fed, model.sizes)
    points = _swept(space, sweep) if sweep else [space.small]
    peers = {}
    if against:
        if source.onnx is None:
            raise InputError("onnxruntime needs the model as an ONNX file")
        names = [port.name for port in source.program.inputs]
        peers[str(against)] = onnxruntime_runner(source.onnx, names, target.threads, optimise=True)
    compiled, results = source.compile(target), list[dict[str, Any]]()
    for sizes in points:
        with progress(f"timing {sizes_text(sizes)}"):
            arrays = feeds.at(sizes)
            ours, operands = profiling.repeated(compiled, source.fed, arrays)
            runners = {"anyshape": ours}
            runners |= {name: partial(run, arrays) for name, run in peers.items()}
            results.append({"sizes": sizes_json(sizes), "ms": latencies(runners, iterations)})
    launches = [] if sweep else profiling.measure(compiled, operands)
    if trace:
        write_file(trace, profiling.trace(launches))
    survey = Survey.of(compiled, launches)
    if json:
        found = {"target": compiled.target, "results": results, "launches": [x.json() for x in launches]}
        say_json(found | asdict(survey))
    elif sweep:
        say(f"{source.name} on {compiled.target}, median ms\n{_plot(results)}")
    else:
        say(f"{source.name} on {compiled.target} at {sizes_text(points[0])}")
        rows = [[name, x.pop("runs"), *(f"{ms:.3f}" for ms in x.values())] for name, x in results[0]["ms"].items()]
        say(table(["ms", "runs", "min", "p50", "p90", "p99", "max"], rows, right="123456"))
        if compiled.target.startswith("emu"):
            say("These times are the emulator's, and say nothing about the card.")
        if text := str(survey):
            say(f"\n{text}")


def _swept(space: SizeSpace, text: str) -> list[Sizes]:
    """Points from one end to the other, spaced evenly by ratio."""
    ((name, span),) = assignments("--sweep", [text], r"\d{1,9}:\d{1,9}", "--sweep seq=1:512").items()
    lo, hi = sorted(map(int, span.split(":")))
    values = {lo, hi, *(round(x) for x in np.geomspace(max(lo, 1), max(hi, 1), _SWEEP_POINTS) if lo <= x <= hi)}
    points, refusals = [], []
    for value in sorted(values):
        part = space.named({name: value})
        try:
            points.append(part.small)
        except InputError as refusal:
            refusals.append(refusal)
    if not points:
        raise refusals[0]
    return points


def _plot(results: list[dict[str, Any]]) -> str:
    medians = [[times["p50"] for times in result["ms"].values()] for result in results]
    slowest = max(row[0] for row in medians)
    rows = [
        [*result["sizes"].values(), *(f"{ms:.3f}" for ms in row), "#" * max(1, round(_BAR * row[0] / slowest))]
        for result, row in zip(results, medians)
    ]
    header = [*results[0]["sizes"], *results[0]["ms"]]
    return table([*header, ""], rows, right="".join(map(str, range(len(header)))))
