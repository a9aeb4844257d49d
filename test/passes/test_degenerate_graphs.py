"""Kernels whose operands are empty at every size, made of nothing, or all one tensor, through whole pipelines."""

import math

import pytest

from anyshape.compiler.dtype import DType
from anyshape.verify.programs import Sample


def count_to(g, x, axis):
    return g.Range(0, g.Squeeze(x.size(axis)), 1)


def splat(g, value, *sizes):
    return g.Expand(g.constant(value), g.vector(*sizes))


def empty_products(g):
    return [
        g.input("m", 0) @ g.weight(0, 5) + 1,
        g.input(0, "m") @ g.input("m", 4),
        g.Softmax(g.input("m", 8) @ g.input(8, 0)) @ g.input(0, 8) + 2,
        g.Conv(g.input(1, 0, "m"), g.weight(3, 0, 1), g.weight(3), pads=[1, 1]),
        g.Conv(g.input(1, 2, 0), g.weight(3, 2, 2), g.weight(3), pads=[2, 1]),
    ]


def empty_rows(g):
    x = g.input("m", 0)
    total = g.ReduceSum(x, [1])
    return [total + 1, x - total, g.ReduceMax(x, [1]), g.Pad(x, [0, 1, 0, 1], 3), g.Concat(x, x, axis=1)]


def empty_sequential_ops(g):
    x, nothing = g.input("m", 3), g.input("m", 0)
    return [
        g.ScatterElements(x, g.input("m", 0, dtype=DType.i64), nothing, axis=1),
        g.CumSum(nothing, g.constant(1, DType.i64)),
        *g.TopK(x, [0], results=2),
        g.NonZero(nothing),
    ]


def products_of_values_that_need_no_memory(g):
    x = g.input("m", "k")
    ramp, m, k = count_to(g, x, 1).cast(g.dtype) * 0.125, x.size(0), x.size(1)
    return [
        x @ ramp,
        splat(g, 2, 3, m) @ x,
        splat(g, 2, 3, k) @ splat(g, 3, k, m),
        g.Expand(ramp, g.vector(m, k)) @ ramp,
    ]


def conv_and_attention_of_values_that_need_no_memory(g):
    x = g.input(1, 4, "n")
    n = x.size(2)
    scores = splat(g, 0.5, 1, n, 4) @ x + count_to(g, x, 2).cast(g.dtype)
    return [
        g.Conv(splat(g, 2, 1, 4, n), g.weight(6, 4, 3), pads=[1, 1]),
        g.Conv(x, splat(g, 0.5, 6, 4, 3), pads=[1, 1]),
        g.Softmax(scores) @ splat(g, 3, 1, n, 8),
    ]


def sequential_ops_of_values_that_need_no_memory(g):
    x = g.input("n")
    ramp = count_to(g, x, 0)
    return [
        g.ScatterElements(splat(g, 7, x.size(0) + 2), ramp, x),
        g.ScatterElements(x, ramp * 0, splat(g, 1, x.size(0)), reduction="add"),
        g.CumSum(splat(g, 1, x.size(0)), g.constant(0, DType.i64)),
        *g.TopK(ramp, x.size(0), results=2),
        g.Gather(g.Shape(g.input("a", "b")), g.Mod(ramp, 2)),
        g.ReduceSum(ramp),
    ]


def one_tensor_in_every_role(g):
    x = g.input("n", 8)
    square = x @ x.transpose(1, 0)
    y = g.Softmax(square * 0.1) @ x
    return [y, g.Softmax(square * 0.1 + g.input("n", "n")) @ square, g.Where(x > 0, y, x), g.Identity(y)]


def scores_of_one_query_or_key(g):
    q, k, v = g.input("b", 1, 8), g.input("b", 8, "n"), g.input("b", "n", 1)
    mask = g.Where(g.input("b", 1, "n", dtype=DType.bool), 0, g.constant(-math.inf))
    return [g.Softmax(q @ k + mask) @ v, g.Softmax(k.transpose(0, 2, 1) @ q.transpose(0, 2, 1)) @ q]


def scalars(g):
    x = g.input()
    return [g.Exp(x), g.ReduceSum(x), g.Gather(g.input("n"), g.input(dtype=DType.i64)) * x, g.Size(g.input("n", "m"))]


GRAPHS = [
    empty_products,
    empty_rows,
    empty_sequential_ops,
    products_of_values_that_need_no_memory,
    conv_and_attention_of_values_that_need_no_memory,
    sequential_ops_of_values_that_need_no_memory,
    one_tensor_in_every_role,
    scores_of_one_query_or_key,
    scalars,
]


@pytest.mark.parametrize("draw", GRAPHS)
def test_matches_the_reference(draw, target):
    report = Sample(draw.__name__, draw).verify(target, shapes=8, effort=10**6)
    assert report.passed, report
