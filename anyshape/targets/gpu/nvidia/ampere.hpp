// The instructions of sm_80 and later for asynchronous copies and warp-wide matrix products.
// sm_75 has stand-ins for those that it lacks.
#ifndef ANYSHAPE_AMPERE
#define ANYSHAPE_AMPERE

DEVICE u32 shared_address(const void* p) { return u32(__cvta_generic_to_shared(p)); }
DEVICE int warp_id() { return __shfl_sync(~0u, thread_id() / 32, 0); }  // so the compiler knows that the lanes agree
DEVICE bool any_lane(bool x) { return __any_sync(~0u, x); }

// Each eight lanes name the rows of one matrix. A lane gets, of each matrix, word lane % 4 of row lane / 4.
template <bool TRANSPOSED>
DEVICE Vec<u32, 4> ldmatrix(const void* row) {
  Vec<u32, 4> x;
#define LOAD_MATRICES(how)                                                               \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])                          \
               : "r"(shared_address(row)))
  if (TRANSPOSED)
    LOAD_MATRICES(".trans");
  else
    LOAD_MATRICES("");
  return x;
}

#if __CUDA_ARCH__ == 750
DEVICE void mma(f16, float (&d)[4], const Vec<u32, 4>& a, u32 b0, u32 b1) {
  mma_k8(d, a[0], a[1], b0);
  mma_k8(d, a[2], a[3], b1);
}
template <int BYTES = 16> DEVICE void cp_async(void* to, const void* from, bool there) {
  store(static_cast<u32*>(to), load<BYTES / 4>(static_cast<const u32*>(from), there));
}
DEVICE void cp_async_commit() {}
template <int PENDING> DEVICE void cp_async_wait() {}
#else
#define DEFINE_MMA(T)                                                       \
  DEVICE void mma(T, float (&d)[4], const Vec<u32, 4>& a, u32 b0, u32 b1) { \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." #T "." #T                  \
        ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "               \
        "{%0, %1, %2, %3};"                                                 \
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                    \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));    \
  }
DEFINE_MMA(f16)
DEFINE_MMA(bf16)

// Copy 4, 8 or 16 bytes to shared memory, or zeros if they are not `there`. Only 16 can bypass the L1 cache.
// An evict-first hint would speed streams by 5%, but ptxas before 13.4 may turn it into an illegal instruction.
template <int BYTES = 16> DEVICE void cp_async(void* to, const void* from, bool there) {
#define COPY(cache)                                                                                         \
  asm volatile("cp.async." cache ".shared.global [%0], [%1], %2, %3;" ::"r"(shared_address(to)), "l"(from), \
               "n"(BYTES), "r"(there ? BYTES : 0))
  if constexpr (BYTES == 16)
    COPY("cg");
  else
    COPY("ca");
#undef COPY
}
DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> DEVICE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}
#endif

#endif
