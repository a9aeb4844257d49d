// A model of the NVIDIA instructions that our templates use, so that g++ can run them: it stands in for nvidia.hpp,
// ampere.hpp and hopper.hpp. The layouts follow the PTX manual. A cluster's threads are fibers that poll when they
// wait. Asynchronous operations land as late as they may, so a missing wait gives a wrong result. It follows the
// emulator's fiber.hpp.
#define ANYSHAPE_PLATFORM
#define ANYSHAPE_AMPERE
#define ANYSHAPE_HOPPER
#include <math.h>
#include <string.h>

#include <deque>
#include <functional>
#include <map>
#include <vector>

#define DEVICE inline
#define __device__
#define __grid_constant__
#define KERNEL(threads, blocks) void
#define SHARED static
#define UNROLL
#define COPY_BYTES memcpy
#define DECLARE_LIBM(name) \
  inline float libm_##name(float x) { return name##f(x); }

typedef std::vector<std::function<void()>> Batch;
struct Phase {
  int arrivals, pending, bytes;
  u32 number;
};
struct Meeting {
  int here = 0, round = 0;
};
struct Block {
  std::vector<char> shared;
  std::map<u32, Phase> mbarriers;
  Meeting barrier, named[3], groups[3], warps[32];
  u32 lanes[32][32][6];
};
struct Thread {
  Context context;
  int id, rank, cluster_round;
  bool done;
  Batch open;
  std::deque<Batch> committed;
};
struct {
  std::vector<Block> blocks;
  Meeting cluster;
  Thread* me;
  Context home;
  int first, block_y, grid, threads;
  long events;
  std::function<void()> kernel;
} sim;

inline Block& block() { return sim.blocks[sim.me->rank]; }
template <class Ready> void until(Ready ready) {
  while (!ready()) sim.me->context.switch_to(sim.home);
  ++sim.events;
}
inline int arrive(Meeting& m, int count) {
  const int round = m.round;
  if (++m.here == count) m.here = 0, ++m.round;
  return ++sim.events, round;
}
inline void meet(Meeting& m, int count) {
  until([&, round = arrive(m, count)] { return m.round != round; });
}
inline void commit() { sim.me->committed.push_back(std::move(sim.me->open)), sim.me->open = {}; }
inline void drain(size_t pending) {
  for (auto& queue = sim.me->committed; queue.size() > pending; queue.pop_front())
    for (auto& operation : queue.front()) operation();
}

// nvidia.hpp

inline int thread_id() { return sim.me->id; }
inline int block_x() { return sim.first + sim.me->rank; }
inline int block_y() { return sim.block_y; }
inline int grid_x() { return sim.grid; }
inline void barrier() { meet(block().barrier, sim.threads); }
inline char* dynamic_shared() { return block().shared.data(); }
inline void wait_for_inputs() {}
inline void start_next_kernel() {}
inline void prefetch_span(const void*, u32, u32) {}
inline void prefetch_line(const void*) {}
DEVICE void keep_whole(u32&) {}
inline int afresh(int x) { return x; }
inline float to_f32(f16 x) { return __builtin_bit_cast(_Float16, x); }
inline f16 to_f16(float x) { return __builtin_bit_cast(f16, _Float16(x)); }
inline float max_number(float a, float b) { return fmaxf(a, b); }
inline float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }
inline float fast_exp2(float x) { return exp2f(x); }
inline float fast_reciprocal(float x) { return 1 / x; }
inline float fast_sqrt(float x) { return sqrtf(x); }
inline float fast_tanh(float x) { return tanhf(x); }

// Each lane offers some words, and then `read` sees those of the whole warp.
template <class Read> void exchange(const void* mine, int bytes, Read read) {
  const int warp = thread_id() / 32;
  memcpy(block().lanes[warp][thread_id() % 32], mine, bytes);
  meet(block().warps[warp], 32);
  read(block().lanes[warp], thread_id() % 32);
  meet(block().warps[warp], 32);
}
inline u32 shuffle_xor_bits(u32 x, int mask) {
  return exchange(&x, 4, [&](auto all, int l) { x = all[l ^ mask][0]; }), x;
}

template <class... Operands> void ptx(const char* text, const Operands&...);

#include "common.hpp"

// An 8-bit float, by the definition of its format.
inline float fp8_value(u8 code, bool is_e4m3) {
  const int bits = is_e4m3 ? 3 : 2, size = code & 127, exponent = size >> bits, fraction = size % (1 << bits);
  float value = ldexpf(fraction + (exponent ? 1 << bits : 0), (exponent ?: 1) - (is_e4m3 ? 7 : 15) - bits);
  if (is_e4m3 ? size == 127 : exponent == 31) value = fraction ? NAN : INFINITY;
  return code & 128 ? -value : value;
}

