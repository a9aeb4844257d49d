"""Quantised files on the CPU, beside onnxruntime: time, error, saved size and memory. Then what `quantize` loses.

    python bench/quantized.py DIR [PART ...] [--threads N]

DIR holds smollm2_dynamo, resnet50_dynamo and minilm from `bench/zoo.py get`. onnxruntime's own quantisers make the
files that are missing there. A part is the name of such a file, or "losses"; the default is all of them.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import cpu
import numpy as np
import onnx
import zoo
from cpu_kernels import fastest
from huggingface_hub import hf_hub_download
from onnxruntime import quantization
from onnxruntime.quantization import QuantType, matmul_nbits_quantizer
from tokenizers import Tokenizer

import anyshape
from anyshape.targets.cpu.runtime.cores import usable_cores

SIZES = {
    "smollm2_dynamo": [(1, 1, 128), (1, 128, 0)],
    "resnet50_dynamo": [(1, 224, 224), (8, 224, 224)],
    "minilm": [(1, 128)],
}


def blocked(source: Path, target: Path, **settings) -> None:
    quantizer = matmul_nbits_quantizer.MatMulNBitsQuantizer(onnx.load(source), **settings)
    quantizer.process()
    onnx.save(quantizer.model.model, target)


def static(source: Path, target: Path, **settings) -> None:
    class Samples(quantization.CalibrationDataReader):
        feeds = (zoo.feeds(source.stem, SIZES[source.stem][0], seed) for seed in range(1, 5))

        def get_next(self):
            return next(self.feeds, None)

    quantization.quantize_static(source, target, Samples(), quantization.QuantFormat.QDQ, **settings)


def built(_: Path, target: Path) -> None:
    """onnxruntime-genai's default 4-bit build, which that package must be installed to make."""
    options = ["-m", zoo.FAMILIES["smollm2"].repository, "-p", "int4", "-e", "cpu", "--extra_options", "hf_token=false"]
    with tempfile.TemporaryDirectory() as scratch:
        builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-o", scratch, "-c", f"{scratch}/cache"]
        subprocess.run([*builder, *options], check=True)
        onnx.save(onnx.load(f"{scratch}/model.onnx"), target)


FILES = {
    "smollm2_genai": ("smollm2_dynamo", built),
    "smollm2_int4": ("smollm2_dynamo", partial(blocked, block_size=32, is_symmetric=True, accuracy_level=4)),
    "smollm2_int4_exact": ("smollm2_dynamo", partial(blocked, block_size=64, is_symmetric=False)),
    "resnet50_uint8": ("resnet50_dynamo", partial(static, per_channel=True, activation_type=QuantType.QUInt8)),
    "resnet50_int8": ("resnet50_dynamo", static),
    "minilm_uint8": ("minilm", partial(static, activation_type=QuantType.QUInt8, op_types_to_quantize=["MatMul"])),
}


def peak_memory(code: str, *arguments: object) -> int:
    command = [sys.executable, "-c", cpu.AROUND.format(code), json.dumps(arguments)]
    return int(subprocess.check_output(command).split()[1])


