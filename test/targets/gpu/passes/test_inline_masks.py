from passes.rewriting import assert_keeps, assert_rewrites

from anyshape.targets.gpu.passes.inline_masks import inline_masks

ATTEND = """%y = attention[(score: f32[], extra0: f32[]) {
  %0 = pointwise[add](score, extra0)
  return %0
}](q, k, k, %mask)"""


def test_a_causal_mask_with_padding_becomes_part_of_the_score():
    assert_rewrites(
        inline_masks,
        before=f"""
        main(q: f32[m, 8], k: f32[n, 8], bias: f32[1, n]) {{
          %0 = iota[m]()
          %1 = reshape[[m, 1]](%0)
          %rows = broadcast[[m, n]](%1)
          %2 = iota[n]()
          %3 = reshape[[1, n]](%2)
          %keys = broadcast[[m, n]](%3)
          %seen = pointwise[le](%keys, %rows)
          %4 = pointwise[neg](bias)
          %biases = broadcast[[m, n]](%4)
          %5 = constant[-10000.0](): f32[1, 1]
          %low = broadcast[[m, n]](%5)
          %mask = pointwise[where](%seen, %biases, %low)
          {ATTEND}
          return %y
        }}""",
        after="""
        main(q: f32[m, 8], k: f32[n, 8], bias: f32[1, n]) {
          %0 = iota[m]()
          %1 = reshape[[m, 1]](%0)
          %rows = broadcast[[m, n]](%1)
          %2 = iota[n]()
          %3 = reshape[[1, n]](%2)
          %keys = broadcast[[m, n]](%3)
          %4 = pointwise[neg](bias)
          %biases = broadcast[[m, n]](%4)
          %y = attention[(score: f32[], extra0: i64[], extra1: i64[], extra2: f32[]) {
            %0 = pointwise[le](extra0, extra1)
            %1 = constant[-10000.0](): f32[]
            %2 = pointwise[where](%0, extra2, %1)
            %3 = pointwise[add](score, %2)
            return %3
          }](q, k, k, %keys, %rows, %biases)
          return %y
        }""",
    )


def test_a_mask_that_needs_a_stored_matrix_is_still_made_once():
    assert_keeps(
        inline_masks,
        f"""
        main(q: f32[m, 8], k: f32[n, 8], bias: f32[m, n]) {{
          %mask = pointwise[neg](bias)
          {ATTEND}
          return %y
        }}""",
    )
