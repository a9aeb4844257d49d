"""The layers that can be quantised, and what calibration learns of their inputs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from anyshape.compiler import symbolic as sym
from anyshape.compiler.builder import Builder
from anyshape.compiler.dtype import Array, DType
from anyshape.compiler.ir import Constant, Instruction, Module, Program
from anyshape.ops import Broadcast, Conv, Dot
from anyshape.ops.tracing import Tensor, Tracer
from anyshape.ops.views import view_chain


@dataclass(frozen=True, eq=False)
class Layer:
    """A product or a convolution with constant float weights, which `stored` has as the op takes them."""

    ins: Instruction
    stored: Array

    @staticmethod
    def of(ins: Instruction) -> Layer | None:
        if not (isinstance(ins.op, Dot | Conv) and ins.dtype == DType.f32):
            return None
        x, w = ins.inputs
        if isinstance(ins.op, Conv) and ins.op.is_depthwise(w.dims):
            return None
        if isinstance(ins.op, Dot) and isinstance(w.op, Broadcast) and w.inputs[0].dims[-2:] == w.dims[-2:]:
            w = w.inputs[0]
        is_usable = isinstance(w.op, Constant) and w.op.value.size and np.isfinite(w.op.value).all()
        if not is_usable or isinstance(view_chain(x)[0].op, Constant):
            return None
        assert isinstance(w.op, Constant)
        return Layer(ins, w.op.value)

    @property
    def name(self) -> str:
        return next(iter(self.ins.nodes), str(self.ins))

    @property
    def input(self) -> Instruction:
        return self.ins.inputs[0]

    @property
    def groups(self) -> int:
        return self.ins.op.groups if isinstance(self.ins.op, Conv) else 1

    @property
    def weights(self) -> Array:
        """In fp32, as `[outputs, taps, a group's input channels]`."""
        x = self.stored.astype(np.float32, copy=False)
        if isinstance(self.ins.op, Conv):
            return x.reshape(len(x), -1, x.shape[-1])
        return x.swapaxes(-1, -2).reshape(-1, 1, x.shape[-2])

    def as_stored(self, x: Array) -> Array:
        """The inverse of `weights`."""
        if isinstance(self.ins.op, Conv):
            return x.reshape(self.stored.shape)
        return x.reshape(*self.stored.shape[:-2], -1, x.shape[-1]).swapaxes(-1, -2)


@dataclass(frozen=True)
class Channels:
    """What each channel of a tensor has held. The range includes 0."""

    low: Array
    high: Array
    squares: Array  # their sum
    count: int

    @property
    def power(self) -> Array:
        return self.squares / self.count

    def merged(self, other: Channels) -> Channels:
        ends = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        return Channels(*ends, self.squares + other.squares, self.count + other.count)


@dataclass(frozen=True)
class Loss:
    """The estimated RMS error of a layer's result over the RMS of that result, were it quantised."""

    layer: str
    error: float
    is_quantized: bool


def relative_noise(noise: float, signal: float) -> float:
    return float(np.sqrt(noise / signal)) if signal else 0.0


def probe(program: Program, tensors: Sequence[Instruction]) -> Program:
    """A program that gives what `read_probe` needs of some tensors, in place of its outputs."""
    main: Module = program.main
    tracer = Tracer.on(build := Builder(main.guards))
    build.parameters = list(main.parameters)
    for ins in main.instructions:
        build.add(ins)
    outputs = []
    for x in (Tensor(tracer, ins).widen() for ins in tensors):
        rows = range(x.rank - 1)
        parts = x.reduce("min", rows), x.reduce("max", rows), (x * x).reduce("add", rows)
        outputs += [*(part.reshape(x.dims[-1:]) for part in parts), tracer.sizes(sym.product(x.dims[:-1]))]
    return Program(tracer.finish(outputs), program.input_dims, tuple(map(str, range(len(outputs)))))


def read_probe(outputs: Sequence[Array]) -> Iterable[Channels]:
    for at in range(0, len(outputs), 4):
        low, high, squares, count = outputs[at : at + 4]
        yield Channels(np.minimum(low, 0), np.maximum(high, 0), squares.astype(np.float64), int(count))