// c and 32 products of fp8. As measured on sm_89 and sm_90 by the authors of MMA-Sim, each term is cut to 13 bits below
// the largest exponent, and the sum to 13 bits of fraction.
inline float short_sum(float c, const float* a, const float* b) {
  int top = c ? ilogbf(c) : -126;
  for (int k = 0; k < 32; ++k) top = a[k] * b[k] ? maximum(top, ilogbf(a[k]) + ilogbf(b[k])) : top;
  const double scale = ldexp(1, 13 - top);
  double sum = trunc(c * scale);
  for (int k = 0; k < 32; ++k) sum += trunc(a[k] * b[k] * scale);
  return bit_cast<float>(bit_cast<u32>(float(sum / scale)) >> 10 << 10);
}

// ampere.hpp

inline int warp_id() { return thread_id() / 32; }
inline bool any_lane(bool x) { return team_reduce<Max, 32, 1, 32>(u32(x)); }
template <int BYTES = 16> void cp_async(void* to, const void* from, bool there) {
  if (u64(to) % BYTES || (there && u64(from) % BYTES)) __builtin_trap();
  sim.me->open.push_back([=] { there ? memcpy(to, from, BYTES) : memset(to, 0, BYTES); });
}
inline void cp_async_commit() { commit(); }
template <int PENDING> void cp_async_wait() { drain(PENDING); }

template <bool TRANSPOSED> Vec<u32, 4> ldmatrix(const void* row) {
  Vec<u16, 8> x;
  exchange(row, 16, [&](auto all, int l) {
    for (int i = 0; i < 8; ++i) {
      const int outer = l / 4, inner = l % 4 * 2 + i % 2;
      x[i] = reinterpret_cast<u16*>(all[i / 2 * 8 + (TRANSPOSED ? inner : outer)])[TRANSPOSED ? outer : inner];
    }
  });
  return bit_cast<Vec<u32, 4>>(x);
}

template <class T> void mma(T, float (&d)[4], const Vec<u32, 4>& a, u32 b0, u32 b1) {
  const u32 mine[] = {a[0], a[1], a[2], a[3], b0, b1};
  exchange(mine, 24, [&](auto all, int l) {
    auto at = [&](int line, int k, int word) {
      return to_f32(reinterpret_cast<T*>(&all[line * 4 + k % 8 / 2][word])[k % 2]);
    };
    for (int i = 0; i < 4; ++i)
      for (int k = 0; k < 16; ++k) d[i] += at(l / 4, k, i / 2 + k / 8 * 2) * at(l % 4 * 2 + i % 2, k, 4 + k / 8);
  });
}

// hopper.hpp

struct TensorMap {
  i64 im2col, address, offset, type, rank, swizzle, dims[5], strides[4], box[5], steps[5], lower[3], upper[3];
};
inline u32 shared_offset(const void* p) { return static_cast<const char*>(p) - dynamic_shared(); }
inline u32 swizzled(u32 at, int bytes) { return at ^ (at >> 7) % (bytes / 16) << 4; }
inline void prefetch_map(const TensorMap&) {}
inline void fence_mbarrier_init() {}
inline void cluster_arrive() { sim.me->cluster_round = arrive(sim.cluster, sim.threads * sim.blocks.size()); }
inline void cluster_wait() {
  until([] { return sim.cluster.round != sim.me->cluster_round; });
}

struct Mbarrier {
  u32 at;
  Mbarrier operator[](int i) const { return {at + 8 * i}; }
  void change(int rank, int arrivals, int bytes) const {
    Phase& p = sim.blocks[rank].mbarriers.at(at);
    p.pending -= arrivals, p.bytes += bytes, ++sim.events;
    if (!p.pending && !p.bytes) p.pending = p.arrivals, ++p.number;
  }
  void init(int arrivals) const { block().shared.at(at + 7), block().mbarriers[at] = {arrivals, arrivals, 0, 0}; }
  void arrive() const { change(sim.me->rank, 1, 0); }
  void arrive_in_block(int rank) const { change(rank, 1, 0); }
  void arrive_expecting(u32 bytes) const { change(sim.me->rank, 1, bytes); }
  void wait(u32 parity) const {
    until([&] { return block().mbarriers.at(at).number % 2 != parity; });
  }
};

inline void store_async(int rank, u32 to, Mbarrier mbarrier, float a, float b, float c, float d) {
  const float four[] = {a, b, c, d};
  memcpy(&sim.blocks[rank].shared.at(to), four, 16), mbarrier.change(rank, 0, -16);
}

