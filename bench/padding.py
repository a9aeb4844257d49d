"""An encoder on a partly filled batch, with and without `skip_padding`, beside onnxruntime on the CPU.

    python bench/padding.py zoo/minilm.onnx --size 16 200 --target cpu --threads 2
    python bench/padding.py zoo/bert_dynamo.onnx --size 32 384 --target gpu --precision fp16

The models are those of bench/zoo.py. The rows' lengths are spread evenly about `--full`, and the longest fills its row.
The runs take turns, and a time is the median of the calls, each waited for. On a GPU the tensors stay on the device,
for which it needs torch. It exits 1 if the live places differ or a padded one is not zero.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import zoo

import anyshape
from anyshape.verify.references import onnxruntime_runner

MASK = "attention_mask"


def padded_batch(batch: int, seq: int, full: float) -> dict[str, np.ndarray]:
    lengths = np.linspace(1, 2 * full - 1, batch).clip(0) * seq
    mask = np.arange(seq) < np.random.default_rng(0).permutation(lengths.round())[:, None]
    return zoo.feeds("bert", (batch, seq)) | {MASK: mask.astype(np.int64)}


def caller(model: anyshape.Model, inputs: dict[str, np.ndarray]) -> Callable[[], object]:
    if not model.target.startswith("gpu"):
        return lambda: model.run(inputs)
    import torch

    given = {name: torch.from_numpy(x).cuda() for name, x in inputs.items()}
    out = [torch.from_numpy(y).cuda() for y in model.run(inputs)]
    return lambda: (model.run(given, out=out), torch.cuda.synchronize())


def milliseconds(calls: dict[str, Callable[[], object]], seconds: float) -> dict[str, float]:
    times, end = {name: [] for name in calls}, time.perf_counter() + seconds
    while time.perf_counter() < end:
        for name, call in calls.items():
            call()  # so that the timed call finds its own weights in the caches, and its threads awake
            start = time.perf_counter()
            call()
            times[name].append(time.perf_counter() - start)
    return {name: 1e3 * statistics.median(own) for name, own in times.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--size", type=int, nargs=2, default=(16, 200), metavar=("BATCH", "SEQ"))
    parser.add_argument("--full", type=float, nargs="+", default=[0.55, 1.0], help="live shares, from 0.5 to 1")
    parser.add_argument("--target", default="auto")
    parser.add_argument("--precision", choices=["tf32", "fp16", "bf16"])
    parser.add_argument("--threads", type=int)
    parser.add_argument("--seconds", type=float, default=5, help="of timing, for each share")
    parser.add_argument("--no-peer", action="store_true", help="leave onnxruntime out")
    args = parser.parse_args()
    plain, packed = (
        anyshape.compile(args.model, args.target, precision=args.precision, threads=args.threads, skip_padding=mask)
        for mask in (None, MASK)
    )
    names, failed = [port.name for port in plain.inputs], False
    has_peer = plain.target == "cpu" and not args.no_peer
    peer = onnxruntime_runner(args.model, names, args.threads, optimise=True) if has_peer else None
    print(f"{args.model.name} on {plain.target}: {len(plain.launches)} launches, and {len(packed.launches)} packed")
    for full in args.full:
        inputs = padded_batch(*args.size, full)
        live, got, wanted = inputs[MASK] != 0, packed.run(inputs)[0], plain.run(inputs)[0]
        error = zoo.distance([got[live]], [wanted[live]])
        failed |= bool(error > (5e-2 if args.precision == "bf16" else 1e-2 if args.precision else 1e-4))
        failed |= bool(got[~live].any())
        calls = {"padded": caller(plain, inputs), "packed": caller(packed, inputs)}
        if peer:
            calls["onnxruntime"] = lambda inputs=inputs: peer([inputs[name] for name in names])
        times = milliseconds(calls, args.seconds)
        listed = ", ".join(f"{name} {ms:.3f} ms" for name, ms in times.items())
        print(f"  {live.mean():.0%} full: {listed}; {times['padded'] / times['packed']:.2f}x, error {error:.1e}")
    if failed:
        print("FAILED: the packed result is wrong")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
