// GEMM and implicit-GEMM convolution on Hopper. One thread feeds a ring of shared-memory stages through TMA,
// and one or two warpgroups multiply. Blocks are persistent: each takes every grid_x()-th tile.
//
// P gives the sizes batches(), m() and n(); STEPS, the count of steps of ROW_BYTES along K, and DEPTH, of instructions
// in one; the epilogue, with LANES_N lanes; the instruction multiply(), and its accumulators' type Sum; look_ahead;
// matrix_of_a and matrix_of_b, which give a batch's coordinate in each tensor map; and:
//   ROWS, COLUMNS  one warpgroup's share of a tile
//   GROUPS         warpgroups. They share each tile, or, if they PING_PONG, one multiplies while the other finishes
//   SPLIT          blocks of a cluster that share the K of one tile, and exchange their accumulators
//   SPAN           steps after which the matrix cores' sums are promoted: added to others, in full fp32
//   KEEPS_B        all of a block's tiles have the same B, which the first loads into a place after the ring
//   WINDOWS        the spatial axes of A's im2col map, or 0 for a product. A convolution's groups are the batch
//   BAND           rows of tiles that are taken column by column, so that a B too large for the cache is read less
//   PAIRED         two blocks of a cluster take tiles one above the other, and each loads half of B for both
//   ROW_SUMS       how many sums of each row of A a folded norm needs: see row_sums.py
//   TF32X3         the operands are fp32. The producer's other warps cut each stage into parts: see tf32x3.hpp
//
// A thread's accumulators are pairs of columns, eight apart. With LANES_N of 8, B's map shuffles each 32 rows so that
// four such pairs are eight adjacent columns, and the epilogue makes 16-byte accesses straight from the registers.
// Otherwise a warp's store would touch eight rows for 16 bytes each. So where columns are adjacent in memory, SPREAD
// quads trade their rows for columns first, and each store covers 8 SPREAD adjacent columns of a row.
#ifndef ANYSHAPE_GEMM_WGMMA
#define ANYSHAPE_GEMM_WGMMA

#include "nvidia/hopper.hpp"
#include "nvidia/ring.hpp"
#include "nvidia/swizzle.hpp"
#include "nvidia/tf32x3.hpp"

constexpr __device__ int between(int x, int low, int high) { return x < low ? low : x > high ? high : x; }

template <class P>
struct WgmmaGemm {
  typedef typename P::Sum Sum;
  static constexpr int TILE_M = P::PING_PONG ? P::ROWS : P::ROWS * P::GROUPS, PAIR = P::PAIRED ? 2 : 1;
  static constexpr int CLUSTER = P::SPLIT * PAIR, A_BYTES = TILE_M * P::ROW_BYTES, B_BYTES = P::COLUMNS * P::ROW_BYTES;
  static constexpr int LOADED_BYTES = A_BYTES + B_BYTES;
  static constexpr int STAGE_BYTES = P::KEEPS_B ? A_BYTES : LOADED_BYTES * (P::TF32X3 ? 2 : 1), CUTTERS = 96;
  static constexpr int RING_BYTES = P::STAGES * STAGE_BYTES, KEPT_BYTES = P::KEEPS_B ? P::STEPS * B_BYTES : 0;
  static constexpr int SLABS = P::ROWS / 64, V = P::LANES_N, ACROSS = P::COLUMNS / (4 * V),
                       VECTORS = SLABS * 2 * ACROSS;
  static constexpr int INBOX_BYTES = P::SPLIT > 1 ? TILE_M * P::COLUMNS * 4 : 0, OWN_STEPS = P::STEPS / P::SPLIT;
  static constexpr int CONSUMERS = 128 * P::GROUPS, OWN = VECTORS / P::SPLIT, PROMOTIONS = (OWN_STEPS - 1) / P::SPAN;

  // TMA is slow on rows that lie outside a tensor. So the last tile moves up from `own`, and leaves the rows above that
  // to its neighbour. If A is lower than a tile, so is its map's box.
  struct Tile {
    int batch, m, own, n;
  };

  typedef Swizzle<P::ROW_BYTES> Layout;
  typedef RingCursor<P::STAGES> Cursor;

