// GEMM and convolution on the matrix cores of any family. Operands pass through registers into shared memory.
//
// P gives the types A and B; a block's TILE_M, TILE_N and depth in SLABS; its grid of WAVES_M by WAVES_N waves; its
// BUFFERS of shared memory; A_TRANSPOSED and B_TRANSPOSED, which say that an operand's hook gives vectors along M or N
// and not along K; the card's DIES; the sizes m(), n() and k(); load_a and load_b, with the lanes of a chunk or a piece
// of one; and the epilogue, with a run's. `Gemm` is MatrixGemm, or gemm_staged.hpp's heir to it.
#ifndef ANYSHAPE_GEMM_MATRIX
#define ANYSHAPE_GEMM_MATRIX

// Blocks are dealt to a card's dies in turn. This renumbers them, so that each die's have adjacent tiles.
template <int DIES>
DEVICE u32 tile_number() {
  const u32 block = block_x(), blocks = grid_x(), die = block % DIES;
  return die * (blocks / DIES) + minimum(die, blocks % DIES) + block / DIES;
}

// A chunk from a hook that may give only a piece of one.
template <class Load>
DEVICE auto chunk_of(int vector, Load load) {
  constexpr int WORDS = sizeof(load(0)) / 4, PIECES = 4 / WORDS;
  if constexpr (PIECES == 1) {
    return load(vector);
  } else {
    Chunk chunk;
  UNROLL for (int piece = 0; piece < PIECES; ++piece) {
      const auto words = bit_cast<Vec<u32, WORDS>>(load(afresh(PIECES * vector + piece)));
      LANES(WORDS) chunk[piece * WORDS + lane] = words[lane];
    }
    return chunk;
  }
}

// An instruction that takes only signed bytes is given each unsigned x as x' = x + z, where z is -128. With z = 0 for
// a signed operand, a b = a' b' - za b' - a' zb + za zb. The middle terms are products with a fragment full of z, of
// which one serves a wave's whole column or row of atoms. All of it wraps, so it is exact whenever the sum fits.
template <class A, class B, int DOWN, int ACROSS, bool NEEDED = Atom<A>::OFFSET || Atom<B>::OFFSET>
struct Offsets {
  template <class Left> DEVICE void add_rows(int, const Left&) {}
  template <class Right> DEVICE void add_columns(const Right&) {}
  template <class Run> DEVICE Run removed(const Run& run, int, int, int) const { return run; }
};

template <class A, class B, int DOWN, int ACROSS>
struct Offsets<A, B, DOWN, ACROSS, true> {
  typedef Atom<A, B> Core;
  typedef typename Core::Fragment Fragment;
  typename Core::Accumulators rows[DOWN] = {}, columns[ACROSS] = {};
  u32 both = 0;

  static DEVICE Fragment z() { return Fragment{} + 0x80808080u; }

  DEVICE void add_rows(int i, const Fragment& left) {
    if constexpr (Atom<B>::OFFSET) Core::multiply(rows[i], left, {z(), z()});
  }
  DEVICE void add_columns(const Fragment (&right)[ACROSS][Core::PARTS]) {
    if constexpr (Atom<A>::OFFSET)
      UNROLL for (int j = 0; j < ACROSS; ++j) Core::multiply(columns[j], z(), right[j]);
    if constexpr (Atom<A>::OFFSET && Atom<B>::OFFSET) both += 128 * 128 * Core::DEPTH / Core::STEPS;
  }
  DEVICE Vec<i32, Core::RUN> removed(Vec<i32, Core::RUN> run, int i, int j, int r) const {
    const auto row = Core::run(rows[i], r), column = Core::run(columns[j], r);
    LANES(Core::RUN) run[lane] = both + run[lane] - row[0] - column[lane];
    return run;
  }
};

template <class P>
struct MatrixGemm {
  typedef typename P::A A;
  typedef typename P::B B;
  typedef Atom<A, B> Core;
  typedef Vec<typename Core::Sum, Core::RUN> Run;
  typedef Tile<P::TILE_M, P::SLABS> TileA;
  typedef Tile<P::TILE_N, P::SLABS> TileB;
  static constexpr int THREADS = P::WAVES_M * P::WAVES_N * WAVE, DEPTH = P::SLABS * Core::DEPTH;
  static constexpr int DOWN = P::TILE_M / P::WAVES_M / 16, ACROSS = P::TILE_N / P::WAVES_N / Core::COLUMNS;  // atoms
  static constexpr int BAND = 1024 / P::TILE_M;  // rows of tiles, which go column by column and so share the L2 cache

  const P& p;
  const u32 wave = u32(thread_id()) / WAVE;
  const int row = wave / P::WAVES_N * DOWN * 16, column = wave % P::WAVES_N * ACROSS * Core::COLUMNS;
  int batch, m0, n0;
  typename Core::Accumulators acc[DOWN][ACROSS] = {};
  Offsets<A, B, DOWN, ACROSS> offsets;

