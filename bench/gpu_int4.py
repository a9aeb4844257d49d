"""Check products with 4-bit weights on an NVIDIA GPU, and then time them beside PyTorch on the same weights.

    python bench/gpu_int4.py

A call multiplies by many matrices in turn, so that none stays in the cache and the host keeps ahead of the card. The
peers are replayed as graphs. A time is that of one matrix.
"""

from collections.abc import Callable
from functools import partial, reduce

import numpy as np
import torch
from gpu_int8 import runner
from gpu_kernels import timed

import anyshape
from anyshape import ops
from anyshape.compiler.dtype import DType
from anyshape.compiler.symbolic import Symbol
from anyshape.ops.tracing import Tracer

SIZE, BLOCK, LAYERS = 8192, 32, 12
OP = ops.Dequantize("uint4", SIZE, BLOCK, DType.f16)
Layer = Callable[[torch.Tensor], torch.Tensor]


def random_weights(rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    """Cells, scales and zero points, for a product that keeps the size of its input."""
    scales = rng.uniform(0.5, 1.5, (SIZE, OP.blocks)) / (5 * SIZE**0.5)
    cells = rng.integers(0, 1 << 32, (SIZE, SIZE // 8), np.uint32)
    return cells, scales.astype(np.float16), rng.integers(7, 9, scales.shape, np.uint8)


def in_fp16(*arrays: np.ndarray) -> Layer:
    """cuBLAS, on the decoded weights."""
    return partial(torch.nn.functional.linear, weight=torch.from_numpy(OP.evaluate(*arrays)).cuda())


def in_int4(cells: np.ndarray, scales: np.ndarray, zeros: np.ndarray) -> Layer:
    """PyTorch's kernel takes bf16, has the first code in a byte's upper half, and computes `(code - 8) * a + b`."""
    pairs, a, zero = (torch.from_numpy(x).cuda() for x in (cells.view(np.uint8), scales, zeros))
    packed = torch._convert_weight_to_int4pack(pairs << 4 | pairs >> 4, 8)
    factors = torch.stack([a.T, ((8 - zero.half()) * a).T], -1).bfloat16().contiguous()
    return lambda x: torch._weight_int4pack_mm(x, packed, BLOCK, factors)


def replayed(layers: list[Layer], x: torch.Tensor) -> tuple[Callable[[], object], torch.Tensor]:
    """A graph of the layers, and its result."""
    layers[0](x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = reduce(lambda x, layer: layer(x), layers, x)
    graph.replay()
    return graph.replay, y


def main() -> None:
    tracer, layers = Tracer(), [random_weights(np.random.default_rng(seed)) for seed in range(LAYERS)]
    x = tracer.parameter("x", DType.f16, [Symbol("rows"), SIZE])
    for arrays in layers:
        x = x.dot(tracer(OP, *map(tracer.constant, arrays)).transpose((1, 0))).cast(DType.f16)
    model = anyshape.compile(tracer.program([("y", x)]), "gpu")
    decoded, packed = ([form(*arrays) for arrays in layers] for form in (in_fp16, in_int4))

    print("| Rows | anyshape | PyTorch's int4 kernel | cuBLAS in fp16 |\n|---|---|---|---|")
    for rows in (1, 4, 8, 16, 32, 64):
        x = torch.randn(rows, SIZE, dtype=torch.float16, device="cuda")
        (run := runner(model, x, y := torch.empty_like(x)))()
        x_bf16 = x.bfloat16()
        (cublas, wanted), (peer, theirs) = replayed(decoded, x), replayed(packed, x_bf16)
        for name, result, tolerance in (("our", y, 4e-3), ("PyTorch's", theirs, 4e-2)):
            if not (error := (result.float() - wanted).norm() / wanted.float().norm()) < tolerance:
                raise SystemExit(f"{name} result is wrong at {rows} rows: relative error {error}")
        print(
            f"| {rows} |", *(f"{1e3 * min(timed(call), timed(call)) / LAYERS:.1f} µs |" for call in (run, peer, cublas))
        )


if __name__ == "__main__":
    main()
