// GEMM for some rows and integer weights of 4 or 8 bits, on mma.sync. The weights stream through once.
//
// They are the instruction's first operand, whose 16 lines are then columns of the result, so that no line is padding.
// Any order of K will do if both operands agree on it, so ldmatrix deals out codes as they lie: a word of each chunk of
// 16 bytes to each of four threads. A block holds all its scales and zero points throughout. Producer warps copy codes
// and A into a ring of stages, since cp.async stalls its warp while memory is busy. Each consumer warp takes all the
// block's columns, and four chunks of each in a stage.
//
// P gives the type A; BITS, SIGNED, B_IS_WEIGHT and the type of a Cell; a block's ROWS, TILES of 16 columns, CONSUMERS
// and PRODUCERS; the STEPS along K; the STAGES, of which the EARLY ones get their codes before the wait for the kernel
// before; copy_a and copy_cells; load_scales and load_zeros, with eight lanes, of which each is for a SPAN of K;
// look_ahead; and the epilogue, with four lanes.
#ifndef ANYSHAPE_GEMM_COMPRESSED
#define ANYSHAPE_GEMM_COMPRESSED

#include "nvidia/copies.hpp"
#include "nvidia/pair_decoder.hpp"

// visit(line, down, vector) sees one thread's share of LINES by WIDTH vectors. `down` is a constant, to add to `line`.
template <int LINES, int WIDTH, int THREADS, class Visit>
DEVICE void each_vector(u32 thread, Visit visit) {
  constexpr int ABREAST = WIDTH < THREADS ? WIDTH : THREADS, AT_ONCE = THREADS / ABREAST;
  const int line = thread / ABREAST, vector = thread % ABREAST;
  if (THREADS % ABREAST && line == AT_ONCE) return;
  UNROLL for (int down = 0; down < LINES; down += AT_ONCE)
    UNROLL for (int across = 0; across < WIDTH; across += ABREAST) {
      const bool has_line = down + AT_ONCE <= LINES || down + line < LINES;
      if (has_line && (across + ABREAST <= WIDTH || across + vector < WIDTH)) visit(line, down, across + vector);
    }
}

template <class P>
struct CompressedGemm {
  typedef typename P::A T;
  typedef PairDecoder<T, P::BITS, P::SIGNED> Decoder;
  static constexpr int CONSUMING = 32 * P::CONSUMERS, PRODUCING = 32 * P::PRODUCERS;  // threads
  static constexpr int COLUMNS = 16 * P::TILES, FRAGMENTS = (P::ROWS + 7) / 8;        // a fragment has eight rows
  static constexpr int CODES = 32 / P::BITS;                                          // in a word
  static constexpr int CHUNKS = 4 * P::CONSUMERS, DEPTH = 4 * CODES * CHUNKS;         // of a stage, along K
  static constexpr int SPANS = 16 * CODES / P::SPAN;                                  // in a warp's four chunks
  static constexpr int EIGHTS = (P::STEPS * P::CONSUMERS * SPANS + 7) / 8;            // of spans, along all of K
  static constexpr int VECTORS = COLUMNS / 4, ROUNDS = (P::ROWS * VECTORS + CONSUMING - 1) / CONSUMING;  // of results
  static_assert(CHUNKS % 8 == 0, "a column's chunks span all the banks");

  // Padded lines, and a swizzle of the cells, spread each access over the banks.
  static constexpr int ROW = DEPTH + 4 * CODES, TABLE = 8 * (EIGHTS | 1);
  struct Stage {
    Vec<u32, 4> cells[COLUMNS][CHUNKS];
    T rows[P::ROWS][ROW];
  };
  struct Memory {
    Stage stages[P::STAGES];
    T scales[COLUMNS][TABLE];
    u8 zeros[COLUMNS][TABLE];
  };
  typedef Vec<float, 4> Partials[P::CONSUMERS][P::ROWS][VECTORS + 1];  // they take its place in the end

