from passes.rewriting import applied, assert_keeps, assert_rewrites, assert_same_meaning, parse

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


def test_a_kernel_stores_through_the_longer_of_two_chains_that_a_product_needs():
    program = parse("""
        main(x: f32[a, 2, 3, 4], y: f32[8, 256]) {
          %0 = pointwise[neg](x)
          %1 = transpose[[0, 2, 1, 3]](%0)
          %2 = reshape[[a, 3, 8]](%1)
          %3 = transpose[[1, 0, 2]](%2)
          %4 = reshape[[1, 8, 256]](y)
          %5 = broadcast[[3, 8, 256]](%4)
          %6 = dot(%3, %5)
          return %6
        }""")
    lowered = applied(lambda module: lower_contiguous(module, even_rows=True), program)
    assert str(lowered).count("fused[") == 2
    assert_same_meaning(program, lowered)


def test_a_repeated_table_whose_heads_are_innermost_is_laid_out_once():
    program = parse("""
        main(x: f32[1, m, n, 3], y: f32[b, 3, m, n]) {
          %0 = transpose[[0, 3, 1, 2]](x)
          %1 = broadcast[[b, 3, m, n]](%0)
          %2 = pointwise[mul](%1, y)
          return %2
        }""")
    lowered = applied(lower_contiguous, program)
    assert "x0: f32[b, 3, m, n]{0, m*n, n, 1}" in str(lowered)
    assert_same_meaning(program, lowered)
