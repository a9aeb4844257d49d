// CDNA's MFMA at wave 64, for fp16, bf16, fp32, signed bytes and fp8. tiles.hpp says what an atom offers.
//
// B goes in as the instruction's first operand, so that a lane's accumulators lie along a row. A lane feeds in one
// whole chunk, a piece at a time: the order of K does not matter, as long as both operands use the same.
#ifndef ANYSHAPE_ATOM
#define ANYSHAPE_ATOM

#include "kernels/tiles.hpp"

typedef float Float4 __attribute__((vector_size(16)));
typedef i32 Int4 __attribute__((vector_size(16)));
typedef u32 Words4 __attribute__((vector_size(16)));
typedef u32 Words2 __attribute__((vector_size(8)));
typedef _Float16 Half4 __attribute__((vector_size(8)));
typedef short Short4 __attribute__((vector_size(8)));

// `mfma` is one of the instructions that a pair of chunks takes, and `pieces` is their count.
#ifdef __gfx950__
typedef _Float16 Half8 __attribute__((vector_size(16)));
typedef __bf16 Brain8 __attribute__((vector_size(16)));
DEVICE constexpr int pieces(f16) { return 1; }
DEVICE Float4 mfma(Words4 a, Words4 b, int, Float4 c, f16) {
  return __builtin_amdgcn_mfma_f32_16x16x32_f16(Half8(a), Half8(b), c, 0, 0, 0);
}
#else
DEVICE constexpr int pieces(f16) { return 2; }
DEVICE Float4 mfma(Words4 a, Words4 b, int piece, Float4 c, f16) {
  const Words2 x = {a[2 * piece], a[2 * piece + 1]}, y = {b[2 * piece], b[2 * piece + 1]};
  return __builtin_amdgcn_mfma_f32_16x16x16f16(Half4(x), Half4(y), c, 0, 0, 0);
}
#endif

#if defined(__gfx950__)
DEVICE constexpr int pieces(bf16) { return 1; }
DEVICE Float4 mfma(Words4 a, Words4 b, int, Float4 c, bf16) {
  return __builtin_amdgcn_mfma_f32_16x16x32_bf16(Brain8(a), Brain8(b), c, 0, 0, 0);
}
#elif defined(__gfx908__)
typedef short Short2 __attribute__((vector_size(4)));
DEVICE constexpr int pieces(bf16) { return 4; }
DEVICE Float4 mfma(Words4 a, Words4 b, int piece, Float4 c, bf16) {
  return __builtin_amdgcn_mfma_f32_16x16x8bf16(Short2(a[piece]), Short2(b[piece]), c, 0, 0, 0);
}
#else
DEVICE constexpr int pieces(bf16) { return 2; }
DEVICE Float4 mfma(Words4 a, Words4 b, int piece, Float4 c, bf16) {
  const Words2 x = {a[2 * piece], a[2 * piece + 1]}, y = {b[2 * piece], b[2 * piece + 1]};
  return __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(Short4(x), Short4(y), c, 0, 0, 0);
}
#endif

DEVICE constexpr int pieces(float) { return 4; }
DEVICE Float4 mfma(Words4 a, Words4 b, int piece, Float4 c, float) {
  return __builtin_amdgcn_mfma_f32_16x16x4f32(Float4(a)[piece], Float4(b)[piece], c, 0, 0, 0);
}

#if defined(__gfx950__)
DEVICE constexpr int pieces(i8) { return 1; }
DEVICE Int4 mfma(Words4 a, Words4 b, int, Int4 c, i8) {
  return __builtin_amdgcn_mfma_i32_16x16x64_i8(Int4(a), Int4(b), c, 0, 0, 0);
}
#elif defined(__gfx908__) || defined(__gfx90a__)
DEVICE constexpr int pieces(i8) { return 4; }
DEVICE Int4 mfma(Words4 a, Words4 b, int piece, Int4 c, i8) {
  return __builtin_amdgcn_mfma_i32_16x16x16i8(i32(a[piece]), i32(b[piece]), c, 0, 0, 0);
}
#else
DEVICE constexpr int pieces(i8) { return 2; }
DEVICE Int4 mfma(Words4 a, Words4 b, int piece, Int4 c, i8) {
  const Words2 x = {a[2 * piece], a[2 * piece + 1]}, y = {b[2 * piece], b[2 * piece + 1]};
  return __builtin_amdgcn_mfma_i32_16x16x32_i8(i64(x), i64(y), c, 0, 0, 0);
}
#endif

