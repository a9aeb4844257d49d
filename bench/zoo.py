"""Real models with dynamic axes, and the check that anyshape runs them as onnxruntime does.

    python bench/zoo.py get DIR [NAME ...]                 download or export them (all 17: 5 GB, ten minutes)
    python bench/zoo.py check DIR [NAME ...] --target cpu  compile each once, and compare at several sizes
    python bench/zoo.py strip IN OUT                       drop the large weights, leaving a small file
    python bench/zoo.py fill IN OUT                        put back seeded weights of the same mean and spread

`get` needs huggingface_hub, torch, transformers and onnxscript; the exports were made with torch 2.13,
transformers 5.27 and onnxscript 0.7. `check` needs onnxruntime, and exits 1 if any model is out of tolerance.
"""

import argparse
import multiprocessing
import os
import shutil
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


@dataclass(frozen=True)
class Family:
    """`sizes` are arguments for `feeds`; an export is traced at the first."""

    repository: str
    sizes: list[tuple[int, ...]]
    cache: tuple[int, int, int] | None = None  # a decoder's layers, key heads and head size


TEXT = [(2, 9), (1, 1), (3, 37), (1, 128)]
DECODE = [(2, 5, 7), (1, 11, 0), (1, 1, 19), (3, 1, 64)]
FAMILIES = {
    "minilm": Family("Xenova/all-MiniLM-L6-v2", TEXT),
    "piper": Family("rhasspy/piper-voices", [(23,), (7,), (60,)]),
    "bert": Family("google-bert/bert-base-uncased", TEXT),
    "resnet50": Family("microsoft/resnet-50", [(2, 224, 224), (1, 97, 161), (3, 32, 32)]),
    "vit": Family("google/vit-base-patch16-224", [(2, 224, 224), (1, 224, 224)]),
    "whisper": Family("openai/whisper-tiny", [(2,), (1,)]),
    "distilgpt2": Family("distilbert/distilgpt2", DECODE, (6, 12, 64)),
    "smollm2": Family("HuggingFaceTB/SmolLM2-135M-Instruct", DECODE, (30, 3, 64)),
}
PUBLISHED = {
    "minilm": "onnx/model.onnx",
    "minilm_quantized": "onnx/model_quantized.onnx",
    "piper": "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx",
}
OPSETS = {"legacy": 17, "dynamo": 20, "dynamo23": 23}
NAMES = [
    *PUBLISHED,
    *(f"{family}_{way}" for family in FAMILIES if family not in PUBLISHED for way in ("legacy", "dynamo")),
    "bert_dynamo23",
    "smollm2_dynamo23",
]
SIZES = {name: family.sizes for name, family in FAMILIES.items()}


def family_of(name: str) -> str:
    return name.partition("_")[0]


