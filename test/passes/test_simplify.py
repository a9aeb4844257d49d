from passes.rewriting import assert_keeps, assert_rewrites

from anyshape.passes.simplify import simplify


def test_folds_constants_and_merges_equal_instructions():
    assert_rewrites(
        simplify,
        before="""
        main(x: f32[2]) {
          %0 = constant[1.5, 2](): f32[2]
          %1 = pointwise[mul](%0, %0)
          %2 = pointwise[add](x, %1)
          %3 = pointwise[add](x, %1)
          %4 = pointwise[exp](x)
          %5 = pointwise[sub](%2, %3)
          return %5
        }""",
        after="""
        main(x: f32[2]) {
          %0 = constant[2.25, 4.0](): f32[2]
          %1 = pointwise[add](x, %0)
          %2 = pointwise[sub](%1, %1)
          return %2
        }""",
    )


def test_drops_a_factor_of_one_but_not_a_zero_that_changes_a_sign():
    assert_rewrites(
        simplify,
        before="""
        main(x: f32[n]) {
          %0 = constant[1](): f32[1]
          %1 = broadcast[[n]](%0)
          %2 = constant[0](): f32[1]
          %3 = broadcast[[n]](%2)
          %4 = pointwise[mul](x, %1)
          %5 = pointwise[add](%4, %3)
          return %5
        }""",
        after="""
        main(x: f32[n]) {
          %0 = constant[0.0](): f32[1]
          %1 = broadcast[[n]](%0)
          %2 = pointwise[add](x, %1)
          return %2
        }""",
    )


def test_merges_chains_of_views():
    assert_rewrites(
        simplify,
        before="""
        main(x: f32[a, b, 6]) {
          %0 = transpose[[2, 0, 1]](x)
          %1 = transpose[[1, 2, 0]](%0)
          %2 = slice[[0, 0, 5], [1, 1, -1], [a, b, 6]](%1)
          %3 = slice[[0, 0, 1], [1, 1, 2], [a, b, 3]](%2)
          return %3
        }""",
        after="""
        main(x: f32[a, b, 6]) {
          %0 = slice[[0, 0, 4], [1, 1, -2], [a, b, 3]](x)
          return %0
        }""",
    )


def test_computes_before_it_repeats():
    assert_rewrites(
        simplify,
        before="""
        main(x: f32[1, n], like: f32[m]) {
          %0 = broadcast[[m, n]](x)
          %1 = pointwise[exp](%0)
          %2 = transpose[[1, 0]](%1)
          return %2
        }""",
        after="""
        main(x: f32[1, n], like: f32[m]) {
          %0 = pointwise[exp](x)
          %1 = reshape[[n, 1]](%0)
          %2 = broadcast[[n, m]](%1)
          return %2
        }""",
    )


def test_a_slice_within_one_part_skips_the_concat():
    assert_rewrites(
        simplify,
        before="""
        main(x: f32[a], y: f32[b]) {
          %0 = concat[0](x, y)
          %1 = slice[[a], [1], [b]](%0)
          %2 = pointwise[neg](%1)
          return %2
        }""",
        after="""
        main(x: f32[a], y: f32[b]) {
          %0 = pointwise[neg](y)
          return %0
        }""",
    )


def test_drops_only_the_casts_that_lose_nothing():
    assert_rewrites(
        simplify,
        before="""
        main(x: f16[n], y: f32[n]) {
          %0 = cast[f32](x)
          %1 = cast[f16](%0)
          %2 = cast[f16](y)
          %3 = cast[f32](%2)
          return %1, %3
        }""",
        after="""
        main(x: f16[n], y: f32[n]) {
          %0 = cast[f16](y)
          %1 = cast[f32](%0)
          return x, %1
        }""",
    )


def test_a_product_of_one_term_is_pointwise():
    assert_rewrites(
        simplify,
        before="""
        main(x: f32[m, 1], y: f32[1, n]) {
          %0 = dot(x, y)
          return %0
        }""",
        after="""
        main(x: f32[m, 1], y: f32[1, n]) {
          %0 = broadcast[[m, n]](x)
          %1 = broadcast[[m, n]](y)
          %2 = pointwise[mul](%0, %1)
          return %2
        }""",
    )


def test_reaches_into_a_branch():
    assert_rewrites(
        simplify,
        before="""
        main(x: f32[n]) {
          %0 = if[n % 2, (y: f32[n]) {
            %0 = cast[f32](y)
            return %0
          }, (y: f32[n]) {
            %0 = pointwise[neg](y)
            return %0
          }, [[n]]](x)
          return %0
        }""",
        after="""
        main(x: f32[n]) {
          %0 = if[n % 2, (y: f32[n]) {
            return y
          }, (y: f32[n]) {
            %0 = pointwise[neg](y)
            return %0
          }, [[n]]](x)
          return %0
        }""",
    )


def test_stores_part_of_a_chain_that_scrambles_too_often():
    assert_rewrites(
        simplify,
        before="""
        main(x: f32[n, 6]) {
          %0 = transpose[[1, 0]](x)
          %1 = reshape[[n, 6]](%0)
          %2 = transpose[[1, 0]](%1)
          %3 = reshape[[n, 6]](%2)
          %4 = transpose[[1, 0]](%3)
          %5 = reshape[[n, 6]](%4)
          %6 = transpose[[1, 0]](%5)
          %7 = reshape[[n, 6]](%6)
          return %7
        }""",
        after="""
        main(x: f32[n, 6]) {
          %0 = transpose[[1, 0]](x)
          %1 = reshape[[n, 6]](%0)
          %2 = transpose[[1, 0]](%1)
          %3 = reshape[[n, 6]](%2)
          %4 = transpose[[1, 0]](%3)
          %5 = reshape[[n, 6]](%4)
          %6 = transpose[[1, 0]](%5)
          %7 = fused[pointwise, (x0: f32[6, n]) {
            return x0
          }](%6)
          %8 = reshape[[n, 6]](%7)
          return %8
        }""",
    )


def test_zeros_that_are_padded_on_before_a_convolution_become_its_own():
    text = """
        main(x: f32[1, n, 2], y: f32[3, 2, 2]) {{
          %0 = constant[{}](): f32[]
          %1 = pad[[0, 1, 0], [0, 2, 0]](x, %0)
          %2 = conv[[2], [1], [1], [0]](%1, y)
          return %2
        }}"""
    after = "main(x: f32[1, n, 2], y: f32[3, 2, 2]) { %0 = conv[[2], [1], [2], [2]](x, y); return %0 }"
    assert_rewrites(simplify, before=text.format(0.0), after=after)
    assert_keeps(simplify, text.format(1.0))


def test_a_scatter_whose_indices_repeat_along_its_rows_moves_whole_rows():
    text = """
        main(x: f32[7, c], new: f32[m, {0}], at: i64[m, 1]) {{
          %0 = broadcast[[m, {0}]](at)
          %1 = iota[{0}]()
          %2 = reshape[[1, {0}]](%1)
          %3 = broadcast[[m, {0}]](%2)
          %4 = scatter[0, combiner=add](x, new, %0, %3)
          return %4
        }}"""
    after = """
        main(x: f32[7, c], new: f32[m, c], at: i64[m, 1]) {
          %0 = reshape[[m]](at)
          %1 = scatter[0, combiner=add](x, new, %0)
          return %1
        }"""
    assert_rewrites(simplify, before=text.format("c"), after=after)
    assert_keeps(simplify, text.format("c // 2"))
