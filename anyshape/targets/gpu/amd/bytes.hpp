// Instructions on the four bytes of a word. nvidia/bytes.hpp offers the same.
#ifndef ANYSHAPE_BYTES
#define ANYSHAPE_BYTES

// c, and the four products of a's bytes with b's. The flags say which operands are signed.
template <class A, class B>
DEVICE i32 sudot4(u32 a, u32 b, i32 c, A, B) {
  return __builtin_amdgcn_sudot4(is_i8<A>(), a, is_i8<B>(), b, c, false);
}

// The same, on a card whose operands must agree in sign. An unsigned byte is then 128 more than a signed one.
template <class A, class B>
DEVICE i32 sdot4(u32 a, u32 b, i32 c, A, B) {
  constexpr u32 LOWEST = 0x80808080;
  if constexpr (is_i8<A>() && is_i8<B>())
    return __builtin_amdgcn_sdot4(a, b, c, false);
  else if constexpr (is_u8<A>() && is_u8<B>())
    return __builtin_amdgcn_udot4(a, b, c, false);
  else if constexpr (is_u8<B>())
    return sdot4(b, a, c, B(), A());
  else
    return u32(sdot4(a ^ LOWEST, b, c, i8(), i8())) - sdot4(LOWEST, b, 0, i8(), i8());
}

// The same, on a card that may have no such instruction.
template <class A, class B>
DEVICE i32 plain_dot4(u32 a, u32 b, u32 c, A, B) {
  LANES(4) c += A(a >> 8 * lane) * B(b >> 8 * lane);
  return c;
}

template <class Byte, int N>
DEVICE Vec<float, N> from_bytes(const Vec<Byte, N>& x) {
  Vec<float, N> y;
  LANES(N) y[lane] = x[lane];
  return y;
}

template <int N>
DEVICE Vec<float, N> rounded_plus(Vec<float, N> x, int zero_point) {
  LANES(N) x[lane] = __builtin_rintf(x[lane]) + zero_point;
  return x;
}

// Floats as bytes: towards zero or to the NEAREST, saturating, and 0 for NaN. N is a multiple of four.
template <class Byte, bool NEAREST, int N>
DEVICE Vec<Byte, N> to_bytes(const Vec<float, N>& x) {
  constexpr float LOWEST = is_i8<Byte>() ? -128 : 0;
  Vec<u32, N / 4> words = {};
  LANES(N) {
    const float number = is_i8<Byte>() && x[lane] != x[lane] ? 0 : x[lane];
    const float held = __builtin_fminf(max_number(number, LOWEST), LOWEST + 255);  // one v_med3_f32
    words[lane / 4] |= u32(u8(i32(NEAREST ? __builtin_rintf(held) : held))) << lane % 4 * 8;
  }
  return bit_cast<Vec<Byte, N>>(words);
}

#endif
