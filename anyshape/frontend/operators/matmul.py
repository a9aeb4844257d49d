"""Matrix products."""

from __future__ import annotations

from anyshape.compiler.dtype import DType
from anyshape.frontend.node import Node
from anyshape.frontend.operators.indexing import gather_along
from anyshape.frontend.operators.reduction import arg_extreme
from anyshape.frontend.registry import operator
from anyshape.ops.tracing import Tensor


@operator("MatMul")
def matmul(node: Node, a: Tensor, b: Tensor) -> Tensor:
    return a @ b


def _scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor


@operator("Gemm")
def gemm(node: Node, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
    node.check(b.rank == 2 and (a.rank == 2 or node.opset >= 29), f"it multiplies matrices, but got {a} and {b}")
    alpha, beta = node.number("alpha", 1.0), node.number("beta", 1.0)
    y = a.moveaxis(-1, -2) if node.flag("transA") and a.rank > 1 else a
    y = y.dot(b.transpose([1, 0]) if node.flag("transB") else b)
    if not (y.dtype.is_float or (alpha.is_integer() and beta.is_integer())):
        y = y.cast(DType.f64)
    y = _scaled(y, alpha)
    if c is not None and beta != 0:
        y = y + _scaled(c.cast(y.dtype), beta).broadcast(y.dims)
    return y.cast(a.dtype)


@operator("Det", limits="the matrices' size must be fixed, and at most 64")
def determinant(node: Node, x: Tensor) -> Tensor:
    """Gaussian elimination with partial pivoting, unrolled."""
    node.check(x.rank >= 2, f"it needs matrices, but got {x}")
    size = node.static(x.dims[-1], "the size of the matrices")
    node.check(size <= 64, f"matrices of size {size} are too large")
    rest, axis = x.widen().assume((*x.dims[:-2], size, size)), x.rank - 2
    product = node.tracer.full((*x.dims[:-2], 1, 1), 1, rest.dtype)
    for left in reversed(range(size)):
        best = arg_extreme(rest.slice(-1, 0, 1).apply("abs"), axis, "max")
        rows = node.tracer.iota(left + 1, axis, x.rank)
        order = rows.apply("eq", 0).where(best, rows.apply("eq", best).where(0, rows))
        rest = gather_along(rest, axis, order.broadcast(rest.dims))
        top, below = rest.slice(-2, 0, 1), rest.slice(-2, 1, left)
        pivot = top.slice(-1, 0, 1)
        product = product * best.apply("eq", 0).where(pivot, -pivot)
        factors = below.slice(-1, 0, 1) / pivot.apply("eq", 0).where(1, pivot)
        rest = below.slice(-1, 1, left) - factors * top.slice(-1, 1, left)
    return product.squeeze(-2, -1).cast(x.dtype)
