import pytest
from passes.rewriting import applied, assert_rewrites, assert_same_meaning, parse

from anyshape.ops import Fused
from anyshape.passes.fuse_pointwise import fuse_pointwise, fuse_reduce


def test_a_group_may_have_several_outputs():
    assert_rewrites(
        fuse_pointwise,
        before="""
        main(x: f32[batch, seq], y: f32[seq, batch]) {
          %0 = transpose[[1, 0]](y)
          %1 = pointwise[add](x, %0)
          %2 = pointwise[relu](%1)
          %3 = pointwise[neg](x)
          return %1, %2, %3
        }""",
        after="""
        main(x: f32[batch, seq], y: f32[seq, batch]) {
          %0 = transpose[[1, 0]](y)
          %1 = fused[pointwise, (x0: f32[batch, seq], x1: f32[batch, seq]{1, batch}) {
            %0 = pointwise[add](x0, x1)
            %1 = pointwise[relu](%0)
            %2 = pointwise[neg](x0)
            return %2, %1, %0
          }](x, %0)
          %2 = result[1](%1)
          %3 = result[2](%1)
          return %3, %2, %1
        }""",
    )


def test_a_costly_op_is_not_repeated_for_each_tap_of_a_window():
    assert_rewrites(
        fuse_reduce,
        before="""
        main(x: f32[9]) {
          %0 = pointwise[exp](x)
          %1 = window[0, 7, 3](%0)
          %2 = reduce[add, [1]](%1)
          return %2
        }""",
        after="""
        main(x: f32[9]) {
          %0 = pointwise[exp](x)
          %1 = window[0, 7, 3](%0)
          %2 = fused[reduce, (x0: f32[7, 3]{1, 1}) {
            %0 = reduce[add, [1]](x0)
            return %0
          }](%1)
          return %2
        }""",
    )


def test_nothing_fuses_around_a_kernel_that_stands_between():
    assert_rewrites(
        fuse_pointwise,
        before="""
        main(x: f32[n]) {
          %0 = pointwise[neg](x)
          %1 = cumulative[add](%0)
          %2 = pointwise[add](%0, %1)
          return %2
        }""",
        after="""
        main(x: f32[n]) {
          %0 = fused[pointwise, (x0: f32[n]) {
            %0 = pointwise[neg](x0)
            return %0
          }](x)
          %1 = cumulative[add](%0)
          %2 = fused[pointwise, (x0: f32[n], x1: f32[n]) {
            %0 = pointwise[add](x0, x1)
            return %0
          }](%0, %1)
          return %2
        }""",
    )


def test_softmax_and_its_neighbours_are_one_kernel():
    assert_rewrites(
        fuse_reduce,
        before="""
        main(x: f32[m, n], y: f32[m, n]) {
          %s = pointwise[add](x, y)
          %peak = reduce[max, [1]](%s)
          %peaks = broadcast[[m, n]](%peak)
          %d = pointwise[sub](%s, %peaks)
          %e = pointwise[exp](%d)
          %sum = reduce[add, [1]](%e)
          %sums = broadcast[[m, n]](%sum)
          %p = pointwise[div](%e, %sums)
          return %p, %s
        }""",
        after="""
        main(x: f32[m, n], y: f32[m, n]) {
          %0 = fused[reduce, (x0: f32[m, n], x1: f32[m, n]) {
            %0 = pointwise[add](x0, x1)
            %1 = reduce[max, [1]](%0)
            %2 = broadcast[[m, n]](%1)
            %3 = pointwise[sub](%0, %2)
            %4 = pointwise[exp](%3)
            %5 = reduce[add, [1]](%4)
            %6 = broadcast[[m, n]](%5)
            %7 = pointwise[div](%4, %6)
            return %7, %0
          }](x, y)
          %1 = result[1](%0)
          return %0, %1
        }""",
    )


def test_reductions_over_different_axes_stay_apart():
    assert_rewrites(
        fuse_reduce,
        before="""
        main(x: f32[n, n]) {
          %0 = reduce[add, [0]](x)
          %1 = broadcast[[n, n]](%0)
          %2 = pointwise[sub](x, %1)
          %3 = reduce[max, [1]](%2)
          return %3
        }""",
        after="""
        main(x: f32[n, n]) {
          %0 = fused[reduce, (x0: f32[n, n]) {
            %0 = reduce[add, [0]](x0)
            return %0
          }](x)
          %1 = broadcast[[n, n]](%0)
          %2 = fused[reduce, (x0: f32[n, n], x1: f32[n, n]{0, 1}) {
            %0 = pointwise[sub](x0, x1)
            %1 = reduce[max, [1]](%0)
            return %1
          }](x, %1)
          return %2
        }""",
    )


@pytest.mark.parametrize(("size", "kernels"), [("n", 2), ("8", 1)])
def test_a_norm_does_not_take_in_what_would_divide_by_a_symbol_at_each_element(size, kernels):
    program = parse(f"""
        main(gain: f32[4, {size}], x: f32[2, 2*{size}]) {{
          %0 = reduce[add, [1]](x)
          %1 = broadcast[[2, 2*{size}]](%0)
          %2 = pointwise[sub](x, %1)
          %3 = reshape[[2, 2, {size}]](%2)
          %4 = reshape[[2, 2, {size}]](gain)
          %5 = pointwise[mul](%3, %4)
          return %5
        }}""")
    result = applied([fuse_reduce, fuse_pointwise], program)
    assert sum(isinstance(ins.op, Fused) for ins in result.main) == kernels
    assert_same_meaning(program, result)
