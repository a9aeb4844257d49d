from passes.rewriting import assert_rewrites

from anyshape.passes.lower_contiguous import lower_contiguous
from anyshape.passes.plan_memory import plan_memory


def test_a_slot_is_used_again_after_its_last_reader():
    assert_rewrites(
        [lower_contiguous, plan_memory],
        before="""
        main(x: f32[n]) {
          %0 = cumulative[add](x)
          %1 = cumulative[max](%0)
          %2 = cumulative[min](%1)
          %3 = cumulative[add](%2)
          return %3
        }""",
        after="""
        main(x: f32[n]) {
          %0 = fused[cumulative, (x0: f32[n]) {
            %0 = cumulative[add](x0)
            return %0
          }, slots=[0]](x)
          %1 = fused[cumulative, (x0: f32[n]) {
            %0 = cumulative[max](x0)
            return %0
          }, slots=[1]](%0)
          %2 = fused[cumulative, (x0: f32[n]) {
            %0 = cumulative[min](x0)
            return %0
          }, slots=[0]](%1)
          %3 = fused[cumulative, (x0: f32[n]) {
            %0 = cumulative[add](x0)
            return %0
          }, slots=[none]](%2)
          return %3
        }""",
    )


def test_a_view_keeps_its_buffer_alive():
    assert_rewrites(
        [lower_contiguous, plan_memory],
        before="""
        main(x: f32[n]) {
          %0 = cumulative[add](x)
          %1 = slice[[n - 1], [-1], [n]](%0)
          %2 = cumulative[max](%0)
          %3 = cumulative[min](%2)
          %4 = pointwise[add](%1, %3)
          return %4
        }""",
        after="""
        main(x: f32[n]) {
          %0 = fused[cumulative, (x0: f32[n]) {
            %0 = cumulative[add](x0)
            return %0
          }, slots=[0]](x)
          %1 = fused[cumulative, (x0: f32[n]) {
            %0 = cumulative[max](x0)
            return %0
          }, slots=[1]](%0)
          %2 = fused[cumulative, (x0: f32[n]) {
            %0 = cumulative[min](x0)
            return %0
          }, slots=[2]](%1)
          %3 = slice[[n - 1], [-1], [n]](%0)
          %4 = fused[pointwise, (x0: f32[n]{-1; n - 1}, x1: f32[n]) {
            %0 = pointwise[add](x0, x1)
            return %0
          }, slots=[none]](%3, %2)
          return %4
        }""",
    )


def test_a_read_back_starts_new_slots():
    assert_rewrites(
        [lower_contiguous, plan_memory],
        before="""
        main(x: i64[1]) {
          %0 = pointwise[abs](x)
          %1 = bind[[count]](%0)
          %2 = iota[count]()
          %3 = cumulative[add](%2)
          return %3
        }""",
        after="""
        main(x: i64[1]) {
          %0 = fused[pointwise, (x0: i64[1]) {
            %0 = pointwise[abs](x0)
            return %0
          }, slots=[0]](x)
          %1 = bind[[count]](%0)
          %2 = fused[cumulative, () {
            %0 = iota[count]()
            %1 = cumulative[add](%0)
            return %1
          }, slots=[1]]()
          return %2
        }""",
    )
