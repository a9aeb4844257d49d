// What AMD's compiler gives a kernel, for g++. It includes nothing, because every program's build parses it.

Machine machine;

#define __device__
#define __global__ inline
#define __shared__ static  // one block runs at a time
#define __forceinline__ inline
#define __bf16 short  // only its size matters

#define __atomic_fetch_max(p, x, order) (*(p) = *(p) < (x) ? (x) : *(p))
#define __builtin_amdgcn_workitem_id_x() machine.thread
#define __builtin_amdgcn_workgroup_id_x() machine.block_x
#define __builtin_amdgcn_workgroup_id_y() machine.block_y
#define __builtin_amdgcn_workgroup_size_x() machine.threads
#define __builtin_amdgcn_grid_size_x() (machine.blocks_x * machine.threads)
#define __builtin_amdgcn_fence(order, scope)
#define __builtin_amdgcn_s_barrier() machine.barrier()

// The hardware's approximations take and give no subnormal numbers.
inline float flushed(float x) { return __builtin_fabsf(x) < __FLT_MIN__ ? x * 0 : x; }
#define __builtin_amdgcn_exp2f(x) flushed(__builtin_exp2f(x))
#define __builtin_amdgcn_rcpf(x) flushed(1 / flushed(x))
#define __builtin_amdgcn_sqrtf(x) __builtin_sqrtf(flushed(x))

template <class A, class B, class Result>
inline Result meet(WaveOp op, const A& a, const B& b, Result result) {
  machine.meet(op, &a, &b, &result);
  return result;
}

#define __builtin_amdgcn_ds_bpermute(address, x) meet<int, int>(WaveOp::bpermute, address, x, 0)
#define __builtin_amdgcn_mfma_f32_16x16x16f16(a, b, c, cbsz, abid, blgp) meet(WaveOp::mfma_f16, a, b, c)
#define __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(a, b, c, cbsz, abid, blgp) meet(WaveOp::mfma_bf16, a, b, c)
#define __builtin_amdgcn_mfma_f32_16x16x4f32(a, b, c, cbsz, abid, blgp) meet(WaveOp::mfma_f32, a, b, c)
#define __builtin_amdgcn_mfma_f32_16x16x8bf16(a, b, c, cbsz, abid, blgp) meet(WaveOp::mfma_bf16_k8, a, b, c)
#define __builtin_amdgcn_mfma_f32_16x16x32_f16(a, b, c, cbsz, abid, blgp) meet(WaveOp::mfma_f16_k32, a, b, c)
#define __builtin_amdgcn_mfma_f32_16x16x32_bf16(a, b, c, cbsz, abid, blgp) meet(WaveOp::mfma_bf16_k32, a, b, c)
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(a, b, c) meet(WaveOp::wmma_f16, a, b, c)
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(a, b, c) meet(WaveOp::wmma_bf16, a, b, c)
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(a, b, c) meet(WaveOp::wmma12_f16, a, b, c)
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12(a, b, c) meet(WaveOp::wmma12_bf16, a, b, c)
#define __builtin_amdgcn_mfma_i32_16x16x16i8(a, b, c, cbsz, abid, blgp) meet(WaveOp::mfma_i8, a, b, c)
#define __builtin_amdgcn_mfma_i32_16x16x32_i8(a, b, c, cbsz, abid, blgp) meet(WaveOp::mfma_i8_k32, a, b, c)
#define __builtin_amdgcn_mfma_i32_16x16x64_i8(a, b, c, cbsz, abid, blgp) meet(WaveOp::mfma_i8_k64, a, b, c)

template <class Registers>
inline FlaggedBytes flagged(bool is_signed, Registers x) {
  FlaggedBytes operand = {{}, is_signed};
  __builtin_memcpy(operand.bytes, &x, sizeof x);
  return operand;
}
#define __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32(a_signed, a, b_signed, b, c, clamp) \
  meet(WaveOp::wmma_iu8, flagged(a_signed, a), flagged(b_signed, b), c)
