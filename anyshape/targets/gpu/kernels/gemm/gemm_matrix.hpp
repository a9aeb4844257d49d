// GEMM and convolution on the matrix cores of any family, over double-buffered shared memory.
//
// P gives the type T; a block's TILE_M, TILE_N and depth in SLABS; its grid of WAVES_M by WAVES_N waves; A_TRANSPOSED
// and B_TRANSPOSED, which say that an operand's hook gives vectors along M or N and not along K; the sizes m(), n() and
// k(); and the hooks load_a, load_b and finish, with a chunk's count of lanes each.
#ifndef ANYSHAPE_GEMM_MATRIX
#define ANYSHAPE_GEMM_MATRIX

template <class P>
DEVICE void gemm_matrix(const P p) {
  typedef typename P::T T;
  typedef Atom<T> Core;
  constexpr int THREADS = P::WAVES_M * P::WAVES_N * WAVE, DEPTH = P::SLABS * Core::COLUMNS;
  constexpr int DOWN = P::TILE_M / P::WAVES_M / 16, ACROSS = P::TILE_N / P::WAVES_N / Core::COLUMNS;  // a wave's atoms
  SHARED Tile<P::TILE_M, P::SLABS> a[2];
  SHARED Tile<P::TILE_N, P::SLABS> b[2];

  const u32 tiles_n = (p.n() + P::TILE_N - 1) / P::TILE_N, tiles_m = (p.m() + P::TILE_M - 1) / P::TILE_M;
  const u32 block = block_x(), wave = u32(thread_id()) / WAVE;
  const int n0 = block % tiles_n * P::TILE_N, m0 = block / tiles_n % tiles_m * P::TILE_M;
  const int batch = block / tiles_n / tiles_m;
  const int row = wave / P::WAVES_N * DOWN * 16, column = wave % P::WAVES_N * ACROSS * Core::COLUMNS;
  Carrier<T, P::TILE_M, P::SLABS, THREADS, P::A_TRANSPOSED> next_a;
  Carrier<T, P::TILE_N, P::SLABS, THREADS, P::B_TRANSPOSED, Core> next_b;
  const auto load_a = [&](int line, int vector) { return p.load_a(batch, line, vector); };
  const auto load_b = [&](int line, int vector) { return p.load_b(batch, line, vector); };
  wait_for_inputs();

  typename Core::Accumulators acc[DOWN][ACROSS] = {};
  next_a.fetch(m0, 0, load_a);
  next_b.fetch(n0, 0, load_b);
  ROLLED for (int k0 = 0, side = 0; k0 < p.k(); k0 += DEPTH, side ^= 1) {
    next_a.template put<Core>(a[side]);
    next_b.template put<Core>(b[side]);
    barrier();  // one is enough: a wave that runs ahead fills the other side
    if (k0 + DEPTH < p.k()) {
      next_a.fetch(m0, k0 + DEPTH, load_a);
      next_b.fetch(n0, k0 + DEPTH, load_b);
    }
    UNROLL for (int at = 0; at < P::SLABS * Core::STEPS; ++at) {
      const int slab = at / Core::STEPS, step = at % Core::STEPS;
      typename Core::Fragment right[ACROSS][Core::PARTS];
      UNROLL for (int j = 0; j < ACROSS * Core::PARTS; ++j)
        right[j / Core::PARTS][j % Core::PARTS] = Core::right(b[side].reader(column + 16 * j, slab), step);
      UNROLL for (int i = 0; i < DOWN; ++i) {
        const auto left = Core::left(a[side].reader(row + 16 * i, slab), step);
        UNROLL for (int j = 0; j < ACROSS; ++j) Core::multiply(acc[i][j], left, right[j]);
      }
    }
  }
  UNROLL for (int i = 0; i < DOWN; ++i)
    UNROLL for (int j = 0; j < ACROSS; ++j)
      UNROLL for (int r = 0; r < Core::RUNS; ++r) {
        const int vector = u32(n0 + column) / Core::RUN + 4 * j + Core::chunk(r);
        finish_now(p, batch, m0 + row + 16 * i + Core::row(r), vector, Core::run(acc[i][j], r));
      }
}

#endif
