// GEMM and convolution with few output columns, on mma.sync. A wider tile would mostly multiply padding.
//
// All the weights stay in shared memory, and A goes straight to registers: the first-level cache holds what adjacent
// windows share, since a block takes a run of adjacent rows. A warp takes 32 rows at a time. Any order of K will do if
// both operands agree on it, so a thread's fragments are simply eight adjacent elements. The columns are ordered so
// that its accumulators are adjacent too.
//
// P gives the type T; THREADS; FRAGMENTS, of eight columns; CHUNKS, of 32 along K; the size m(); load_b, with eight
// lanes; locate, which gives a row's coordinates, and load_a, which takes them; and finish, with 2 FRAGMENTS lanes.
#ifndef ANYSHAPE_GEMM_NARROW
#define ANYSHAPE_GEMM_NARROW

#include "nvidia/ampere.hpp"

template <class P>
DEVICE void gemm_narrow(const P p) {
  typedef typename P::T T;
  typedef Vec<u32, 4> Eight;
  constexpr int F = P::FRAGMENTS, WARPS = P::THREADS / 32;
  Eight* const weights = reinterpret_cast<Eight*>(dynamic_shared());
  const int batch = block_y(), warp = warp_id(), place = u32(thread_id()) % 32, line = place / 4, part = place % 4;
  _Pragma("unroll 4") for (int at = warp; at < P::CHUNKS * F; at += WARPS) {
    const int column = line / 2 * 2 * F + at % F * 2 + line % 2;
    weights[32 * at + place] = bit_cast<Eight>(p.load_b(batch, column, at / F * 4 + part));
  }
  const int tiles = (p.m() + 31) / 32, run = (tiles + grid_x() - 1) / grid_x();
  const int first = block_x() * run, stop = minimum(tiles, first + run);
  barrier();
  wait_for_inputs();

  for (int tile = first + warp; tile < stop; tile += WARPS) {
    Vec<int, 4> rows[4];
  UNROLL for (int i = 0; i < 4; ++i) rows[i] = p.locate(minimum(32 * tile + 8 * i + line, p.m() - 1));
    float acc[2][F][4] = {};
    _Pragma("unroll 3") for (int chunk = 0; chunk < P::CHUNKS; ++chunk) {
      Eight a[4];
      UNROLL for (int i = 0; i < 4; ++i)
        a[i] = bit_cast<Eight>(p.load_a(batch, rows[i][0], rows[i][1], rows[i][2], rows[i][3], 4 * chunk + part));
      UNROLL for (int f = 0; f < F; ++f) {
        const Eight b = weights[32 * (chunk * F + f) + place];
        UNROLL for (int i = 0; i < 4; i += 2)
          UNROLL for (int k = 0; k < 4; k += 2)
            mma(T(), acc[i / 2][f], {a[i][k], a[i + 1][k], a[i][k + 1], a[i + 1][k + 1]}, b[k], b[k + 1]);
      }
    }
    UNROLL for (int i = 0; i < 4; ++i) {
      Vec<float, 2 * F> own;
      LANES(2 * F) own[lane] = acc[i / 2][lane / 2][i % 2 * 2 + lane % 2];
      finish_now(p, batch, 32 * tile + 8 * i + line, part, own);
    }
  }
}

#endif
