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
from anyshape.targets.gpu.codegen import costs
from anyshape.targets.gpu.kernels.attention import attention_mma
from anyshape.targets.gpu.kernels.gemm import wgmma_tiles
from anyshape.targets.gpu.nvidia import rates
from anyshape.targets.gpu.runtime import graphs, launcher
from anyshape.targets.plan import abi

TEXT = [(1, 3), (1, 40), (2, 64), (1, 200), (4, 100), (1, 512), (9, 120), (16, 128), (8, 512), (32, 197), (30, 400)]
IMAGES = [(batch, 224, 224) for batch in (1, 3, 9, 24, 60)]
DECODE = [(1, 1, 30), (1, 1, 200), (1, 1, 500), (4, 1, 2000), (16, 1, 256), (1, 128, 0), (1, 1024, 0), (8, 200, 0)]
SIZES = {"minilm": TEXT, "bert": TEXT, "resnet50": IMAGES, "smollm2": DECODE, "whisper": [(1,), (8,)]}
MODELS = ["minilm", "bert_dynamo", "resnet50_dynamo", "smollm2_dynamo", "whisper_dynamo"]
SHARPNESS = 25  # of the smooth stand-in for taking the cheapest variant
INERTIA = 0.001


def forced_graphs(model: anyshape.Model, inputs: dict, outputs: list) -> list[tuple[list[int], graphs._Graph]]:
    """Each distinct way to run a call: its kernels' numbers, and its graph."""
    executable, found = model._executable, {}
    model.run(inputs, out=outputs)
    submitter, frame = executable._submitter, list(executable.runner.frames.values())[-1]
    for number in range(max(len(launch.kernels) for launch in model.launches)):
        tape, kernels, at = submitter._tape, [], launcher.TAPE_START
        tape[:at], frame.words[abi.UNITS] = [at, 0, 0], FORCED + number
        executable._queue.words[launcher.TAPE], frame.words[abi.LAUNCH] = ctypes.addressof(tape), submitter._record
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
            site = next((site for site in works if kernels[-1].name.startswith(f"{site}_")), "")
            fields = vars(works[site]) if site else {}
            timed = {
                k.name.removeprefix(f"{site}_"): statistics.median(times[k.name]) for k in kernels if times[k.name]
            }
            work = {key: sym.evaluate(x, sizes) for key, x in fields.items()}
            rows.append({"case": f"{name} {size}", "site": site, "uses": uses, "work": work, "ns": timed})
    (out / f"{name}.json").write_text(json.dumps(rows))


def fit_family(family: list, work: type, rows: list[dict]) -> np.ndarray:
    """Start from least squares, and then lower the time that choosing by the rates would lose, while staying near."""
    from scipy.optimize import minimize, nnls

    counts = np.array([[x.counts(work(**row["work"]), costs.TYPICAL_UNITS) for x in family] for row in rows]) / 16
    took = np.array([[row["ns"].get(str(x), np.inf) for x in family] for row in rows])
    timed, best, cases = np.isfinite(took), took.min(1, keepdims=True), len({row["case"] for row in rows})
    share = np.array([[row["share"]] for row in rows])
    took, losses = np.where(timed, took, best), np.where(timed, took / best - 1, 0) * share / cases
    weights = timed * (best / took) ** 2 * np.minimum(20 * share, 1) ** 0.5  # the nearly best and much used count most
    start = np.array([nnls(counts[:, j] * (w / took[:, j])[:, None], w)[0] for j, w in enumerate(weights.T)])
    unit, weights = 1 / (counts / best[..., None]).mean((0, 1)), weights**2 / (weights**2).sum()

    def objective(x: np.ndarray) -> tuple[float, np.ndarray]:
        predicted = (counts * x.reshape(start.shape) * unit).sum(2) + 1
        odds = timed * (np.where(timed, predicted, np.inf).min(1, keepdims=True) / predicted).clip(0, 1) ** SHARPNESS
        odds, error, moved = odds / odds.sum(1, keepdims=True), np.log(predicted / took), x - (start / unit).ravel()
        lost = (odds * losses).sum(1, keepdims=True)
        slope = (2 * weights * error - SHARPNESS * odds * (losses - lost)) / predicted
        total = lost.sum() + (weights * error**2).sum() + INERTIA * moved @ moved
        return total, ((slope[..., None] * counts).sum(0) * unit).ravel() + 2 * INERTIA * moved

    found = minimize(objective, (start / unit).ravel(), jac=True, bounds=[(0, None)] * start.size)
    fitted = (found.x.reshape(start.shape) * unit).round().astype(int)
    chosen = np.where(timed, (counts * fitted).sum(2), np.inf).argmin(1)
    print(f"{work.__module__}: these rates lose {losses[np.arange(len(rows)), chosen].sum():.1%} of a model's time")
    return fitted


def fit(out: Path) -> None:
    rows = [row for path in sorted(out.glob("*.json")) for row in json.loads(path.read_text()) if row["ns"]]
    totals, lines = Counter(), []
    for row in rows:
        totals[row["case"]] += row["uses"] * min(row["ns"].values())
    for row in rows:
        row["share"] = row["uses"] * min(row["ns"].values()) / totals[row["case"]]
    for family, work in [
        (wgmma_tiles.TILES, wgmma_tiles.GemmWork),
        (attention_mma.BLOCKS, attention_mma.AttentionWork),
    ]:
        own = [row for row in rows if any(str(x) in row["ns"] for x in family)]
        lines += [f'    "{x}": {tuple(own)},\n' for x, own in zip(family, fit_family(family, work, own).tolist())]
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
