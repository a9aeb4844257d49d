import numpy as np
import pytest

import anyshape
from anyshape.api.model import build_of
from anyshape.compiler import symbolic as sym
from anyshape.compiler.dtype import DType
from anyshape.ops import Fused
from anyshape.ops.tracing import Tracer

B, M, N = map(sym.Symbol, "bmn")


def with_bias(distance):
    """Attention that adds a number from a table for each head and each `distance(queries, keys)`, and has padding."""
    tracer = Tracer()
    q, k = tracer.parameter("q", DType.f32, [B, 3, M, 8]), tracer.parameter("k", DType.f32, [B, 3, N, 8])
    table, live = tracer.parameter("table", DType.f32, [12, 3]), tracer.parameter("live", DType.bool, [B, 1, 1, N])
    buckets = distance(tracer.iota(M).unsqueeze(1), tracer.iota(N)).apply("max", -6).apply("min", 5) + 6
    scores = q.dot(k.transpose((0, 1, 3, 2))) + live.where(table.gather(0, buckets).transpose((2, 0, 1)), -1e30)
    return tracer.program([("y", scores.softmax([-1]) @ k)])


@pytest.mark.parametrize(
    ("distance", "is_diagonal"),
    [(lambda i, j: j - i, True), (lambda i, j: (i + (N - M) - j).apply("abs"), True), (lambda i, j: j - 2 * i, False)],
)
def test_only_a_bias_that_is_constant_along_diagonals_is_stored_as_a_line(distance, is_diagonal):
    program, rng = with_bias(distance), np.random.default_rng(0)
    model, reference = anyshape.compile(program, "emu:gfx942"), anyshape.compile(program, "ref")
    *before, _ = (x for x in build_of(model).program.main.instructions if isinstance(x.op, Fused))
    largest = max(sym.evaluate(shape.elements, {B: 1, M: 100, N: 100}) for x in before for shape in x.shapes)
    assert largest == 3 * (199 if is_diagonal else 100 * 100)
    for m, n in [(9, 14), (11, 4), (1, 1), (3, 0), (0, 3)]:
        inputs = [rng.standard_normal(dims, "f") for dims in [(2, 3, m, 8), (2, 3, n, 8), (12, 3)]]
        inputs.append(rng.random((2, 1, 1, n)) < 0.8)
        np.testing.assert_allclose(model.run(inputs)[0], reference.run(inputs)[0], atol=1e-5)
