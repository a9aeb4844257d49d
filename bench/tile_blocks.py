"""The blocks in which bench/gpu_tiles.py times GEMM variants: a few layers of many widths, repeated as in a network."""

from functools import partial

from anyshape.compiler.dtype import DType
from anyshape.driver.workloads import Workload
from anyshape.verify.programs.convolution import convolved
from anyshape.verify.programs.matmul import linear
from anyshape.verify.sketch import Sketch, Term

_REPEATS = 4


def _perceptron(g: Sketch, width: int, hidden: int, activation: str) -> Term:
    x = g.input("rows", width)
    for _ in range(_REPEATS):
        x = x + linear(g, g.node(activation, linear(g, x, hidden)), width)
    return x


def _convolutions(g: Sketch, channels: int, side: int) -> Term:
    x = g.input("rows", side, side, channels).transpose(0, 3, 1, 2)
    for _ in range(_REPEATS):
        x = g.Relu(convolved(g, x, channels, 3))
    return x.transpose(0, 2, 3, 1)


def _block(draw, rows: list[int], dtype: DType = DType.f16, **arguments) -> Workload:
    name = "_".join(map(str, [draw.__name__[1:], *arguments.values(), dtype]))
    return Workload(name, partial(draw, **arguments), dtype, [{"rows": count} for count in rows])


_TOKENS = [16, 50, 100, 128, 200, 256, 400, 700, 1024, 1600, 2400, 4096, 6272, 12288]
_PIXELS = [196, 784, 3136, 6272, 12544, 25088, 100352]
BLOCKS = {
    block.name: block
    for block in [
        _block(_perceptron, _TOKENS, width=768, hidden=3072, activation="Gelu"),
        _block(_perceptron, _TOKENS, width=384, hidden=1536, activation="Gelu"),
        _block(_perceptron, _TOKENS, width=768, hidden=2304, activation="Identity"),
        _block(_perceptron, _TOKENS, width=768, hidden=768, activation="Identity"),
        _block(_perceptron, [49, *_PIXELS[:-1]], width=1024, hidden=256, activation="Relu"),
        _block(_perceptron, _PIXELS, width=320, hidden=1280, activation="Gelu"),
        _block(_perceptron, _PIXELS, width=96, hidden=384, activation="Gelu"),
        _block(_perceptron, _PIXELS, width=256, hidden=64, activation="Relu"),
        _block(_perceptron, _PIXELS, width=24, hidden=144, activation="Relu"),
        _block(_perceptron, [1, 4, 16, 64, 128, 256, 512, 2048], width=2048, hidden=8192, activation="Relu"),
        _block(_convolutions, [1, 4, 16], channels=16, side=160),
        _block(_convolutions, [1, 4, 16, 64], channels=32, side=80),
        _block(_convolutions, [1, 3, 8, 24, 64], channels=64, side=56),
        _block(_convolutions, [1, 3, 8, 24, 64], channels=128, side=28),
        _block(_convolutions, [1, 3, 8, 24, 64], channels=256, side=14),
        _block(_convolutions, [1, 2, 4, 16], channels=320, side=32),
        _block(_convolutions, [1, 3, 8, 24, 64], channels=512, side=7),
        _block(_convolutions, [1, 2, 4, 16], channels=640, side=16),
        _block(_perceptron, _TOKENS[:-1], DType.f32, width=768, hidden=3072, activation="Gelu"),
        _block(_perceptron, _PIXELS[:-1], DType.f32, width=512, hidden=128, activation="Relu"),
        _block(_convolutions, [1, 3, 8, 24], DType.f32, channels=64, side=56),
        _block(_convolutions, [1, 3, 8, 24, 64], DType.f32, channels=256, side=14),
    ]
}
