// The best elements of a row, by a block of 256 threads.
//
// An element's rank and its position make a 64-bit key, so no two are equal and the least is the best. Counting the
// keys by one byte after another narrows down the last one that is wanted. Those up to it are then sorted.
// P gives MOST, a bound on k(); LARGEST; the size n(); load_x, with four lanes of a 32-bit type; and finish, with one.
#ifndef ANYSHAPE_TOP_K
#define ANYSHAPE_TOP_K

#include "kernels/scan/ranks.hpp"
#include "kernels/scan/scan.hpp"

template <class P, class Visit>
DEVICE void each_key(const P& p, Visit visit) {
  constexpr int DEPTH = 128 / WAVE;  // loads that are under way together; a wide wave's masks take more registers
  for (int first = thread_id(); first < (p.n() + 3) / 4; first += 256 * DEPTH) {
    decltype(p.load_x(0, 0, 0)) x[DEPTH];
  UNROLL for (int i = 0; i < DEPTH; ++i) x[i] = p.load_x(0, block_x(), first + 256 * i);
    UNROLL for (int i = 0; i < DEPTH; ++i)
      LANES(4) {
        const u32 rank = ascending(x[i][lane]), at = 4 * (first + 256 * i) + lane;
        if (at < u32(p.n())) visit(u64(P::LARGEST ? ~rank : rank) << 32 | at);
      }
  }
}

template <class P>
DEVICE void top_k(const P p) {
  SHARED u64 best[P::MOST];
  SHARED int counts[256], found[3], taken;
  u64 prefix = 0;  // the bits above `shift` of the last key that is wanted
  int shift = 64, wanted = p.k();
  if (thread_id() == 0) taken = 0;
  wait_for_inputs();
  for (bool settled = false; !settled;) {
    shift -= 8;
    counts[thread_id()] = 0;
    barrier();
    each_key(p, [&](u64 key) {
      if (key >> shift >> 8 == prefix) atomic_add(&counts[key >> shift & 255], 1);
    });
    barrier();
    int total = counts[thread_id()];
    const int own = total, before = scan_block<Add>(total, 0);
    if (before < wanted && wanted <= before + own) found[0] = thread_id(), found[1] = before, found[2] = own;
    barrier();
    prefix = prefix << 8 | found[0];
    wanted -= found[1];
    settled = wanted == found[2];
  }
  each_key(p, [&](u64 key) {
    if (key >> shift <= prefix) best[atomic_add(&taken, 1)] = key;
  });
  barrier();
  for (int i = thread_id(); i < p.k(); i += 256) {
    int place = 0;
    for (int j = 0; j < p.k(); ++j) place += best[j] < best[i];
    finish_now(p, 0, block_x(), place, i64(u32(best[i])));
  }
}

#endif