def measure(folder: Path, name: str, threads: int) -> None:
    source, make = FILES[name]
    if not (path := folder / f"{name}.onnx").exists():
        make(folder / f"{source}.onnx", path)
    model, peer = anyshape.compile(path, "cpu", threads=threads), cpu.onnxruntime_runner(path, threads)
    signed = cpu.onnxruntime_runner(path, threads, "session.qdqisint8allowed")  # which is faster on some files
    exact = cpu.onnxruntime_runner(folder / f"{source}.onnx", threads)

    def own_inputs(size: tuple[int, ...]) -> dict[str, np.ndarray]:
        given = zoo.feeds(source, size)
        return {x.name: given[x.name.replace("past_key_values", "past")] for x in model.inputs}

    with tempfile.TemporaryDirectory() as scratch:
        model.save(saved := f"{scratch}/model.anyshape")
        np.savez(f"{saved}.npz", **own_inputs(SIZES[source][0]))
        own, theirs = (peak_memory(code, str(path), threads, saved) for code in (cpu.LOAD, cpu.PEER))
        costs = f"{Path(saved).stat().st_size / path.stat().st_size:.2f}× | {own / theirs:.2f}×"
    for size in SIZES[source]:
        inputs, wanted = own_inputs(size), exact(zoo.feeds(source, size))[:1]
        errors = [zoo.distance(run(inputs)[:1], wanted) for run in (model.run, peer)]
        ours, *peers = fastest([partial(run, inputs) for run in (model.run, peer, signed)], rounds=8)
        times = f"{1e3 * ours:.2f} | {1e3 * min(peers):.2f} | {min(peers) / ours:.2f}×"
        print(f"| {name} | {'×'.join(map(str, size))} | {times} | {errors[0] / errors[1]:.2f}× | {costs} |", flush=True)


def sentences(repository: str, page: str) -> list[np.ndarray]:
    """The tokens of the first prose on a page of the manual."""
    tokenizer = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json"))
    tokenizer.padding = None
    lines = (Path(__file__).parents[1] / "docs" / page).read_text().splitlines()
    prose = [line for line in lines if len(line) > 60 and line[0].isupper()][:24]
    return [np.int64([encoding.ids]) for encoding in tokenizer.compile().encode_batch(prose)]


def feeds(source: str, page: str) -> list[dict[str, np.ndarray]]:
    every = sentences(zoo.FAMILIES[zoo.family_of(source)].repository, page)
    return [zoo.feeds(source, (*ids.shape, 0)[: len(SIZES[source][0])]) | {"input_ids": ids} for ids in every]


def losses(folder: Path, threads: int) -> None:
    def outputs(source: object, inputs: list) -> list[np.ndarray]:
        model = anyshape.compile(source, "cpu", threads=threads)
        return [model.run(x)[0][0] for x in inputs]

    path, unseen = folder / "minilm.onnx", feeds("minilm", "graph-api.md")
    exact = [y.mean(0) for y in outputs(path, unseen)]
    for to in ("int8", "fp8", "int4"):
        got = [y.mean(0) for y in outputs(anyshape.quantize(path, feeds("minilm", "architecture.md"), to), unseen)]
        cosines = [a @ b / np.linalg.norm(a) / np.linalg.norm(b) for a, b in zip(got, exact)]
        print(f"minilm in {to}: a cosine of {np.mean(cosines):.4f} on average, and {min(cosines):.4f} at the least")
    path, unseen = folder / "smollm2_dynamo.onnx", feeds("smollm2_dynamo", "graph-api.md")
    exact = np.concatenate(outputs(path, unseen))
    with tempfile.TemporaryDirectory() as scratch:
        blocked(path, theirs := Path(scratch, "model.onnx"), block_size=32, is_symmetric=False)
        for name, source in (("anyshape", anyshape.quantize(path, to="int4")), ("onnxruntime", theirs)):
            logits = np.concatenate(outputs(source, unseen))
            error, same = zoo.distance([logits], [exact]), np.mean(logits.argmax(1) == exact.argmax(1))
            print(f"smollm2 in int4 by {name}: an error of {error:.3f} in the logits, and {same:.0%} the same tokens")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="name", default=(every := [*FILES, "losses"]))
    parser.add_argument("--threads", type=int, default=usable_cores())
    options = parser.parse_args()
    if unknown := set(options.names) - set(every):
        parser.error(f"there is no part {unknown.pop()}; there are {', '.join(every)}")
    print("| File | Size | anyshape, ms | onnxruntime, ms | Speed | Error | Saved size | Memory |")
    print("|---|---|---|---|---|---|---|---|")
    for name in filter(FILES.__contains__, options.names):
        measure(options.folder, name, options.threads)
    if "losses" in options.names:
        losses(options.folder, options.threads)


if __name__ == "__main__":
    main()
