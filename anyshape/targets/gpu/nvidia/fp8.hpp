// Conversions of 8-bit floats, from sm_89 on. Each instruction takes a pair. common.hpp has the other cards' forms.
#ifndef NATIVE_FP8
#define NATIVE_FP8

DEVICE u16 pair_bits(float low, float high, e4m3) {
  u16 y;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(y) : "f"(high), "f"(low));
  return y;
}
DEVICE u16 pair_bits(float low, float high, e5m2) {
  u16 y;
  asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(y) : "f"(high), "f"(low));
  return y;
}
DEVICE float to_f32(e4m3 x) {
  const u16 pair = x.bits;
  u32 halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
  return to_f32(f16{u16(halves)});
}

#endif
