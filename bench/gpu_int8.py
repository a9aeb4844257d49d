"""Check int8 kernels on an NVIDIA GPU, and then time them: products beside cuBLASLt, convolutions beside our fp16.

    python bench/gpu_int8.py

Every variant must give exactly the right integers before anything is timed. Batches and image sizes are symbolic.
"""

from collections.abc import Callable

import numpy as np
import torch
from gpu_kernels import timed

import anyshape
from anyshape import ops
from anyshape.api.model import build_of, executable_of
from anyshape.compiler.dtype import DType
from anyshape.compiler.symbolic import Symbol
from anyshape.ops.tracing import Tracer

BATCH = 64
# ResNet-50's: the input's side and channels, and then the outputs, taps and stride.
CONVOLUTIONS = [
    (224, 3, 64, 7, 2),
    (56, 64, 64, 3, 1),
    (56, 64, 256, 1, 1),
    (56, 128, 128, 3, 2),
    (14, 256, 256, 3, 1),
    (14, 1024, 256, 1, 1),
    (7, 512, 512, 3, 1),
]


def random_bytes(dtype: torch.dtype, *dims: int) -> torch.Tensor:
    return torch.randint(0, 256, dims, dtype=torch.uint8, device="cuda").view(dtype)


def runner(model: anyshape.Model, x: torch.Tensor, y: torch.Tensor) -> Callable[[], object]:
    return lambda: model.run([x], out=[y], stream=torch.cuda.current_stream())


def check_variants(model: anyshape.Model, x: torch.Tensor, wanted: torch.Tensor) -> None:
    run = runner(model, x, y := torch.empty_like(wanted))
    for pins in [*([kernel] for kernel in build_of(model).kernels), []]:
        executable_of(model).costs.pin(pins)
        y.copy_(wanted + 1)
        run()
        if wrong := int((y != wanted).sum()):
            raise SystemExit(f"{wrong} of {y.numel()} results are wrong, with {[kernel.name for kernel in pins]}")


def checked_time(model: anyshape.Model, x: torch.Tensor, wanted: torch.Tensor) -> float:
    """The time of the variants that the costs pick."""
    check_variants(model, x, wanted)
    return timed(runner(model, x, torch.empty_like(wanted)))


def product(size: int) -> None:
    x, w, tracer = random_bytes(torch.int8, size, size), random_bytes(torch.int8, size, size), Tracer()
    y = tracer.parameter("x", DType.i8, [Symbol("rows"), size]).dot(tracer.constant(w.T.cpu().numpy()))
    wanted = (x.double() @ w.double().T).int()
    ours = checked_time(anyshape.compile(tracer.program([("y", y)]), "gpu"), x, wanted)
    layouts = (w.T, w.T.contiguous())
    peer, rate = min(timed(lambda b=b: torch._int_mm(x, b, out=wanted)) for b in layouts), 2e-9 * size**3
    print(f"| {size}³, to i32 | {rate / ours:.0f} TOP/s | {rate / peer:.0f} by torch._int_mm | {peer / ours:.2f} |")


def layer(conv: ops.Conv, w: np.ndarray, bias: np.ndarray, scales: np.ndarray | None) -> anyshape.Model:
    """With a bias and a ReLU: from bytes to bytes if it has `scales`, and otherwise in fp16."""
    tracer, dtype = Tracer(), DType.f16 if scales is None else DType.u8
    x = tracer.parameter("x", dtype, [*map(Symbol, ("batch", "h", "w")), w.shape[-1]])
    y = tracer(conv, x, tracer.constant(w)) + tracer.constant(bias)
    if scales is not None:
        y = (y.cast(DType.f32) * tracer.constant(scales)).apply("round").apply("min", 255)
    program = tracer.program([("y", y.apply("max", 0).cast(dtype))])
    return anyshape.compile(program, "gpu", precision="fp16" if scales is None else None)


def convolution(side: int, channels: int, outs: int, taps: int, stride: int) -> None:
    x, w = random_bytes(torch.uint8, BATCH, side, side, channels), random_bytes(torch.int8, outs, taps, taps, channels)
    bias = torch.randint(-9999, 9999, (outs,), dtype=torch.int32, device="cuda")
    scales = (0.5 + torch.rand(outs, device="cuda")) / (100 * taps * channels**0.5)
    planar = (t.double().permute(0, 3, 1, 2) for t in (x, w))
    sums = torch.nn.functional.conv2d(*planar, bias.double(), stride, taps // 2).round().permute(0, 2, 3, 1)
    wanted = (sums.float() * scales).round().clamp(0, 255).to(torch.uint8).contiguous()
    conv = ops.Conv((stride,) * 2, (1, 1), (taps // 2,) * 2, (taps // 2,) * 2)
    ours = checked_time(layer(conv, *(t.cpu().numpy() for t in (w, bias, scales))), x, wanted)
    floats = layer(conv, (w.half() / 128).cpu().numpy(), bias.float().cpu().numpy(), None)
    peer = timed(runner(floats, x.half() / 256, torch.empty_like(wanted, dtype=torch.float16)))
    name = f"{taps}×{taps} of {channels} to {outs} at {side}², stride {stride}"
    print(f"| {name} | {1e3 * ours:.1f} µs | {1e3 * peer:.1f} in fp16 | {peer / ours:.2f} |")


if __name__ == "__main__":
    print("| Kernel | int8 | Peer | Ratio |\n|---|---|---|---|")
    product(4096)
    for case in CONVOLUTIONS:
        convolution(*case)
