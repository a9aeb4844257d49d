"""Time single kernels on an NVIDIA GPU beside their ceilings, and BERT-base's compile, load and memory.

    python bench/gpu_kernels.py [DIR]

DIR holds bert_dynamo.onnx, whole or stripped. Every size but a weight's is symbolic in the compiled programs.
"""

import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import zoo
from gpu import clock, on_device

import anyshape
from anyshape.compiler.dtype import DType
from anyshape.compiler.symbolic import Symbol
from anyshape.ops.tracing import Tensor, Tracer

TRAIN = 10  # calls between two synchronisations


def compiled(function: Callable[[Tensor], Tensor], width: int | Symbol, dtype: DType, **options) -> anyshape.Model:
    tracer = Tracer()
    y = function(tracer.parameter("x", dtype, [Symbol("rows"), width])).cast(dtype)
    return anyshape.compile(tracer.program([("y", y)]), "gpu", **options)


def timed(call: Callable[[], object]) -> float:
    return clock(lambda: [call() for _ in range(TRAIN)], 7) / TRAIN


def checked_time(model: anyshape.Model, x: torch.Tensor, wanted: torch.Tensor) -> float:
    """`wanted` is the fp32 result for the last rows."""
    out, stream = [torch.empty(len(x), wanted.shape[1], dtype=x.dtype, device="cuda")], torch.cuda.current_stream()
    error = (model.run([x], out=out)[0][-len(wanted) :] - wanted).norm() / wanted.norm()
    if not error < (1e-2 if x.dtype == torch.bfloat16 else 2e-3):
        raise SystemExit(f"wrong result: relative error {error}")
    return timed(lambda: model.run([x], out=out, stream=stream))


def gemm(m: int, n: int, k: int, dtype: DType, precision: str | None = None) -> None:
    kind = getattr(torch, dtype.value)
    x, w, bias = (torch.randn(size, device="cuda").to(kind) for size in ((m, k), (n, k), (n,)))
    w /= k**0.5

    def layer(x: Tensor) -> Tensor:
        weights, shift = (x.tracer.constant(t.float().cpu().numpy(), dtype) for t in (w.T, bias))
        y = x.dot(weights) + shift.widen()
        return y * 0.5 * (1 + (y * 0.5**0.5).apply("erf"))

    torch.backends.cuda.matmul.allow_tf32 = False
    wanted = torch.nn.functional.gelu(x[-500:].float() @ w.float().T + bias)
    torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    ours = checked_time(compiled(layer, k, dtype, precision=precision), x, wanted)
    peer = timed(lambda: torch._addmm_activation(bias, x, w.T, use_gelu=True))
    rate, name = 2e-9 * m * n * k, precision or dtype.name
    print(
        f"| GEMM, bias, GELU {m}×{n}×{k} {name} | {rate / ours:.0f} | {rate / peer:.0f} TFLOP/s | {peer / ours:.2f} |"
    )


def norm(x: Tensor) -> Tensor:
    centred = x.widen() - x.widen().mean([-1])
    return centred / ((centred * centred).mean([-1]) + 1e-5).apply("sqrt")


def bandwidth() -> None:
    x = torch.randn(1 << 29, device="cuda", dtype=torch.float16)
    other = torch.empty_like(x)
    copy = timed(lambda: other.copy_(x))
    kernels = {
        "x * sigmoid(x)": (lambda x: x * x.apply("sigmoid"), torch.nn.functional.silu),
        "softmax": (lambda x: x.softmax([-1]), lambda x: x.softmax(-1)),
        "layer norm": (norm, lambda x: torch.nn.functional.layer_norm(x, x.shape[-1:])),
    }
    for name, (function, reference) in kernels.items():
        model = compiled(function, Symbol("width"), DType.f16)
        for width in (1024, 4096):
            rows = x.view(-1, width)
            took = checked_time(model, rows, reference(rows[-64:].float()))
            rate = 2e-9 * x.nbytes
            print(
                f"| {name}, 1 GiB, rows of {width} | {rate / took:.2f} | {rate / copy:.2f} TB/s | {copy / took:.2f} |"
            )


def bert(folder: Path, scratch: Path) -> None:
    zoo.fill(folder / "bert_dynamo.onnx", path := scratch / "bert.onnx")
    start = time.perf_counter()
    anyshape.compile(path, "gpu", precision="fp16", keep_io_types=False).save(saved := scratch / "bert.anyshape")
    compiled_at = time.perf_counter()
    model = anyshape.load(saved)
    print(f"BERT-base: compile and save {compiled_at - start:.1f} s, load {time.perf_counter() - compiled_at:.2f} s")
    model.run(on_device(zoo.feeds("bert", (32, 384))))
    weights, arena = model._executable._weights.size / 1e6, sum(model._executable.runner.arena.table[1::2]) / 1e6
    live = 32 * 384 * (768 + 3072 + 768) * np.float16().nbytes / 1e6  # a feed-forward layer's input, middle and output
    print(f"  weights {weights:.0f} MB; at 32×384 the arena is {arena:.0f} MB, and the live peak {live:.0f} MB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["ANYSHAPE_CACHE"] = "off"
        if sys.argv[1:]:
            bert(Path(sys.argv[1]), Path(scratch))
        print("| Kernel | anyshape | cuBLASLt, or a copy | Ratio |\n|---|---|---|---|")
        gemm(12288, 3072, 768, DType.f16)
        for dtype, precision in [(DType.f16, None), (DType.bf16, None), (DType.f32, "tf32"), (DType.f32, None)]:
            gemm(4096, 4096, 4096, dtype, precision)
        bandwidth()
