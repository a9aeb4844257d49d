// A number as an unsigned integer of the same order. The two zeros are equal, and NaN is above everything.
#ifndef ANYSHAPE_RANKS
#define ANYSHAPE_RANKS

DEVICE u32 ascending(u32 x) { return x; }
DEVICE u64 ascending(u64 x) { return x; }
DEVICE u32 ascending(i32 x) { return u32(x) ^ 1u << 31; }
DEVICE u64 ascending(i64 x) { return u64(x) ^ 1ull << 63; }
DEVICE u32 ascending(float x) {
  const u32 bits = x == 0 ? 0 : bit_cast<u32>(x);
  return x != x ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
}
DEVICE u64 ascending(double x) {
  const u64 bits = x == 0 ? 0 : bit_cast<u64>(x);
  return x != x ? ~0ull : bits >> 63 ? ~bits : bits | 1ull << 63;
}

#endif