  const P& p;
  Memory& shared = *reinterpret_cast<Memory*>(dynamic_shared());
  const u32 groups = (p.result_vectors() + VECTORS - 1) / VECTORS, passes = (p.result_rows() + P::ROWS - 1) / P::ROWS;
  const int batch = block_x() / passes / groups, n0 = block_x() / passes % groups * COLUMNS;
  const int m0 = block_x() % passes * P::ROWS;
  const bool consumes = warp_id() < P::CONSUMERS;
  const u32 thread = thread_id(), producer = (thread - CONSUMING) % PRODUCING;
  const u32 warp = thread / 32 % P::CONSUMERS, line = thread % 32 / 4, part = thread % 4;
  float acc[P::TILES][FRAGMENTS][4] = {};
  typename P::PerColumn per_column = {};
  typename P::PerElement per_element[ROUNDS] = {};

  DEVICE void copy_cells(Stage& stage, int step) const {
    each_vector<COLUMNS, CHUNKS, PRODUCING>(producer, [&](int n, int down, int chunk) {
      Vec<u32, 4>* const to = &stage.cells[n][chunk ^ (n + down % 8) % 8] + down * CHUNKS;
      p.copy_cells(0, n0 + n, down, step * CHUNKS + chunk, reinterpret_cast<typename P::Cell*>(to));
    });
  }

  DEVICE void copy_rows(Stage& stage, int step) const {
    each_vector<P::ROWS, DEPTH / 8, PRODUCING>(producer, [&](int row, int down, int vector) {
      p.copy_a(batch, m0 + row, down, step * (DEPTH / 8) + vector, &stage.rows[row][8 * vector] + down * ROW);
    });
  }

  DEVICE void load_tables() const {
    each_vector<COLUMNS, EIGHTS, CONSUMING>(thread, [&](int n, int down, int vector) {
      const auto scales = p.load_scales(0, n0 + n + down, vector);
      auto zeros = bit_cast<Vec<u8, 8>>(p.load_zeros(0, n0 + n + down, vector));
      if constexpr (P::SIGNED) LANES(8) zeros[lane] += Decoder::MIDDLE;
      store(&shared.scales[n + down][8 * vector], scales), store(&shared.zeros[n + down][8 * vector], zeros);
    });
  }

  // For each of the four chunks that this warp takes of column `line + down`.
  DEVICE Vec<Decoder, 4> decoders(int down, int step) const {
    constexpr int SIZE = SPANS < 4 ? 4 : SPANS;
    const u32 first = (step * P::CONSUMERS + warp) * SPANS;
    const auto own_scales = load<SPANS>(shared.scales[line] + first + down * TABLE);
    const auto own_zeros = load<SPANS>(shared.zeros[line] + first + down * TABLE);
    Vec<u32, SIZE / 2> s = {};
    Vec<u32, SIZE / 4> z = {};
    COPY_BYTES(&s, &own_scales, sizeof own_scales), COPY_BYTES(&z, &own_zeros, sizeof own_zeros);
    Vec<u32, 2> scales = {s[0], s[1]};
    u32 zeros = z[0];
    if constexpr (SPANS == 8) {  // a chunk has two spans, and each thread's word lies in one of them
      LANES(2) scales[lane] = permute_bytes(s[2 * lane], s[2 * lane + 1], part < 2 ? 0x5410 : 0x7632);
      zeros = permute_bytes(z[0], z[1], part < 2 ? 0x6420 : 0x7531);
    }
    Vec<Decoder, 4> all;
    LANES(4) all[lane] = Decoder::of(scales, zeros, lane * minimum(SPANS, 4) / 4);
    return all;
  }

  DEVICE void multiply(const Stage& stage, int step) {
    const Vec<u32, 4>* const cells = &stage.cells[thread % 8][(4 * warp + thread % 32 / 8) ^ thread % 8];
    const T* const rows = stage.rows[line % P::ROWS] + (16 * warp + part) * CODES;
    Vec<u32, 4> words[P::TILES][2];
    Vec<Decoder, 4> decode[P::TILES][2];
    UNROLL for (int i = 0; i < 2 * P::TILES; ++i)
      words[i / 2][i % 2] = ldmatrix<false>(cells + 8 * i * CHUNKS), decode[i / 2][i % 2] = decoders(8 * i, step);
    UNROLL for (int c = 0; c < 4; ++c) {
      Vec<u32, CODES / 2> x[FRAGMENTS];
      UNROLL for (int f = 0; f < FRAGMENTS; ++f)
        x[f] = Decoder::paired(bit_cast<Vec<u32, CODES / 2>>(load<CODES>(rows + 8 * f * ROW + 4 * c * CODES)));
      UNROLL for (int k = 0; k < CODES / 2; k += 2)
        UNROLL for (int t = 0; t < P::TILES; ++t) {
          Vec<u32, 4> weights;
          LANES(4) weights[lane] = decode[t][lane % 2][c](words[t][lane % 2][c], k + lane / 2);
          UNROLL for (int f = 0; f < FRAGMENTS; ++f) mma(T(), acc[t][f], weights, x[f][k], x[f][k + 1]);
        }
    }
  }