// Copy `rows` rows. `step` moves the coordinates `at` on to the next row.
template <class Step>
void copy_rows(int rank, u32 to, const TensorMap& m, Mbarrier mbarrier, int rows, std::vector<i64> at, Step step) {
  const int bytes = 16 << m.swizzle, size = bytes / m.box[0];
  for (int row = 0; row < rows; ++row, step(at)) {
    i64 from = m.address + m.offset;
    bool inside = true;
    for (int axis = 1; axis < m.rank; ++axis)
      from += at[axis] * m.strides[axis - 1], inside &= 0 <= at[axis] && at[axis] < m.dims[axis];
    for (int i = 0; i < m.box[0]; ++i) {
      char* const place = &sim.blocks[rank].shared.at(swizzled(to + row * bytes + i * size, bytes));
      inside&& at[0] + i < m.dims[0] ? memcpy(place, (char*)from + (at[0] + i) * size, size) : memset(place, 0, size);
      if (m.type == 11) *(u32*)place = (*(u32*)place + 0x1000) >> 13 << 13;  // to the nearest tf32
    }
  }
  mbarrier.change(rank, 0, -bytes * rows);
}

inline void copy_box(int rank, u32 to, const TensorMap& m, Mbarrier mbarrier, std::vector<i64> start) {
  int rows = 1;
  for (int axis = 1; axis < m.rank; ++axis) rows *= m.box[axis];
  copy_rows(rank, to, m, mbarrier, rows, start, [&](auto& at) {
    for (int axis = 1; axis < m.rank && ++at[axis] == start[axis] + m.box[axis]; ++axis) at[axis] = start[axis];
  });
}
inline void tma_load(u32 to, const TensorMap& m, Mbarrier mbarrier, int x, int y, int z) {
  copy_box(sim.me->rank, to, m, mbarrier, {x, y, z});
}
inline void tma_load(u32 to, const TensorMap& m, Mbarrier mbarrier, int c, int x, int y, int z, int image) {
  copy_box(sim.me->rank, to, m, mbarrier, {c, x, y, z, image});
}
template <bool PAIR> void tma_load_shuffled(u32 to, const TensorMap& m, Mbarrier mbarrier, int x, int y) {
  for (int i = 0; i <= PAIR; ++i) copy_box(PAIR ? i : sim.me->rank, to, m, mbarrier, {x, 0, 0, 0, y});
}
inline void copy_windows(u32 to, const TensorMap& m, Mbarrier mbarrier, std::vector<i64> start, std::vector<i64> tap) {
  for (size_t i = 0; i < tap.size(); ++i) start[1 + i] += tap[i];
  copy_rows(sim.me->rank, to, m, mbarrier, m.box[1], start, [&](auto& at) {
    for (size_t i = 0; i < tap.size(); at[1 + i] = m.lower[i] + tap[i], ++i)
      if ((at[1 + i] += m.steps[1 + i]) - tap[i] < m.dims[1 + i] + m.upper[i]) return;
    ++at.back();
  });
}
inline void tma_load_im2col(u32 to, const TensorMap& m, Mbarrier mbarrier, int c, int x, int y, int image, u16 dx,
                            u16 dy) {
  copy_windows(to, m, mbarrier, {c, x, y, image}, {dx, dy});
}
inline void tma_load_im2col(u32 to, const TensorMap& m, Mbarrier mbarrier, int c, int x, int y, int z, int image,
                            u16 dx, u16 dy, u16 dz) {
  copy_windows(to, m, mbarrier, {c, x, y, z, image}, {dx, dy, dz});
}

inline int warpgroup() { return thread_id() / 128; }
inline bool elect_one() { return thread_id() % 32 == 0; }
inline void named_barrier_sync(int group) { meet(block().named[group], 256); }
inline void named_barrier_arrive(int group) { arrive(block().named[group], 256); }
inline void warpgroup_barrier(int group) { meet(block().groups[group], 128); }
template <int>
void setmaxnreg_dec() {}
template <int>
void setmaxnreg_inc() {}
inline void fence_async_proxy() {}
inline void wgmma_fence() {}
inline void wgmma_commit() { commit(); }
template <class T, int N> void pin(T (&)[N]) {}
template <int PENDING> void wgmma_wait() {  // a warpgroup's products finish together
  drain(PENDING);
  meet(block().warps[16 + warpgroup()], 128);
}

