from passes.rewriting import assert_keeps, assert_rewrites

from anyshape.api.version1.unfuse import unfuse
from anyshape.passes.lower_contiguous import lower_contiguous


def test_a_kernel_loads_and_stores_through_views():
    assert_rewrites(
        lower_contiguous,
        before="""
        main(x: f32[a, b]) {
          %0 = slice[[0, 0], [1, 2], [a, b // 2]](x)
          %1 = pointwise[neg](%0)
          %2 = transpose[[1, 0]](%1)
          return %2
        }""",
        after="""
        main(x: f32[a, b]) {
          %0 = slice[[0, 0], [1, 2], [a, b // 2]](x)
          %1 = fused[pointwise, (x0: f32[a, b // 2]{b, 2}) {
            %0 = pointwise[neg](x0)
            %1 = transpose[[1, 0]](%0)
            return %1
          }](%0)
          return %1
        }""",
    )


def test_each_output_gets_a_buffer_of_its_own():
    assert_rewrites(
        lower_contiguous,
        before="""
        main(x: f32[n]) {
          %0 = pointwise[neg](x)
          return x, %0, %0
        }""",
        after="""
        main(x: f32[n]) {
          %0 = fused[pointwise, (x0: f32[n]) {
            %0 = pointwise[neg](x0)
            return %0
          }](x)
          %1 = fused[pointwise, (x0: f32[n]) {
            return x0
          }](x)
          %2 = fused[pointwise, (x0: f32[n]) {
            return x0
          }](%0)
          return %1, %0, %2
        }""",
    )


def test_a_matrix_is_copied_only_if_strides_cannot_describe_it():
    assert_rewrites(
        lower_contiguous,
        before="""
        main(x: f32[a, 8], y: f32[b, 8]) {
          %0 = transpose[[1, 0]](x)
          %1 = reshape[[a, 8]](%0)
          %2 = transpose[[1, 0]](y)
          %3 = dot(%1, %2)
          return %3
        }""",
        after="""
        main(x: f32[a, 8], y: f32[b, 8]) {
          %0 = transpose[[1, 0]](x)
          %1 = fused[pointwise, (x0: f32[8, a]{1, 8}) {
            %0 = reshape[[a, 8]](x0)
            return %0
          }](%0)
          %2 = transpose[[1, 0]](y)
          %3 = fused[dot, (x0: f32[a, 8], x1: f32[8, b]{1, 8}) {
            %0 = dot(x0, x1)
            return %0
          }](%1, %2)
          return %3
        }""",
    )


def test_unfuse_puts_the_instructions_back():
    assert_keeps(
        [lower_contiguous, unfuse],
        """
        main(x: f32[a, b]) {
          %0 = pointwise[neg](x)
          %1 = reduce[add, [1]](%0)
          return %1
        }""",
    )
