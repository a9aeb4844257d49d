"""Random ops. An element is a hash of its position and the node's seed, so every run and target draws the same."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.symbolic import Dim
from anyshape.frontend.node import Node
from anyshape.frontend.registry import operator
from anyshape.ops.sequential import Cumulative
from anyshape.ops.tracing import Tensor

_REPEATS = "every run draws the same numbers"
_BITS = 24  # that a float holds exactly


def _random_bits(node: Node, dims: Sequence[Dim]) -> Tensor:
    """64 bits for each element, by the SplitMix64 generator. A node with no seed takes one from its name."""
    seed = node.attributes["seed"].SerializeToString() if node.has("seed") else node.name.encode()
    key = int.from_bytes(hashlib.blake2b(seed, digest_size=8).digest())
    return hashed_positions(node.tracer.iota(sym.product(dims)).reshape(dims), key)


def hashed_positions(positions: Tensor, key: Tensor | int) -> Tensor:
    return mixed(positions.cast(DType.u64) * 0x9E3779B97F4A7C15 + key)


def mixed(z: Tensor) -> Tensor:
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        z = z.apply("xor", z.apply("shr", shift)) * factor
    return z.apply("xor", z.apply("shr", 31))


def unit(bits: Tensor, field: int = 0) -> Tensor:
    """A float from 0 up to 1, made from one of two independent fields of the bits."""
    return (bits.apply("shr", 32 * field).cast(DType.i32) & ((1 << _BITS) - 1)).cast(DType.f32) * 2.0**-_BITS


def _dims_and_type(node: Node, like: Tensor | None) -> tuple[Sequence[Dim], DType]:
    dims = [node.size(dim, "the shape") for dim in node.integers("shape")] if like is None else like.dims
    return dims, node.dtype("dtype", DType.f32 if like is None else like.dtype)


@operator("RandomUniform", "RandomUniformLike", limits=_REPEATS)
def random_uniform(node: Node, like: Tensor | None = None) -> Tensor:
    (dims, dtype), low, high = _dims_and_type(node, like), node.number("low", 0.0), node.number("high", 1.0)
    return (unit(_random_bits(node, dims)) * (high - low) + low).cast(dtype)


@operator("RandomNormal", "RandomNormalLike", limits=_REPEATS)
def random_normal(node: Node, like: Tensor | None = None) -> Tensor:
    dims, dtype = _dims_and_type(node, like)
    bits = _random_bits(node, dims)
    radius, angle = ((1 - unit(bits)).apply("log") * -2).apply("sqrt"), unit(bits, 1) * math.tau
    return (radius * angle.apply("cos") * node.number("scale", 1.0) + node.number("mean", 0.0)).cast(dtype)


@operator("Bernoulli", limits=_REPEATS)
def bernoulli(node: Node, p: Tensor) -> Tensor:
    return (unit(_random_bits(node, p.dims)) < p.cast(DType.f32)).cast(node.dtype("dtype", p.dtype))


@operator("Multinomial", limits=_REPEATS)
def multinomial(node: Node, logits: Tensor) -> Tensor:
    batch, classes = node.of_rank(logits, "the input", 2).dims
    running = node.tracer(Cumulative("add"), logits.cast(DType.f32).softmax([1])).unsqueeze(1)
    draws = unit(_random_bits(node, [batch, node.positive("sample_size", 1), 1])) * running.reduce("max", [2])
    chosen = (running <= draws).cast(DType.i64).reduce("add", [2]).apply("min", classes - 1)
    return chosen.squeeze(2).cast(node.dtype("dtype", DType.i32))


@operator("Dropout", limits=f"in training mode, {_REPEATS}")
def dropout(node: Node, x: Tensor, ratio: Tensor | None = None, training: Tensor | None = None) -> list[Tensor]:
    if training is None or ((known := training.value) is not None and not known.any()):
        return [x, node.tracer.full(x.dims, 1, DType.bool if node.opset >= 10 else x.dtype)]
    rate = node.tracer.constant(0.5, DType.f32) if ratio is None else ratio.reshape([]).cast(DType.f32)
    rate = training.reshape([]).where(rate, 0)
    kept = unit(_random_bits(node, x.dims)) >= rate
    return [kept.where(x.widen() / (1 - rate).cast(x.dtype.arithmetic), 0).cast(x.dtype), kept]
