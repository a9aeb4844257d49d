"""Dropout. Whether an element stays is a hash of the seed, the offset and its position, the same on every target."""

from __future__ import annotations

from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.compiler.shape import Dims
from anyshape.frontend.operators.randomness import hashed_positions, mixed, unit
from anyshape.graph.nodes.operation import Context, Value, operation


def kept(node: Context, dims: Dims, probability: float, seed: Value | int, offset: Value | int) -> Value:
    seed, offset = node.scalar(seed, "the seed", DType.i64), node.scalar(offset, "the offset", DType.i64)
    key = mixed(mixed(seed.cast(DType.u64) + 1) + offset.cast(DType.u64))
    return unit(hashed_positions(node.tracer.iota(sym.product(dims)).reshape(dims), key)) >= probability


def thinned(node: Context, x: Value, mask: Value, probability: float) -> Value:
    node.check(0 <= probability <= 1, f"the probability must be from 0 to 1, but is {probability}")
    return mask.where(x * (1 / (1 - probability) if probability < 1 else 0), 0)


@operation(2)
def dropout(
    node: Context, input: Value, probability: float, seed: Value | int = 0, offset: Value | int = 0
) -> list[Value]:
    """The input with elements dropped and the rest scaled up, and the mask, which is 1 for those that stay."""
    mask = kept(node, input.dims, probability, seed, offset)
    return [thinned(node, node.real(input), mask, probability), mask]


@operation()
def dropout_backward(node: Context, loss: Value, mask: Value, probability: float) -> Value:
    """The gradient of the input of `dropout`."""
    return thinned(node, node.real(loss), node.like(mask, loss.dims, "mask").cast(DType.bool), probability)
