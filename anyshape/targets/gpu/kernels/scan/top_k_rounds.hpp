// The few best elements of short rows, as a router's experts. A team holds a row in its registers, and each round takes
// the best that is left.
//
// P gives what select.hpp needs; TEAM, the threads for a row; the size k(); and finish, with one lane.
#ifndef ANYSHAPE_TOP_K_ROUNDS
#define ANYSHAPE_TOP_K_ROUNDS

#include "kernels/scan/select.hpp"

template <class P>
DEVICE void top_k_rounds(const P p) {
  const int row = block_x() * (256 / P::TEAM) + thread_id() / P::TEAM, member = thread_id() % P::TEAM;
  wait_for_inputs();
  auto keys = load_keys<2>(p, row, member, P::TEAM);
  for (int place = 0; place < p.k(); ++place) {
    u64 best = NO_KEY;
    LANES(8) best = minimum(best, keys[lane]);
    best = team_reduce<Min, P::TEAM, 1, 256>(best);
    LANES(8) keys[lane] = u32(keys[lane]) == u32(best) ? NO_KEY : keys[lane];
    if (member == 0) finish_now(p, 0, row, place, i64(u32(best)));
  }
}

#endif
