import numpy as np
import pytest
from passes.rewriting import applied, assert_keeps, assert_rewrites, assert_same_meaning

import anyshape
from anyshape import parse_onnx
from anyshape.compiler.dtype import DType
from anyshape.ops import Transpose
from anyshape.passes.layout import layout
from anyshape.verify.programs import PROGRAMS
from anyshape.verify.sketch import Sketch


def test_transposes_cancel_across_pointwise_ops_and_reductions():
    assert_rewrites(
        layout,
        before="""
        main(x: f32[n, h, 4], y: f32[n, h, 4]) {
          %0 = transpose[[0, 2, 1]](x)
          %1 = transpose[[0, 2, 1]](y)
          %2 = pointwise[add](%0, %1)
          %3 = concat[1](%2, %0)
          %4 = reduce[max, [0]](%3)
          %5 = transpose[[0, 2, 1]](%4)
          return %5
        }""",
        after="""
        main(x: f32[n, h, 4], y: f32[n, h, 4]) {
          %0 = pointwise[add](x, y)
          %1 = concat[2](%0, x)
          %2 = reduce[max, [0]](%1)
          return %2
        }""",
    )


def test_an_outer_product_is_made_in_the_order_in_which_it_is_read():
    assert_rewrites(
        layout,
        before="""
        main(rates: f32[1, 4, 1], places: f32[b, 1, n]) {
          %0 = broadcast[[b, 4, 1]](rates)
          %1 = dot(%0, places)
          %2 = transpose[[0, 2, 1]](%1)
          %3 = pointwise[cos](%2)
          return %3
        }""",
        after="""
        main(rates: f32[1, 4, 1], places: f32[b, 1, n]) {
          %0 = reshape[[1, 1, 4]](rates)
          %1 = broadcast[[b, n, 4]](%0)
          %2 = reshape[[b, n, 1]](places)
          %3 = broadcast[[b, n, 4]](%2)
          %4 = pointwise[mul](%1, %3)
          %5 = pointwise[cos](%4)
          return %5
        }""",
    )


def test_a_pooling_window_moves_with_its_axis():
    assert_rewrites(
        layout,
        before="""
        main(x: f32[h, 4]) {
          %0 = transpose[[1, 0]](x)
          %1 = constant[0](): f32[]
          %2 = pad[[0, 2], [0, 0]](%0, %1)
          %3 = window[1, h, 3](%2)
          %4 = reduce[add, [2]](%3)
          return %4
        }""",
        after="""
        main(x: f32[h, 4]) {
          %0 = constant[0.0](): f32[]
          %1 = pad[[2, 0], [0, 0]](x, %0)
          %2 = window[0, h, 3](%1)
          %3 = reduce[add, [2]](%2)
          %4 = transpose[[1, 0, 2]](%3)
          return %4
        }""",
    )


def test_operands_in_two_layouts_follow_the_computed_one():
    assert_rewrites(
        layout,
        before="""
        main(x: f32[4, h], y: f32[h, 4]) {
          %0 = pointwise[neg](y)
          %1 = transpose[[1, 0]](%0)
          %2 = pointwise[add](x, %1)
          %3 = pointwise[relu](%2)
          return %3
        }""",
        after="""
        main(x: f32[4, h], y: f32[h, 4]) {
          %0 = pointwise[neg](y)
          %1 = transpose[[1, 0]](x)
          %2 = pointwise[add](%1, %0)
          %3 = pointwise[relu](%2)
          %4 = transpose[[1, 0]](%3)
          return %4
        }""",
    )


def test_a_cache_is_not_turned_to_suit_its_new_rows():
    assert_keeps(
        layout,
        """
        main(past: f32[4, n], y: f32[m, 4]) {
          %0 = pointwise[neg](y)
          %1 = transpose[[1, 0]](%0)
          %2 = concat[1](past, %1)
          return %2
        }""",
    )


def test_tokens_that_become_an_image_stay_channels_last():
    assert_rewrites(
        layout,
        before="""
        main(x: f32[n, h*w, 4], like: f32[h, w]) {
          %0 = transpose[[0, 2, 1]](x)
          %1 = reshape[[n, 4, h, w]](%0)
          %2 = pointwise[relu](%1)
          %3 = transpose[[0, 2, 3, 1]](%2)
          return %3
        }""",
        after="""
        main(x: f32[n, h*w, 4], like: f32[h, w]) {
          %0 = reshape[[n, h, w, 4]](x)
          %1 = pointwise[relu](%0)
          return %1
        }""",
    )


@pytest.mark.parametrize(
    "name",
    [
        "group_norm_between_convs_groups4_f32",
        "group_norm_between_convs_groups1_f32",
        "upsample_and_join_nearest_f32",
        "upsample_and_join_linear_f32",
    ],
)
def test_only_the_input_and_the_output_of_a_network_are_transposed(name):
    result = applied(layout, program := parse_onnx(PROGRAMS[name].onnx()))
    assert sum(isinstance(ins.op, Transpose) for ins in result.main.instructions) == 2
    assert_same_meaning(program, result)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 3, 1, 2)], ids=["channels-last", "channels-first"])
def test_a_group_norm_is_three_launches_and_loses_nothing_to_a_large_mean(order):
    g, back = Sketch(), np.argsort(order).tolist()
    x = g.input(*(("batch", "h", "w", 12)[axis] for axis in order)).transpose(*back).transpose(0, 3, 1, 2)
    grouped = g.Reshape(x, g.constant([0, 3, -1], DType.i64))
    normed = g.InstanceNormalization(grouped, g.constant([1] * 3, DType.f32), g.constant([0] * 3, DType.f32))
    model = anyshape.compile(g.model([g.Reshape(normed, g.Shape(x)).transpose(0, 2, 3, 1).transpose(*order)]), "cpu")
    assert len(model.launches) == 3
    pixels = (np.random.default_rng(0).standard_normal((2, 9, 7, 3, 4)) + np.arange(999, 1003)).astype("f")
    centred = pixels - pixels.mean((1, 2, 4), np.float64, keepdims=True)
    want = centred / np.sqrt(np.square(centred).mean((1, 2, 4), keepdims=True) + 1e-5)
    (got,) = model.run([pixels.reshape(2, 9, 7, 12).transpose(order).copy()])
    np.testing.assert_allclose(got.transpose(back).reshape(want.shape), want, atol=5e-4)
