// What differs between vendors, for hipRTC. nvidia/platform.hpp offers the same names.
// It needs no HIP header, whose parsing would take ten times as long as a small kernel's whole compile.
#ifndef ANYSHAPE_PLATFORM
#define ANYSHAPE_PLATFORM

#ifndef __device__
#define __device__ __attribute__((device))
#define __global__ __attribute__((global))
#define __shared__ __attribute__((shared))
#define __forceinline__ inline __attribute__((always_inline))
#endif

#define DEVICE __device__ __forceinline__
// Two waves on a SIMD leave each 256 registers. CDNA then keeps its accumulators in the ordinary ones, and stops
// copying them to and from the others at every step. gfx908's matrix cores can use only the others.
#ifdef __gfx908__
#define LEAST_WAVES(blocks) 1
#else
#define LEAST_WAVES(blocks) (blocks ? 2 : 1)
#endif
#define KERNEL(threads, blocks) \
  extern "C" __global__         \
      __attribute__((amdgpu_flat_work_group_size(threads, threads), amdgpu_waves_per_eu(LEAST_WAVES(blocks)))) void
#ifdef __AMDGCN__
#define INLINED __attribute__((always_inline))  // for a lambda: a call would move all that it captures to scratch
#endif
#define SHARED __shared__
#define COPY_BYTES __builtin_memcpy
#define UNROLL _Pragma("unroll")
// For a loop that reads LDS. Given all of its steps at once, the compiler starts every load first, and spills.
#define UNROLL_SPARINGLY _Pragma("unroll 2")
#define DECLARE_LIBM(name)                                             \
  extern "C" __device__ float __ocml_##name##_f32(float);              \
  extern "C" __device__ double __ocml_##name##_f64(double);            \
  DEVICE float libm_##name(float x) { return __ocml_##name##_f32(x); } \
  DEVICE double libm_##name(double x) { return __ocml_##name##_f64(x); }

DEVICE int thread_id() { return __builtin_amdgcn_workitem_id_x(); }
DEVICE int block_x() { return __builtin_amdgcn_workgroup_id_x(); }
DEVICE int block_y() { return __builtin_amdgcn_workgroup_id_y(); }
DEVICE int grid_x() { return __builtin_amdgcn_grid_size_x() / __builtin_amdgcn_workgroup_size_x(); }
DEVICE void barrier() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}
DEVICE u32 shuffle_xor_bits(u32 x, int lanes) {
  return __builtin_amdgcn_ds_bpermute(4 * (thread_id() % WAVE ^ lanes), x);
}
DEVICE int atomic_add(int* p, int x) { return __atomic_fetch_add(p, x, __ATOMIC_RELAXED); }
DEVICE void atomic_max(int* p, int x) { __atomic_fetch_max(p, x, __ATOMIC_RELAXED); }
DEVICE void keep_whole(u32&) {}

// A condition on which a wave's lanes agree. Once the compiler knows that, it branches and does not mask.
DEVICE bool in_unison(bool x) {
#ifdef __AMDGCN__
  return __builtin_amdgcn_readfirstlane(int(x));
#else
  return x;
#endif
}

// The compiler moves no instruction across this.
DEVICE void keep_order() {
#ifdef __AMDGCN__
  __builtin_amdgcn_sched_barrier(0);
#endif
}

// `x` is computed by here, and nothing later starts before. That bounds the registers that loads can take.
template <class T>
DEVICE void complete(T& x) {
#ifdef __AMDGCN__
  asm volatile("" : "+v"(x));
#endif
  keep_order();
}

// `x`, as a new value: what is computed from it is not shared with earlier code, and so not kept in registers since
// then.
DEVICE int afresh(int x) {
#ifdef __AMDGCN__
  asm volatile("" : "+v"(x));
#endif
  return x;
}

// A kernel starts only when the one before it has finished, so there is nothing to overlap.
DEVICE void wait_for_inputs() {}
DEVICE void prefetch_line(const void*) {}

DEVICE float to_f32(f16 x) { return __builtin_bit_cast(_Float16, x.bits); }
DEVICE f16 to_f16(float x) { return {__builtin_bit_cast(u16, _Float16(x))}; }

#define NATIVE_F16_PAIRS
DEVICE u32 pair_bits(float low, float high, f16) {
  typedef _Float16 Half2 __attribute__((vector_size(4)));
  return __builtin_bit_cast(u32, Half2{_Float16(low), _Float16(high)});
}

extern "C" __device__ float __ocml_pow_f32(float, float);
extern "C" __device__ double __ocml_pow_f64(double, double);
extern "C" __device__ float __ocml_fmod_f32(float, float);
extern "C" __device__ double __ocml_fmod_f64(double, double);
DEVICE float max_number(float a, float b) { return __builtin_fmaxf(a, b); }  // passes over a NaN
DEVICE float multiply_add(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
DEVICE double multiply_add(double a, double b, double c) { return __builtin_fma(a, b, c); }
DEVICE float power(float a, float b) { return __ocml_pow_f32(a, b); }
DEVICE double power(double a, double b) { return __ocml_pow_f64(a, b); }
DEVICE float remainder_of(float a, float b) { return __ocml_fmod_f32(a, b); }
DEVICE double remainder_of(double a, double b) { return __ocml_fmod_f64(a, b); }

// These are good to about 2^-11 or better: enough for a result that is then rounded to 16 bits.
DEVICE float fast_exp2(float x) { return __builtin_amdgcn_exp2f(x); }
DEVICE float fast_reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }
DEVICE float fast_sqrt(float x) { return __builtin_amdgcn_sqrtf(x); }
DEVICE float fast_tanh(float x) {
  const float far = 1 - 2 * fast_reciprocal(1 + fast_exp2(x * 2.88539008f));  // which cancels near zero
  return x * x < 0.004f ? x * (1 - x * x * 0.33333333f) : far;
}

#endif
