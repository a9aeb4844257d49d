"""Time anyshape on an NVIDIA GPU, beside PyTorch in its best mode.

    python bench/gpu.py DIR [MODEL ...] [--peers] [--profile]
    python bench/gpu.py DIR [MODEL ...] --check cpu      no card: try the accuracy check on right and wrong results

DIR holds the files of `bench/zoo.py get`, whole or stripped. Each model is compiled once, in fp16 with no shape hints.
Each case is first checked against onnxruntime in fp32. Its time is the median wall time of a synchronised call, with
inputs and outputs on the device. Models compile in processes of their own, at once, and are timed one at a time.
"""

import argparse
import fcntl
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import zoo

CASES = {
    "minilm": [(1, 16), (8, 128), (32, 384)],
    "bert_dynamo": [(1, 128), (3, 77), (8, 128), (32, 384)],
    "resnet50_dynamo": [(1, 224, 224), (8, 224, 224), (64, 224, 224)],
    "vit_dynamo": [(1, 224, 224), (32, 224, 224)],
    "smollm2_dynamo": [(1, 1, 512)],
}
TOLERANCE = 1e-2  # relative L2 error against fp32
STREAM = list(dict.fromkeys(map(tuple, np.random.default_rng(0).integers((1, 8), (9, 257), (60, 2)).tolist())))
SETTINGS = {  # of PyTorch at new shapes: whether it is compiled, and whether it may use cuDNN's attention
    "eager": (False, False),
    "eager with cuDNN attention": (False, True),
    "compiled": (True, False),
    "compiled with cuDNN attention": (True, True),
}


def clock(call: Callable[[], object], repeats: int = 60) -> float:
    """The median in milliseconds, after warming up."""
    import torch

    times = []
    for _ in range(repeats + 5):
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[5:]) * 1e3


def once(call: Callable[[], object]) -> float:
    import torch

    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e3


