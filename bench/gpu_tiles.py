"""Calibrate the cost models of NVIDIA's GEMM, convolution and attention kernels.

    python bench/gpu_tiles.py blocks OUT [BLOCK ...]         on the card: time the variants in tile_blocks.py, into OUT
    python bench/gpu_tiles.py measure DIR OUT [MODEL ...]    on the card: the same in the real models of DIR
    python bench/gpu_tiles.py fit OUT                        anywhere: rewrite nvidia/rates.py

Variants are timed within a sequence of layers, where kernels overlap. Each is compiled with all of them, and each is
pinned in turn.
"""

import json
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from itertools import chain, groupby
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import zoo
from gpu import alone, on_device, weighted
from tile_blocks import BLOCKS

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


def contests(model: anyshape.Model, inputs: dict[str, object], case: str) -> list[dict]:
    """The times of each site's variants. One recording holds all the runs, since it is slow to start."""
    import torch

    outputs, executable = [torch.from_dlpack(x).clone() for x in model.run(inputs)], executable_of(model)
    sizes, usual = signature.bind(model.inputs, [inputs[port.name].shape for port in model.inputs]), outputs[0].float()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as recording:
        for _ in pinnings(model, sizes):
            for _ in range(4):
                model.run(inputs, out=outputs)
            if not (error := float((outputs[0] - usual).norm() / usual.norm())) < 0.03:
                print(f"{case} is off by {error:.2g}", flush=True)
    events = (x for x in recording.profiler.kineto_results.events() if x.device_type().name == "CUDA")
    times, before, rows = defaultdict(list), 0, []
    for end, start, name in sorted((x.end_ns(), x.start_ns(), x.name()) for x in events):
        times[name].append(end - max(start, before))
        before = end
    sizes[UNITS] = executable.units
    for kernels, uses in Counter(launch.kernels for launch in model.launches).items():
        timed = {
            kernel.variant: {
                "ns": float(np.quantile(times[kernel.name], 0.35)),  # a pin's first runs are not yet replayed
                "counts": [sym.evaluate(x, sizes) for x in kernel.estimate.counts],
            }
            for kernel in kernels
            if times[kernel.name]
        }
        rows.append({"case": case, "uses": uses, "timed": timed})
    return rows


def measure(folder: Path, out: Path, name: str, meeting: Path, workers: int) -> None:
    path = weighted(folder, name, meeting)
    model = with_all_variants(Recipe.of("gpu", "fp16", keep_io_types=False)).compile(anyshape.parse_onnx(path))
    with alone(meeting, workers):
        rows = [contests(model, on_device(zoo.feeds(name, x)), f"{name} {x}") for x in SIZES[zoo.family_of(name)]]
    (out / f"{name}.json").write_text(json.dumps(list(chain(*rows))))


def measure_block(out: Path, name: str, meeting: Path, workers: int) -> None:
    import torch

    model, rows = with_all_variants(Recipe.of("gpu")).compile(BLOCKS[name].program()), []
    (port,), dtype = model.inputs, getattr(torch, BLOCKS[name].dtype.value)
    with alone(meeting, workers):
        for size in BLOCKS[name].sizes:
            x = torch.randn(size["rows"], *port.dims[1:], dtype=dtype, device="cuda")
            rows += contests(model, {port.name: x}, f"{name} {size['rows']}")
    (out / f"{name}.json").write_text(json.dumps(rows))


def at_once(work: Callable[[str, Path, int], None], names: list[str], out: str) -> None:
    Path(out).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as meeting, get_context("spawn").Pool(len(names)) as pool:
        pool.starmap(work, [(name, Path(meeting), len(names)) for name in names], 1)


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
            at_once(partial(measure, Path(folder), Path(out)), chosen or MODELS, out)
        case ["blocks", out, *chosen]:
            at_once(partial(measure_block, Path(out)), chosen or list(BLOCKS), out)
        case _:
            sys.exit(__doc__)
