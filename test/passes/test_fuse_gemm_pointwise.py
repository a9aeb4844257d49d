from passes.rewriting import assert_rewrites

from anyshape.passes.fuse_gemm_pointwise import fuse_gemm_pointwise


def test_takes_in_pointwise_ops_through_views():
    assert_rewrites(
        fuse_gemm_pointwise,
        before="""
        main(x: f32[batch, 3, k], w: f32[batch, k, 5], b: f32[1, 5, 3]) {
          %0 = dot(x, w)
          %1 = transpose[[0, 2, 1]](%0)
          %2 = broadcast[[batch, 5, 3]](b)
          %3 = pointwise[add](%1, %2)
          %4 = pointwise[relu](%3)
          return %4
        }""",
        after="""
        main(x: f32[batch, 3, k], w: f32[batch, k, 5], b: f32[1, 5, 3]) {
          %0 = broadcast[[batch, 5, 3]](b)
          %1 = fused[dot, (x0: f32[batch, 3, k], x1: f32[batch, k, 5], x2: f32[batch, 5, 3]{0, 3, 1}) {
            %0 = dot(x0, x1)
            %1 = transpose[[0, 2, 1]](%0)
            %2 = pointwise[add](%1, x2)
            %3 = pointwise[relu](%2)
            return %3
          }](x, w, %0)
          return %1
        }""",
    )


def test_stops_where_two_elements_of_the_product_meet():
    assert_rewrites(
        fuse_gemm_pointwise,
        before="""
        main(x: f32[n, n]) {
          %0 = dot(x, x)
          %1 = pointwise[tanh](%0)
          %2 = transpose[[1, 0]](%1)
          %3 = pointwise[add](%1, %2)
          return %3
        }""",
        after="""
        main(x: f32[n, n]) {
          %0 = fused[dot, (x0: f32[n, n]) {
            %0 = dot(x0, x0)
            %1 = pointwise[tanh](%0)
            return %1
          }](x)
          %1 = transpose[[1, 0]](%0)
          %2 = pointwise[add](%0, %1)
          return %2
        }""",
    )


def test_the_later_of_two_products_gets_what_needs_both():
    assert_rewrites(
        fuse_gemm_pointwise,
        before="""
        main(x: f32[n, n], y: f32[n, n]) {
          %0 = dot(x, y)
          %1 = dot(y, x)
          %2 = pointwise[mul](%0, %1)
          return %2
        }""",
        after="""
        main(x: f32[n, n], y: f32[n, n]) {
          %0 = fused[dot, (x0: f32[n, n], x1: f32[n, n]) {
            %0 = dot(x0, x1)
            return %0
          }](x, y)
          %1 = fused[dot, (x0: f32[n, n], x1: f32[n, n], x2: f32[n, n]) {
            %0 = dot(x0, x1)
            %1 = pointwise[mul](x2, %0)
            return %1
          }](y, x, %0)
          return %1
        }""",
    )