  const P& p;
  const u32 ring = shared_offset(dynamic_shared()), inbox = ring + RING_BYTES + KEPT_BYTES;
  const Mbarrier full{inbox + INBOX_BYTES}, empty = full[P::STAGES], delivered = empty[P::STAGES];
  const Mbarrier ready = P::TF32X3 ? delivered[1] : full;
  const int rank = block_x() % CLUSTER, first = block_x() / CLUSTER, stride = grid_x() / CLUSTER;
  const int step0 = rank % P::SPLIT * P::STEPS / P::SPLIT;
  const int steps = P::STEPS % P::SPLIT ? (rank % P::SPLIT + 1) * P::STEPS / P::SPLIT - step0 : OWN_STEPS;
  const u32 tiles_n = (p.n() + P::COLUMNS - 1) / P::COLUMNS, tiles_m = (p.m() + PAIR * TILE_M - 1) / (PAIR * TILE_M);
  const int tiles = p.batches() * tiles_m * tiles_n, box_rows = minimum(TILE_M, p.m());

  DEVICE Tile tile(u32 number) const {
    const u32 top = number / (P::BAND * tiles_n) * P::BAND, rest = number - top * tiles_n;
    const u32 height = P::BAND == 1 ? 1 : minimum<u32>(P::BAND, p.batches() * tiles_m - top);
    const u32 above = top + rest % height, batch = P::BATCHED ? above / tiles_m : 0;
    const int own = ((above - batch * tiles_m) * PAIR + rank % PAIR) * TILE_M;
    return {int(batch), minimum(own, p.m() - box_rows), own, int(rest / height) * P::COLUMNS};
  }

  DEVICE u32 place_of_b(int step, int stage) const {
    return ring + (P::KEEPS_B ? RING_BYTES + step * B_BYTES : stage * STAGE_BYTES + A_BYTES);
  }

  DEVICE void load_b(const TensorMap& map, Tile t, int step, int stage) const {
    const int k = step / P::TAP_STEPS * P::CHANNELS + step % P::TAP_STEPS * P::STEP_K;
    const int half = rank % PAIR * P::COLUMNS / 2;
    const u32 to = place_of_b(step, stage) + half * P::ROW_BYTES;
    if constexpr (V == 8)
      tma_load_shuffled<P::PAIRED>(to, map, full[stage], k, (t.batch * P::B_BATCH_ROWS + t.n + half) / 32);
    else
      tma_load(to, map, full[stage], k, t.n, p.matrix_of_b(t.batch));
  }

  struct Origin {
    int x, y, z, image;
  };

  DEVICE Origin first_window(Tile t) const {
    if constexpr (P::WINDOWS) {
      const u32 line = u32(t.m) / u32(p.width()), plane = line / u32(p.height()), image = plane / u32(p.depth());
      return {int(t.m - line * p.width()) * P::STRIDE_X - P::PAD_X,
              int(line - plane * p.height()) * P::STRIDE_Y - P::PAD_Y,
              int(plane - image * p.depth()) * P::STRIDE_Z - P::PAD_Z, int(image)};
    }
    return {};
  }

  static DEVICE void load_tap(u32 to, const TensorMap& map, Mbarrier landed, int channel, Origin o, u32 tap) {
    const u16 dx = tap % P::TAPS_X * P::DILATION_X, dy = tap / P::TAPS_X % P::TAPS_Y * P::DILATION_Y;
    if constexpr (P::WINDOWS == 3)
      tma_load_im2col(to, map, landed, channel, o.x, o.y, o.z, o.image, dx, dy,
                      tap / (P::TAPS_X * P::TAPS_Y) * P::DILATION_Z);
    else
      tma_load_im2col(to, map, landed, channel, o.x, o.y, o.image, dx, dy);
  }

  DEVICE void produce(const TensorMap& a, const TensorMap& b) const {
    const u32 a_bytes = box_rows * P::ROW_BYTES;
    // Weights do not depend on the kernel before, so the first stages of them load while it still runs.
    int early = P::B_IS_WEIGHT ? (OWN_STEPS < P::STAGES ? OWN_STEPS : P::STAGES) : 0;
    for (int s = 0; s < early; ++s) {
      full[s].arrive_expecting(a_bytes + B_BYTES);
      load_b(b, tile(first), step0 + s, s);
    }
    Cursor at;
    for (int number = first; number < tiles; number += stride) {
      const Tile t = tile(number);
      const Origin origin = first_window(t);
      if (number == first) wait_for_inputs();
      for (int step = step0; step < step0 + steps; ++step, at.advance()) {
        if (early) {
          --early;
        } else {
          empty[at.stage].wait(at.phase ^ 1);
          const bool has_b = P::KEEPS_B && number != first;
          full[at.stage].arrive_expecting(a_bytes + (has_b ? 0 : B_BYTES));
          if (!has_b) load_b(b, t, step, at.stage);
        }
        const u32 to = ring + at.stage * STAGE_BYTES, tap = u32(step) / P::TAP_STEPS;
        const int k = u32(step) % P::TAP_STEPS * P::STEP_K;
        if constexpr (P::WINDOWS)
          load_tap(to, a, full[at.stage], t.batch * P::CHANNELS + k, origin, tap);
        else
          tma_load(to, a, full[at.stage], k, t.m, p.matrix_of_a(t.batch));
      }
    }
    p.look_ahead();
  }