  // visit(round, row, vector) sees the results that this thread finishes.
  template <class Visit>
  DEVICE void each_result(Visit visit) const {
    UNROLL for (int round = 0; round < ROUNDS; ++round) {
      const int row = (round * CONSUMING + thread) / VECTORS, vector = thread % VECTORS;
      const bool exists = m0 + row < p.result_rows() && n0 / 4 + vector < p.result_vectors();
      if (consumes && row < P::ROWS && exists) visit(round, row, vector);
    }
  }

  DEVICE void start() {
    if (!P::B_IS_WEIGHT) wait_for_inputs();
    if (!consumes) ROLLED for (int s = 0; s < P::EARLY; ++s) copy_cells(shared.stages[s], s);
    if (consumes) load_tables();
    if (P::B_IS_WEIGHT) wait_for_inputs();
    if (!consumes) ROLLED for (int s = 0; s < P::STAGES; ++s) {
      if (s >= P::EARLY) copy_cells(shared.stages[s], s);
      copy_rows(shared.stages[s], s), cp_async_commit();
    }
    each_result([&](int round, int row, int vector) {
      if (round == 0) p.fetch_column(batch, n0 / 4 + vector, per_column);
      p.fetch_element(batch, m0 + row, n0 / 4 + vector, per_element[round]);
    });
  }

  // A stage is refilled once all warps have met after reading it.
  DEVICE void main_loop() {
    if constexpr (P::EARLY == P::STEPS) {
      cp_async_wait<0>();
      barrier();
      if (thread_id() == 0) p.look_ahead();
      if (consumes) UNROLL for (int step = 0; step < P::STEPS; ++step) multiply(shared.stages[step], step);
      barrier();
    } else {
      cp_async_wait<P::STAGES - 1>();
      barrier();
      ROLLED for (int step = 0, at = 0; step < P::STEPS; ++step, at = at == P::STAGES - 1 ? 0 : at + 1) {
        Stage& stage = shared.stages[at];
        const int next = step + P::STAGES;
        if (next == P::STEPS && thread_id() == 0) p.look_ahead();
        if (consumes) multiply(stage, step);
        cp_async_wait<P::STAGES - 2>();
        barrier();
        if (!consumes && next < P::STEPS) copy_cells(stage, next), copy_rows(stage, next);
        cp_async_commit();
      }
    }
  }

  DEVICE void finish() const {
    Partials& partials = *reinterpret_cast<Partials*>(dynamic_shared());
    if (consumes) UNROLL for (int t = 0; t < P::TILES; ++t)
      UNROLL for (int f = 0; f < FRAGMENTS; ++f)
        LANES(4) if (const u32 row = 8 * f + 2 * part + lane % 2; P::ROWS % 8 == 0 || row < P::ROWS)
          partials[warp][row][4 * t + lane / 2 * 2 + line / 4][line % 4] = acc[t][f][lane];
    barrier();
    each_result([&](int round, int row, int vector) {
      Vec<float, 4> total = {};
      UNROLL for (int w = 0; w < P::CONSUMERS; ++w) {
        const Vec<float, 4> partial = partials[w][row][vector];
        LANES(4) total[lane] += partial[lane];
      }
      p.finish(batch, m0 + row, n0 / 4 + vector, total, true, per_column, per_element[round]);
    });
  }
};

template <class P>
DEVICE void gemm_compressed(const P p) {
  typedef CompressedGemm<P> Gemm;
  static_assert(sizeof(typename Gemm::Memory) <= P::SHARED_BYTES && sizeof(typename Gemm::Partials) <= P::SHARED_BYTES);
  Gemm gemm{p};
  gemm.start();
  gemm.main_loop();
  gemm.finish();
}

#endif
