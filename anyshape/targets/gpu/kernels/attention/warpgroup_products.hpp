// The two products of attention_mma.hpp, made by each warpgroup with Hopper's wgmma. Its registers lie as mma.sync's
// do.
//
// P gives the instructions multiply_keys and multiply_values, and has one slab and one warp along N.
//
// Q stays in shared memory. Were it in registers, NVRTC 13.0 would give those same registers to the weights, as it
// takes a wgmma's register operand to be dead even when the next iteration of a loop reads it.
#ifndef ANYSHAPE_ATTENTION_GROUP
#define ANYSHAPE_ATTENTION_GROUP

#include "nvidia/hopper.hpp"
#include "nvidia/swizzle.hpp"

template <class P>
struct GroupProducts {
  typedef typename P::T T;
  static constexpr bool TOGETHER = true;
  static constexpr int DS = (P::D + 15) / 16, ES = (P::E + 15) / 16, NS = P::KEYS / 8, QUERIES = 16 * P::WARPS_M;
  template <int WIDTH> static constexpr int PITCH = WIDTH;
  template <int WIDTH> static constexpr int PANEL = WIDTH % 64 == 0 ? 64 : WIDTH % 32 == 0 ? 32 : 16;  // its columns

  template <int ROWS, int WIDTH>
  static DEVICE int place(int row, int column) {
    constexpr int W = PANEL<WIDTH>;
    return column / W * ROWS * W + Swizzle<2 * W>::place(2 * (row * W + column % W)) / 2;
  }
  static DEVICE void publish() { fence_async_proxy(); }

  const u64 q;

  DEVICE GroupProducts(const T* queries, int row0)
      : q(Swizzle<2 * PANEL<16 * DS>>::descriptor(shared_offset(queries + row0 / 64 * 64 * PANEL<16 * DS>))) {}

  template <int N>
  static DEVICE void finish(float (&acc)[N][4]) {
    wgmma_commit();
    wgmma_wait<0>();
    pin(acc);
  }

  DEVICE void score(float (&scores)[1][NS][4], const T* keys) const {
    const u64 k = Swizzle<2 * PANEL<16 * DS>>::descriptor(shared_offset(keys));
    wgmma_fence();
    UNROLL for (int d = 0; d < DS; ++d)
      P::multiply_keys(scores[0], q + place<QUERIES, 16 * DS>(0, 16 * d) / 8, k + place<P::KEYS, 16 * DS>(0, 16 * d) / 8, d);
    finish(scores[0]);
  }

  DEVICE void weigh(float (&acc)[1][2 * ES][4], Vec<u32, 4> (&weights)[1][NS / 2], const T* values) const {
    constexpr int W = PANEL<16 * ES>;
    const u64 v = Swizzle<2 * W>::descriptor(shared_offset(values), 2 * P::KEYS * W);
    pin(acc);
    pin(weights);
    wgmma_fence();
    UNROLL for (int j = 0; j < NS / 2; ++j) P::multiply_values(acc[0], weights[0][j], v + 2 * j * W, true);
    finish(acc[0]);
  }
};

#endif
