"""Time anyshape on the CPU beside onnxruntime and OpenVINO, and print the tables of docs/performance-cpu.md.

    python bench/cpu.py DIR [PART ...] [--threads N]

DIR holds the files of `bench/zoo.py get`. A part is a model's name, "bf16", "kernels" or "costs". The default is all.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # its idle threads spin

import numpy as np
import onnxruntime
import zoo
from cpu_kernels import fastest, kernel_table, tiny_model

import anyshape
from anyshape.targets.codegen.native import AMX, host
from anyshape.targets.cpu.runtime.cores import usable_cores

CASES = {
    "minilm": [(1, 16), (1, 128), (8, 128)],
    "bert_dynamo": [(1, 128)],
    "vit_dynamo": [(1, 224, 224)],
    "resnet50_dynamo": [(1, 224, 224)],
    "smollm2_dynamo": [(1, 1, 128)],
    "minilm_quantized": [(1, 128)],
}
TOLERANCE = 1e-4  # relative L2 error against onnxruntime, for the float models
BF16_CASES = {"bert_dynamo": (8, 128), "resnet50_dynamo": (8, 224, 224)}
BF16_TOLERANCE = 6e-2  # against our fp32, as `anyshape verify` allows

# Each runs in a new process, with the arguments as `path`, `threads` and `saved`, and leaves its figure in `seconds`.
COMPILE = """import anyshape; start = now()
model = anyshape.compile(path, 'cpu'); seconds = now() - start; model.save(saved)"""
LOAD = """import anyshape; start = now()
model = anyshape.load(saved, threads=threads); seconds = now() - start; run = model.run"""
PEER = """import onnxruntime as o; options = o.SessionOptions(); options.intra_op_num_threads = threads; start = now()
session = o.InferenceSession(path, options); seconds = now() - start; run = lambda x: session.run(None, x)"""
AROUND = """import json, sys, numpy; from time import perf_counter as now
path, threads, saved = json.loads(sys.argv[1]); run = None
{}
for _ in range(2 if run else 0): run(dict(numpy.load(saved + '.npz')))
print(seconds, next(line.split()[1] for line in open('/proc/self/status') if line.startswith('VmHWM')))"""

Runner = Callable[[dict[str, np.ndarray]], object]


def onnxruntime_runner(source: Path | bytes, threads: int, *switches: str) -> Runner:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    for switch in ("session.force_spinning_stop", *switches):  # else it spins through the next one's turn
        options.add_session_config_entry(switch, "1")
    session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    return lambda inputs: session.run(None, inputs)


def openvino_runners(path: Path, threads: int, precision: str) -> dict[str, Runner]:
    """One, if it is installed."""
    try:
        import openvino
    except ImportError:
        return {}
    settings = {"INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": precision}
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return {"OpenVINO": lambda inputs: request.infer(inputs, share_inputs=True, share_outputs=True)}


def peers(path: Path, threads: int) -> dict[str, Runner]:
    return {"onnxruntime": onnxruntime_runner(path, threads), **openvino_runners(path, threads, "f32")}


def model_table(folder: Path, names: list[str], threads: int) -> None:
    print("| Model | Size | anyshape, ms | onnxruntime, ms | OpenVINO, ms | Against the faster | Error |")
    print("|---|---|---|---|---|---|---|")
    ratios = []
    for name in names:
        path, quantized = folder / f"{name}.onnx", name.endswith("_quantized")
        runners = {"anyshape": anyshape.compile(path, "cpu", threads=threads).run, **peers(path, threads)}
        for size in CASES[name]:
            inputs = zoo.feeds(name, size)
            error = zoo.distance(runners["anyshape"](inputs), runners["onnxruntime"](inputs))
            if error > TOLERANCE and not quantized:
                sys.exit(f"{name} at {size} differs from onnxruntime by {error:.1e}")
            ours, *theirs = times = fastest([lambda run=run, x=inputs: run(x) for run in runners.values()])
            ratios += [] if quantized else [min(theirs) / ours]
            cells = [*(f"{1e3 * t:.2f}" for t in times), "not installed"][:3]
            shape = "×".join(map(str, size))
            print(f"| {name} | {shape} | {' | '.join(cells)} | {min(theirs) / ours:.2f}× | {error:.0e} |", flush=True)
    if ratios:
        print(f"| geometric mean, fp32 | | | | | {math.prod(ratios) ** (1 / len(ratios)):.2f}× | |\n")


def bf16_table(folder: Path, threads: int) -> None:
    print(f"AMX: {'in use' if host().features >= AMX else host().amx_refusal or 'this CPU has none'}\n")
    print("| Model | Size | fp32, ms | bf16, ms | OpenVINO in bf16, ms | Over our fp32 | Error |")
    print("|---|---|---|---|---|---|---|")
    for name, size in BF16_CASES.items():
        path, inputs = folder / f"{name}.onnx", zoo.feeds(name, size)
        wide, narrow = (anyshape.compile(path, "cpu", precision=x, threads=threads).run for x in (None, "bf16"))
        if (error := zoo.distance(narrow(inputs), wide(inputs))) > BF16_TOLERANCE:
            sys.exit(f"{name} in bf16 differs from fp32 by {error:.1e}")
        runners = wide, narrow, *openvino_runners(path, threads, "bf16").values()
        times = fastest([lambda run=run, x=inputs: run(x) for run in runners], rounds=6)
        cells = [name, "×".join(map(str, size)), *(f"{1e3 * t:.2f}" for t in times), "not installed"][:5]
        print(f"| {' | '.join(cells)} | {times[0] / times[1]:.2f}× | {error:.0e} |", flush=True)
    print()


def cost_table(folder: Path, threads: int) -> None:
    name, inputs = "bert_dynamo", zoo.feeds("bert_dynamo", (1, 128))
    with tempfile.TemporaryDirectory() as scratch:
        saved = f"{scratch}/model.anyshape"
        np.savez(f"{saved}.npz", **inputs)

        def measured(code: str) -> tuple[float, float]:
            command = [
                sys.executable,
                "-c",
                AROUND.format(code),
                json.dumps([str(folder / f"{name}.onnx"), threads, saved]),
            ]
            seconds, peak = subprocess.check_output(
                command, env=os.environ | {"ANYSHAPE_CACHE": f"{scratch}/cache"}
            ).split()
            return float(seconds), int(peak) / 1024

        compiled, loaded, peer = map(measured, (COMPILE, LOAD, PEER))
        models = [anyshape.load(saved, threads=count) for count in (1, threads)]
        alone, together = fastest([lambda model=model: model.run(inputs) for model in models])
    source, small = tiny_model()
    runners = anyshape.compile(source, "cpu", threads=threads).run, onnxruntime_runner(source, threads)
    calls = fastest([lambda run=run: [run(small) for _ in range(1000)] for run in runners])
    print("| Cost | anyshape | onnxruntime |\n|---|---|---|")
    print(f"| BERT-base, cold compile | {compiled[0]:.1f} s | |")
    print(f"| BERT-base, load | {loaded[0]:.2f} s | {peer[0]:.2f} s |")
    print(f"| BERT-base, peak memory of a load and a run | {loaded[1]:.0f} MiB | {peer[1]:.0f} MiB |")
    print(f"| BERT-base, {threads} threads against one | {alone / together:.2f}× | |")
    print(f"| one call of a tiny model | {1e3 * calls[0]:.1f} µs | {1e3 * calls[1]:.1f} µs |\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", metavar="part", default=(every := [*CASES, "bf16", "kernels", "costs"]))
    parser.add_argument("--threads", type=int, default=usable_cores())
    options, start = parser.parse_args(), time.perf_counter()
    if unknown := set(options.parts) - set(every):
        parser.error(f"there is no part {unknown.pop()}; there are {', '.join(every)}")
    if names := [name for name in CASES if name in options.parts]:
        model_table(options.folder, names, options.threads)
    if "bf16" in options.parts:
        bf16_table(options.folder, options.threads)
    if "kernels" in options.parts:
        kernel_table(options.threads)
    if "costs" in options.parts:
        cost_table(options.folder, options.threads)
    print(f"{options.threads} threads; measured in {time.perf_counter() - start:.0f} s.")


if __name__ == "__main__":
    main()