  DEVICE void cut(int thread) const {
    Cursor at;
    for (int number = first; number < tiles; number += stride) ROLLED for (int step = 0; step < steps; ++step, at.advance()) {
        full[at.stage].wait(at.phase);
        cut_into_tf32<LOADED_BYTES, CUTTERS>(dynamic_shared() + at.stage * STAGE_BYTES, thread);
        fence_async_proxy();
        ready[at.stage].arrive();
      }
  }

  DEVICE void release(int stage) const {
    if constexpr (P::PAIRED) {
      if (thread_id() % 128 < 2) empty[stage].arrive_in_block(thread_id() % 2);
    } else if (thread_id() % 128 == 0) {
      empty[stage].arrive();
    }
  }

  typedef Sum Accumulators[SLABS][P::COLUMNS / 8][4];

  static DEVICE void multiply(Accumulators& acc, u64 a, u64 b, bool accumulate) {
    UNROLL for (int k = 0; k < P::DEPTH; ++k)
      UNROLL for (int s = 0; s < SLABS; ++s) P::multiply(acc[s], a + 4 * P::ROW_BYTES * s + 2 * k, b + 2 * k, accumulate || k);
  }

  // The last step's products are still under way when this returns.
  DEVICE void main_loop(Accumulators& acc, Cursor& at, int row0, int count) const {
    int previous = 0;
    ROLLED for (int step = 0; step < count; ++step, at.advance()) {
      const u32 stage = ring + at.stage * STAGE_BYTES;
      const u64 a = Layout::descriptor(stage + row0 * P::ROW_BYTES), b = Layout::descriptor(place_of_b(step, at.stage));
      ready[at.stage].wait(at.phase);
      wgmma_fence();
      if constexpr (P::TF32X3) {  // the small terms first, while the sum is small and so loses little
        multiply(acc, a + LOADED_BYTES / 16, b, step);
        multiply(acc, a, b + LOADED_BYTES / 16, true);
      }
      multiply(acc, a, b, step || P::TF32X3);
      wgmma_commit();
      wgmma_wait<1>();
      if (step) release(previous);
      previous = at.stage;
    }
  }

  DEVICE void drain(Accumulators& acc, const Cursor& at) const {
    wgmma_wait<0>();
    pin(acc);
    release(at.stage ? at.stage - 1 : P::STAGES - 1);
  }

  static DEVICE void add(Accumulators& to, const Accumulators& from) {
    UNROLL for (int s = 0; s < SLABS; ++s)
      UNROLL for (int j = 0; j < P::COLUMNS / 8; ++j) LANES(4) to[s][j][lane] += from[s][j][lane];
  }

  // One of a thread's VECTORS vectors. They are numbered down each column first.
  static DEVICE Vec<Sum, V> vector_of(const Accumulators& acc, int v) {
    Vec<Sum, V> x;
    LANES(V) x[lane] = acc[v / 2 % SLABS][v / (2 * SLABS) * V / 2 + lane / 2][v % 2 * 2 + lane % 2];
    return x;
  }

  // Transpose each SPREAD pairs of a thread with as many quads.
  static DEVICE void spread(Accumulators& acc) {
    UNROLL for (int distance = 1; distance < P::SPREAD; distance *= 2) {
      const bool upper = thread_id() & 4 * distance;
      UNROLL for (int s = 0; s < SLABS; ++s)
        UNROLL for (int j = 0; j < P::COLUMNS / 8; ++j) LANES(4) if (!(j & distance)) {
          Sum &low = acc[s][j][lane], &high = acc[s][j + distance][lane];
          const Sum other = shuffle_xor(upper ? low : high, 4 * distance);
          low = upper ? other : low, high = upper ? high : other;
        }
    }
  }

