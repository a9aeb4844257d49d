"""Calibrate the cost models of NVIDIA's GEMM and attention kernels.

    python bench/gpu_tiles.py measure DIR OUT [MODEL ...]    on the card: time every variant, into the folder OUT
    python bench/gpu_tiles.py fit OUT                        anywhere: rewrite nvidia/rates.py (needs scipy)

Variants are timed inside real models, where weights are cold and kernels overlap. Each model is compiled with all of
them, and with costs that let the plan's count of units force the Nth variant of every site. A launch is charged the
time from the end of the one before it to its own end.
"""

import ctypes
import json
import statistics
import sys
import tempfile
from collections import Counter, defaultdict
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import zoo
from gpu import alone, on_device
from gpu_variants import FORCED, make_forcible

import anyshape
from anyshape.compiler import symbolic as sym
from anyshape.targets import signature
from anyshape.targets.gpu import costs, graphs, launcher
from anyshape.targets.gpu.nvidia import attention, rates, tiles
from anyshape.targets.plan import layout

TEXT = [(1, 3), (1, 40), (2, 64), (1, 200), (4, 100), (1, 512), (9, 120), (16, 128), (8, 512), (32, 197), (30, 400)]
IMAGES = [(batch, 224, 224) for batch in (1, 3, 9, 24, 60)]
DECODE = [(1, 1, 30), (1, 1, 200), (1, 1, 500), (4, 1, 2000), (16, 1, 256), (1, 128, 0), (1, 1024, 0), (8, 200, 0)]
SIZES = {"minilm": TEXT, "bert": TEXT, "resnet50": IMAGES, "smollm2": DECODE, "whisper": [(1,), (8,)]}
MODELS = ["minilm", "bert_dynamo", "resnet50_dynamo", "smollm2_dynamo", "whisper_dynamo"]


def forced_graphs(model: anyshape.Model, inputs: dict, outputs: list) -> list[tuple[list[int], graphs._Graph]]:
    """Each distinct way to run a call: its kernels' numbers, and its graph."""
    executable, found = model._executable, {}
    model.run(inputs, out=outputs)
    submitter, frame = executable._submitter, list(executable.runner.frames.values())[-1]
    for number in range(max(len(launch.kernels) for launch in model.launches)):
        tape, kernels, at = submitter._tape, [], launcher.TAPE_START
        tape[:at], frame.words[layout.UNITS] = [at, 0, 0], FORCED + number
        executable._queue.words[launcher.TAPE], frame.words[layout.LAUNCH] = ctypes.addressof(tape), submitter._record
        submitter._run_plan(frame)
        while at < tape[launcher.TAPE_END]:
            kernels.append(tape[at])
            at += 2 + tape[at + 1]
        if tuple(kernels) not in found:
            found[tuple(kernels)] = graphs._Graph(executable._queue, tape)
    return list(found.items())


def measure(folder: Path, out: Path, name: str, meeting: Path, workers: int) -> None:
    import torch

    zoo.fill(folder / f"{name}.onnx", path := meeting / f"{name}.onnx")
    works = make_forcible(6)  # a variant that would take six times as long as the best is not worth timing
    model = anyshape.compile(path, "gpu:sm_90", precision="fp16", keep_io_types=False)
    names, calls, runs = [kernel.name for kernel in model._build.kernels], {}, {}
    for size in SIZES[zoo.family_of(name)]:  # the arena must stop growing before graphs hold its addresses
        inputs = on_device(zoo.feeds(name, size))
        calls[size] = inputs, [torch.from_dlpack(x).clone() for x in model.run(inputs)]
    for size, (inputs, outputs) in calls.items():
        usual, runs[size] = outputs[0].float(), forced_graphs(model, inputs, outputs)
        for kernels, graph in runs[size]:
            graph.replay(True)
            if not (error := float((outputs[0] - usual).norm() / usual.norm())) < 0.03:
                print(f"{name} at {size} is off by {error:.2g} with", *{names[k] for k in kernels}, flush=True)
    recording = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
    with recording, alone(meeting, workers):
        for _, graph in (run for own in runs.values() for run in own):
            graph.replay(False)
            graph.replay(True)
    known, rows = set(names), []
    ends = iter(sorted(e.end_ns() for e in recording.profiler.kineto_results.events() if e.name() in known))
    for size, own in runs.items():
        times = defaultdict(list)
        for kernels, _ in own:
            twice = np.diff([next(ends) for _ in 2 * kernels])
            for kernel, took in zip(kernels, twice[len(kernels) - 1 :]):
                times[names[kernel]].append(int(took))
        sizes = signature.bind(model.inputs, [calls[size][0][port.name].shape for port in model.inputs])
        for kernels, uses in Counter(launch.kernels for launch in model.launches).items():
            site = next((site for site in works if kernels[0].name.startswith(f"{site}_")), "")
            fields = vars(works[site]) if site else {}
            timed = {
                k.name.removeprefix(f"{site}_"): statistics.median(times[k.name]) for k in kernels if times[k.name]
            }
            work = {key: sym.evaluate(x, sizes) for key, x in fields.items()}
            rows.append({"case": f"{name} {size}", "site": site, "uses": uses, "work": work, "ns": timed})
    (out / f"{name}.json").write_text(json.dumps(rows))


def fit(out: Path) -> None:
    """Least squares on relative errors. A time counts for more where its variant is nearly the best, and much used."""
    from scipy.optimize import nnls

    rows = [row for path in sorted(out.glob("*.json")) for row in json.loads(path.read_text()) if row["ns"]]
    totals, losses, lines = Counter(), Counter(), []
    for row in rows:
        row["best"], row["predicted"] = min(row["ns"].values()), {}
        totals[row["case"]] += row["uses"] * row["best"]
    for variant, work in [*((x, tiles.Work) for x in tiles.TILES), *((x, attention.Work) for x in attention.BLOCKS)]:
        own = [row for row in rows if str(variant) in row["ns"]]
        counts = np.array([variant.counts(work(**row["work"]), costs.TYPICAL_UNITS) for row in own]) / 16
        took, best = np.array([[row["ns"][str(variant)], row["best"]] for row in own]).T
        share = np.array([row["uses"] / totals[row["case"]] for row in own]) * best
        weights = (best / took) ** 2 * np.minimum(20 * share, 1) ** 0.5
        fitted = nnls(counts * (weights / took)[:, None], weights)[0].round()
        lines.append(f'    "{variant}": {tuple(map(int, fitted))},\n')
        for row, predicted in zip(own, counts @ fitted):
            row["predicted"][str(variant)] = predicted
    for row in (row for row in rows if row["predicted"]):
        chosen, best = min(row["predicted"], key=row["predicted"].get), min(map(row["ns"].get, row["predicted"]))
        losses[row["case"]] += row["uses"] * (row["ns"][chosen] - best) / totals[row["case"]]
    print(
        f"choosing by these rates loses {statistics.mean(losses.values()):.1%}, and {max(losses.values()):.1%} at worst"
    )
    head = (path := Path(rates.__file__)).read_text().partition("{\n")[0]
    path.write_text(head + "{\n" + "".join(lines) + "}\n")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["fit", out]:
            fit(Path(out))
        case ["measure", folder, out, *chosen]:
            Path(out).mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory() as meeting, get_context("spawn").Pool(len(chosen or MODELS)) as pool:
                jobs = [
                    (Path(folder), Path(out), name, Path(meeting), len(chosen or MODELS)) for name in chosen or MODELS
                ]
                pool.starmap(measure, jobs, 1)
        case _:
            sys.exit(__doc__)
