"""Scans, scatters, sorting, and results whose size depends on the data."""

from __future__ import annotations

import math

from anyshape.compiler.dtype import DType
from anyshape.verify.programs.sample import Outputs, sample
from anyshape.verify.sketch import Sketch


@sample("f32", "f16", "i64")
def cumulative_sum(g: Sketch) -> Outputs:
    x, axes = g.input("rows", "n"), [g.constant(axis, DType.i64) for axis in (0, 1)]
    return [g.CumSum(x, axes[1]), g.CumSum(x, axes[0], exclusive=1, reverse=1)]


@sample(launches=1)
def cumulative_sum_of_planes(g: Sketch) -> Outputs:
    return g.CumSum(g.input("batch", "n", 40), g.constant(1, DType.i64))


@sample("f32", "i32", reduction="add")
@sample("f32", "u8", reduction="none")
@sample("f32", reduction="max")
def scatter_elements(g: Sketch, reduction: str) -> Outputs:
    indices = g.input("rows", "picks", dtype=DType.i64)
    return g.ScatterElements(g.input("rows", "n"), indices, g.input("rows", "picks"), axis=1, reduction=reduction)


@sample("f32", "f16", reduction="none")
@sample("f32", reduction="add")
def scatter_rows(g: Sketch, reduction: str) -> Outputs:
    indices = g.input("picks", 1, dtype=DType.i64)
    return g.ScatterND(g.input("rows", "n"), indices, g.input("picks", "n"), reduction=reduction)


@sample("f32", "f16", launches=1)
def sum_of_messages(g: Sketch) -> Outputs:
    """As a graph network's export has it, with each edge's index repeated along its features."""
    messages = g.input("edges", 24)
    targets = g.Expand(g.input("edges", 1, dtype=DType.i64), g.Shape(messages))
    return g.ScatterElements(g.input("nodes", 24), targets, messages, reduction="add")


@sample("f32", "f16", "i32", largest=1)
@sample("f32", "u8", "f64", largest=0)
def top_k(g: Sketch, largest: int) -> Outputs:
    return g.TopK(g.input("rows", "n"), [5], largest=largest, results=2)


@sample()
def top_k_of_a_vocabulary(g: Sketch) -> Outputs:
    return g.TopK(g.input("rows", 50257), [40], results=2)


@sample()
def sort_with_nans(g: Sketch) -> Outputs:
    x = g.input("n", "columns")
    return g.TopK(g.Where(x > 1, math.nan, x), x.size(0), axis=0, results=2)


@sample("bool")
def nonzero(g: Sketch) -> Outputs:
    return g.NonZero(g.input("rows", "n"))


@sample()
def product_of_chosen_rows(g: Sketch) -> Outputs:
    x = g.input("rows", 8)
    return g.Softmax(g.Compress(x, g.input("rows", dtype=DType.bool), axis=0) @ g.weight(8, 6), axis=0)


@sample("i64")
def unique(g: Sketch) -> Outputs:
    return g.Unique(g.input("n"), results=4)


@sample()
def size_from_an_input(g: Sketch) -> Outputs:
    return g.Tile(g.input("rows", 3), g.input(2, dtype=DType.i64)) + 1


@sample(centred=0)
@sample(centred=1)
def non_max_suppression(g: Sketch, centred: int) -> Outputs:
    boxes, scores = g.Abs(g.input("batch", "boxes", 4)), g.input("batch", 2, "boxes")
    return g.NonMaxSuppression(boxes, scores, [9], 0.15, 0.8, center_point_box=centred)