  // Split K: each block of the cluster finishes every SPLIT-th vector, and gets the others' parts of it in its inbox.

  static DEVICE u32 inbox_slot(int from, int i, int quad) { return (((from * OWN + i) * 2 + quad) * CONSUMERS + thread_id()) * 16; }

  DEVICE void exchange_parts(const Accumulators& acc) const {
    cluster_wait();
    UNROLL for (int v = 0; v < VECTORS; ++v) {
      const auto x = bit_cast<Vec<float, V>>(vector_of(acc, v));  // only its bits travel
      UNROLL for (int q = 0; q < V; q += 4)
        store_async(v % P::SPLIT, inbox + inbox_slot(rank, v / P::SPLIT, q / 4), delivered, x[q], x[q + 1], x[q + 2], x[q + 3]);
    }
    delivered.wait(0);
  }

  static DEVICE Vec<Sum, V> sum_of_parts(int i) {
    const char* const parts = dynamic_shared() + RING_BYTES + KEPT_BYTES;
    Vec<Sum, V> total = {};
    UNROLL for (int from = 0; from < P::SPLIT; ++from)
      UNROLL for (int q = 0; q < V; q += 4) {
        const auto part = load<4>(reinterpret_cast<const Sum*>(parts + inbox_slot(from, i, q / 4)));
        LANES(4) total[q + lane] += part[lane];
      }
    return total;
  }

  // A thread finishes OWN vectors of a tile, DOWN of them in each column. The epilogue's other operands are fetched
  // ahead, into as many registers as are left for them.
  struct Epilogue {
    static constexpr int DOWN = P::SPLIT > 1 ? 1 : 2 * SLABS * P::SPREAD;
    static constexpr int COLUMN_BYTES = sizeof(typename P::PerColumn), ELEMENT_BYTES = sizeof(typename P::PerElement);
    static constexpr int COLUMNS_AHEAD = between(P::SPARE_BYTES / (ELEMENT_BYTES > 1 ? 2 : 1) / COLUMN_BYTES, 1, OWN / DOWN);
    static constexpr int AHEAD = between((P::SPARE_BYTES - COLUMNS_AHEAD * COLUMN_BYTES) / ELEMENT_BYTES, 1, OWN);

    const P& p;
    const Tile t;
    const int own_row, rank;
    typename P::PerColumn columns[COLUMNS_AHEAD];
    typename P::PerElement elements[AHEAD];
    Vec<float, P::ROW_SUMS ? P::ROW_SUMS : 1> row_sums[DOWN];

    DEVICE Epilogue(const P& p, Tile t, int own_row, int rank) : p(p), t(t), own_row(own_row), rank(rank) {}

    DEVICE void start() {
      UNROLL for (int c = 0; c < COLUMNS_AHEAD; ++c) fetch_column(c);
      UNROLL for (int i = 0; i < AHEAD; ++i) fetch_element(i);
      if constexpr (P::ROW_SUMS > 0) sum_rows();
    }

    DEVICE P in_row(int i) const {
      P own = p;
      if constexpr (P::ROW_SUMS > 0) own.row_sums = row_sums[i % DOWN];
      return own;
    }

    DEVICE void sum_rows() {
      UNROLL for (int i = 0; i < DOWN; ++i) LANES(P::ROW_SUMS) row_sums[i][lane] = p.part_of_sum(lane, safe_row(i), thread_id() % 4);
      UNROLL for (int i = 0; i < DOWN; ++i) LANES(P::ROW_SUMS) row_sums[i][lane] = P::quad_sum(row_sums[i][lane]);
    }

    DEVICE int number(int i) const { return i * P::SPLIT + rank % P::SPLIT; }
    DEVICE int row(int i) const { return t.m + own_row + number(i) / 2 % SLABS * 64 + number(i) % 2 * 8 + number(i) / (2 * SLABS) % P::SPREAD; }
    DEVICE int vector(int i) const { return t.n / V + number(i) / (2 * SLABS * P::SPREAD) * 4 * P::SPREAD + thread_id() % (4 * P::SPREAD); }
    DEVICE int safe_row(int i) const { return minimum(row(i), p.m() - 1); }
    DEVICE int safe_vector(int i) const { return P::WHOLE_TILES_N ? vector(i) : minimum(vector(i), (p.n() - 1) / V); }
    DEVICE void fetch_column(int c) { p.fetch_column(t.batch, safe_vector(c * DOWN), columns[c % COLUMNS_AHEAD]); }
    DEVICE void fetch_element(int i) { p.fetch_element(t.batch, safe_row(i), safe_vector(i), elements[i % AHEAD]); }

