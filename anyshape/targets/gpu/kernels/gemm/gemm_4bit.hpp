// GEMM for up to 16 rows at a time and 4-bit weights, on mma.sync. The weights stream through once.
//
// They are the instruction's first operand, whose 16 lines are then columns of the result, so that no line is padding.
// Any order of K will do if both operands agree on it, so a thread takes a whole run of codes, as in
// gemv_compressed.hpp, and the elements of A that go with it. It decodes them in pairs, in A's type. Each warp of a
// block takes all its columns and a share of K, so that no two load the same.
//
// P gives the type A; TILES, of 16 columns; FRAGMENTS, of eight rows; WARPS; RUNS along K; whether codes are SIGNED;
// load_a, with eight lanes; what CodeRun needs; and the epilogue, with four lanes.
#ifndef ANYSHAPE_GEMM_4BIT
#define ANYSHAPE_GEMM_4BIT

#include "kernels/gemm/gemv_compressed.hpp"
#include "nvidia/ampere.hpp"

#define DEFINE_PAIR_FMA(T)                                             \
  DEVICE u32 pair_fma(u32 a, u32 b, u32 c, T) {                        \
    asm("fma.rn." #T "x2 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b)); \
    return c;                                                          \
  }
DEFINE_PAIR_FMA(f16)
DEFINE_PAIR_FMA(bf16)

// A code becomes the low bits of CARRIER, the least number whose last bit is worth 1. The others are pairs, as bits.
template <class T> struct Pairs;
template <> struct Pairs<f16> {
  static constexpr u32 CARRIER = 1024, CARRIERS = 0x64006400, ONES = 0x3c003c00;
};
template <> struct Pairs<bf16> {
  static constexpr u32 CARRIER = 128, CARRIERS = 0x43004300, ONES = 0x3f803f80;
};

// The weights of a run. Taking the zero point off is exact, so only the product with the scale rounds.
template <class P>
struct PairDecoder {
  typedef typename P::A T;
  static constexpr u32 MIDDLE = P::SIGNED ? 8 : 0, MINUS_ZEROS = 0x80008000;
  const u32 offset, scale;

  static DEVICE u32 twice(float x) { return pair_bits(x, x, T()); }

  DEVICE PairDecoder(const CodeRun<P>& run)
      : offset(twice(-int(Pairs<T>::CARRIER + MIDDLE) - run.zero)), scale(twice(to_f32(run.scale))) {}

  DEVICE Vec<u32, 4> operator()(u32 word) const {
    const u32 odd = word >> 4, nibbles = 0x000f000f, base = Pairs<T>::CARRIERS + MIDDLE * 0x00010001;
    Vec<u32, 4> pairs;
    LANES(4) {
      const u32 order = 0x0400 + 0x0101 * lane;  // this byte of `word` starts one half, and that of `odd` the other
      u32 codes;
      asm("prmt.b32 %0, %1, %2, %3;" : "=r"(codes) : "r"(word), "r"(odd), "r"(order));
      // (codes & nibbles) ^ base, in one instruction and not two
      asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(codes) : "r"(nibbles), "r"(base));
      pairs[lane] = pair_fma(pair_fma(codes, Pairs<T>::ONES, offset, T()), scale, MINUS_ZEROS, T());
    }
    return pairs;
  }
};

template <class P>
struct Gemm4Bit {
  static constexpr int COLUMNS = 16 * P::TILES, ROWS = 8 * P::FRAGMENTS, STEP = 4 * P::WARPS;  // a step is in runs
  struct Runs {
    CodeRun<P> of[P::TILES][2];
  };
  typedef Vec<u32, 4> Eights[P::WORDS][P::FRAGMENTS];

  const P& p;
  const u32 groups = (p.result_vectors() + COLUMNS / 4 - 1) / (COLUMNS / 4);
  const int batch = block_x() / groups, n0 = block_x() % groups * COLUMNS, m0 = block_y() * ROWS;
  const int warp = warp_id(), line = u32(thread_id()) % 32 / 4, part = u32(thread_id()) % 4;
  float acc[P::TILES][P::FRAGMENTS][4] = {};

  DEVICE Runs fetch(int run) const {
    Runs runs;
    UNROLL for (int i = 0; i < 2 * P::TILES; ++i) runs.of[i / 2][i % 2].fetch(p, n0 + 8 * i + line, run);
    return runs;
  }

  DEVICE void multiply(const Runs& runs, const Eights& x) {
    UNROLL for (int t = 0; t < P::TILES; ++t) {
      const PairDecoder<P> decode_upper(runs.of[t][0]), decode_lower(runs.of[t][1]);
      UNROLL for (int w = 0; w < P::WORDS; ++w) {
        const auto upper = decode_upper(runs.of[t][0].words[w]), lower = decode_lower(runs.of[t][1].words[w]);
        UNROLL for (int k = 0; k < 4; k += 2)
          UNROLL for (int f = 0; f < P::FRAGMENTS; ++f)
            mma(typename P::A(), acc[t][f], {upper[k], lower[k], upper[k + 1], lower[k + 1]}, x[w][f][k], x[w][f][k + 1]);
      }
    }
  }

  // The next step's weights are on their way during each step's arithmetic. Past K, the hooks give zeros.
  DEVICE void main_loop() {
    if (!P::B_IS_WEIGHT) wait_for_inputs();
    Runs next = fetch(4 * warp + part);
    if (P::B_IS_WEIGHT) wait_for_inputs();
    ROLLED for (int first = 4 * warp; first < P::RUNS; first += STEP) {
      Eights x;
      UNROLL for (int w = 0; w < P::WORDS; ++w)
        UNROLL for (int f = 0; f < P::FRAGMENTS; ++f)
          x[w][f] = bit_cast<Vec<u32, 4>>(p.load_a(batch, m0 + 8 * f + line, (first + part) * P::WORDS + w));
      const Runs runs = next;
      next = fetch(first + STEP + part);
      multiply(runs, x);
    }
  }

  DEVICE void finish() const {
    SHARED Vec<float, 4> parts[P::WARPS][ROWS][COLUMNS / 4 + 1];  // the padding spreads a warp's stores over the banks
    UNROLL for (int t = 0; t < P::TILES; ++t)
      UNROLL for (int f = 0; f < P::FRAGMENTS; ++f)
        LANES(4) parts[warp][8 * f + 2 * part + lane % 2][4 * t + lane / 2 * 2 + line / 4][line % 4] = acc[t][f][lane];
    barrier();
    const int row = u32(thread_id()) / (COLUMNS / 4), vector = u32(thread_id()) % (COLUMNS / 4);
    if (row >= ROWS) return;
    Vec<float, 4> total = {};
    UNROLL for (int w = 0; w < P::WARPS; ++w) LANES(4) total[lane] += parts[w][row][vector][lane];
    finish_now(p, batch, m0 + row, n0 / 4 + vector, total);
  }
};

template <class P>
DEVICE void gemm_4bit(const P p) {
  static_assert(32 * P::WARPS >= Gemm4Bit<P>::ROWS * Gemm4Bit<P>::COLUMNS / 4, "a thread finishes one vector");
  Gemm4Bit<P> gemm{p};
  gemm.main_loop();
  gemm.finish();
}

#endif
