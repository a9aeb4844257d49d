"""Products and convolutions of bytes, given what their inputs held in calibration.

Weights are symmetric, with a scale for each output. An input has one zero point, and one scale. Where a few of its
channels dwarf the rest, as in transformers, each channel is first divided by a factor that the weights take on.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from anyshape.compiler.builder import Builder
from anyshape.compiler.dtype import Array, DType
from anyshape.compiler.ir import Instruction, Module
from anyshape.compiler.rewrite import transform
from anyshape.ops import Conv, Pointwise
from anyshape.ops.decompositions.integer_products import integer_conv, integer_dot
from anyshape.ops.tracing import Tensor, Tracer
from anyshape.ops.views import view_chain
from anyshape.passes.integer_products import LONGEST_SUM
from anyshape.passes.quantize.layers import Channels, Layer, Loss, relative_noise

WORST_LOSS = 0.04  # of a layer that is quantised
_SMALLEST_SCALE = float(np.finfo(np.float32).tiny)
_STRENGTHS = (0.5, 0.75)  # the powers of a channel's size by which it may be divided
_ORDINARY = 0.9  # the share of the channels that get no factor, as one that stayed small may not do so on other inputs
_WORTHWHILE = 0.7  # the share of the error that such factors must get below


@dataclass(frozen=True, eq=False)
class _Coding:
    """An input is `(code - zero) * steps`, with a step for each channel."""

    steps: Array
    zero: int
    byte: DType

    @staticmethod
    def of(seen: Channels, factors: Array, signed: bool) -> _Coding:
        low, high = float((seen.low / factors).min()), float((seen.high / factors).max())
        scale = max(max(-low, high) / 127 if signed else (high - low) / 255, _SMALLEST_SCALE)
        steps = np.maximum(scale * factors, _SMALLEST_SCALE).astype(np.float32)
        return _Coding(steps, 0, DType.i8) if signed else _Coding(steps, round(-low / scale), DType.u8)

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


def _best_coding(readers: Sequence[Layer], seen: Channels) -> _Coding:
    """One serves all the layers that read a tensor. Padding is a byte of 0, so a padded input gets no zero point."""
    convolutions = [x.ins.op for x in readers if isinstance(x.ins.op, Conv)]
    signed = bool(seen.low.min() < 0) and any(amount != 0 for op in convolutions for amount in op.before + op.after)
    plain, sizes = _Coding.of(seen, np.ones_like(seen.low), signed), np.maximum(-seen.low, seen.high)
    if any(x.groups > 1 for x in readers) or not (typical := np.quantile(sizes, _ORDINARY)):
        return plain
    sizes = np.maximum(sizes, typical)
    codings = [plain, *(_Coding.of(seen, (sizes / typical) ** strength, signed) for strength in _STRENGTHS)]
    return min(codings, key=lambda x: max(x.loss(y, seen) for y in readers) * (_WORTHWHILE if x is plain else 1))


def _in_bytes(layer: Layer, coding: _Coding, x: Tensor) -> Tensor:
    (codes, scales), op, tracer = coding.rounded(layer), layer.ins.op, x.tracer
    operands = coding.codes(x), tracer.constant(layer.as_stored(codes)), tracer.constant(coding.zero, coding.byte), None
    if isinstance(op, Conv):
        return integer_conv(op, *operands).cast(DType.f32) * tracer.constant(scales.ravel())
    return integer_dot(*operands).cast(DType.f32) * tracer.constant(layer.as_stored(scales))


def quantize_products(
    module: Module, layers: Sequence[Layer], seen: Mapping[Instruction, Channels]
) -> tuple[Module, list[Loss]]:
    """`seen` has each layer's input."""
    readers: dict[Instruction, list[Layer]] = defaultdict(list)
    for layer in layers:
        readers[layer.input].append(layer)
    codings = {x: _best_coding(own, seen[x]) for x, own in readers.items()}
    losses = {x.ins: (x, codings[x.input].loss(x, seen[x.input])) for x in layers}
    chosen = {ins for ins, (x, loss) in losses.items() if loss <= WORST_LOSS and x.weights[0].size <= LONGEST_SUM}
    coded = {view_chain(x.input)[0]: codings[x.input] for x in layers if x.ins in chosen}
    # An add reads these as bytes too, so that no floats are stored. A transformer's residual would not bear that.
    shared = {x: coding for x, coding in coded.items() if coding.is_uniform and x.op == Pointwise("relu")}

    def replace(ins: Instruction, inputs: list[Instruction], build: Builder) -> Instruction | None:
        tensors = [Tensor(tracer, x) for tracer in [Tracer.on(build)] for x in inputs]
        if ins in chosen:
            return _in_bytes(losses[ins][0], codings[ins.inputs[0]], tensors[0]).ins
        if ins in losses:
            build.note(f"computed in floats: int8 would lose {losses[ins][1]:.1%} of its result")
            return build(ins.op, *inputs)
        if ins.op == Pointwise("add") and any(own := [shared.get(view_chain(x)[0]) for x in ins.inputs]):
            return build(ins.op, *((coding.decoded(x) if coding else x).ins for coding, x in zip(own, tensors)))
        return None

    report = [Loss(layer.name, loss, ins in chosen) for ins, (layer, loss) in losses.items()]
    return transform(module, replace), report