template <class T> DEVICE constexpr int pieces(T) { return 2; }  // of fp8

#if defined(__gfx942__) || defined(__gfx950__)
#define DEFINE_FP8_MFMA(X, Y, types)                                                         \
  DEVICE Float4 mfma(Words4 a, Words4 b, int piece, Float4 c, X, Y) {                        \
    const Words2 x = {a[2 * piece], a[2 * piece + 1]}, y = {b[2 * piece], b[2 * piece + 1]}; \
    return __builtin_amdgcn_mfma_f32_16x16x32_##types(i64(x), i64(y), c, 0, 0, 0);           \
  }
DEFINE_FP8_MFMA(e4m3, e4m3, fp8_fp8)
DEFINE_FP8_MFMA(e4m3, e5m2, fp8_bf8)
DEFINE_FP8_MFMA(e5m2, e4m3, bf8_fp8)
DEFINE_FP8_MFMA(e5m2, e5m2, bf8_bf8)
#endif

// gfx942 reads fp8 in the FNUZ formats, where the same bits are worth half as much. They have no infinity, and their
// only NaN is the code of minus zero. halved_as_fnuz puts those cases right in four codes; an infinity becomes NaN.
#ifdef __gfx942__
template <class T> DEVICE constexpr bool is_read_as_fnuz() { return is_fp8<T>(); }
#else
template <class T> DEVICE constexpr bool is_read_as_fnuz() { return false; }
#endif
template <class T>
DEVICE u32 halved_as_fnuz(u32 word) {
  constexpr u32 EACH = 0x01010101, SIGNS = 0x80 * EACH, FIRST_SPECIAL = is_e4m3<T>() ? 0x7f : 0x7c;
  const u32 sizes = word & ~SIGNS, nonzero = sizes + ~SIGNS, special = (sizes + (0x80 - FIRST_SPECIAL) * EACH) & SIGNS;
  return (word & nonzero & SIGNS) | special | (sizes & ~(special - (special >> 7)));
}

template <class T, class U = T>
struct Atom : AtomShape<T> {
  typedef AtomShape<T> Shape;
  typedef IfByte<T, i8, T> Fed;
  typedef Vec<typename Shape::Sum, Shape::RUN> Run;
  static constexpr int STEPS = 1, RUNS = 1, PARTS = Shape::PARTS, PIECES = pieces(Fed());
  static constexpr bool OFFSET = is_u8<T>();
  typedef Words4 Fragment;  // a true vector, or the compiler would split its load
  struct Accumulators {
    IfByte<T, Int4, Float4> parts[PARTS];
  };

  template <class Read>
  DEVICE static Fragment left(Read read, int) {
    const Chunk& words = read(row(0), chunk(0));
    return *reinterpret_cast<const Fragment*>(&words);
  }
  template <class Read>
  DEVICE static Fragment right(Read read, int step) {
    return left(read, step);
  }
  DEVICE static Fragment left_of_runs(const Vec<T, Shape::RUN> (&runs)[RUNS], int) {
    return bit_cast<Fragment>(runs[0]);
  }

  DEVICE static void multiply(Accumulators& acc, const Fragment& a, const Fragment (&b)[PARTS]) {
    UNROLL for (int piece = 0; piece < PIECES; ++piece)
      UNROLL for (int part = 0; part < PARTS; ++part)
        if constexpr (is_fp8<T>()) acc.parts[part] = mfma(b[part], a, piece, acc.parts[part], U(), T());
        else acc.parts[part] = mfma(b[part], a, piece, acc.parts[part], Fed());
  }

  DEVICE static u32 prepared(u32 word) {
    return is_read_as_fnuz<T>() ? halved_as_fnuz<T>(word) : OFFSET ? word ^ 0x80808080u : word;
  }
  DEVICE static Run run(const Accumulators& acc, int) {
    Run sums = bit_cast<Run>(acc);
    if constexpr (is_read_as_fnuz<T>()) LANES(Shape::RUN) sums[lane] *= 4;
    return sums;
  }
  DEVICE static int row(int) { return Shape::lane() % 16; }
  DEVICE static int chunk(int) { return Shape::lane() / 16; }
  DEVICE static int column(u32 i) { return PARTS == 1 ? i : i / 32 * 32 + i % 16 / 4 * 8 + i % 32 / 16 * 4 + i % 4; }
  DEVICE static int place(u32 n) { return PARTS == 1 ? n : n / 32 * 32 + n % 8 / 4 * 16 + n % 32 / 8 * 4 + n % 4; }
};

#endif
