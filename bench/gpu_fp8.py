"""Check fp8 kernels on an NVIDIA GPU, and then time them: a product beside cuBLASLt, and BERT-base beside our fp16.

    python bench/gpu_fp8.py [DIR]

DIR holds bert_dynamo.onnx, whole or stripped. Every variant of a product must first be exact on small integers.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import zoo
from gpu import clock, on_device
from gpu_int8 import check_variants, runner
from gpu_kernels import timed

import anyshape
from anyshape.compiler.dtype import DType
from anyshape.compiler.symbolic import Symbol
from anyshape.ops.tracing import Tracer

FP8 = torch.float8_e4m3fn
WORST_ERROR = 0.25  # of BERT's hidden states beside fp16's. Its 72 products lose about 4% each, as independent noise


def layer(w: torch.Tensor) -> anyshape.Model:
    """The product with `w` transposed, in fp16."""
    tracer, weights = Tracer(), w.view(torch.uint8).cpu().numpy().view(DType.e4m3.numpy)
    y = tracer.parameter("x", DType.e4m3, [Symbol("rows"), w.shape[1]]).dot(tracer.constant(weights.T))
    return anyshape.compile(tracer.program([("y", y.cast(DType.f16))]), "gpu")


def product(m: int, n: int, k: int) -> None:
    """The peer is timed with and without the promotion of its sums, and the better counts."""
    x, w = (torch.randint(-2, 3, (rows, k), device="cuda").float() for rows in (m, n))
    check_variants(layer(w.to(FP8)), x.to(FP8), y := (x.double() @ w.double().T).half())
    x, w, one = torch.randn_like(x).to(FP8), torch.randn_like(w).to(FP8), torch.ones((), device="cuda")
    ours, rate = timed(runner(layer(w), x, y)), 2e-9 * m * n * k
    peer = min(
        timed(lambda fast=fast: torch._scaled_mm(x, w.T, one, one, out_dtype=torch.float16, use_fast_accum=fast))
        for fast in (False, True)
    )
    print(f"| {m}×{n}×{k} | {rate / ours:.0f} TFLOP/s | {rate / peer:.0f} by torch._scaled_mm | {peer / ours:.2f} |")


def bert(folder: Path, scratch: Path) -> None:
    zoo.fill(folder / "bert_dynamo.onnx", path := scratch / "bert.onnx")
    quantized = anyshape.quantize(path, [zoo.feeds("bert_dynamo", (4, 128), seed) for seed in (1, 2)], "fp8")
    inputs, times, results = on_device(zoo.feeds("bert_dynamo", (32, 384))), [], []
    for source in (quantized, path):
        model = anyshape.compile(source, "gpu", precision="fp16", keep_io_types=False)
        out = [torch.from_dlpack(y).clone() for y in model.run(inputs)]
        times.append(clock(lambda model=model, out=out: model.run(inputs, out=out)))
        results.append([out[0].cpu().numpy().astype(np.float32)])
    if not (error := zoo.distance(*results)) < WORST_ERROR:
        raise SystemExit(f"BERT-base in fp8 is {error:.1%} away from fp16")
    ours, peer = times
    print(f"| BERT-base 32×384, {error:.1%} from fp16 | {ours:.2f} ms | {peer:.2f} in fp16 | {peer / ours:.2f} |")


if __name__ == "__main__":
    print("| Case | fp8 | Peer | Ratio |\n|---|---|---|---|")
    product(4096, 4096, 4096)
    product(12288, 3072, 768)
    if sys.argv[1:]:
        with tempfile.TemporaryDirectory() as scratch:
            bert(Path(sys.argv[1]), Path(scratch))
