"""Find the ops that run far from the machine's limits. Lists every case of cliff_cases.py, the worst first.

    python bench/cliffs.py [PATTERN ...] [--target cpu|gpu] [--threads N] [--precision P] [--kernels]

A case's floor is the longer of its bytes over the bandwidth and its arithmetic over the peak. A cliff is a case that
is over four times its floor and takes over 20 µs on a GPU, or on the CPU over 1 ms and longer than onnxruntime.
A GPU gets eight times the CPU's batch or rows, and with --precision its floats come and go in that type.
"""

import argparse
import os
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatch

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
from cliff_cases import CASES, Case

import anyshape
from anyshape.driver import profiling
from anyshape.driver.ceilings import ceilings_of
from anyshape.driver.cliffs import Survey
from anyshape.driver.floors import Floor
from anyshape.driver.output import table

_FAR = 4  # times the floor
_GPU_SCALE = 8  # so that most cases fill a large card
_TURNS, _SECONDS = 5, 0.3  # for which the two sides alternate, at the least


@dataclass(frozen=True)
class Row:
    name: str
    seconds: float
    floor: float
    peer: float | None  # onnxruntime's seconds, on the CPU
    launches: Sequence[profiling.Measured]

    @property
    def is_cliff(self) -> bool:
        matters = self.seconds > 20e-6 if self.peer is None else self.seconds > max(1e-3, self.peer)
        return matters and self.seconds > _FAR * self.floor


def fastest(calls: Sequence[Callable[[], object]], clock: Callable[[], float]) -> list[float]:
    """Each call's least time. They take turns of two calls, of which the first warms the caches."""
    times, end = [[] for _ in calls], time.perf_counter() + _SECONDS
    while len(times[0]) < 2 * _TURNS or time.perf_counter() < end:
        for call, own in zip(calls, times):
            for _ in range(2):
                start = clock()
                call()
                own.append(clock() - start)
            time.sleep(0.001)  # for its threads to stop spinning
    return list(map(min, times))


def check(got: np.ndarray, want: np.ndarray, tolerance: float) -> None:
    if got.shape != want.shape:
        raise ValueError(f"the result has shape {got.shape}, but onnxruntime's has {want.shape}")
    error = np.linalg.norm(got.astype(np.float64) - want) / np.linalg.norm(want)
    if not error <= (tolerance if want.dtype.kind == "f" else 0):
        raise ValueError(f"the result is {error:.1e} from onnxruntime's, in relative L2 error")


def least_seconds(model: anyshape.Model, launches: Sequence[profiling.Measured], size: int) -> float:
    """Of a whole case, whose inputs, weights and result have `size` bytes. What passes between its kernels is waste."""
    floors, ceilings = [x.floor for x in launches], ceilings_of(model)
    dtype = max(floors, key=lambda x: x.operations).dtype
    whole = Floor(min(size, sum(x.bytes for x in floors)), sum(x.operations for x in floors), dtype)
    return ceilings.limit(whole)[0]


def run(case: Case, args: argparse.Namespace) -> Row:
    """onnxruntime always gets its images channels-first, which is its own layout.

    A case that gives indices keeps its types, since rounding would change them.
    """
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = args.threads, 3
    options.add_session_config_entry("session.force_spinning_stop", "1")
    case = case if args.target == "cpu" else case.scaled(_GPU_SCALE)
    (source, feeds), (plain, plain_feeds) = case.build(), replace(case, channels_last=False).build()
    session = onnxruntime.InferenceSession(plain, options)
    precision = args.precision if "float" in session.get_outputs()[0].type else None
    model = anyshape.compile(
        source, args.target, threads=args.threads, precision=precision, keep_io_types=not precision
    )
    feeds = {port.name: feeds[port.name].astype(port.dtype) for port in model.inputs}
    plain_feeds = {
        name: x.astype(fed.dtype).astype(x.dtype) for (name, x), fed in zip(plain_feeds.items(), feeds.values())
    }
    options.intra_op_num_threads = 1  # with more, its ScatterND loses updates that meet
    (got,), (want,) = model.run(feeds), onnxruntime.InferenceSession(plain, options).run(None, plain_feeds)
    check(np.moveaxis(got, -1, 1) if case.channels_last else got, want, 1e-2 if precision else 1e-4)

    launches = profiling.measure(model, [feeds[port.name] for port in model.inputs])
    if args.kernels:
        print(f"{case.name}\n{Survey.of(model, launches)}\n", flush=True)
    floor = least_seconds(model, launches, len(source) + got.nbytes + sum(x.nbytes for x in feeds.values()))
    if args.target != "cpu":
        return Row(case.name, sum(x.seconds for x in launches), floor, None, launches)
    clock = time.thread_time if args.threads == 1 else time.perf_counter
    ours, peer = fastest([lambda: model.run(feeds), lambda: session.run(None, plain_feeds)], clock)
    return Row(case.name, ours, floor, peer, launches)


def report(rows: Sequence[Row]) -> str:
    cells = [
        [
            x.name,
            f"{x.seconds * 1e3:.3f}",
            f"{x.seconds / x.floor:.1f}",
            f"{x.peer * 1e3:.3f}" if x.peer else "-",
            f"{x.peer / x.seconds:.2f}" if x.peer else "-",
            max(x.launches, key=lambda launch: launch.seconds).kernel,
            "CLIFF" * x.is_cliff,
        ]
        for x in sorted(rows, key=lambda x: (not x.is_cliff, x.floor / x.seconds))
    ]
    return table(["case", "ms", "× floor", "onnxruntime", "speed-up", "longest launch", ""], cells, right="1234")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*", default=["*"], help="of the cases' names, such as 'conv*/nhwc'")
    parser.add_argument("--target", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--threads", type=int, default=2, help="one thread is timed by its CPU time")
    parser.add_argument("--precision")
    parser.add_argument("--kernels", action="store_true", help="print each case's kernels")
    args = parser.parse_args()
    if unknown := [x for x in args.patterns if not any(fnmatch(case.name, x) for case in CASES)]:
        parser.error(f"no case matches {', '.join(unknown)}. The cases are: {' '.join(x.name for x in CASES)}")
    rows, failures = [], 0
    for case in (case for case in CASES if any(fnmatch(case.name, x) for x in args.patterns)):
        try:
            rows.append(run(case, args))
        except Exception as error:  # the other cases are still worth their figures
            print(f"{case.name} FAILED: {error}", flush=True)
            failures += 1
    print(report(rows))
    print(f"{len(rows)} cases, {sum(x.is_cliff for x in rows)} cliffs, {failures} failed")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