def feeds(name: str, size: tuple[int, ...], seed: int = 0) -> dict[str, np.ndarray]:
    """Valid inputs at (batch, seq), (batch, height, width), (batch, seq, past), (batch,) or (phonemes,)."""
    rng = np.random.default_rng(seed)
    match family_of(name), size:
        case "minilm" | "bert", (_, seq):
            mask = np.ones(size, np.int64)
            mask[1:, seq - seq // 3 :] = 0  # every row but the first is padded
            return {"input_ids": rng.integers(1000, 9000, size), "attention_mask": mask, "token_type_ids": 0 * mask}
        case "resnet50" | "vit", (batch, height, width):
            return {"pixel_values": rng.standard_normal((batch, 3, height, width), np.float32)}
        case "whisper", (batch,):
            return {"input_features": rng.standard_normal((batch, 80, 3000), np.float32)}
        case "piper", (phonemes,):
            quiet = np.float32([0, 1, 0])  # with no noise the audio repeats
            return {"input": rng.integers(1, 100, (1, phonemes)), "input_lengths": np.int64(size), "scales": quiet}
        case family, (batch, seq, past) if cache := FAMILIES[family].cache:
            layers, heads, width = cache
            names = [f"past.{layer}.{kind}" for layer in range(layers) for kind in ("key", "value")]
            return {
                "input_ids": rng.integers(100, 9000, (batch, seq)),
                "attention_mask": np.ones((batch, past + seq), np.int64),
                "position_ids": np.tile(np.arange(past, past + seq), (batch, 1)),
                **{name: rng.standard_normal((batch, heads, past, width), np.float32) for name in names},
            }
    raise ValueError(f"{size} is not a size for {name}")


# Getting the files


def _pretrained(family: str, inputs: list[str]):
    """The network, a function that runs it on positional inputs, the inputs' dynamic axes and the outputs' names."""
    import torch
    import transformers

    def load(kind):
        return kind.from_pretrained(FAMILIES[family].repository, dtype=torch.float32)

    tokens = {0: "batch", 1: "seq"}
    if family == "bert":
        net = load(transformers.BertModel)
        outputs = ["last_hidden_state", "pooler_output"]
        return net, lambda *x: tuple(net(**dict(zip(inputs, x))).values()), [tokens] * 3, outputs
    if family == "whisper":
        net = load(transformers.WhisperModel).encoder
        return net, lambda x: net(x).last_hidden_state, [{0: "batch"}], ["last_hidden_state"]
    if FAMILIES[family].cache is None:
        net = load(transformers.AutoModelForImageClassification)
        axes = {0: "batch"} if family == "vit" else {0: "batch", 2: "height", 3: "width"}
        return net, lambda x: net(x).logits, [axes], ["logits"]
    net = load(transformers.AutoModelForCausalLM)

    def decode(ids, mask, positions, *past):
        cache = transformers.DynamicCache(config=net.config)
        for layer, keys, values in zip(cache.layers, past[0::2], past[1::2]):
            layer.lazy_initialization(keys, values)
            layer.keys, layer.values = keys, values
        result = net(input_ids=ids, attention_mask=mask, position_ids=positions, past_key_values=cache, use_cache=True)
        return result.logits, *(x for layer in result.past_key_values.layers for x in (layer.keys, layer.values))

    axes = [tokens, {0: "batch", 1: "total"}, tokens, *({0: "batch", 2: "past"} for _ in inputs[3:])]
    return net, decode, axes, ["logits", *(name.replace("past", "present") for name in inputs[3:])]


def _export(name: str, path: Path) -> None:
    import torch

    family, way = name.split("_")
    example = feeds(name, SIZES[family][0])
    net, function, axes, outputs = _pretrained(family, list(example))

    class Exported(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.net = net

        def forward(self, *inputs):
            return function(*inputs)

    dynamic = {"dynamic_axes": dict(zip(example, axes))} if way == "legacy" else {"dynamic_shapes": (tuple(axes),)}
    with torch.no_grad():
        torch.onnx.export(
            Exported().eval(),
            tuple(torch.from_numpy(x) for x in example.values()),
            str(path),
            input_names=list(example),
            output_names=outputs,
            opset_version=OPSETS[way],
            dynamo=way != "legacy",
            verbose=False,
            **dynamic,
        )


def get(folder: Path, names: list[str]) -> int:
    folder.mkdir(parents=True, exist_ok=True)
    for name in names or NAMES:
        if (path := folder / f"{name}.onnx").exists():
            continue
        if name in PUBLISHED:
            from huggingface_hub import hf_hub_download

            shutil.copy(hf_hub_download(FAMILIES[family_of(name)].repository, PUBLISHED[name]), path)
        else:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:  # gives the memory back
                process.submit(_export, name, path).result()
    return 0


def strip(source: Path, target: Path) -> int:
    model = onnx.load(source)
    for tensor in model.graph.initializer:
        is_large = tensor.data_type == onnx.TensorProto.FLOAT and len(tensor.dims) > 1 and np.prod(tensor.dims) > 4096
        if is_large and not tensor.doc_string.startswith("stripped"):
            values = onnx.numpy_helper.to_array(tensor)
            tensor.doc_string = f"stripped {values.mean()} {values.std()}"
            for field in ("raw_data", "float_data"):
                tensor.ClearField(field)
    onnx.save(model, target)
    return 0


def fill(source: Path, target: Path, gain: float = np.inf) -> int:
    """`gain` caps a weight's spread, as a multiple of one over the root of its shortest side."""
    model, rng = onnx.load(source), np.random.default_rng(0)
    for tensor in model.graph.initializer:
        match tensor.doc_string.split():
            case ["stripped", mean, spread]:
                noise = rng.standard_normal(tuple(tensor.dims), np.float32)
                tensor.raw_data = (noise * min(float(spread), gain / min(tensor.dims) ** 0.5) + float(mean)).tobytes()
    onnx.save(model, target)
    return 0


# Checking them


def distance(outputs: list[np.ndarray], wanted: list[np.ndarray]) -> float:
    """The largest relative L2 error of any output. It is infinite for a wrong shape or a NaN."""
    errors = [
        np.linalg.norm(y.astype(np.float64) - want) / max(np.linalg.norm(want), 1e-30)
        if y.shape == want.shape
        else np.inf
        for y, want in zip(outputs, wanted, strict=True)
    ]
    return float(np.nan_to_num(np.max(errors), nan=np.inf, posinf=np.inf))


def _peer_outputs(path: Path, inputs: list[dict[str, np.ndarray]]) -> list[list[np.ndarray]]:
    import onnxruntime

    session = onnxruntime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    return [session.run(None, x) for x in inputs]


def _check_one(folder: Path, name: str, target: str, precision: str | None) -> bool:
    import anyshape

    path, inputs = folder / f"{name}.onnx", [feeds(name, size) for size in SIZES[family_of(name)]]
    wanted = _peer_outputs(path, inputs)
    allowed = 5e-2 if precision == "bf16" else 1e-2 if precision or name == "piper" else 1e-3
    if name.endswith("_quantized"):  # it amplifies rounding, so both runs are measured against the float model
        theirs, wanted = wanted, _peer_outputs(folder / f"{family_of(name)}.onnx", inputs)
        allowed = 1.25 * max(map(distance, theirs, wanted))
    start = time.perf_counter()
    model = anyshape.compile(path, target, precision=precision)
    seconds = time.perf_counter() - start
    error = max(distance(model.run(x), want) for x, want in zip(inputs, wanted))
    verdict = "ok" if error <= allowed and not model.host_ops else "FAILED"
    print(f"{name:20}{error:10.1e}{allowed:10.1e}{len(model.launches):10}{seconds:10.1f}  {verdict}", flush=True)
    return verdict == "ok"


def check(folder: Path, names: list[str], target: str, precision: str | None) -> int:
    import anyshape

    print(f"{'model':20}{'error':>10}{'allowed':>10}{'launches':>10}{'compile s':>10}")
    failures = 0
    for name in names or NAMES:
        try:
            if not (folder / f"{name}.onnx").exists():
                raise anyshape.Error(f"it is not in {folder}")
            failures += not _check_one(folder, name, target, precision)
        except anyshape.Error as error:
            print(f"{name:20}FAILED: {error}", flush=True)
            failures += 1
    return 1 if failures else 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    for function in (get, check, strip, fill):
        command = commands.add_parser(function.__name__)
        command.set_defaults(function=function)
        if function in (strip, fill):
            command.add_argument("source", type=Path)
            command.add_argument("target", type=Path)
            continue
        command.add_argument("folder", type=Path)
        command.add_argument("names", nargs="*", metavar="name", help=", ".join(NAMES))
        if function is check:
            command.add_argument("--target", default="auto")
            command.add_argument("--precision", choices=["tf32", "fp16", "bf16"])
    options = vars(parser.parse_args())
    if unknown := set(options.get("names", ())) - set(NAMES):
        parser.error(f"there is no model {unknown.pop()}; there are {', '.join(NAMES)}")
    return options.pop("function")(**options)


if __name__ == "__main__":
    sys.exit(main())
