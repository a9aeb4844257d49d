"""Random ops, by a counter-based generator, so that kernels stay pure and every target draws the same.

An element is a hash of its position, the rounds of the loops around it, the number of the run, and a seed.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.ir import parameter_name
from anyshape.compiler.kinds import RUN, SEED
from anyshape.compiler.symbolic import Dim
from anyshape.frontend.node import Node
from anyshape.frontend.registry import operator
from anyshape.ops.sequential import Cumulative
from anyshape.ops.subgraphs import Subgraph
from anyshape.ops.tracing import Tensor, Tracer

_BITS = 24  # that a float holds exactly


def _random_bits(node: Node, dims: Sequence[Dim]) -> Tensor:
    """64 bits for each element, by the SplitMix64 generator."""
    tracer = node.tracer
    if node.has("seed"):
        key = _digest(node.attributes["seed"].SerializeToString()) + _hidden(tracer, RUN)
    else:  # its place in the model sets it apart from the other nodes that draw on the model's seed
        place = _digest(repr([*node.scope.path, *node.outputs]).encode())
        key = _hidden(tracer, RUN) + mixed(place + _hidden(tracer, SEED))
    for scope in tracer.scopes():
        if isinstance(scope, Subgraph) and scope.counter is not None:
            key = mixed(key) + tracer.sizes(scope.counter, DType.u64)
    return hashed_positions(tracer.iota(sym.product(dims)).reshape(dims), mixed(key))


def _digest(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest())


def _hidden(tracer: Tracer, name: str) -> Tensor:
    """One of the program's hidden inputs, which is added when a node first needs it."""
    if isinstance(tracer, Subgraph) and tracer.outer:
        return tracer.capture(_hidden(tracer.outer, name))
    made = (Tensor(tracer, x) for x in tracer.build.parameters if parameter_name(x) == name)
    return next(made, None) or tracer.parameter(name, DType.u64, [])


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


@operator("RandomUniform", "RandomUniformLike")
def random_uniform(node: Node, like: Tensor | None = None) -> Tensor:
    (dims, dtype), low, high = _dims_and_type(node, like), node.number("low", 0.0), node.number("high", 1.0)
    return (unit(_random_bits(node, dims)) * (high - low) + low).cast(dtype)


@operator("RandomNormal", "RandomNormalLike")
def random_normal(node: Node, like: Tensor | None = None) -> Tensor:
    dims, dtype = _dims_and_type(node, like)
    bits = _random_bits(node, dims)
    radius, angle = ((1 - unit(bits)).apply("log") * -2).apply("sqrt"), unit(bits, 1) * math.tau
    return (radius * angle.apply("cos") * node.number("scale", 1.0) + node.number("mean", 0.0)).cast(dtype)


@operator("Bernoulli")
def bernoulli(node: Node, p: Tensor) -> Tensor:
    return (unit(_random_bits(node, p.dims)) < p.cast(DType.f32)).cast(node.dtype("dtype", p.dtype))


@operator("Multinomial")
def multinomial(node: Node, logits: Tensor) -> Tensor:
    batch, classes = node.of_rank(logits, "the input", 2).dims
    running = node.tracer(Cumulative("add"), logits.cast(DType.f32).softmax([1])).unsqueeze(1)
    draws = unit(_random_bits(node, [batch, node.positive("sample_size", 1), 1])) * running.reduce("max", [2])
    chosen = (running <= draws).cast(DType.i64).reduce("add", [2]).apply("min", classes - 1)
    return chosen.squeeze(2).cast(node.dtype("dtype", DType.i32))


@operator("Dropout")
def dropout(node: Node, x: Tensor, ratio: Tensor | None = None, training: Tensor | None = None) -> list[Tensor]:
    if training is None or ((known := training.value) is not None and not known.any()):
        return [x, node.tracer.full(x.dims, 1, DType.bool if node.opset >= 10 else x.dtype)]
    rate = node.tracer.constant(0.5, DType.f32) if ratio is None else ratio.reshape([]).cast(DType.f32)
    rate = training.reshape([]).where(rate, 0)
    kept = unit(_random_bits(node, x.dims)) >= rate
    return [kept.where(x.widen() / (1 - rate).cast(x.dtype.arithmetic), 0).cast(x.dtype), kept]
