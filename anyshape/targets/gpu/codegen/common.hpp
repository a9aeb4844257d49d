// What generated code calls, on every card.
#ifndef ANYSHAPE_COMMON
#define ANYSHAPE_COMMON

#define ROLLED _Pragma("unroll 1")
#define UNROLL_TWICE _Pragma("unroll 2")
#define LANES(count) UNROLL for (int lane = 0; lane < count; ++lane)

// One thread's vector.
template <class T, int N>
struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Vec {
  T e[N];
  DEVICE T& operator[](int i) { return e[i]; }
  DEVICE const T& operator[](int i) const { return e[i]; }
};

template <class To, class From>
DEVICE To bit_cast(const From& x) {
  static_assert(sizeof(To) == sizeof(From), "the sizes must agree");
  To y;
  COPY_BYTES(&y, &x, sizeof y);
  return y;
}

// Arithmetic

// These are functions, since NVRTC would give a variable template a place in device memory.
template <class T> DEVICE constexpr bool is_i8() { return false; }
template <class T> DEVICE constexpr bool is_u8() { return false; }
template <> DEVICE constexpr bool is_i8<i8>() { return true; }
template <> DEVICE constexpr bool is_u8<u8>() { return true; }
template <class T> DEVICE constexpr bool is_byte() { return is_i8<T>() || is_u8<T>(); }
template <class T> DEVICE constexpr bool is_e4m3() { return false; }
template <class T> DEVICE constexpr bool is_e5m2() { return false; }
template <> DEVICE constexpr bool is_e4m3<e4m3>() { return true; }
template <> DEVICE constexpr bool is_e5m2<e5m2>() { return true; }
template <class T> DEVICE constexpr bool is_fp8() { return is_e4m3<T>() || is_e5m2<T>(); }

