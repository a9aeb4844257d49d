"""Check products with 4-bit weights on an NVIDIA GPU, and then time them beside cuBLAS on the same weights in fp16.

    python bench/gpu_int4.py

A call multiplies by several matrices in turn, so that none stays in the cache. A time is that of one of them.
"""

import numpy as np
import torch
from gpu_int8 import runner
from gpu_kernels import timed

import anyshape
from anyshape import ops
from anyshape.compiler.dtype import DType
from anyshape.compiler.symbolic import Symbol
from anyshape.ops.tracing import Tracer

SIZE, BLOCK, LAYERS = 8192, 32, 4
OP = ops.Dequantize("uint4", SIZE, BLOCK, DType.f16)


def random_weights(rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    """Cells, scales and zero points, for a product that keeps the size of its input."""
    scales = rng.uniform(0.5, 1.5, (SIZE, OP.blocks)) / (5 * SIZE**0.5)
    cells = rng.integers(0, 1 << 32, (SIZE, SIZE // 8), np.uint32)
    return cells, scales.astype(np.float16), rng.integers(7, 9, scales.shape, np.uint8)


def main() -> None:
    tracer, layers = Tracer(), [random_weights(np.random.default_rng(seed)) for seed in range(LAYERS)]
    x = tracer.parameter("x", DType.f16, [Symbol("rows"), SIZE])
    for arrays in layers:
        x = x.dot(tracer(OP, *map(tracer.constant, arrays)).transpose((1, 0))).cast(DType.f16)
    model = anyshape.compile(tracer.program([("y", x)]), "gpu")
    decoded = [torch.from_numpy(OP.evaluate(*arrays)).cuda() for arrays in layers]

    def in_fp16(x: torch.Tensor) -> torch.Tensor:
        for w in decoded:
            x = x @ w.T
        return x

    print("| Rows | int4 | cuBLAS in fp16 | Ratio |\n|---|---|---|---|")
    for rows in (1, 2, 4, 8, 16, 32, 64, 128):
        x = torch.randn(rows, SIZE, dtype=torch.float16, device="cuda")
        (run := runner(model, x, y := torch.empty_like(x)))()
        wanted = in_fp16(x).float()
        if not (error := (y - wanted).norm() / wanted.norm()) < 4e-3:
            raise SystemExit(f"wrong result at {rows} rows: relative error {error}")
        ours, peer = (1e3 * timed(call) / LAYERS for call in (run, lambda x=x: in_fp16(x)))
        print(f"| {rows} | {ours:.1f} µs | {peer:.1f} µs | {peer / ours:.2f} |")


if __name__ == "__main__":
    main()
