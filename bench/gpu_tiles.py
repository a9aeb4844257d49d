"""Check and time every tile of the Hopper GEMM, and write the rows to which its cost model can be fitted.

    python bench/gpu_tiles.py OUT.json

A case is eight independent products in one model, so that launches overlap as they do in a network.
"""

import json
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from gpu import clock

import anyshape
from anyshape import ops, targets
from anyshape.compiler.dtype import DType
from anyshape.compiler.pipeline import run_passes
from anyshape.compiler.symbolic import Symbol
from anyshape.ops.tracing import Tracer
from anyshape.targets.base import Options
from anyshape.targets.building import build_program
from anyshape.targets.gpu import portable
from anyshape.targets.gpu.nvidia import wgmma
from anyshape.targets.gpu.nvidia.tiles import TILES

COPIES = 8
HEIGHTS = [13, 128, 231, 512, 1024, 3001, 12288]
# (N, K, epilogue, the side of a 3×3 convolution's image or 0, the sizes of the batch)
PROBLEMS = [
    (2304, 768, "bias", 0, HEIGHTS),
    (768, 768, "residual", 0, HEIGHTS),
    (3072, 768, "gelu", 0, HEIGHTS),
    (768, 3072, "residual", 0, HEIGHTS),
    (1536, 384, "gelu", 0, HEIGHTS),
    (384, 1536, "residual", 0, HEIGHTS),
    (256, 64, "residual", 0, [3136, 25088, 200704]),
    (64, 256, "bias", 0, [3136, 25088, 200704]),
    (1024, 256, "residual", 0, [196, 1568, 12544]),
    (4096, 4096, "gelu", 0, [4096]),
    (64, 64, "bias", 56, [1, 8, 64]),
    (256, 256, "bias", 14, [1, 8, 64]),
    (512, 512, "bias", 7, [1, 8, 64]),
]


def weights(n: int, k: int, side: int) -> list[np.ndarray]:
    first = np.random.default_rng(0).standard_normal((n, 3, 3, k) if side else (n, k), np.float32)
    first = (first / (first.size / n) ** 0.5).astype(np.float16)
    return [np.roll(first, copy, 0) for copy in range(COPIES)]


def program(n: int, k: int, epilogue: str, side: int) -> anyshape.Program:
    tracer, outputs, lead = Tracer(), [], (Symbol("m"), *[side] * 2 * bool(side))
    for copy, w in enumerate(weights(n, k, side)):
        x, w = tracer.parameter(f"x{copy}", DType.f16, (*lead, k)), tracer.constant(w)
        y = tracer(ops.Conv((1, 1), (1, 1), (1, 1), (1, 1)), x, w) if side else x.dot(w.transpose((1, 0)))
        y = y + tracer.constant(np.linspace(-1, 1, n), DType.f32)
        if epilogue == "residual":
            y = y + tracer.parameter(f"r{copy}", DType.f16, y.dims).widen()
        if epilogue == "gelu":
            y = y * 0.5 * (1 + (y * 0.5**0.5).apply("erf"))
        outputs.append((f"y{copy}", y.cast(DType.f16)))
    return tracer.program(outputs)


def builds(problem: tuple) -> list:
    """A build for each tile, with that tile alone."""
    wgmma.shortlist = lambda work: [tile for tile in TILES if tile.suits(work)]
    portable.gemv = lambda *_: []
    target, options = targets.resolve("gpu:sm_90"), Options()
    lowered = run_passes(program(*problem[:4]), target.passes(options))
    return [
        build_program(target.name, lowered, options, 16, lambda groups, k=kernel: dict.fromkeys(groups, (k,)))
        for kernel in target.build(lowered, options).kernels
        if "fma" not in kernel.name
    ]


def precompile(problem: tuple) -> None:
    builds(problem)


def expected(problem: tuple, inputs: list):
    import torch

    n, k, epilogue, side, _ = problem
    x, w = inputs[0].float(), torch.from_numpy(weights(n, k, side)[0]).cuda().float()
    y = torch.conv2d(x.movedim(3, 1), w.movedim(3, 1), padding=1).movedim(1, 3) if side else x @ w.T
    y = y + torch.linspace(-1, 1, n, device="cuda")
    return y + inputs[1] if epilogue == "residual" else torch.nn.functional.gelu(y) if epilogue == "gelu" else y


def main(path: str) -> None:
    import torch

    with ProcessPoolExecutor(len(PROBLEMS), multiprocessing.get_context("spawn")) as pool:
        list(pool.map(precompile, PROBLEMS))
    rows, target, stream = [], targets.resolve("gpu:sm_90"), torch.cuda.current_stream()
    for problem in PROBLEMS:
        models = {build.kernels[0].name: anyshape.Model(target, build) for build in builds(problem)}
        for m in problem[4]:
            ports = next(iter(models.values())).inputs
            inputs = [torch.randn(m, *port.dims[1:], device="cuda").half() for port in ports]
            wanted, times = expected(problem, inputs), {}
            outputs = [torch.empty(wanted.shape, device="cuda").half() for _ in range(COPIES)]
            for name, model in models.items():
                outputs[0].fill_(float("nan"))
                model.run(inputs, out=outputs)
                tile = name[name.index("x", name.index("_0_")) - 3 :].lstrip("0_")
                if not (error := float((outputs[0] - wanted).norm() / wanted.norm())) < 2e-3:
                    print("WRONG", problem[:4], m, tile, error, flush=True)
                took = clock(lambda: [model.run(inputs, out=outputs, stream=stream) for _ in range(4)], 3)  # noqa: B023
                times[tile] = took * 1e3 / 4 / COPIES
            rows.append({"problem": problem[:4], "m": m, "us": times})
            print(
                *problem[:4], m, *(f"{tile}={times[tile]:.1f}" for tile in sorted(times, key=times.get)[:3]), flush=True
            )
            with open(path, "w") as file:
                json.dump(rows, file)


if __name__ == "__main__":
    main(sys.argv[1])
