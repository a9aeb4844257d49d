"""The fuzzer's command."""

import argparse
import sys
import time
from collections import Counter
from pathlib import Path

from anyshape.errors import Error
from anyshape.targets.base import PRECISIONS
from anyshape.verify.fuzz.campaign import SHAPES, judge
from anyshape.verify.fuzz.graphs import random_model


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
    parser.add_argument("--save", type=Path, metavar="DIR", help="write each failing model there, for anyshape verify")
    parser.add_argument("--verbose", action="store_true", help="print every seed, before it runs")
    options, start, counts, shapes = parser.parse_args(), time.monotonic(), Counter[str](), 0
    for seed in options.seeds:
        if time.monotonic() - start > options.seconds:
            break
        if options.verbose:
            print(f"seed {seed}", flush=True)
        verdict = judge(seed, options.target, options.precision, options.against, options.shapes)
        counts[verdict.outcome] += 1
        shapes += verdict.shapes
        if verdict.outcome == "FAILED" or (options.verbose and verdict.detail):
            print(f"seed {seed} {verdict.outcome}\n{verdict.detail}\n", flush=True)
        if verdict.outcome == "FAILED" and options.save:
            options.save.mkdir(parents=True, exist_ok=True)
            (options.save / f"{seed}.onnx").write_bytes(random_model(seed).SerializeToString())
    listed = ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common())
    seeds = f"seeds {options.seeds.start}:{options.seeds.start + counts.total()}"
    print(f"{options.target} against {options.against}, {seeds}: {listed}; {shapes} shapes matched")
    return 1 if counts["FAILED"] else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except Error as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
