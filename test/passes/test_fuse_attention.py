from passes.rewriting import assert_keeps, assert_rewrites

from anyshape.passes.fuse_attention import fuse_attention


def test_the_scale_and_the_mask_become_the_score_function():
    assert_rewrites(
        fuse_attention,
        before="""
        main(q: f32[m, 8], k: f32[8, n], v: f32[n, 8], bias: f32[m, n]) {
          %c = constant[0.5](): f32[1, 1]
          %cs = broadcast[[m, 8]](%c)
          %q = pointwise[mul](q, %cs)
          %raw = dot(%q, k)
          %s = pointwise[add](%raw, bias)
          %peak = reduce[max, [1]](%s)
          %peaks = broadcast[[m, n]](%peak)
          %d = pointwise[sub](%s, %peaks)
          %e = pointwise[exp](%d)
          %sum = reduce[add, [1]](%e)
          %sums = broadcast[[m, n]](%sum)
          %p = pointwise[div](%e, %sums)
          %y = dot(%p, v)
          return %y
        }""",
        after="""
        main(q: f32[m, 8], k: f32[8, n], v: f32[n, 8], bias: f32[m, n]) {
          %0 = transpose[[1, 0]](k)
          %1 = attention[(score: f32[], extra0: f32[]) {
            %0 = constant[0.5](): f32[]
            %1 = pointwise[mul](score, %0)
            %2 = pointwise[add](%1, extra0)
            return %2
          }](q, %0, v, bias)
          return %1
        }""",
    )


def test_replacing_nans_is_kept():
    assert_rewrites(
        fuse_attention,
        before="""
        main(q: f32[m, 8], k: f32[8, n], v: f32[n, 8]) {
          %s = dot(q, k)
          %peak = reduce[max, [1]](%s)
          %peaks = broadcast[[m, n]](%peak)
          %d = pointwise[sub](%s, %peaks)
          %e = pointwise[exp](%d)
          %sum = reduce[add, [1]](%e)
          %sums = broadcast[[m, n]](%sum)
          %p = pointwise[div](%e, %sums)
          %z = constant[0](): f32[1, 1]
          %zs = broadcast[[m, n]](%z)
          %bad = pointwise[isnan](%p)
          %safe = pointwise[where](%bad, %zs, %p)
          %y = dot(%safe, v)
          return %y
        }""",
        after="""
        main(q: f32[m, 8], k: f32[8, n], v: f32[n, 8]) {
          %0 = transpose[[1, 0]](k)
          %1 = attention[(score: f32[]) {
            return score
          }, zero_nan_rows=true](q, %0, v)
          return %1
        }""",
    )


def test_weights_that_are_wanted_elsewhere_stay():
    assert_keeps(
        fuse_attention,
        """
        main(q: f32[m, 8], k: f32[8, n], v: f32[n, 8]) {
          %s = dot(q, k)
          %peak = reduce[max, [1]](%s)
          %peaks = broadcast[[m, n]](%peak)
          %d = pointwise[sub](%s, %peaks)
          %e = pointwise[exp](%d)
          %sum = reduce[add, [1]](%e)
          %sums = broadcast[[m, n]](%sum)
          %p = pointwise[div](%e, %sums)
          %y = dot(%p, v)
          return %y, %p
        }""",
    )
