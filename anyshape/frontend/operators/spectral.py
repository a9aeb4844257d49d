"""Fourier transforms, always in fp64, and filter banks. A complex tensor has a last axis of two."""

from __future__ import annotations

from collections.abc import Sequence

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.frontend.node import Node
from anyshape.frontend.operators.fourier import Complex, fft, inverse_fft
from anyshape.frontend.registry import operator
from anyshape.ops.decompositions.elements import take
from anyshape.ops.tracing import Tensor
from anyshape.ops.views import Window

_LOOP = "an FFT in fp64; with a symbolic length it is a loop, and takes seconds to compile"


def _complex(node: Node, x: Tensor) -> Complex:
    parts = node.static(x.dims[-1], "the last dim of the signal")
    node.check(parts in (1, 2), f"the last dim of the signal must be 1 or 2, but is {parts}")
    return Complex(*(take(x, -1, part).cast(DType.f64) for part in range(parts)))


def _joined(parts: Sequence[Tensor], dtype: DType) -> Tensor:
    return parts[0].tracer.concat([part.cast(dtype).unsqueeze(-1) for part in parts], -1)


@operator("DFT", limits=_LOOP)
def dft(node: Node, x: Tensor, length: Tensor | None = None, axis: Tensor | None = None) -> Tensor:
    stated = (
        node.integer("axis", 1 if node.opset < 20 else -2) if axis is None else node.fixed_integer(axis, "the axis")
    )
    along, inverse, onesided = x.axis(stated), node.flag("inverse"), node.flag("onesided")
    node.check(along < x.rank - 1, "the last axis holds the real and imaginary parts")
    natural = 2 * (x.dims[along] - 1) if inverse and onesided else x.dims[along]
    size = node.size(natural if length is None else node.read_one(length, "length"), "the length")
    signal = _complex(node, x.moveaxis(along, -2))
    parts: Sequence[Tensor]
    if not inverse:
        parts = fft(signal, size, size // 2 + 1 if onesided else size).parts
    elif onesided:  # each bin but the first and the middle one stands for its mirror image too
        bins = sym.minimum(x.dims[along], size // 2 + 1)
        single = (node.tracer.iota(bins) * 2).apply("rem", sym.maximum(size, 1)).apply("eq", 0)
        parts = [inverse_fft(signal.resized(bins).map(lambda part: single.where(part, part * 2)), size).real]
    else:
        parts = inverse_fft(signal, size).parts
    return _joined(parts, x.dtype).moveaxis(-2, along)


@operator("STFT", limits=_LOOP)
def stft(node: Node, x: Tensor, step: Tensor, window: Tensor | None = None, length: Tensor | None = None) -> Tensor:
    x = x.unsqueeze(2) if node.of_rank(x, "the signal", 2, 3).rank == 2 else x
    natural = x.dims[1] if window is None else window.elements
    size = node.size(natural if length is None else node.read_one(length, "length"), "the frame length")
    hop = node.size(node.read_one(step, "step") - 1, "the frame step less 1") + 1
    count = sym.maximum(sym.floordiv(x.dims[1] - size, hop) + 1, 0)
    frames = node.tracer(Window(1, count, size, hop), x).cast(DType.f64)
    frames = frames if window is None else frames * window.assume([size], "the window's length").cast(DType.f64)
    bins = size // 2 + 1 if node.flag("onesided", True) else size
    return _joined(fft(_complex(node, frames.moveaxis(2, -1)), size, bins).parts, x.dtype)


@operator("MelWeightMatrix")
def mel_weight_matrix(node: Node, bands: Tensor, length: Tensor, rate: Tensor, low: Tensor, high: Tensor) -> Tensor:
    count, size = (node.size(node.read_one(x, "size"), "a size") for x in (bands, length))
    lowest, highest = ((x.reshape([]).cast(DType.f64) / 700).apply("log1p") for x in (low, high))
    hertz = (node.tracer.iota(count + 2).cast(DType.f64) * ((highest - lowest) / (count + 2)) + lowest).apply(
        "expm1"
    ) * 700
    edges = (hertz * (size + 1) / rate.reshape([]).cast(DType.f64)).apply("floor")
    left, centre, right = (edges.slice(0, k, count) for k in range(3))
    bins = node.tracer.iota(size // 2 + 1, 0, 2).cast(DType.f64)
    slope = (bins < centre).where((bins - left) / (centre - left), (right - bins) / (right - centre))
    return bins.apply("eq", centre).where(1, slope.apply("relu")).cast(node.dtype("output_datatype", DType.f32))
