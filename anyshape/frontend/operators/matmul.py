"""Matrix products."""

from __future__ import annotations

from anyshape.compiler.dtype import DType
from anyshape.frontend.node import Node
from anyshape.frontend.registry import operator
from anyshape.ops.tracing import Tensor


@operator("MatMul")
def matmul(node: Node, a: Tensor, b: Tensor) -> Tensor:
    return a @ b


def _scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor


@operator("Gemm")
def gemm(node: Node, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
    node.check(a.rank == b.rank == 2, f"it multiplies matrices, but got {a} and {b}")
    alpha, beta = node.number("alpha", 1.0), node.number("beta", 1.0)
    y = (a.transpose([1, 0]) if node.flag("transA") else a).dot(b.transpose([1, 0]) if node.flag("transB") else b)
    if not (y.dtype.is_float or (alpha.is_integer() and beta.is_integer())):
        y = y.cast(DType.f64)
    y = _scaled(y, alpha)
    if c is not None and beta != 0:
        y = y + _scaled(c.cast(y.dtype), beta).broadcast(y.dims)
    return y.cast(a.dtype)
