"""What a loop kernel loads before it waits for the kernel before it."""

import re

import numpy as np
import pytest
from models import normal, onnx_model

import anyshape

pytestmark = pytest.mark.needs("nvrtc")


def loads_around_the_wait(graph):
    """For each kernel, the inputs that it reads before the wait, and those after."""
    for kernel in anyshape.compile(graph, "gpu:sm_90").launches[-1].kernels:
        body = kernel.source.partition(f"\n{kernel.name}(")[2].partition("{")[2]
        loads = re.sub(r"i64\(in\d+ \+", "", body)  # taking an address reads nothing
        yield [set(re.findall(r"\b(in\d+)(?: \+|\[)", part)) for part in loads.split("wait_for_inputs();")]


def test_a_norms_weights_come_before_the_wait_and_its_input_after():
    text = "(float[n, 768] x) => (float[] y) { y = LayerNormalization(x, scale, shift) }"
    ((before, after),) = loads_around_the_wait(onnx_model(text, scale=normal(768), shift=normal(768, seed=1)))
    assert (before, after) == ({"in1", "in2"}, {"in0"})


def test_the_divisions_of_an_address_come_before_the_wait():
    graph = onnx_model("(float[n, a, 8] x, float[n, b, 8] z) => (float[] y) { y = Concat<axis = 1>(x, z) }")
    (kernel,) = (x for x in anyshape.compile(graph, "gpu:sm_90").launches[0].kernels if x.variant == "rows")
    before, after = kernel.source.partition(f"\n{kernel.name}(")[2].split("wait_for_inputs();")
    assert ("quotient(" in before, "quotient(" in after) == (True, False)


def test_a_weight_whose_address_comes_from_an_input_waits():
    text = "(int64[n] at) => (float[] y) { y = Gather(table, at) }"
    ((before, after),) = loads_around_the_wait(onnx_model(text, table=np.arange(640, dtype="f").reshape(80, 8)))
    assert (before, after) == (set(), {"in0", "in1"})