    DEVICE void finish(int i, const Vec<Sum, V>& total) {
      const bool live = t.own <= row(i) && row(i) < p.m() && vector(i) == safe_vector(i);
      in_row(i).finish(t.batch, safe_row(i), safe_vector(i), total, live, columns[i / DOWN % COLUMNS_AHEAD], elements[i % AHEAD]);
      if (i + AHEAD < OWN) fetch_element(i + AHEAD);
      if (i % DOWN == DOWN - 1 && i / DOWN + COLUMNS_AHEAD < OWN / DOWN) fetch_column(i / DOWN + COLUMNS_AHEAD);
    }
  };

  DEVICE void consume() const {
    constexpr int TEAMS = P::PING_PONG ? 2 : 1;  // of warpgroups, each with tiles of its own
    const int group = warpgroup(), row0 = P::PING_PONG ? 0 : group * P::ROWS;
    const int own_row = row0 + thread_id() % 128 / 32 * 16 + thread_id() % 32 / (4 * P::SPREAD) * P::SPREAD;
    Cursor at;
    if (P::PING_PONG && group) at.advance(OWN_STEPS);
    wait_for_inputs();
    for (int number = first + group % TEAMS * stride; number < tiles; number += TEAMS * stride) {
      Epilogue epilogue(p, tile(number), own_row, rank);
      if constexpr (PROMOTIONS == 0) epilogue.start();  // otherwise its registers hold the promoted sums
      Accumulators acc, promoted = {};
      if (P::PING_PONG && number != first) named_barrier_sync(group);
      ROLLED for (int span = 0; span < PROMOTIONS; ++span) {
        main_loop(acc, at, row0, P::SPAN);
        drain(acc, at);
        add(promoted, acc);
      }
      main_loop(acc, at, row0, steps - PROMOTIONS * P::SPAN);
      if (P::PING_PONG && number + stride < tiles) named_barrier_arrive(1 - group);
      drain(acc, at);
      if constexpr (PROMOTIONS > 0) {
        add(acc, promoted);
        pin(acc);
        epilogue.start();
      }
      if (P::PING_PONG) at.advance(OWN_STEPS);

      if constexpr (P::SPLIT > 1) exchange_parts(acc);
      spread(acc);
      UNROLL for (int i = 0; i < OWN; ++i) {
        if constexpr (P::SPLIT > 1) epilogue.finish(i, sum_of_parts(i));
        else epilogue.finish(i, vector_of(acc, i));
      }
    }
  }
};

template <class P>
DEVICE void gemm_wgmma(const P p, const TensorMap& a, const TensorMap& b) {
  typedef WgmmaGemm<P> Gemm;
  const Gemm gemm{p};
  if (thread_id() == Gemm::CONSUMERS) {
    prefetch_map(a);
    prefetch_map(b);
    UNROLL for (int s = 0; s < P::STAGES; ++s) {
      gemm.full[s].init(1);
      gemm.empty[s].init((P::PING_PONG ? 1 : P::GROUPS) * Gemm::PAIR);
      if (P::TF32X3) gemm.ready[s].init(Gemm::CUTTERS);
    }
    if (P::SPLIT > 1) {
      gemm.delivered.init(1);
      gemm.delivered.arrive_expecting(Gemm::INBOX_BYTES);
    }
    fence_mbarrier_init();
  }
  barrier();
  if (Gemm::CLUSTER > 1) cluster_arrive();
  if (P::PAIRED) cluster_wait();
  if (thread_id() >= Gemm::CONSUMERS) {
    if (P::MOVES_REGISTERS) setmaxnreg_dec<40>();
    if (thread_id() == Gemm::CONSUMERS) gemm.produce(a, b);
    if (const int cutter = thread_id() - Gemm::CONSUMERS - 32; P::TF32X3 && cutter >= 0) gemm.cut(cutter);
  } else {
    if (P::MOVES_REGISTERS) setmaxnreg_inc<232>();
    gemm.consume();
  }
  if (P::PAIRED) {  // the other block may still signal this one's mbarriers
    cluster_arrive();
    cluster_wait();
  }
}

#endif
