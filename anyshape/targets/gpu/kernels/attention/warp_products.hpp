// The two products of attention_mma.hpp, made by each warp with mma.sync.
#ifndef ANYSHAPE_ATTENTION_WARP
#define ANYSHAPE_ATTENTION_WARP

#include "nvidia/ampere.hpp"

template <class P>
struct WarpProducts {
  typedef typename P::T T;
  static constexpr bool TOGETHER = false;  // so a warp with nothing to do may skip a tile
  static constexpr int DS = (P::D + 15) / 16, ES = (P::E + 15) / 16, NS = P::KEYS / 8;
  static constexpr bool HOLDS_Q = 4 * DS + 8 * ES <= 144;  // in registers, if the accumulators leave room

  // Either layout spreads eight rows over all banks. But cp.async is slow to fill rows that padding has put out of
  // line.
  template <int WIDTH> static constexpr int PITCH = WIDTH % 32 ? WIDTH + 8 : WIDTH;

  template <int ROWS, int WIDTH>
  static DEVICE int place(u32 row, u32 column) {
    return row * PITCH<WIDTH> + (column ^ 8 * (WIDTH % 64 == 0 ? row % 8 : WIDTH % 32 == 0 ? row / 2 % 4 : 0));
  }
  static DEVICE void publish() {}

  const u32 lane = u32(thread_id()) % 32;
  const T* const own_queries;
  Vec<u32, 4> q[P::SLABS][DS];

  DEVICE Vec<u32, 4> read_q(int s, int d) const {
    return ldmatrix<false>(own_queries + 16 * s * PITCH<16 * DS> +
                           place<0, 16 * DS>(lane % 16, 16 * d + lane / 16 * 8));
  }

  DEVICE WarpProducts(const T* queries, int row0) : own_queries(queries + row0 * PITCH<16 * DS>) {
    if constexpr (HOLDS_Q) UNROLL for (int s = 0; s < P::SLABS; ++s)
        UNROLL for (int d = 0; d < DS; ++d) q[s][d] = read_q(s, d);
  }

  DEVICE void score(float (&scores)[P::SLABS][NS][4], const T* keys) const {
    UNROLL for (int d = 0; d < DS; ++d) {
      Vec<u32, 4> a[P::SLABS];
      UNROLL for (int s = 0; s < P::SLABS; ++s) a[s] = HOLDS_Q ? q[s][d] : read_q(s, d);
      UNROLL for (int j = 0; j < NS; j += 2) {
        const auto b = ldmatrix<false>(keys + 8 * j * PITCH<16 * DS> + place<0, 16 * DS>(lane / 16 * 8 + lane % 8, 16 * d + lane / 8 % 2 * 8));
        UNROLL for (int s = 0; s < P::SLABS; ++s) {
          if (d == 0) UNROLL for (int i = 0; i < 4; ++i) scores[s][j][i] = scores[s][j + 1][i] = 0;
          mma(T(), scores[s][j], a[s], b[0], b[1]);
          mma(T(), scores[s][j + 1], a[s], b[2], b[3]);
        }
      }
    }
  }

  DEVICE void weigh(float (&acc)[P::SLABS][2 * ES][4], const Vec<u32, 4> (&weights)[P::SLABS][NS / 2], const T* values) const {
    UNROLL for (int j = 0; j < NS / 2; ++j)
      UNROLL for (int e = 0; e < ES; ++e) {
        const auto b = ldmatrix<true>(values + 16 * j * PITCH<16 * ES> + place<0, 16 * ES>(lane % 16, 16 * e + lane / 16 * 8));
        UNROLL for (int s = 0; s < P::SLABS; ++s) {
          mma(T(), acc[s][2 * e], weights[s][j], b[0], b[1]);
          mma(T(), acc[s][2 * e + 1], weights[s][j], b[2], b[3]);
        }
      }
  }
};

#endif
