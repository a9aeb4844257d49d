"""Products and convolutions of bytes, given what their inputs held in calibration.

Weights are symmetric, with a scale for each output. An input has one scale, and in int8 one zero point. Where a few of
its channels dwarf the rest, as in transformers, int8 first divides each channel by a factor that the weights take on.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from anyshape.compiler.builder import Builder
from anyshape.compiler.dtype import FP8_LARGEST, Array, DType
from anyshape.compiler.ir import Instruction, Module
from anyshape.compiler.rewrite import transform
from anyshape.ops import Conv, Dot, Pad, Pointwise, Reduce, Reshape, Window
from anyshape.ops.decompositions.integer_products import integer_conv, integer_dot
from anyshape.ops.dequantize import of_arrays
from anyshape.ops.storage import FP8
from anyshape.ops.tracing import Tensor, Tracer
from anyshape.ops.views import view_chain
from anyshape.passes.byte_products import LONGEST_SUM
from anyshape.passes.quantize.layers import Channels, Layer, Loss, relative_noise
from anyshape.passes.quantize.weights import WORST_LOSS, in_fp8
from anyshape.passes.shared.weights import Weights

_WORST_LOSS = {"int8": 0.04, "fp8": WORST_LOSS}  # of a layer that is quantised
_SMALLEST_SCALE = float(np.finfo(np.float32).tiny)
_STRENGTHS = (0.5, 0.75)  # the powers of a channel's size by which it may be divided
_ORDINARY = 0.9  # the share of the channels that get no factor, as one that stayed small may not do so on other inputs
_WORTHWHILE = 0.7  # the share of the error that such factors must get below
_HEADROOM = 2  # of fp8 above the largest input that was seen. It costs only the very smallest any precision
_FP8_NOISE = 0.0265  # the RMS error of rounding to e4m3, over the RMS of what is rounded


@dataclass(frozen=True, eq=False)
class _Int8:
    """An input is `(code - zero) * steps`, with a step for each channel."""

    steps: Array
    zero: int
    byte: DType

    @staticmethod
    def of(seen: Channels, factors: Array, signed: bool) -> _Int8:
        low, high = float((seen.low / factors).min()), float((seen.high / factors).max())
        scale = max(max(-low, high) / 127 if signed else (high - low) / 255, _SMALLEST_SCALE)
        steps = np.maximum(scale * factors, _SMALLEST_SCALE).astype(np.float32)
        return _Int8(steps, 0, DType.i8) if signed else _Int8(steps, round(-low / scale), DType.u8)

    @property
    def is_uniform(self) -> bool:
        return bool((self.steps == self.steps[0]).all())

    def rounded(self, layer: Layer) -> tuple[Array, Array]:
        """The codes of the weights that multiply the input's codes, and their scales."""
        weights = layer.weights * self.steps[: len(self.steps) // layer.groups]
        scales = np.maximum(np.abs(weights).max((1, 2), keepdims=True) / 127, _SMALLEST_SCALE)
        return np.rint(weights / scales).astype(np.int8), scales

    def loss(self, layer: Layer, seen: Channels) -> float:
        """The roundings of the input and of the weights count as independent noise."""
        weights, (codes, scales) = layer.weights, self.rounded(layer)
        steps = self.steps[: weights.shape[-1]].astype(np.float64)
        power = seen.power.reshape(layer.groups, -1).mean(0)
        gains = np.square(weights).sum((0, 1), np.float64)
        errors = np.square(codes * scales / steps.astype(np.float32) - weights).sum((0, 1), np.float64)
        return relative_noise(np.minimum(steps**2 / 12, power) @ gains + power @ errors, power @ gains)

    def codes(self, x: Tensor) -> Tensor:
        y = (x.widen() * x.tracer.constant(1 / (self.steps[0] if self.is_uniform else self.steps))).apply("round")
        return (y + self.zero if self.zero else y).cast(self.byte)  # a cast saturates

    def decoded(self, x: Tensor) -> Tensor:
        """`x` as its codes give it, if the steps are uniform."""
        return ((self.codes(x).cast(DType.f32) - self.zero) * float(self.steps[0])).cast(x.dtype)

    def obstacle(self, layer: Layer) -> str:
        return "its sums might not fit 32 bits" if layer.weights[0].size > LONGEST_SUM else ""

    def product(self, layer: Layer, x: Tensor) -> Tensor:
        (codes, scales), op, tracer = self.rounded(layer), layer.ins.op, x.tracer
        operands = self.codes(x), tracer.constant(layer.as_stored(codes)), tracer.constant(self.zero, self.byte), None
        if isinstance(op, Conv):
            return integer_conv(op, *operands).cast(DType.f32) * tracer.constant(scales.ravel())
        return integer_dot(*operands).cast(DType.f32) * tracer.constant(layer.as_stored(scales))


@dataclass(frozen=True)
class _Fp8:
    """An input is `code * step` in e4m3, whose range leaves no need for factors. The step is a power of two."""

    step: float
    is_uniform = True

    @staticmethod
    def of(seen: Channels) -> _Fp8:
        peak = max(float(-seen.low.min()), float(seen.high.max()), 2.0**-60)
        return _Fp8(2.0 ** math.ceil(math.log2(_HEADROOM * peak / FP8_LARGEST[DType.e4m3])))

    def loss(self, layer: Layer, seen: Channels) -> float:
        """As for int8. A channel errs in proportion to its size, until it is subnormal."""
        weights = layer.weights
        coded = in_fp8(weights.reshape(len(weights), -1), DType.f32)
        assert coded.decoding
        errors = np.square(coded.decoding.evaluate(*coded.arrays).reshape(weights.shape) - weights)
        power, gains = seen.power.reshape(layer.groups, -1).mean(0), np.square(weights).sum((0, 1), np.float64)
        noise = np.maximum(power * _FP8_NOISE**2, np.minimum((self.step * FP8[DType.e4m3].least) ** 2 / 12, power))
        return relative_noise(noise @ gains + power @ errors.sum((0, 1), np.float64), power @ gains)

    def decoded(self, x: Tensor) -> Tensor:
        return ((x.widen() * (1 / self.step)).cast(DType.e4m3).cast(DType.f32) * self.step).cast(x.dtype)

    def obstacle(self, layer: Layer) -> str:
        return "its weights differ along the batch" * (isinstance(layer.ins.op, Dot) and not Weights.of(layer.ins))

    def product(self, layer: Layer, x: Tensor) -> Tensor:
        """In the form of a QDQ file, since only some targets are to multiply the codes."""
        weights, op, build = layer.weights, layer.ins.op, x.tracer.build
        coded = in_fp8(weights.reshape(len(weights), -1), x.dtype)
        assert coded.decoding
        if isinstance(op, Conv):
            w = build(Reshape(layer.stored.shape), of_arrays(build, coded.decoding, *coded.arrays))
        else:
            w = coded.operand(build, x.dims[:-2])
        return x.tracer(op, self.decoded(x), Tensor(x.tracer, w))


def _best_int8(readers: Sequence[Layer], seen: Channels) -> _Int8:
    """One serves all the layers that read a tensor. Padding is a byte of 0, so a padded input gets no zero point."""
    convolutions = [x.ins.op for x in readers if isinstance(x.ins.op, Conv)]
    signed = bool(seen.low.min() < 0) and any(amount != 0 for op in convolutions for amount in op.before + op.after)
    plain, sizes = _Int8.of(seen, np.ones_like(seen.low), signed), np.maximum(-seen.low, seen.high)
    if any(x.groups > 1 for x in readers) or not (typical := np.quantile(sizes, _ORDINARY)):
        return plain
    sizes = np.maximum(sizes, typical)
    codings = [plain, *(_Int8.of(seen, (sizes / typical) ** strength, signed) for strength in _STRENGTHS)]
    return min(codings, key=lambda x: max(x.loss(y, seen) for y in readers) * (_WORTHWHILE if x is plain else 1))


def _opening_of_max_pool(x: Instruction) -> Instruction | None:
    """The padding or the first window of the max pool whose result is `x`, if it is one."""
    if not (isinstance(x.op, Reduce) and x.op.combiner == "max"):
        return None
    opening = None
    while isinstance((x := x.inputs[0]).op, Window | Pad):
        opening = x
    return opening


def quantize_products(
    module: Module, layers: Sequence[Layer], seen: Mapping[Instruction, Channels], to: str
) -> tuple[Module, list[Loss]]:
    """`seen` has each layer's input."""
    readers: dict[Instruction, list[Layer]] = defaultdict(list)
    for layer in layers:
        readers[layer.input].append(layer)
    codings = {x: _Fp8.of(seen[x]) if to == "fp8" else _best_int8(own, seen[x]) for x, own in readers.items()}
    losses = {x.ins: (x, codings[x.input].loss(x, seen[x.input])) for x in layers}
    chosen = {ins for ins, (x, loss) in losses.items() if loss <= _WORST_LOSS[to] and not codings[x.input].obstacle(x)}
    coded = {view_chain(x.input)[0]: codings[x.input] for x in layers if x.ins in chosen}
    # An add reads these as bytes too, so that no floats are stored. A transformer's residual would not bear that.
    shared = {x: coding for x, coding in coded.items() if coding.is_uniform and x.op == Pointwise("relu")}
    # Coding keeps the order of values, so a max pool may read bytes as well as write them.
    pooled = {pad: coding for x, coding in coded.items() if coding.is_uniform and (pad := _opening_of_max_pool(x))}

    def replace(ins: Instruction, inputs: list[Instruction], build: Builder) -> Instruction | None:
        tensors = [Tensor(tracer, x) for tracer in [Tracer.on(build)] for x in inputs]
        if ins in chosen:
            return codings[ins.inputs[0]].product(losses[ins][0], tensors[0]).ins
        if ins in losses:
            layer, loss = losses[ins]
            reason = codings[layer.input].obstacle(layer) or f"{to} would lose {loss:.1%} of its result"
            build.note(f"computed in floats: {reason}")
            return build(ins.op, *inputs)
        if ins in pooled:
            return build(ins.op, pooled[ins].decoded(tensors[0]).ins, *inputs[1:])
        if ins.op == Pointwise("add") and any(own := [shared.get(view_chain(x)[0]) for x in ins.inputs]):
            return build(ins.op, *((coding.decoded(x) if coding else x).ins for coding, x in zip(own, tensors)))
        return None

    report = [Loss(layer.name, loss, ins in chosen) for ins, (layer, loss) in losses.items()]
    return transform(module, replace), report
