"""RoiAlign, where regions differ widely in size."""

import numpy as np
import pytest
from frontend.onnx_cases import Case

from anyshape.compiler.dtype import DType
from anyshape.frontend.operators.regions import shares
from anyshape.ops.interpreter import evaluate_module
from anyshape.ops.tracing import Tracer

REGIONS = [[1, 2, 3, 4], [-3, -2, 25, 30], [5, 5, 5, 5], [2, 1, 19, 3], [9, 9, 4, 4], [0.5, 7, 2.2, 8.1]]


def check(target, mode):
    graph = f"""(float[2, 3, 20, 24] x, float[k, 4] regions, int64[k] images) => (float[k, 3, 2, 3] y) {{
        y = RoiAlign<mode="{mode}", output_height=2, output_width=3>(x, regions, images)
    }}"""
    picks = [[0, 1, 2, 3, 4, 5], [0, 0], [2], [3, 1, 0, 0, 0, 0, 0, 1], []]
    runs = [{"regions": np.take(REGIONS, np.intp(at), 0), "images": np.arange(len(at)) % 2} for at in picks]
    Case(graph, runs).check(target)


def test_the_mean_of_regions_of_every_size(target):
    check(target, "avg")


def test_the_maximum_of_regions_of_every_size():
    check("ref", "max")


@pytest.mark.parametrize("totals", [[1] * 99 + [10_000], [4] * 7, [0, 0, 9, 1, 300, 0]])
def test_a_large_region_does_not_pad_the_others(totals):
    tracer = Tracer()
    length, owners, firsts = shares(tracer.parameter("totals", DType.i64, [len(totals)]))
    length, owners, firsts = evaluate_module(
        tracer.finish([tracer.sizes(length), owners, firsts]), [np.int64(totals)], {}
    )
    assert len(owners) * length <= 2 * (sum(totals) + len(totals))
    for region, total in enumerate(totals):
        assert firsts[owners == region].tolist() == list(range(0, max(total, 1), length))