DEVICE float infinity() { return bit_cast<float>(0x7f800000u); }
DEVICE float to_f32(float x) { return x; }
DEVICE float to_f32(bf16 x) { return bit_cast<float>(u32(x.bits) << 16); }
DEVICE bf16 to_bf16(float x) {
  const u32 bits = bit_cast<u32>(x);
  return {x != x ? u16(0x7fc0) : u16((bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}

#ifndef NATIVE_F16_PAIRS
DEVICE u32 pair_bits(float low, float high, f16) { return to_f16(low).bits | u32(to_f16(high).bits) << 16; }
#endif
#ifndef NATIVE_BF16_PAIRS
DEVICE u32 pair_bits(float low, float high, bf16) { return to_bf16(low).bits | u32(to_bf16(high).bits) << 16; }
#endif

// A float becomes fp8 by rounding to the nearest, and it saturates. e5m2 is the upper half of fp16.
DEVICE float to_f32(e5m2 x) { return to_f32(f16{u16(x.bits << 8)}); }
#ifndef NATIVE_FP8
DEVICE float to_f32(e4m3 x) {
  const u16 rest = x.bits & 127;
  return 256 * to_f32(f16{u16(x.bits >> 7 << 15 | (rest == 127 ? 0x7e00 : rest << 7))});
}
template <int MANTISSA, int BIAS, int LARGEST>
DEVICE u32 fp8_bits(float x) {
  constexpr int DROPPED = 23 - MANTISSA;
  constexpr float ROUNDER = 1 << (DROPPED + 1 - BIAS);  // whose last bit is the step between subnormals
  const u32 sign = bit_cast<u32>(x) >> 31 << 7, size = bit_cast<u32>(x) << 1 >> 1,
            rebiased = size - ((127 - BIAS) << 23);
  const u32 normal = (rebiased + (1 << (DROPPED - 1)) - 1 + (rebiased >> DROPPED & 1)) >> DROPPED;
  const u32 subnormal = bit_cast<u32>(bit_cast<float>(size) + ROUNDER) & 15;
  return sign | (x != x ? 127 : size < (128 - BIAS) << 23 ? subnormal : normal < LARGEST ? normal : LARGEST);
}
DEVICE u16 pair_bits(float low, float high, e4m3) { return fp8_bits<3, 7, 126>(low) | fp8_bits<3, 7, 126>(high) << 8; }
DEVICE u16 pair_bits(float low, float high, e5m2) {
  return fp8_bits<2, 15, 123>(low) | fp8_bits<2, 15, 123>(high) << 8;
}
#endif
DEVICE e4m3 to_e4m3(float x) { return {u8(pair_bits(x, 0, e4m3()))}; }
DEVICE e5m2 to_e5m2(float x) { return {u8(pair_bits(x, 0, e5m2()))}; }

template <class Short, int N>
DEVICE Vec<Short, N> narrowed(const Vec<float, N>& x) {
  Vec<decltype(pair_bits(0, 0, Short())), N / 2> pairs;
  LANES(N / 2) pairs[lane] = pair_bits(x[2 * lane], x[2 * lane + 1], Short());
  return bit_cast<Vec<Short, N>>(pairs);
}

template <class Sum, class T> DEVICE Sum summand(T x) { return Sum(x); }
template <class Sum> DEVICE Sum summand(e4m3 x) { return to_f32(x); }
template <class Sum> DEVICE Sum summand(e5m2 x) { return to_f32(x); }
template <class Sum> DEVICE Sum summand(f16 x) { return to_f32(x); }
template <class Sum> DEVICE Sum summand(bf16 x) { return to_f32(x); }

// A float as an integer: towards zero, saturating, and 0 for NaN.
template <class To, class From>
DEVICE To saturated(From x, To lowest, To highest) {
  return x != x ? To(0) : x <= From(lowest) ? lowest : x >= From(highest) ? highest : To(x);
}

// NaN wins.
template <class T> DEVICE T maximum(T a, T b) { return a > b || a != a ? a : b; }
template <class T> DEVICE T minimum(T a, T b) { return a < b || a != a ? a : b; }
#ifndef NATIVE_MAGNITUDE
DEVICE float magnitude(float x) { return bit_cast<float>(bit_cast<u32>(x) << 1 >> 1); }
#endif
DEVICE double magnitude(double x) { return bit_cast<double>(bit_cast<u64>(x) << 1 >> 1); }

DEVICE float fast_exp(float x) { return fast_exp2(x * 1.44269504f); }
// erf(x) as the tanh of an odd polynomial, fitted for the least greatest error, which is 4e-5.
DEVICE float fast_erf(float x) {
  const float square = x * x < 16.f ? x * x : 16.f;
  return fast_tanh(x * (1.12814338f + square * (0.10408119f + square * -0.00178647f)));
}

// Index arithmetic. A zero divisor comes only with an empty tensor, and just must not trap.

DEVICE u32 nonzero(u32 x) { return x ? x : 1; }
DEVICE u32 small_divisor(i64 x) { return x >> 32 ? ~0u : nonzero(u32(x)); }
DEVICE i64 quotient(i64 a, i64 b) { return (a | b) >> 32 ? i64(u64(a) / (b ? u64(b) : 1)) : u32(a) / nonzero(u32(b)); }
// a / b for an a below 2^30, where `reciprocal` is 2^62 / b, rounded up.
DEVICE u32 divided(u32 a, u64 reciprocal) {
  return (u64(4 * a) * u32(reciprocal >> 32) + u32(u64(4 * a) * u32(reciprocal) >> 32)) >> 32;
}
DEVICE i64 floor_quotient(i64 a, i64 b) { return b ? a / b - (a % b != 0 && (a < 0) != (b < 0)) : 0; }
DEVICE i64 broadcast(i64 a, i64 b) { return a == 1 ? b : a; }

// Memory. load and store need the vector's alignment; the _any forms find out whether they have it.

template <int BYTES> struct Word;
template <> struct Word<1> {
  typedef u8 Type;
};
template <> struct Word<2> {
  typedef u16 Type;
};
template <> struct Word<4> {
  typedef u32 Type;
};
template <int BYTES> struct Word {
  typedef Vec<u32, BYTES / 4> Type;
};

template <int N, class T>
DEVICE Vec<T, N> load(const T* p, bool live = true) {
  typename Word<N * sizeof(T)>::Type bits = {};
  if (live) bits = *reinterpret_cast<const decltype(bits)*>(p);
  if constexpr ((sizeof(T) == 2 || is_byte<T>() || is_fp8<T>()) && sizeof bits >= 8)
    LANES(int(sizeof bits / 4)) keep_whole(bits[lane]);
  if constexpr (sizeof(T) == 2 && N == 2) keep_whole(bits);
  return bit_cast<Vec<T, N>>(bits);
}

// NVRTC 13.0 leaves a vector's store in parts if it can tell that the low bits of its index are zero, and no constant
// is added to it. An offset that it cannot see through prevents that.
template <int N, class T>
DEVICE void store(T* p, const Vec<T, N>& x, bool live = true) {
  typedef typename Word<N * sizeof(T)>::Type Bits;
  u32 none = 0;
  if (sizeof(Bits) >= 8) keep_whole(none);
  if (live) reinterpret_cast<Bits*>(p)[none] = bit_cast<Bits>(x);
}

template <int N> DEVICE bool lane_of(const Vec<bool, N>& live, int lane) { return live[lane]; }
DEVICE bool lane_of(bool live, int) { return live; }

template <int N, class T, class Live>
DEVICE bool is_whole_vector(const T* p, const Live& live) {
  bool whole = u64(p) % alignof(Vec<T, N>) == 0;
  LANES(N) whole &= lane_of(live, lane);
  return whole;
}

template <int N, class T, class Live>
DEVICE Vec<T, N> load_any(const T* p, const Live& live) {
  if (is_whole_vector<N>(p, live)) return load<N>(p);
  Vec<T, N> x;
  LANES(N) x[lane] = lane_of(live, lane) ? p[lane] : T();
  return x;
}

template <int N, class T, class Live>
DEVICE void store_any(T* p, const Vec<T, N>& x, const Live& live) {
  if (is_whole_vector<N>(p, live)) return store(p, x);
  LANES(N)
    if (lane_of(live, lane)) p[lane] = x[lane];
}

// Have the first block bring a small weight into the cache, while the kernel's other inputs are still being made.
template <int THREADS, int BYTES>
DEVICE void prefetch(const void* p) {
  UNROLL for (int iteration = 0; iteration < BYTES; iteration += THREADS * 128)
    if (const int at = iteration + thread_id() * 128; block_x() == 0 && at < BYTES) prefetch_line(static_cast<const char*>(p) + at);
}

// Only the first blocks can start before their inputs are ready. A prefetch bypasses the L1 cache, so if all blocks
// touched a small operand, they would queue for its few lines.
DEVICE void touch(i64 address, bool live = true) {
  if (live && block_x() < 256) prefetch_line(reinterpret_cast<const void*>(address));
}

// Reductions. Every thread of the block must take part.

struct Add { template <class T> DEVICE T operator()(T a, T b) const { return a + b; } };
struct Mul { template <class T> DEVICE T operator()(T a, T b) const { return a * b; } };
struct Max { template <class T> DEVICE T operator()(T a, T b) const { return maximum(a, b); } };
struct Min { template <class T> DEVICE T operator()(T a, T b) const { return minimum(a, b); } };

template <class T>
DEVICE T shuffle_xor(T x, int lanes) {
  if constexpr (sizeof(T) < 4) {
    return T(shuffle_xor_bits(u32(x), lanes));
  } else {
    auto words = bit_cast<Vec<u32, sizeof(T) / 4>>(x);
    LANES(int(sizeof(T) / 4)) words[lane] = shuffle_xor_bits(words[lane], lanes);
    return bit_cast<T>(words);
  }
}

// Combine over a team of TEAM threads that lie STRIDE apart, in a block of THREADS. All of them get the same result.
template <class Combine, int TEAM, int STRIDE, int THREADS, class T, int N>
DEVICE Vec<T, N> team_reduce(Vec<T, N> x) {
  constexpr int SPAN = TEAM * STRIDE, STEP = STRIDE > WAVE ? STRIDE : WAVE;
  UNROLL for (int lanes = STRIDE; lanes < SPAN && lanes < WAVE; lanes *= 2)
    LANES(N) x[lane] = Combine()(x[lane], shuffle_xor(x[lane], lanes));
  if constexpr (SPAN > STEP) {
    SHARED Vec<T, N> parts[THREADS / STEP][STRIDE];
    const int t = thread_id(), first = t / SPAN * (SPAN / STEP);
    barrier();
    if (t % STEP < STRIDE) parts[t / STEP][t % STRIDE] = x;
    barrier();
    x = parts[first][t % STRIDE];
    UNROLL for (int at = 1; at < SPAN / STEP; ++at) {
      const Vec<T, N> part = parts[first + at][t % STRIDE];
      LANES(N) x[lane] = Combine()(x[lane], part[lane]);
    }
  }
  return x;
}

template <class Combine, int TEAM, int STRIDE, int THREADS, class T>
DEVICE T team_reduce(T x) {
  return team_reduce<Combine, TEAM, STRIDE, THREADS>(Vec<T, 1>{x})[0];
}

#endif