#define __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32_gfx12(a_signed, a, b_signed, b, c, clamp) \
  meet(WaveOp::wmma12_iu8, flagged(a_signed, a), flagged(b_signed, b), c)

// The instructions for fp8 lay a lane's eight codes out as those for fp16 do its eight halves, which hold them exactly.
// The formats are OCP's, but on gfx942 they are FNUZ: a bias of one more, no infinity, and NaN in place of minus zero.
struct Decoded {
  _Float16 halves[8];
};
template <int MANTISSA, class Registers>
inline Decoded decoded(Registers codes) {
#ifdef __gfx942__
  constexpr bool fnuz = true;
#else
  constexpr bool fnuz = false;
#endif
  Decoded x;
  for (int i = 0; i < 8; ++i) {
    const int code = __builtin_bit_cast(unsigned long long, codes) >> 8 * i & 255, size = code & 127;
    const int exponent = size >> MANTISSA, fraction = size % (1 << MANTISSA), bias = (64 >> MANTISSA) - !fnuz;
    float value = __builtin_ldexpf(fraction + (exponent ? 1 << MANTISSA : 0), (exponent ?: 1) - bias - MANTISSA);
    if (fnuz ? code == 128 : size > (MANTISSA == 3 ? 126 : 124)) value = __builtin_nanf("");
    x.halves[i] = code & 128 ? -value : value;  // OCP's infinity comes to 2^16, and so overflows
  }
  return x;
}
#define FP8_BUILTINS(types, A, B)                                                                          \
  template <class X, class C> C __builtin_amdgcn_mfma_f32_16x16x32_##types(X a, X b, C c, int, int, int) { \
    return meet(WaveOp::mfma_f16_k32, decoded<A>(a), decoded<B>(b), c);                                    \
  }                                                                                                        \
  template <class X, class C> C __builtin_amdgcn_wmma_f32_16x16x16_##types##_w32_gfx12(X a, X b, C c) {    \
    return meet(WaveOp::wmma12_f16, decoded<A>(a), decoded<B>(b), c);                                      \
  }
FP8_BUILTINS(fp8_fp8, 3, 3)
FP8_BUILTINS(fp8_bf8, 3, 2)
FP8_BUILTINS(bf8_fp8, 2, 3)
FP8_BUILTINS(bf8_bf8, 2, 2)

// V_DOT4_I32_IU8, V_DOT4_I32_I8 and V_DOT4_U32_U8, which wrap unless they are told to clamp.
inline int dot4(bool a_signed, unsigned a, bool b_signed, unsigned b, unsigned c) {
  for (int i = 0; i < 4; ++i, a >>= 8, b >>= 8)
    c += (a_signed ? (signed char)a : int(a & 255)) * (b_signed ? (signed char)b : int(b & 255));
  return c;
}
#define __builtin_amdgcn_sudot4(a_signed, a, b_signed, b, c, clamp) dot4(a_signed, a, b_signed, b, c)
#define __builtin_amdgcn_sdot4(a, b, c, clamp) dot4(true, a, true, b, c)
#define __builtin_amdgcn_udot4(a, b, c, clamp) dot4(false, a, false, b, c)

// AMD's maths library becomes the host's.
#define OCML(name, ...)                                                           \
  extern "C" float __ocml_##name##_f32(float __VA_OPT__(, float)) asm(#name "f"); \
  extern "C" double __ocml_##name##_f64(double __VA_OPT__(, double)) asm(#name);
OCML(pow, binary)
OCML(fmod, binary)

// A kernel's argument.
struct Argument {
  unsigned long long word;
  template <class T>
  operator T() const {
    return __builtin_bit_cast(T, word);
  }
};

// The linker marks the ends of the zero-filled data, which is the __shared__ variables and `machine`.
extern "C" __attribute__((visibility("hidden"))) char __bss_start[], _end[];