  DEVICE MatrixGemm(const P& p) : p(p) {
    const u32 tiles_n = (p.n() + P::TILE_N - 1) / P::TILE_N, tiles_m = (p.m() + P::TILE_M - 1) / P::TILE_M;
    const u32 number = tile_number<P::DIES>(), own = number % (tiles_m * tiles_n);
    const u32 top = own / (BAND * tiles_n) * BAND, height = minimum<u32>(tiles_m - top, BAND), at = own - top * tiles_n;
    batch = number / (tiles_m * tiles_n), m0 = (top + at % height) * P::TILE_M, n0 = at / height * P::TILE_N;
  }

  DEVICE void multiply(TileA& a, TileB& b) {
    UNROLL for (int at = 0; at < P::SLABS * Core::STEPS; ++at) {
      const int slab = at / Core::STEPS, step = at % Core::STEPS;
      typename Core::Fragment right[ACROSS][Core::PARTS];
      UNROLL for (int j = 0; j < ACROSS * Core::PARTS; ++j)
        right[j / Core::PARTS][j % Core::PARTS] = Core::right(b.reader(column + 16 * j, slab), step);
      UNROLL for (int i = 0; i < DOWN; ++i) {
        const auto left = Core::left(a.reader(row + 16 * i, slab), step);
        UNROLL for (int j = 0; j < ACROSS; ++j) Core::multiply(acc[i][j], left, right[j]);
        offsets.add_rows(i, left);
      }
      offsets.add_columns(right);
      Core::end_step();
    }
  }

  DEVICE void main_loop(int first, int stop) {
    SHARED TileA a[P::BUFFERS];
    SHARED TileB b[P::BUFFERS];
    Carrier<A, P::TILE_M, P::SLABS, THREADS, P::A_TRANSPOSED> next_a;
    Carrier<B, P::TILE_N, P::SLABS, THREADS, P::B_TRANSPOSED, Core> next_b;
    const auto fetch = [&](int k0) {
      next_a.fetch(m0, k0, [&](int line, int vector) { return chunk_of(vector, [&](int piece) { return p.load_a(batch, line, piece); }); });
      next_b.fetch(n0, k0, [&](int line, int vector) { return chunk_of(vector, [&](int piece) { return p.load_b(batch, line, piece); }); });
    };
    fetch(first);
    ROLLED for (int k0 = first, side = 0; k0 < stop; k0 += DEPTH, side ^= P::BUFFERS - 1) {
      if constexpr (P::BUFFERS == 1) barrier();  // with two, a wave that runs ahead fills the other
      next_a.template put<Atom<A>>(a[side]);
      next_b.template put<Atom<B>>(b[side]);
      barrier();
      if (k0 + DEPTH < stop) fetch(k0 + DEPTH);
      multiply(a[side], b[side]);
    }
  }

  // visit(i, j, r) sees each run of this thread's accumulators.
  template <class Visit>
  static DEVICE void each_run(Visit visit) {
    UNROLL for (int i = 0; i < DOWN; ++i)
      UNROLL for (int j = 0; j < ACROSS; ++j)
        UNROLL for (int r = 0; r < Core::RUNS; ++r) visit(i, j, r);
  }

  DEVICE Run run(int i, int j, int r) const { return offsets.removed(Core::run(acc[i][j], r), i, j, r); }

  DEVICE void finish(int i, int j, int r, const Run& run) const {
    finish_now(p, batch, m0 + row + 16 * i + Core::row(r), u32(n0 + column) / Core::RUN + 4 * j + Core::chunk(r), run);
  }

  // A thread's place in the workspace for one run of one share of K.
  DEVICE Run& partial(int share, int i, int j, int r) const {
    const i64 run = ((i64(share) * grid_x() + block_x()) * DOWN * ACROSS + i * ACROSS + j) * Core::RUNS + r;
    return reinterpret_cast<Run*>(p.workspace)[run * THREADS + thread_id()];
  }
};

template <template <class> class Gemm, class P>
DEVICE void gemm_matrix(const P p) {
  Gemm<P> gemm(p);
  wait_for_inputs();
  gemm.main_loop(0, p.k());
  gemm.each_run([&](int i, int j, int r) INLINED { gemm.finish(i, j, r, gemm.run(i, j, r)); });
}

// Split K. In the first phase each block along y takes a share. The second adds them in order, so results repeat.
template <template <class> class Gemm, class P>
DEVICE void gemm_matrix(const P p, int phase, int shares) {
  typedef typename MatrixGemm<P>::Core Core;
  typedef typename MatrixGemm<P>::Run Run;
  Gemm<P> gemm(p);
  wait_for_inputs();
  if (phase == 0) {
    const i64 steps = (p.k() + gemm.DEPTH - 1) / gemm.DEPTH;
    const auto start = [&](int share) { return int(quotient(steps * share, shares)) * gemm.DEPTH; };
    gemm.main_loop(start(block_y()), start(block_y() + 1));
    gemm.each_run([&](int i, int j, int r) INLINED { gemm.partial(block_y(), i, j, r) = gemm.run(i, j, r); });
    return;
  }
  gemm.each_run([&](int i, int j, int r) INLINED {
    Run sum = {};
    for (int share = 0; share < shares; ++share) {
      const Run part = gemm.partial(share, i, j, r);
      LANES(Core::RUN) sum[lane] += part[lane];
    }
    gemm.finish(i, j, r, sum);
  });
}

#endif
