"""The fuzzer's command."""

import argparse
import multiprocessing
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from anyshape import targets
from anyshape.errors import Error
from anyshape.targets.base import PRECISIONS
from anyshape.verify.fuzz.campaign import Campaign, be_quiet
from anyshape.verify.fuzz.judging import SHAPES
from anyshape.verify.fuzz.verdicts import FAILED


def seed_range(text: str) -> range:
    first, _, stop = text.partition(":")
    return range(int(first), int(stop) if stop else int(first) + 1)


def main() -> int:
    parser = argparse.ArgumentParser("python -m anyshape.verify.fuzz", description="Verify random ONNX graphs.")
    parser.add_argument("target", help="such as cpu, gpu or emu:gfx942")
    parser.add_argument("--seeds", type=seed_range, default=range(100), metavar="FIRST:STOP")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no graph after this time")
    parser.add_argument("--shapes", type=int, default=SHAPES, help="how many to try for each graph")
    parser.add_argument("--precision", choices=PRECISIONS)
    parser.add_argument("--against", choices=["ref", "onnxruntime"], default="ref")
    parser.add_argument("--nodes", nargs="*", metavar="OP", help="draw single nodes, of these ops or of all")
    parser.add_argument("--save", type=Path, metavar="DIR", help="write each failing model there, for anyshape verify")
    parser.add_argument("--verbose", action="store_true", help="print every seed, before it runs")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes share the seeds")
    options = vars(parser.parse_args())
    seeds, jobs = options.pop("seeds"), options.pop("jobs")
    campaign = Campaign(**options)
    if campaign.nodes is not None and campaign.precision:
        parser.error("--nodes runs each node in its own types, and takes no --precision")
    targets.resolve(campaign.target)  # so that a bad name is an error, and not a verdict on every seed
    if jobs > 1:
        with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), be_quiet) as pool:
            verdicts = [x for part in pool.map(campaign.run, (seeds[job::jobs] for job in range(jobs))) for x in part]
    else:
        be_quiet()
        verdicts = campaign.run(seeds)
    counts = Counter(verdict.outcome for verdict in verdicts)
    peer = campaign.against if campaign.nodes is None else "onnxruntime"
    shapes = sum(verdict.shapes for verdict in verdicts)
    print(f"{campaign.target} against {peer}: {len(verdicts)} graphs, and {shapes} shapes matched")
    for outcome, count in counts.most_common():
        print(f"{count:7} {outcome}")
    return 1 if counts[FAILED] else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except Error as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
