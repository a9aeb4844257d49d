import numpy as np
import pytest
from frontend.onnx_cases import parse
from onnx import numpy_helper
from targets.gpu.drafts import unbuilt_kernels

import anyshape
from anyshape import ops
from anyshape.compiler.dtype import DType
from anyshape.ops.interpreter import evaluate_module
from anyshape.ops.tracing import Tracer
from anyshape.targets.gpu.cards import CARDS
from anyshape.targets.gpu.passes.merge_groups import merge_groups

RNG = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("groups", "inputs", "outputs", "card", "left"),
    [
        (32, 4, 4, "sm_90", 2),
        (32, 4, 4, "gfx942", 4),
        (14, 24, 24, "sm_90", 7),
        (8, 8, 20, "sm_90", 4),
        (5, 24, 24, "sm_90", 5),
        (4, 64, 64, "sm_90", 4),
    ],
)
def test_merged_groups_give_the_same_result(groups, inputs, outputs, card, left):
    tracer, x = Tracer(), RNG.standard_normal((2, 9, groups * inputs), np.float32)
    w = tracer.constant(RNG.standard_normal((groups * outputs, 3, inputs)), DType.f32)
    y = tracer(ops.Conv((2,), (1,), (1,), (1,), groups), tracer.parameter("x", DType.f32, x.shape), w)
    before = tracer.program([("y", y)]).main
    after = merge_groups(before, CARDS[card], "fp16")
    assert [ins.op.groups for ins in after if isinstance(ins.op, ops.Conv)] == [left]
    np.testing.assert_allclose(*(evaluate_module(module, [x], {})[0] for module in (after, before)), atol=1e-4)


def grouped():
    graph = parse("(float16[b,32,h,w] x) => (y) {y = Conv<group = 8, pads = [1,1,1,1]>(x, k)}")
    graph.graph.initializer.append(numpy_helper.from_array(RNG.standard_normal((32, 4, 3, 3)).astype("e"), "k"))
    return graph


def test_without_a_precision_an_infinity_stays_in_its_group():
    x = np.ones((1, 32, 4, 4), np.float16)
    x[0, 5, 2, 2] = np.inf
    (y,) = anyshape.compile(grouped(), "emu:gfx942").run([x])
    assert np.flatnonzero(~np.isfinite(y).all((0, 2, 3))).tolist() == [4, 5, 6, 7]


def test_merged_groups_reach_the_halo_kernel():
    assert any(x.variant.startswith("conv_halo") for x in unbuilt_kernels("sm_90", grouped(), "fp16"))
