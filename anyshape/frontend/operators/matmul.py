"""Matrix products."""

from __future__ import annotations

from anyshape.compiler.dtype import DType
from anyshape.compiler.symbolic import Dim
from anyshape.frontend.node import Node
from anyshape.frontend.operators.indexing import gather_along
from anyshape.frontend.operators.reduction import arg_extreme
from anyshape.frontend.registry import operator
from anyshape.ops.subgraphs import Round, Subgraph, loop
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


@operator("Det")
def determinant(node: Node, x: Tensor) -> Tensor:
    """Gaussian elimination with partial pivoting. Each round of the loop clears one column below the diagonal."""
    node.check(x.rank >= 2, f"it needs matrices, but got {x}")
    *batch, _, size = x.dims
    square, axis = x.widen().assume((*batch, size, size), "the rows of a square matrix"), x.rank - 2

    def step(body: Subgraph, number: Dim, states: list[Tensor]) -> Round:
        (matrix, product), rows = states, body.iota(size, axis, x.rank)
        best = arg_extreme((rows >= number).where(matrix.slice(-1, number, 1).apply("abs"), -1), axis, "max")
        order = rows.apply("eq", number).where(best, rows.apply("eq", best).where(number, rows))
        matrix = gather_along(matrix, axis, order.broadcast(matrix.dims))
        top = matrix.slice(-2, number, 1)
        pivot = top.slice(-1, number, 1)
        factors = matrix.slice(-1, number, 1) / pivot.apply("eq", 0).where(1, pivot)
        signed = best.apply("eq", number).where(pivot, -pivot)
        return Round([(rows > number).where(matrix - factors * top, matrix), product * signed])

    _, product = loop(node.tracer, size, [square, node.tracer.full((*batch, 1, 1), 1, square.dtype)], step)
    return product.squeeze(-2, -1).cast(x.dtype)
