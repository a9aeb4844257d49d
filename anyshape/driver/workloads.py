"""Programs of one kernel each, at realistic sizes, for measuring a card."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from anyshape.api.compilation import parse_onnx
from anyshape.compiler.dtype import DType
from anyshape.compiler.ir import Program
from anyshape.verify.programs.sample import Sample
from anyshape.verify.sketch import Sketch, Term


@dataclass(frozen=True)
class Workload:
    name: str
    draw: Callable[[Sketch], Term]
    dtype: DType
    sizes: Sequence[Mapping[str, int]]

    def program(self) -> Program:
        return parse_onnx(Sample(self.name, self.draw, self.dtype).onnx())


def _linear(g: Sketch, k: int, n: int, then: str = "") -> Term:
    y = g.input("rows", k) @ g.weight(k, n, terms=k) + g.weight(n)
    return g.Gelu(y) if then == "gelu" else y + g.input("rows", n) if then == "residual" else y


def _convolution(g: Sketch, channels: int, side: int) -> Term:
    """Channels last at both ends, as it is within a network."""
    x = g.input("batch", side, side, channels).transpose(0, 3, 1, 2)
    weight = g.weight(channels, channels, 3, 3, terms=9 * channels)
    return g.Relu(g.Conv(x, weight, pads=[1] * 4)).transpose(0, 2, 3, 1)


def _attention(g: Sketch, head: int) -> Term:
    q, k, v = (g.input("batch", 12, length, head) for length in ("queries", "keys", "keys"))
    return g.Softmax(q @ k.transpose(0, 1, 3, 2) / math.sqrt(head)) @ v


def _norm(g: Sketch) -> Term:
    return g.LayerNormalization(g.input("rows", 1024), g.weight(1024))


def _pointwise(g: Sketch) -> Term:
    return g.Relu(g.input("rows", 1024) + g.input("rows", 1024))


def _each(name: str, *values: int) -> list[dict[str, int]]:
    return [{name: value} for value in values]


_F16, _F32 = DType.f16, DType.f32
_ROWS = _each("rows", 1, 4, 16, 50, 128, 200, 384, 700, 1024, 1600, 2500, 4096, 7000)
_IMAGES = _each("batch", 1, 2, 4, 9, 20, 48)
_LENGTHS = [
    {"batch": batch, "queries": queries, "keys": keys}
    for batch, queries, keys in [
        *(
            (batch, n, n)
            for batch, n in [(1, 40), (1, 128), (1, 512), (1, 2048), (4, 200), (8, 64), (8, 512), (32, 128)]
        ),
        *((batch, 1, keys) for batch, keys in [(1, 100), (1, 600), (1, 4000), (16, 256)]),
    ]
]

TUNING = [  # the most telling first, since time may run out
    Workload("linear 768 to 3072", partial(_linear, k=768, n=3072, then="gelu"), _F16, _ROWS),
    Workload("attention, head 64", partial(_attention, head=64), _F16, _LENGTHS),
    Workload("convolution, 128 channels", partial(_convolution, channels=128, side=28), _F16, _IMAGES),
    Workload("fp32 linear 768 to 768", partial(_linear, k=768, n=768), _F32, _ROWS),
    Workload("linear 3072 to 768", partial(_linear, k=3072, n=768, then="residual"), _F16, _ROWS[:-1]),
    Workload("linear 384 to 384", partial(_linear, k=384, n=384, then="residual"), _F16, _ROWS),
    Workload("attention, head 128", partial(_attention, head=128), _F16, _LENGTHS),
    Workload("linear 2048 to 2048", partial(_linear, k=2048, n=2048), _F16, _ROWS[:-1]),
    Workload("convolution, 512 channels", partial(_convolution, channels=512, side=7), _F16, _IMAGES),
    Workload("convolution, 32 channels", partial(_convolution, channels=32, side=56), _F16, _IMAGES),
]


def report(scale: int, half: DType) -> list[Workload]:
    """One for each of the main kernel families. `scale` is 8 to fill a large card, and 1 for a slower target."""
    rows, side = _each("rows", 512 * scale), 512 * scale
    lengths = [{"batch": max(scale // 2, 1), "queries": queries, "keys": 256 * scale} for queries in (256 * scale, 1)]
    return [
        Workload("product", partial(_linear, k=side, n=side), half, rows),
        *[Workload("product", partial(_linear, k=side // 2, n=side // 2), _F32, rows)] * (half != _F32),
        Workload("product of one row", partial(_linear, k=side, n=side), half, _each("rows", 1)),
        Workload("convolution", partial(_convolution, channels=128, side=28), half, _each("batch", scale**2)),
        Workload("attention", partial(_attention, head=64), half, lengths[:1]),
        Workload("attention of one query", partial(_attention, head=64), half, lengths[1:]),
        Workload("layer norm", _norm, half, _each("rows", 512 * scale**2)),
        Workload("pointwise", _pointwise, half, _each("rows", 512 * scale**2)),
    ]