@contextmanager
def alone(meeting: Path, workers: int) -> Iterator[None]:
    """Wait until every worker has compiled, and then take turns."""
    (meeting / f"{os.getpid()}.ready").touch()
    while len(list(meeting.glob("*.ready"))) < workers:
        time.sleep(0.2)
    with open(meeting / "turn", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def report(**row: object) -> None:
    print("ROW", json.dumps(row), flush=True)


def on_device(arrays: dict[str, np.ndarray]) -> dict[str, object]:
    import torch

    tensors = {name: torch.from_numpy(x).cuda() for name, x in arrays.items()}
    return {name: x.half() if x.is_floating_point() else x for name, x in tensors.items()}


def kernel_times(call: Callable[[], object], repeats: int = 4) -> dict[str, list[float]]:
    """The microseconds of each launch in the last of some calls, by kernel.

    Kernels overlap, so each is charged the time from the end of the one before it to its own end.
    """
    import torch

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as recording:
        for _ in range(repeats):
            call()
    events = sorted((e for e in recording.events() if e.device_type.name == "CUDA"), key=lambda e: e.time_range.end)
    events = events[-(len(events) // repeats) :]
    charged, end = defaultdict(list), events[0].time_range.start
    for event in events:
        charged[event.name].append(event.time_range.end - end)
        end = event.time_range.end
    return charged


def profile(call: Callable[[], object]) -> None:
    parts = sorted(kernel_times(call).items(), key=lambda item: -sum(item[1]))
    print(f"  {sum(sum(v) for _, v in parts):.0f} us:", *(f"{k} {len(v)}x{statistics.mean(v):.1f};" for k, v in parts))


def decode(model, name: str, tokens: int = 512) -> list[float]:
    """Milliseconds a token, feeding each step's cache to the next."""
    import torch

    inputs, times = on_device(zoo.feeds(name, (1, 1, 0))), []
    masks = [torch.ones(1, n + 1, dtype=torch.int64, device="cuda") for n in range(tokens)]
    positions = [torch.full((1, 1), n, device="cuda") for n in range(tokens)]
    cache = list(inputs.values())[3:]
    torch.cuda.synchronize()
    for mask, position in zip(masks, positions):
        start = time.perf_counter()
        _, *cache = model.run([inputs["input_ids"], mask, position, *cache])
        times.append((time.perf_counter() - start) * 1e3)
    return times


def weighted(folder: Path, name: str, into: Path) -> Path:
    """The model's file with its weights. A decoder always gets seeded ones that keep the size of their inputs.

    With larger weights, its real ones too, the scores over a random cache are so peaked that rounding decides which
    key wins. A right result may then be further from the reference than one with a layer's heads in the wrong order.
    """
    source, path = folder / f"{name}.onnx", into / f"{name}.onnx"
    if zoo.FAMILIES[zoo.family_of(name)].cache:
        zoo.strip(source, path)
        zoo.fill(path, path, gain=1)
    else:
        zoo.fill(source, path)
    return path


def halved(feeds: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {name: x.astype(np.float16) if x.dtype == np.float32 else x for name, x in feeds.items()}


def wanted(reference, feeds: dict[str, np.ndarray]) -> list[np.ndarray]:
    """The reference's outputs for the inputs as they are rounded."""
    return reference.run(None, {name: x.astype(feeds[name].dtype) for name, x in halved(feeds).items()})


def faults(feeds: dict[str, np.ndarray]) -> Iterator[tuple[str, dict[str, np.ndarray]]]:
    """Changes to a decoder's inputs that stand for slight faults in its kernels."""
    if keys := [name for name in feeds if name.endswith(".key")]:
        mask = feeds["attention_mask"].copy()
        mask[:, -17:-1] = 0
        yield "the position is off by one", {"position_ids": feeds["position_ids"] + 1}
        yield "16 keys are skipped", {"attention_mask": mask}
        yield "the last layer's key heads are reversed", {keys[-1]: feeds[keys[-1]][:, ::-1]}


def check(folder: Path, name: str, target: str) -> bool:
    """Whether right results pass and wrong ones fail. A wrong one must fail by its logits alone."""
    import onnxruntime

    import anyshape

    with tempfile.TemporaryDirectory() as into:
        reference = onnxruntime.InferenceSession(path := weighted(folder, name, Path(into)))
        model, is_sound = anyshape.compile(path, target, precision="fp16", keep_io_types=False), True
    for size in CASES[name]:
        want, inputs = wanted(reference, feeds := zoo.feeds(name, size)), halved(feeds)
        for what, changes in [("right", {}), *faults(inputs)]:
            count = 1 if changes else len(want)
            error = zoo.distance(model.run(inputs | changes)[:count], want[:count])
            print(f"{name} {size}, {what}: {error:.4f}, {'passes' if error < TOLERANCE else 'fails'}", flush=True)
            is_sound &= (error < TOLERANCE) != bool(changes)
    return is_sound


def ours(folder: Path, name: str, meeting: Path, workers: int, profiling: bool) -> None:
    import onnxruntime
    import torch

    import anyshape

    path, start = weighted(folder, name, meeting), time.perf_counter()
    model = anyshape.compile(path, "gpu", precision="fp16", keep_io_types=False)
    print(f"{name}: {len(model.launches)} launches, compiled in {time.perf_counter() - start:.1f} s", flush=True)
    reference, calls = onnxruntime.InferenceSession(path), {}
    for size in CASES[name]:
        inputs = on_device(feeds := zoo.feeds(name, size))
        outputs = [torch.from_dlpack(x).clone() for x in model.run(inputs)]
        error = zoo.distance([x.float().cpu().numpy() for x in outputs], wanted(reference, feeds))
        calls[size] = (lambda inputs=inputs, outputs=outputs: model.run(inputs, out=outputs)), error
    del reference
    with alone(meeting, workers):
        for size, (call, error) in calls.items():
            report(who="ours", model=name, size=size, ms=clock(call), error=error)
        if name.startswith("bert"):
            first, replayed = [], []
            for inputs in [on_device(zoo.feeds(name, size)) for size in STREAM]:
                first.append(once(lambda: model.run(inputs)))  # noqa: B023
                replayed.append(clock(lambda: model.run(inputs), 3))  # noqa: B023
            excess = max(a - 2 * b for a, b in zip(first, replayed))
            report(who="ours", model=name, size="stream", ms=statistics.mean(first), worst_over_twice_replayed=excess)
        if name.startswith("smollm2"):
            times = decode(model, name)
            report(
                who="ours", model=name, size="decode", ms=statistics.mean(times), last_100=statistics.mean(times[-100:])
            )
        for size, (call, _) in calls.items() if profiling else ():
            print(name, size, end="")
            profile(call)


def peer(name: str, meeting: Path, workers: int) -> None:
    import torch
    from gpu_peer import network, replayed

    function, make = network(name)
    compiled = torch.compile(function, dynamic=True)
    for size in sorted(CASES[name], reverse=True):
        compiled(*make(*size))
    with alone(meeting, workers):
        for size in CASES[name]:
            inputs = make(*size)
            calls = [lambda f=f, inputs=inputs: f(*inputs) for f in (function, compiled)]
            times = [clock(call, 15) for call in calls] + [clock(replayed(call)) for call in calls]
            report(who="peer", model=name, size=size, ms=min(times), modes=times)


def peer_at_new_shapes(name: str, setting: str, meeting: Path, workers: int) -> None:
    """Each setting has a process of its own, since cuDNN and cuBLAS remember a shape's plan for the others."""
    import torch
    from gpu_peer import network

    is_compiled, with_cudnn = SETTINGS[setting]
    torch.backends.cuda.enable_cudnn_sdp(with_cudnn)
    function, make = network(name)
    function = torch.compile(function, dynamic=True) if is_compiled else function
    for size in [(32, 384), (1, 7), (2, 7)]:  # none of the stream's, and enough for a batch of 1 to be compiled
        function(*make(*size))
    stream = [make(*size) for size in STREAM]
    with alone(meeting, workers):
        times = [once(lambda x=x: function(*x)) for x in stream]
        print(f"PyTorch at new shapes, {setting}: {(ms := statistics.median(times)):.3f} ms", flush=True)
        report(who="peer", model=name, size="stream", ms=ms)  # the median forgives it any recompile


def table(rows: list[dict]) -> bool:
    slowest_first = sorted(rows, key=lambda row: -row["ms"])  # so that the peer's best setting stays
    peers = {(row["model"], str(row["size"])): row["ms"] for row in slowest_first if row["who"] == "peer"}
    print("\n| Model | Shape | anyshape, ms | PyTorch, ms | Speed-up | Error |\n|---|---|---|---|---|---|")
    ratios = []
    for row in sorted((row for row in rows if row["who"] == "ours"), key=lambda row: list(CASES).index(row["model"])):
        other = peers.get((row["model"], str(row["size"])), math.nan)
        ratios += [other / row["ms"]] * (row.get("error", math.inf) < TOLERANCE)
        rest = " ".join(f"{key} {row[key]:.2g}" for key in list(row)[4:]).removeprefix("error ")
        print(f"| {row['model']} | {row['size']} | {row['ms']:.3f} | {other:.3f} | {other / row['ms']:.2f} | {rest} |")
    if peers and ratios:
        mean = statistics.geometric_mean(ratios)
        print(f"\ngeometric mean of the {len(ratios)} cases that pass the check {mean:.2f}, lowest {min(ratios):.2f}")
    return all(row.get("error", 0) < TOLERANCE for row in rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="*", default=list(CASES))
    parser.add_argument("--peers", action="store_true", help="time PyTorch too, which takes minutes to compile")
    parser.add_argument("--profile", action="store_true", help="print the time of each kernel")
    parser.add_argument("--check", metavar="TARGET", help="time nothing, and try the accuracy check on this target")
    parser.add_argument("--worker", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    if args.check:
        return int(not all([check(args.folder, name, args.check) for name in args.models]))  # noqa: C419
    if args.worker:
        side, meeting, workers = args.worker[0], Path(args.worker[1]), int(args.worker[2])
        try:
            if side == "ours":
                ours(args.folder, args.models[0], meeting, workers, args.profile)
            elif side in SETTINGS:
                peer_at_new_shapes(args.models[0], side, meeting, workers)
            else:
                peer(args.models[0], meeting, workers)
        finally:
            (meeting / f"{os.getpid()}.ready").touch()
        return 0
    jobs, rows = [(side, name) for side in ["ours", "peer"][: 1 + args.peers] for name in args.models], []
    jobs += [(setting, name) for name in args.models if args.peers and name.startswith("bert") for setting in SETTINGS]
    with tempfile.TemporaryDirectory() as meeting:
        flags = ["--profile"] * args.profile
        commands = [[__file__, args.folder, name, *flags, "--worker", side, meeting, len(jobs)] for side, name in jobs]
        workers = [
            subprocess.Popen([sys.executable, *map(str, c)], stdout=subprocess.PIPE, text=True) for c in commands
        ]
        for worker in workers:
            for line in worker.stdout:
                rows.append(json.loads(line[4:])) if line.startswith("ROW ") else print(line, end="", flush=True)
        return int(not table(rows) or any(worker.wait() for worker in workers))


if __name__ == "__main__":
    sys.exit(main())
