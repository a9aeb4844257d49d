from passes.rewriting import assert_keeps, assert_rewrites

from anyshape.passes.fuse_horizontal import fuse_horizontal


def test_siblings_become_one_product_and_a_missing_bias_is_minus_zero():
    assert_rewrites(
        fuse_horizontal,
        before="""
        main(x: f32[n, 2]) {
          %0 = constant[1, 2, 3, 4](): f32[2, 2]
          %1 = constant[5, 6](): f32[2, 1]
          %2 = constant[7, 8](): f32[1, 2]
          %3 = broadcast[[n, 2]](%2)
          %4 = dot(x, %0)
          %5 = pointwise[add](%4, %3)
          %6 = dot(x, %1)
          return %5, %6
        }""",
        after="""
        main(x: f32[n, 2]) {
          %0 = constant[1.0, 2.0, 5.0, 3.0, 4.0, 6.0](): f32[2, 3]
          %1 = dot(x, %0)
          %2 = constant[7.0, 8.0, -0.0](): f32[1, 3]
          %3 = broadcast[[n, 3]](%2)
          %4 = pointwise[add](%1, %3)
          %5 = slice[[0, 0], [1, 1], [n, 2]](%4)
          %6 = slice[[0, 2], [1, 1], [n, 1]](%4)
          return %5, %6
        }""",
    )


def test_products_of_different_tensors_stay_apart():
    assert_keeps(
        fuse_horizontal,
        """
        main(x: f32[n, 8]) {
          %0 = constant[@w]()
          %1 = constant[@u]()
          %2 = dot(x, %0)
          %3 = dot(%2, %1)
          return %3
        }""",
    )
