from passes.rewriting import assert_rewrites

from anyshape.passes.layout import layout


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
