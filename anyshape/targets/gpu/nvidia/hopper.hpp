// Hopper's instructions for asynchronous copies and matrix products. Shared memory is addressed by 32-bit offsets.
#ifndef ANYSHAPE_HOPPER
#define ANYSHAPE_HOPPER

struct alignas(64) TensorMap {
  u64 opaque[16];
};

DEVICE u32 shared_offset(const void* p) { return u32(__cvta_generic_to_shared(p)); }
DEVICE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

// Clusters

DEVICE u32 in_block(u32 at, int rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(at) : "r"(rank));
  return at;
}
DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// A barrier in shared memory. A phase ends when enough threads have arrived and all expected bytes have landed.
struct Mbarrier {
  u32 at;
  DEVICE Mbarrier operator[](int i) const { return {at + 8 * i}; }
  DEVICE void init(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(at), "r"(arrivals));
  }
  DEVICE void arrive() const { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(at) : "memory"); }
  DEVICE void arrive_in_block(int rank) const {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(at, rank)) : "memory");
  }
  DEVICE void arrive_expecting(u32 bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(at), "r"(bytes) : "memory");
  }
  DEVICE void wait(u32 parity) const {
    asm volatile(
        "{ .reg .pred over; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1; @!over bra AGAIN; }" ::"r"(
            at),
        "r"(parity)
        : "memory");
  }
};
DEVICE void fence_mbarrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// Send four floats to another block of the cluster, counted at that block's copy of the mbarrier.
DEVICE void store_async(int rank, u32 to, Mbarrier mbarrier, float a, float b, float c, float d) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2, %3, %4, %5}, [%1];" ::"r"(
                   in_block(to, rank)),
               "r"(in_block(mbarrier.at, rank)), "f"(a), "f"(b), "f"(c), "f"(d)
               : "memory");
}

// TMA

#define TMA_LOAD(rank, mode) "cp.async.bulk.tensor." rank ".shared::cluster.global" mode ".mbarrier::complete_tx::bytes"

DEVICE void tma_load(u32 to, const TensorMap& map, Mbarrier mbarrier, int x, int y, int z) {
  asm volatile(TMA_LOAD("3d", "") " [%0], [%1, {%3, %4, %5}], [%2];" ::"r"(to), "l"(&map), "r"(mbarrier.at), "r"(x),
               "r"(y), "r"(z)
               : "memory");
}

DEVICE void tma_load(u32 to, const TensorMap& map, Mbarrier mbarrier, int c, int x, int y, int z, int image) {
  asm volatile(TMA_LOAD("5d", "") " [%0], [%1, {%3, %4, %5, %6, %7}], [%2];" ::"r"(to), "l"(&map), "r"(mbarrier.at),
               "r"(c), "r"(x), "r"(y), "r"(z), "r"(image)
               : "memory");
}

// A tile of a five-axis map whose middle axes are taken whole. With `PAIR`, it lands in both blocks of the cluster.
template <bool PAIR>
DEVICE void tma_load_shuffled(u32 to, const TensorMap& map, Mbarrier mbarrier, int x, int y) {
  if (PAIR)
    asm volatile(TMA_LOAD("5d", "") ".multicast::cluster [%0], [%1, {%3, 0, 0, 0, %4}], [%2], %5;" ::"r"(to), "l"(&map),
                 "r"(mbarrier.at), "r"(x), "r"(y), "h"(u16(3))
                 : "memory");
  else
    asm volatile(TMA_LOAD("5d", "") " [%0], [%1, {%3, 0, 0, 0, %4}], [%2];" ::"r"(to), "l"(&map), "r"(mbarrier.at),
                 "r"(x), "r"(y)
                 : "memory");
}

// One tap of consecutive convolution windows, of which the first starts at (x, y) of `image`.
DEVICE void tma_load_im2col(u32 to, const TensorMap& map, Mbarrier mbarrier, int channel, int x, int y, int image,
                            u16 dx, u16 dy) {
  asm volatile(TMA_LOAD("4d", ".im2col") " [%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %8};" ::"r"(to), "l"(&map),
               "r"(mbarrier.at), "r"(channel), "r"(x), "r"(y), "r"(image), "h"(dx), "h"(dy)
               : "memory");
}

DEVICE void tma_load_im2col(u32 to, const TensorMap& map, Mbarrier mbarrier, int channel, int x, int y, int z,
                            int image, u16 dx, u16 dy, u16 dz) {
  asm volatile(TMA_LOAD("5d", ".im2col") " [%0], [%1, {%3, %4, %5, %6, %7}], [%2], {%8, %9, %10};" ::"r"(to), "l"(&map),
               "r"(mbarrier.at), "r"(channel), "r"(x), "r"(y), "r"(z), "r"(image), "h"(dx), "h"(dy), "h"(dz)
               : "memory");
}

// Warpgroups. The shuffle tells the compiler that a warp's threads agree.

DEVICE int warpgroup() { return __shfl_sync(~0u, thread_id() / 128, 0); }
DEVICE bool elect_one() {  // of a whole warp
  u32 chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(chosen));
  return chosen;
}
DEVICE void warpgroup_barrier(int group) { asm volatile("bar.sync %0, 128;" ::"r"(8 + group) : "memory"); }

// Ping-pong: one warpgroup waits at its own barrier until another has arrived there.
DEVICE void named_barrier_sync(int group) { asm volatile("bar.sync %0, 256;" ::"r"(1 + group) : "memory"); }
DEVICE void named_barrier_arrive(int group) { asm volatile("bar.arrive %0, 256;" ::"r"(1 + group) : "memory"); }
template <int COUNT>
DEVICE void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}
template <int COUNT>
DEVICE void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// Products. They see what a thread wrote to shared memory only once it has published that.

DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keep the compiler from moving work on registers into the span in which products use them.
DEVICE void pin(float& x) { asm volatile("" : "+f"(x)::"memory"); }
DEVICE void pin(i32& x) { asm volatile("" : "+r"(x)::"memory"); }
DEVICE void pin(Vec<u32, 4>& x) {
  LANES(4) asm volatile("" : "+r"(x[lane])::"memory");
}
template <class T, int N> DEVICE void pin(T (&all)[N]) {
  UNROLL for (int i = 0; i < N; ++i) pin(all[i]); }

#endif
