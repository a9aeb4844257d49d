// What differs between vendors, for NVRTC. amd/platform.hpp offers the same names.
#ifndef ANYSHAPE_PLATFORM
#define ANYSHAPE_PLATFORM

#define DEVICE __device__ __forceinline__
#define KERNEL(threads, blocks) extern "C" __global__ void __launch_bounds__(threads, blocks)
#define SHARED __shared__
#define COPY_BYTES memcpy
#define UNROLL _Pragma("unroll")
#define UNROLL_SPARINGLY UNROLL
#define DECLARE_LIBM(name)                                 \
  DEVICE float libm_##name(float x) { return name##f(x); } \
  DEVICE double libm_##name(double x) { return name(x); }

DEVICE int thread_id() { return threadIdx.x; }
DEVICE int block_x() { return blockIdx.x; }
DEVICE int block_y() { return blockIdx.y; }
DEVICE int grid_x() { return gridDim.x; }
DEVICE void barrier() { __syncthreads(); }
DEVICE u32 shuffle_xor_bits(u32 x, int lanes) { return __shfl_xor_sync(~0u, x, lanes); }
DEVICE int atomic_add(int* p, int x) { return atomicAdd(p, x); }
DEVICE void atomic_max(int* p, int x) { atomicMax(p, x); }
// Keeps the compiler from carrying a pair of 16-bit numbers through a branch in two registers.
DEVICE void keep_whole(u32& pair) { asm("" : "+r"(pair)); }
DEVICE int afresh(int x) { return x; }  // masks are cheap here, so they may be shared
DEVICE char* dynamic_shared() {
  extern __shared__ __align__(1024) char bytes[];
  return bytes;
}

// From sm_90 on, a kernel may start while the one before it still runs. Until wait_for_inputs returns, it may read
// weights, and must touch no other global memory. Only then may the next one start: a longer queue of waiting products
// crowds the running one, and measures slower.
DEVICE void wait_for_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}
// A loop kernel is brief and takes little room, so it lets the next one start at once, which then loads its weights.
DEVICE void start_next_kernel() { asm volatile("griddepcontrol.launch_dependents;"); }
DEVICE void prefetch_line(const void* p) { asm volatile("prefetch.global.L2 [%0];" ::"l"(p)); }

#if __CUDA_ARCH__ >= 900
// Have the grid bring `bytes`, a multiple of 16 that lie `ahead` of a weight, into the L2 cache. By a thread of each
// block.
DEVICE void prefetch_span(const void* weight, u32 ahead, u32 bytes) {
  const u32 share = (bytes / min(gridDim.x, 128u) + 1023) / 1024 * 1024, start = blockIdx.x * share;
  if (blockIdx.y == 0 && blockIdx.x < 128 && start < bytes)
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(static_cast<const char*>(weight) + ahead + start),
                 "r"(min(share, bytes - start)));
}
#endif

DEVICE float to_f32(f16 x) {
  float y;
  asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits));
  return y;
}
DEVICE f16 to_f16(float x) {
  f16 y;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y.bits) : "f"(x));
  return y;
}

#if __CUDA_ARCH__ >= 800
#define NATIVE_F16_PAIRS
#define NATIVE_BF16_PAIRS
DEVICE u32 pair_bits(float low, float high, f16) {
  u32 y;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(y) : "f"(high), "f"(low));
  return y;
}
DEVICE u32 pair_bits(float low, float high, bf16) {
  u32 y;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(y) : "f"(high), "f"(low));
  return y;
}
DEVICE float maximum(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
DEVICE float minimum(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
#endif

#if __CUDA_ARCH__ >= 890
#include "nvidia/fp8.hpp"
#endif

#if __CUDA_ARCH__ == 750
// Turing's deepest matrix instruction, which is the half of m16n8k16 that one register of B feeds.
DEVICE void mma_k8(float (&d)[4], u32 a0, u32 a1, u32 b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a0), "r"(a1), "r"(b));
}
#endif

#define NATIVE_MAGNITUDE
DEVICE float magnitude(float x) { return fabsf(x); }               // which the next instruction takes at no cost
DEVICE float max_number(float a, float b) { return fmaxf(a, b); }  // passes over a NaN
DEVICE float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }
DEVICE double multiply_add(double a, double b, double c) { return fma(a, b, c); }
DEVICE float power(float a, float b) { return powf(a, b); }
DEVICE double power(double a, double b) { return pow(a, b); }
DEVICE float remainder_of(float a, float b) { return fmodf(a, b); }
DEVICE double remainder_of(double a, double b) { return fmod(a, b); }

// These are good to about 2^-11 or better: enough for a result that is then rounded to 16 bits.
#define APPROXIMATE(name, instruction)         \
  DEVICE float name(float x) {                 \
    asm(instruction ".f32 %0, %0;" : "+f"(x)); \
    return x;                                  \
  }
APPROXIMATE(fast_exp2, "ex2.approx.ftz")
APPROXIMATE(fast_reciprocal, "rcp.approx.ftz")
APPROXIMATE(fast_sqrt, "sqrt.approx")
APPROXIMATE(fast_tanh, "tanh.approx")

#endif
