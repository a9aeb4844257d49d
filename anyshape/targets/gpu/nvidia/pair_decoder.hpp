// Integer codes of 4 or 8 bits become pairs of 16-bit floats, with no conversion instruction.
#ifndef ANYSHAPE_PAIR_DECODER
#define ANYSHAPE_PAIR_DECODER

#define DEFINE_PAIR_FMA(T)                                                     \
  DEVICE u32 pair_fma(u32 a, u32 b, u32 c, T) {                                \
    u32 d;                                                                     \
    asm("fma.rn." #T "x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c)); \
    return d;                                                                  \
  }
DEFINE_PAIR_FMA(f16)
DEFINE_PAIR_FMA(bf16)

// Each digit of `order` picks a byte of a, or from 4 on of b.
DEVICE u32 permute_bytes(u32 a, u32 b, u32 order) {
  u32 d;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(order));
  return d;
}
// (a & mask) ^ b, in one instruction and not two
DEVICE u32 mask_and_flip(u32 a, u32 mask, u32 b) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(a) : "r"(mask), "r"(b));
  return a;
}
// One half of a pair, twice. This takes no instruction: fma reads its operands so.
DEVICE u32 twice(u32 pair, int half) {
  u16 halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(halves[half]));
  return pair;
}

// Pairs of numbers, as bits. A code becomes the low bits of CARRIERS, the least number whose last bit is worth 1.
// fp16 also has room for a code four bits higher, in HIGH_CARRIERS, which is less by GAPS.
template <class T> struct Pairs;
template <> struct Pairs<f16> {
  static constexpr u32 ONES = 0x3c003c00, CARRIERS = 0x64006400, HIGH_CARRIERS = 0x54005400, GAPS = 0x63806380;
};
template <> struct Pairs<bf16> {
  static constexpr u32 ONES = 0x3f803f80, CARRIERS = 0x43004300, HIGH_CARRIERS = 0, GAPS = 0;
};

// The weights of one block. Taking the zero point off is exact, so only the product with the scale rounds.
template <class T, int BITS, bool SIGNED>
struct PairDecoder {
  typedef Pairs<T> Of;
  static constexpr int PAIRS = 16 / BITS;  // in a word
  static constexpr u32 MIDDLE = SIGNED << (BITS - 1), MIDDLES = MIDDLE * 0x00010001, SIGNS = 0x80008000;
  u32 scale, offset, high_offset;

  static DEVICE u32 add(u32 a, u32 b) { return pair_fma(a, Of::ONES, b, T()); }

  // For block `at` of four. Their zero points have had MIDDLE added, so that they are unsigned.
  static DEVICE PairDecoder of(const Vec<u32, 2>& scales, u32 zeros, int at) {
    const u32 offsets = permute_bytes(zeros, Of::CARRIERS | SIGNS, at < 2 ? 0x5150 : 0x5352);
    return {twice(scales[at / 2], at % 2), twice(offsets, at % 2), twice(add(offsets, Of::GAPS), at % 2)};
  }

  // Of 8 bits, pair i has codes 2i and 2i + 1. Of 4 bits, it has i and i + 4.
  DEVICE u32 operator()(u32 word, int i) const {
    u32 centred;
    if (BITS == 8)
      centred = add(permute_bytes(word ^ MIDDLE * 0x01010101, Of::CARRIERS, i ? 0x5352 : 0x5150), offset);
    else if (i % 2 && Of::HIGH_CARRIERS)
      centred = add(mask_and_flip(word >> 4 * (i - 1), 0x00f000f0, Of::HIGH_CARRIERS + 16 * MIDDLES), high_offset);
    else
      centred = add(mask_and_flip(word >> 4 * i, 0x000f000f, Of::CARRIERS + MIDDLES), offset);
    return pair_fma(centred, scale, SIGNS, T());
  }

  // The elements of the other operand that go with a word, in the same order.
  static DEVICE Vec<u32, PAIRS> paired(const Vec<u32, PAIRS>& x) {
    if constexpr (BITS == 8) return x;
    Vec<u32, PAIRS> y;
    LANES(PAIRS) y[lane] = permute_bytes(x[lane / 2], x[lane / 2 + PAIRS / 2], lane % 2 ? 0x7632 : 0x5410);
    return y;
  }
};

#endif
