"""Calibrate the cost models of NVIDIA's GEMM and attention kernels.

    python bench/gpu_tiles.py measure DIR OUT [MODEL ...]    on the card: time every variant, into the folder OUT
    python bench/gpu_tiles.py fit OUT                        anywhere: rewrite nvidia/rates.py

Variants are timed inside real models, where weights are cold and kernels overlap. Each model is compiled with all of
them, and each is pinned in turn.
"""

import json
import statistics
import sys
import tempfile
from collections import Counter, defaultdict
from functools import partial
from itertools import groupby
from multiprocessing import get_context
from pathlib import Path

import zoo
from gpu import alone, kernel_times, on_device, weighted

import anyshape
from anyshape.api.model import executable_of
from anyshape.api.recipe import Recipe
from anyshape.compiler import symbolic as sym
from anyshape.driver import fitting
from anyshape.driver.fitting import Measurement
from anyshape.targets import signature
from anyshape.targets.codegen.group import UNITS
from anyshape.targets.gpu.nvidia import rates
from anyshape.verify.variants import pinnings, with_all_variants

TEXT = [(1, 3), (1, 40), (2, 64), (1, 200), (4, 100), (1, 512), (9, 120), (16, 128), (8, 512), (32, 197), (30, 400)]
IMAGES = [(batch, 224, 224) for batch in (1, 3, 9, 24, 60)]
DECODE = [(1, 1, 30), (1, 1, 200), (1, 1, 500), (4, 1, 2000), (16, 1, 256), (1, 128, 0), (1, 1024, 0), (8, 200, 0)]
SIZES = {"minilm": TEXT, "bert": TEXT, "resnet50": IMAGES, "smollm2": DECODE, "whisper": [(1,), (8,)]}
MODELS = ["minilm", "bert_dynamo", "resnet50_dynamo", "smollm2_dynamo", "whisper_dynamo"]


def measure(folder: Path, out: Path, name: str, meeting: Path, workers: int) -> None:
    import torch

    path = weighted(folder, name, meeting)
    model = with_all_variants(Recipe.of("gpu", "fp16", keep_io_types=False)).compile(anyshape.parse_onnx(path))
    executable, rows = executable_of(model), []
    with alone(meeting, workers):
        for size in SIZES[zoo.family_of(name)]:
            inputs, times = on_device(zoo.feeds(name, size)), defaultdict(list)
            outputs = [torch.from_dlpack(x).clone() for x in model.run(inputs)]
            usual = outputs[0].float()
            sizes = signature.bind(model.inputs, [inputs[port.name].shape for port in model.inputs])
            for _ in pinnings(model, sizes):
                for kernel, took in kernel_times(partial(model.run, inputs, out=outputs)).items():
                    times[kernel] += took
                if not (error := float((outputs[0] - usual).norm() / usual.norm())) < 0.03:
                    print(f"{name} at {size} is off by {error:.2g}", flush=True)
            sizes[UNITS] = executable.units
            for kernels, uses in Counter(launch.kernels for launch in model.launches).items():
                timed = {
                    kernel.variant: {
                        "ns": 1000 * statistics.median(times[kernel.name]),
                        "counts": [sym.evaluate(x, sizes) for x in kernel.estimate.counts],
                    }
                    for kernel in kernels
                    if times[kernel.name]
                }
                rows.append({"case": f"{name} {size}", "uses": uses, "timed": timed})
    (out / f"{name}.json").write_text(json.dumps(rows))


def fit_family(family: list[str], rows: list[dict]) -> dict[str, tuple[int, ...]]:
    """The fit of `anyshape tune`, with each site weighed by its share of its model's time."""
    contests = [
        {
            name: Measurement(x["ns"], x["counts"], rates.RATES[name])
            for name, x in row["timed"].items()
            if name in family
        }
        for row in rows
    ]
    shares, cases = [row["share"] for row in rows], len({row["case"] for row in rows})
    fitted = fitting.fit(contests, shares).rates
    lost = fitting.loss(contests, fitted, shares) * sum(shares) / cases
    print(f"{family[0].partition('/')[0]}: loses {lost:.1%} of the time")
    return {name: tuple(own) for name, own in fitted.items()}


def fit(out: Path) -> None:
    rows = [row for path in sorted(out.glob("*.json")) for row in json.loads(path.read_text()) if row["timed"]]
    totals, table = Counter(), dict(rates.RATES)
    for row in rows:
        row["share"] = row["uses"] * min(x["ns"] for x in row["timed"].values())
        totals[row["case"]] += row["share"]
    for row in rows:
        row["share"] /= totals[row["case"]]
    measured = [variant for variant in table if any(variant in row["timed"] for row in rows)]
    for _, members in groupby(measured, lambda variant: variant.partition("/")[0]):
        family = list(members)
        own = [row for row in rows if any(x in row["timed"] for x in family)]
        table.update(fit_family(family, own))
    lines = [f'    "{variant}": {own},\n' for variant, own in table.items()]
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
