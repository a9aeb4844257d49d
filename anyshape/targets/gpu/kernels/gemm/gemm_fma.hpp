// GEMM without matrix cores, for any element type: a register-tiled product over double-buffered shared memory.
//
// P gives the types Sum, A and B; a block's tile, of TILE_M by TILE_N; A_TRANSPOSED and B_TRANSPOSED, which say
// that an operand's hook gives vectors along M or N and not along K; the sizes m(), n() and k(); and the hooks load_a,
// load_b and finish, with four lanes each.
#ifndef ANYSHAPE_GEMM_FMA
#define ANYSHAPE_GEMM_FMA

// One operand's share of a step: DEPTH values of K for each of the tile's rows, stored with K outermost.
template <class Sum, class T, int TILE, int DEPTH, bool TRANSPOSED>
struct FmaPanel {
  static constexpr int LOADS = (TILE * DEPTH / 4 + 255) / 256, WIDTH = (TRANSPOSED ? TILE : DEPTH) / 4;
  typedef Sum Shared[DEPTH][TILE + 4];
  Vec<T, 4> held[LOADS];

  template <class Load>
  DEVICE void fetch(int first_row, int first_k, Load load) {
    UNROLL for (int i = 0; i < LOADS; ++i) {
      const int at = thread_id() + 256 * i, line = at / WIDTH, vector = at % WIDTH;
      if (at < TILE * DEPTH / 4)
        held[i] = TRANSPOSED ? load(first_k + line, first_row / 4 + vector) : load(first_row + line, first_k / 4 + vector);
    }
  }

  DEVICE void put(Shared& panel) const {
    UNROLL for (int i = 0; i < LOADS; ++i) {
      const int at = thread_id() + 256 * i, line = at / WIDTH, along = at % WIDTH * 4;
      if (at < TILE * DEPTH / 4)
        LANES(4) (TRANSPOSED ? panel[line][along + lane] : panel[along + lane][line]) = summand<Sum>(held[i][lane]);
    }
  }
};

template <class P>
DEVICE void gemm_fma(const P p) {
  typedef typename P::Sum Sum;
  // Each of the 256 threads has one square of 4 by 4 accumulators, or SQUARES by SQUARES of them that lie 64 apart.
  constexpr int TILE_M = P::TILE_M, TILE_N = P::TILE_N, SQUARES = TILE_N > 64 ? TILE_N / 64 : 1;
  constexpr int ACROSS = TILE_N / SQUARES / 4, DEPTH = TILE_M == 64 ? 16 : 8;
  typedef FmaPanel<Sum, typename P::A, TILE_M, DEPTH, P::A_TRANSPOSED> PanelA;
  typedef FmaPanel<Sum, typename P::B, TILE_N, DEPTH, P::B_TRANSPOSED> PanelB;
  alignas(16) SHARED typename PanelA::Shared a[2];
  alignas(16) SHARED typename PanelB::Shared b[2];

  const int tiles_n = (p.n() + TILE_N - 1) / TILE_N, tiles_m = (p.m() + TILE_M - 1) / TILE_M;
  const int n0 = block_x() % tiles_n * TILE_N, m0 = block_x() / tiles_n % tiles_m * TILE_M;
  const int batch = block_x() / tiles_n / tiles_m, row = thread_id() / ACROSS * 4, column = thread_id() % ACROSS * 4;
  PanelA next_a;
  PanelB next_b;
  auto fetch = [&](int k) {
    next_a.fetch(m0, k, [&](int line, int vector) { return p.load_a(batch, line, vector); });
    next_b.fetch(n0, k, [&](int line, int vector) { return p.load_b(batch, line, vector); });
  };
  wait_for_inputs();

  Vec<Sum, 4> acc[4 * SQUARES][SQUARES] = {};
  fetch(0);
  for (int k0 = 0, side = 0; k0 < p.k(); k0 += DEPTH, side ^= 1) {
    next_a.put(a[side]);
    next_b.put(b[side]);
    barrier();
    if (k0 + DEPTH < p.k()) fetch(k0 + DEPTH);
    UNROLL_SPARINGLY for (int k = 0; k < DEPTH; ++k) {
      Vec<Sum, 4> left[SQUARES], right[SQUARES];
      UNROLL for (int s = 0; s < SQUARES; ++s) {
        left[s] = load<4>(&a[side][k][64 * s + row]);
        right[s] = load<4>(&b[side][k][64 * s + column]);
      }
      UNROLL for (int i = 0; i < 4 * SQUARES; ++i)
        UNROLL for (int s = 0; s < SQUARES; ++s) LANES(4) acc[i][s][lane] += left[i / 4][i % 4] * right[s][lane];
    }
  }
  UNROLL for (int i = 0; i < 4 * SQUARES; ++i)
    UNROLL for (int s = 0; s < SQUARES; ++s)
      finish_now(p, batch, m0 + i / 4 * 64 + row + i % 4, (n0 + 64 * s + column) / 4, acc[i][s]);
}

#endif
