"""Ops that change the element type."""

from __future__ import annotations

from anyshape.frontend.node import Node
from anyshape.frontend.registry import operator
from anyshape.frontend.tensors import code_of, dtype_of
from anyshape.ops.pointwise import Bitcast
from anyshape.ops.tracing import Tensor


@operator("Cast")
def cast(node: Node, x: Tensor) -> Tensor:
    return x.cast(node.dtype("to"))


@operator("CastLike")
def cast_like(node: Node, x: Tensor, like: Tensor) -> Tensor:
    return x.cast(dtype_of(code_of(like)))


@operator("BitCast")
def bit_cast(node: Node, x: Tensor) -> Tensor:
    return node.tracer(Bitcast(node.dtype("to")), x)
