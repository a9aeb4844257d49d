// The best elements of a row, by one block: a radix selection, and then a count of the better ones for each.
//
// P gives what select.hpp needs; MOST, a bound on k(); and finish, with one lane.
#ifndef ANYSHAPE_TOP_K
#define ANYSHAPE_TOP_K

#include "kernels/scan/select.hpp"

template <class P>
DEVICE void top_k(const P p) {
  SHARED u64 best[P::MOST];
  wait_for_inputs();
  keep_best(best, p.k(),
            [&](auto visit) { each_batch(p, block_x(), 0, 1, [&](const auto& keys) { each_key(keys, visit); }); });
  barrier();
  for (int i = thread_id(); i < p.k(); i += 256) {
    int place = 0;
    for (int j = 0; j < p.k(); ++j) place += best[j] < best[i];
    finish_now(p, 0, block_x(), place, i64(u32(best[i])));
  }
}

#endif
