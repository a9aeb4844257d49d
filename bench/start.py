"""How long a start takes: a first compile for a GPU, and a second compile of the same file.

    python bench/start.py DIR [NAME ...] [--against CHECKOUT] [--rounds N]

DIR comes from `zoo.py get`. The first compile is for sm_90 in fp16, which needs NVRTC and no card. CHECKOUT is a folder
with another version of the `anyshape` package, such as a git worktree. It takes turns with this one.

A time is the CPU seconds of `anyshape.compile` in a new process, threads and children included: the rounds' least.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parents[1]
TIMED = """
import os, sys
import anyshape

path, target, precision = sys.argv[1:]
start = sum(os.times()[:4])
model = anyshape.compile(path, target, precision=precision or None)
print(sum(os.times()[:4]) - start, len({x.name for launch in model.launches for x in launch.kernels}))
"""


def timed(checkout: Path, cache: str, model: Path, target: str, precision: str = "") -> tuple[float, int]:
    """The seconds, and the kernels. The driver's own cache would hide NVRTC's work."""
    environment = os.environ | {"PYTHONPATH": str(checkout), "ANYSHAPE_CACHE": cache, "CUDA_CACHE_DISABLE": "1"}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    command = [sys.executable, "-P", "-c", TIMED, str(model), target, precision]
    seconds, kernels = subprocess.check_output(command, env=environment, text=True).split()
    return float(seconds), int(kernels)


def measure(model: Path, checkouts: list[Path], rounds: int) -> None:
    first, second = {x: [] for x in checkouts}, {"gpu:sm_90": [], "cpu": []}
    for _ in range(rounds):
        for checkout in checkouts:
            with tempfile.TemporaryDirectory() as cache:
                first[checkout].append(timed(checkout, cache, model, "gpu:sm_90", "fp16"))
                if checkout == HERE:
                    second["gpu:sm_90"].append(timed(HERE, cache, model, "gpu:sm_90", "fp16"))
    with tempfile.TemporaryDirectory() as cache:
        second["cpu"] = [timed(HERE, cache, model, "cpu") for _ in range(1 + rounds)][1:]
    for checkout, times in first.items():
        print("{}: first compile with {}: {:.1f} s, {} kernels".format(model.stem, checkout, *min(times)))
    for target, times in second.items():
        print(f"{model.stem}: second compile for {target}: {min(times)[0]:.2f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=["bert_dynamo", "resnet50_dynamo", "piper"])
    parser.add_argument("--against", type=Path, metavar="CHECKOUT")
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    if args.against and not (args.against / "anyshape").is_dir():
        parser.error(f"{args.against} has no anyshape package")
    for name in args.names:
        measure(args.folder / f"{name}.onnx", [HERE, args.against.resolve()] if args.against else [HERE], args.rounds)


if __name__ == "__main__":
    main()
