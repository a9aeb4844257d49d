from passes.rewriting import assert_rewrites

from anyshape.passes.lower_contiguous import lower_contiguous
from anyshape.passes.reduce_dims import reduce_dims


def test_merges_dims_that_are_adjacent_in_memory():
    assert_rewrites(
        [lower_contiguous, reduce_dims],
        before="""
        main(x: f32[batch, seq, 768]) {
          %0 = pointwise[relu](x)
          return %0
        }""",
        after="""
        main(x: f32[batch, seq, 768]) {
          %0 = reshape[[768*batch*seq]](x)
          %1 = fused[pointwise, (x0: f32[768*batch*seq]) {
            %0 = pointwise[relu](x0)
            return %0
          }](%0)
          %2 = reshape[[batch, seq, 768]](%1)
          return %2
        }""",
    )


def test_a_bias_keeps_the_last_axis_apart():
    assert_rewrites(
        [lower_contiguous, reduce_dims],
        before="""
        main(x: f32[batch, seq, 8], b: f32[1, 1, 8]) {
          %0 = broadcast[[batch, seq, 8]](b)
          %1 = pointwise[add](x, %0)
          return %1
        }""",
        after="""
        main(x: f32[batch, seq, 8], b: f32[1, 1, 8]) {
          %0 = broadcast[[batch, seq, 8]](b)
          %1 = reshape[[batch*seq, 8]](x)
          %2 = reshape[[batch*seq, 8]](%0)
          %3 = fused[pointwise, (x0: f32[batch*seq, 8], x1: f32[batch*seq, 8]{0, 1}) {
            %0 = pointwise[add](x0, x1)
            return %0
          }](%1, %2)
          %4 = reshape[[batch, seq, 8]](%3)
          return %4
        }""",
    )


def test_reduced_axes_merge_only_with_each_other():
    assert_rewrites(
        [lower_contiguous, reduce_dims],
        before="""
        main(x: f32[n, c, h, w]) {
          %0 = reduce[add, [2, 3]](x)
          return %0
        }""",
        after="""
        main(x: f32[n, c, h, w]) {
          %0 = reshape[[c*n, h*w]](x)
          %1 = fused[reduce, (x0: f32[c*n, h*w]) {
            %0 = reduce[add, [1]](x0)
            return %0
          }](%0)
          %2 = reshape[[n, c, 1, 1]](%1)
          return %2
        }""",
    )


def test_a_batch_of_products_with_one_weight_is_one_tall_product():
    assert_rewrites(
        [lower_contiguous, reduce_dims],
        before="""
        main(x: f32[batch, seq, 8], w: f32[1, 8, 4]) {
          %0 = broadcast[[batch, 8, 4]](w)
          %1 = dot(x, %0)
          return %1
        }""",
        after="""
        main(x: f32[batch, seq, 8], w: f32[1, 8, 4]) {
          %0 = reshape[[batch*seq, 8]](x)
          %1 = reshape[[8, 4]](w)
          %2 = fused[dot, (x0: f32[batch*seq, 8], x1: f32[8, 4]) {
            %0 = dot(x0, x1)
            %1 = reshape[[batch, seq, 4]](%0)
            return %1
          }](%0, %1)
          return %2
        }""",
    )