// An element of a described matrix. `line` runs along M or N, and it is innermost if the matrix is `transposed`.
template <class T, class Sum> Sum described(u64 matrix, int line, int k, bool transposed = false) {
  const u32 start = (matrix & 0x3fff) << 4, leading = (matrix >> 16 & 0x3fff) << 4,
            stride = (matrix >> 32 & 0x3fff) << 4;
  const u32 span = 256 >> (matrix >> 62), outer = transposed ? k : line, inner = (transposed ? line : k) * sizeof(T);
  const u32 at = start + outer / 8 * stride + outer % 8 * span + inner / span * leading + inner % span;
  const T x = *(T*)&block().shared.at(at ^ (at >> 7 & (span / 16 - 1)) << 4);
  if constexpr (is_fp8<T>()) {
    static const auto values = [] {
      Vec<float, 256> all;
      LANES(256) all[lane] = fp8_value(lane, is_e4m3<T>());
      return all;
    }();
    return values[x.bits];
  }
  if constexpr (sizeof(T) == 4) return bit_cast<float>(bit_cast<u32>(x) >> 13 << 13);
  return summand<Sum>(x);
}

// `a(h, k)` is the element of A in the upper or lower of this thread's two rows.
template <class T, class Sum, int N, class A> void start_product(Sum (&d)[N][4], A a, u64 b, int accumulate,
                                                                 bool transposed) {
  sim.me->open.push_back([=, &d] {
    if (!accumulate) memset(d, 0, sizeof d);
    if constexpr (is_fp8<T>()) {
      float rows[2][32], column[32];
      LANES(64) rows[lane / 32][lane % 32] = a(lane / 32, lane % 32);
      for (int j = 0; j < 2 * N; ++j) {
        LANES(32) column[lane] = described<T, Sum>(b, j / 2 * 8 + thread_id() % 4 * 2 + j % 2, lane);
        LANES(2) d[j / 2][2 * lane + j % 2] = short_sum(d[j / 2][2 * lane + j % 2], rows[lane], column);
      }
      return;
    }
    for (int k = 0; k < 32 / sizeof(T); ++k) {
      const Sum upper = a(0, k), lower = a(1, k);
      for (int j = 0; j < N; ++j)
        for (int i = 0; i < 2; ++i) {
          const Sum x = described<T, Sum>(b, 8 * j + thread_id() % 4 * 2 + i, k, transposed);
          d[j][i] += upper * x, d[j][2 + i] += lower * x;
        }
    }
  });
}

// A holds T and B holds U. Integer accumulators lie as float ones do, but past N = 32 there are only multiples of 16.
template <class T, class U, class Sum, int N> void wgmma(Sum (&d)[N][4], u64 a, u64 b, int accumulate, bool) {
  static_assert(!is_byte<T>() || N <= 4 || N % 2 == 0);
  const int row = thread_id() % 128 / 32 * 16 + thread_id() % 32 / 4;
  start_product<U>(d, [=](int h, int k) { return described<T, Sum>(a, row + 8 * h, k); }, b, accumulate, false);
}

template <class T, class, int N> void wgmma(float (&d)[N][4], const Vec<u32, 4>& a, u64 b, int accumulate,
                                            bool transposed) {
  Vec<Vec<float, 16>, 2> rows;
  exchange(&a, 16, [&](auto all, int l) {
    for (int h = 0; h < 2; ++h)
      for (int k = 0; k < 16; ++k)
        rows[h][k] = to_f32(reinterpret_cast<T*>(&all[l / 4 * 4 + k % 8 / 2][h + k / 8 * 2])[k % 2]);
  });
  start_product<T>(d, [=](int h, int k) { return rows[h][k]; }, b, accumulate, transposed);
}

struct Argument {
  u64 word;
  template <class T> operator T() const { return __builtin_bit_cast(T, word); }
};

// `geometry` is as in gpu/abi.py. Returns false on a deadlock.
inline bool simulate(const i64* geometry, std::function<void()> kernel) {
  constexpr size_t STACK = 64 << 10;
  const int cluster = geometry[4];
  sim.grid = geometry[0], sim.threads = geometry[2], sim.kernel = kernel;
  std::vector<Thread> threads(cluster * sim.threads);
  std::vector<char> stacks(STACK * threads.size());
  for (sim.block_y = 0; sim.block_y < geometry[1]; ++sim.block_y)
    for (sim.first = 0; sim.first < sim.grid; sim.first += cluster) {
      sim.blocks.assign(cluster, Block{std::vector<char>(geometry[3], -1)}), sim.cluster = {};
      for (size_t i = 0; i < threads.size(); ++i) {
        Thread& t = threads[i] = {{}, int(i % sim.threads), int(i / sim.threads)};
        t.context.prepare(&stacks[i * STACK], STACK - i % 64 * 64, [] {
          sim.kernel(), sim.me->done = true, ++sim.events;
          sim.me->context.switch_to(sim.home);
        });
      }
      for (long before = -1; before != sim.events;) {
        before = sim.events;
        for (Thread& t : threads)
          if (!t.done) sim.home.switch_to((sim.me = &t)->context);
      }
      for (Thread& t : threads)
        if (!t.done) return false;
    }
  return true;
}
