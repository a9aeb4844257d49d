// A tile of a stored bias or mask in shared memory. Loaded straight into fragments, each of its sectors would be
// fetched from the L2 cache several times over.
//
// Its rows may start anywhere, so they are copied in whole 16 bytes, and lie as far out of line as they do in memory.
// P gives the type Bias, the buffer bias(), and bias_start(batch, row), where a row starts in it.
#ifndef ANYSHAPE_BIAS_TILE
#define ANYSHAPE_BIAS_TILE

#include "nvidia/ampere.hpp"

template <class P, int QUERIES, int KEYS>
struct BiasTile {
  typedef typename P::Bias Bias;
  static constexpr int RUN = 16 / sizeof(Bias), ACROSS = KEYS / RUN + 1;

  Bias rows[QUERIES][ACROSS * RUN];

  // Of a sweep that starts at key `first`, the tile that is `swept` keys further on. `keys` counts those that are left.
  // Spare threads repeat the last copy.
  template <int THREADS>
  DEVICE void copy(const P& p, int batch, int m0, int first, int swept, int keys) {
    UNROLL for (int i = 0; i < QUERIES * ACROSS; i += THREADS) {
      const u32 at = minimum(i + thread_id(), QUERIES * ACROSS - 1);
      const i64 start = p.bias_start(batch, minimum<int>(m0 + at / ACROSS, p.m() - 1)) + first;
      const int key = at % ACROSS * RUN - u32(start) % RUN, count = minimum(maximum(minimum(keys, KEYS) - key, 0), RUN);
      cp_async_bytes(&rows[0][0] + at * RUN, p.bias() + (start + key) + swept, count * sizeof(Bias));
    }
  }

  // Where a row's first key has landed.
  DEVICE const Bias* row(const P& p, int batch, int m0, int first, int at) const {
    return rows[at] + (u32(p.bias_start(batch, minimum(m0 + at, p.m() - 1))) + first) % RUN;
  }
};

#endif
