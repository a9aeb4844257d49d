// Instructions on the four bytes of a word. amd/bytes.hpp offers the same.
#ifndef ANYSHAPE_BYTES
#define ANYSHAPE_BYTES

// c, and the four products of a's bytes with b's.
#define DEFINE_DP4A(A, B, types)                                      \
  DEVICE i32 dp4a(u32 a, u32 b, i32 c, A, B) {                        \
    asm("dp4a." types " %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b)); \
    return c;                                                         \
  }
DEFINE_DP4A(i8, i8, "s32.s32")
DEFINE_DP4A(i8, u8, "s32.u32")
DEFINE_DP4A(u8, i8, "u32.s32")
DEFINE_DP4A(u8, u8, "u32.u32")

// Bytes as floats. Converting is slow, so each becomes the low bits of 2^23, which is then taken off.
template <class Byte, int N>
DEVICE Vec<float, N> from_bytes(const Vec<Byte, N>& x) {
  constexpr u32 BIAS = is_i8<Byte>() ? 128 : 0;
  const auto words = bit_cast<Vec<u32, N / 4>>(x);
  Vec<float, N> y;
  LANES(N) {
    const u32 word = words[lane / 4] ^ BIAS * 0x01010101, large = 0x4b000000, order = 0x7650 + lane % 4;
    u32 bits;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bits) : "r"(word), "r"(large), "r"(order));
    y[lane] = bit_cast<float>(bits) - (0x1p23f + BIAS);
  }
  return y;
}

// The nearest integers, with a zero point added, for to_bytes: past 2^22 they are only near. Rounding is slow, so it is
// left to a sum with 1.5 * 2^23, whose .rn keeps it from fusing with a product.
template <int N>
DEVICE Vec<float, N> rounded_plus(const Vec<float, N>& x, int zero_point) {
  const float large = 0x1.8p23f;
  Vec<float, N> y;
  LANES(N) {
    asm("add.rn.f32 %0, %1, %2;" : "=f"(y[lane]) : "f"(x[lane]), "f"(large));
    y[lane] -= large - zero_point;
  }
  return y;
}

// Floats as bytes: towards zero or to the NEAREST, saturating, and 0 for NaN. N is a multiple of four.
template <class Byte, bool NEAREST, int N>
DEVICE Vec<Byte, N> to_bytes(const Vec<float, N>& x) {
  Vec<u32, N / 4> words = {};
  UNROLL for (int at = N - 2; at >= 0; at -= 2) {  // packing shifts the word up, so the last pair goes first
    Vec<i32, 2> pair;
    LANES(2) {
      // Without this sum, ptxas 13.0 merges a ReLU into the conversion, as an instruction that an H100 finds illegal.
      float y;
      asm("add.rn.f32 %0, %1, %2;" : "=f"(y) : "f"(x[at + lane]), "f"(0.f));
      if constexpr (NEAREST) asm("cvt.rni.s32.f32 %0, %1;" : "=r"(pair[lane]) : "f"(y));
      else asm("cvt.rzi.s32.f32 %0, %1;" : "=r"(pair[lane]) : "f"(y));
    }
    if constexpr (is_i8<Byte>()) asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, %0;" : "+r"(words[at / 4]) : "r"(pair[1]), "r"(pair[0]));
    else asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, %0;" : "+r"(words[at / 4]) : "r"(pair[1]), "r"(pair[0]));
  }
  return bit_cast<Vec<Byte, N>>(words);
}

#endif
