// What the kernels share that select a row's best elements without sorting it. Blocks have 256 threads.
//
// An element's rank and its position make a 64-bit key, so no two are equal and the least is the best.
// P gives LARGEST, the size n(), and load_x, with four lanes of a 32-bit type.
#ifndef ANYSHAPE_SELECT
#define ANYSHAPE_SELECT

#include "kernels/scan/ranks.hpp"
#include "kernels/scan/scan.hpp"

constexpr u64 NO_KEY = ~0ull;  // above every element's

// Some of a row's keys, whose loads are under way together: DEPTH vectors from `first` on, `stride` apart.
template <int DEPTH, class P>
DEVICE Vec<u64, 4 * DEPTH> load_keys(const P& p, int row, int first, int stride) {
  decltype(p.load_x(0, 0, 0)) x[DEPTH];
  Vec<u64, 4 * DEPTH> keys;
  UNROLL for (int i = 0; i < DEPTH; ++i) x[i] = p.load_x(0, row, first + stride * i);
  UNROLL for (int i = 0; i < DEPTH; ++i)
    LANES(4) {
      const u32 rank = ascending(x[i][lane]), at = 4 * (first + stride * i) + lane;
      keys[4 * i + lane] = at < u32(p.n()) ? u64(P::LARGEST ? ~rank : rank) << 32 | at : NO_KEY;
    }
  return keys;
}

// Visit a row's keys, a few of each thread's at a time, or one in every `chunks` tiles of 1024. Some may be NO_KEY.
template <class P, class Visit>
DEVICE void each_batch(const P& p, int row, int chunk, int chunks, Visit visit) {
  constexpr int DEPTH = 128 / WAVE;  // a wide wave's masks take more registers
  for (int tile = chunk; tile < (p.n() + 1023) / 1024; tile += chunks * DEPTH)
    visit(load_keys<DEPTH>(p, row, 256 * tile + thread_id(), 256 * chunks));
}

template <int N, class Visit>
DEVICE void each_key(const Vec<u64, N>& keys, Visit visit) {
  LANES(N)
    if (keys[lane] != NO_KEY) visit(keys[lane]);
}

// A bound that just `wanted` of the keys do not exceed, found by counting them by one byte after another.
// `sweep(visit)` has the block visit them all.
template <class Sweep>
DEVICE u64 radix_select(int wanted, Sweep sweep) {
  SHARED int counts[256], found[3];
  u64 prefix = 0;  // the bits above `shift` of the last key that is wanted
  for (int shift = 56;; shift -= 8) {
    counts[thread_id()] = 0;
    barrier();
    sweep([&](u64 key) {
      if (key >> shift >> 8 == prefix) atomic_add(&counts[key >> shift & 255], 1);
    });
    barrier();
    int total = counts[thread_id()];
    const int own = total, before = scan_block<Add>(total, 0);
    if (before < wanted && wanted <= before + own) found[0] = thread_id(), found[1] = before, found[2] = own;
    barrier();
    prefix = prefix << 8 | found[0];
    wanted -= found[1];
    if (wanted == found[2] || !shift) return (prefix << shift) + ((1ull << shift) - 1);
  }
}

// Put the least `wanted` keys in `best`, in any order.
template <class Sweep>
DEVICE void keep_best(u64* best, int wanted, Sweep sweep) {
  SHARED int taken;
  if (thread_id() == 0) taken = 0;
  const u64 bound = radix_select(wanted, sweep);
  sweep([&](u64 key) {
    if (key <= bound) best[atomic_add(&taken, 1)] = key;
  });
}

#endif
