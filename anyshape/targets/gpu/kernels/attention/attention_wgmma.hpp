// Flash attention on Hopper, for many queries: warp-specialised and persistent.
//
// Three producer warps feed Q, K and V through TMA. Each of GROUPS consumer warpgroups takes 64 queries, and KEYS keys
// a step. In a step it starts this step's Q·Kᵀ and the last step's P·V together, and works on the softmax while they
// run. The pipeline does not drain between tiles of queries: a tile's last P·V goes with the next one's first Q·Kᵀ.
// With PING_PONG, the warpgroups start their products in a fixed order, so that their softmaxes do not coincide.
//
// P gives the head sizes D and E; batches(); the instructions multiply_keys and multiply_values; key_start and
// value_start, a batch's coordinate in its tensor map; query_start if Q_BY_TMA, and otherwise load_q; it and the
// epilogue have eight lanes; and the score. Where all of a tile's ranges are solid the score is only `unmasked`, and if
// that is SCALED, only a factor.
#ifndef ANYSHAPE_ATTENTION_WGMMA
#define ANYSHAPE_ATTENTION_WGMMA

#include "kernels/attention/fragment_softmax.hpp"
#include "nvidia/hopper.hpp"
#include "nvidia/ring.hpp"
#include "nvidia/swizzle.hpp"

// Stages of ROWS rows of WIDTH 16-bit numbers, in panels of 64 columns, and the mbarriers that guard them.
template <int STAGES, int ROWS, int WIDTH>
struct OperandRing {
  typedef RingCursor<STAGES> Cursor;
  static constexpr int PANELS = (WIDTH + 63) / 64, PANEL_BYTES = ROWS * 128, BYTES = PANELS * PANEL_BYTES;

  const u32 start;
  const Mbarrier full, empty = full[STAGES];

  DEVICE u32 end() const { return start + STAGES * BYTES; }
  DEVICE u32 stage(Cursor at) const { return start + at.stage * BYTES; }
  DEVICE void await_full(Cursor at) const { full[at.stage].wait(at.phase); }
  DEVICE void await_empty(Cursor at) const { empty[at.stage].wait(at.phase ^ 1); }

  DEVICE void init(int producers, int consumers) const {
    UNROLL for (int s = 0; s < STAGES; ++s) full[s].init(producers), empty[s].init(consumers);
  }

  // By one thread.
  DEVICE void load(Cursor at, const TensorMap& map, int row, int batch_start) const {
    full[at.stage].arrive_expecting(BYTES);
    UNROLL for (int i = 0; i < PANELS; ++i) tma_load(stage(at) + i * PANEL_BYTES, map, full[at.stage], 64 * i, row, batch_start);
  }

  // By every consumer warp.
  DEVICE void release(Cursor& at) const {
    if (thread_id() % 32 == 0) empty[at.stage].arrive();
    at.advance();
  }
};

template <class P>
struct WgmmaAttention {
  typedef typename P::T T;
  static constexpr int QUERIES = 64 * P::GROUPS, KEYS = P::KEYS, CONSUMERS = 128 * P::GROUPS;
  typedef OperandRing<P::Q_STAGES, QUERIES, P::D> QueryRing;
  typedef OperandRing<P::STAGES, KEYS, P::D> KeyRing;
  typedef OperandRing<P::STAGES, KEYS, P::E> ValueRing;
  typedef FragmentSoftmax<T, KEYS / 8> Softmax;
  typedef typename Softmax::Scores Scores;
  typedef float Accumulators[P::E / 8][4];
  static constexpr int RANGES_AT = P::Q_STAGES * QueryRing::BYTES + P::STAGES * (KeyRing::BYTES + ValueRing::BYTES);
  static constexpr int MBARRIERS_AT = RANGES_AT + P::RANGED * P::Q_STAGES * (QUERIES + 1) * sizeof(KeyRange);

  struct Tile { int batch, m0; };

  const P& p;
  const u32 base = shared_offset(dynamic_shared());
  const QueryRing q{base, {base + MBARRIERS_AT}};
  const KeyRing k{q.end(), q.empty[P::Q_STAGES]};
  const ValueRing v{k.end(), k.empty[P::STAGES]};
  const u32 tiles_m = (p.m() + QUERIES - 1) / QUERIES, tiles = p.batches() * tiles_m;

  // Each query's range of keys, and then their hull. They travel with Q.
  static DEVICE KeyRange* ranges(int stage) {
    return reinterpret_cast<KeyRange*>(dynamic_shared() + RANGES_AT) + stage * (QUERIES + 1);
  }

  // The schedule. Under a causal mask a tile's work grows with its position, so a head's tiles are numbered from both
  // ends inwards, and a block takes them in pairs. Heads stay in order, for the cache's sake.

  DEVICE u32 tile_number(u32 round) const {
    const u32 blocks = grid_x();
    const bool paired = P::RANGED && (round | 1) * blocks < tiles;
    return paired ? (round & ~1) * blocks + 2 * block_x() + round % 2 : round * blocks + block_x();
  }

  DEVICE Tile tile(u32 number) const {
    const u32 batch = number / tiles_m, i = number - batch * tiles_m;
    return {int(batch), int(!P::RANGED ? i : i % 2 ? i / 2 : tiles_m - 1 - i / 2) * QUERIES};
  }

  // The producers

  DEVICE void produce_queries(const TensorMap& map) const {
    typename QueryRing::Cursor at;
    for (u32 round = 0; tile_number(round) < tiles; ++round, at.advance()) {
      const Tile t = tile(tile_number(round));
      q.await_empty(at);
      if constexpr (P::Q_BY_TMA)
        if (thread_id() % 32 == 0) q.load(at, map, t.m0, p.query_start(t.batch));
      if constexpr (P::RANGED) {
        KeyRange* const to = ranges(at.stage);
        const KeyRange hull = hull_of_rows<QUERIES>(p, t.batch, t.m0, [&](int i, KeyRange own) { to[i] = own; });
        if (thread_id() % 32 == 0) to[QUERIES] = hull;
      }
      q.full[at.stage].arrive();
    }
  }

  template <class Ring, class Start>
  DEVICE void produce_keys(const Ring& ring, const TensorMap& map, Start batch_start) const {
    typename Ring::Cursor at;
    for (u32 round = 0; tile_number(round) < tiles; ++round) {
      const Tile t = tile(tile_number(round));
      const KeyRange hull = P::RANGED ? hull_of_rows<QUERIES>(p, t.batch, t.m0, [](int, KeyRange) {}) : KeyRange{0, p.n()};
      if (thread_id() % 32) continue;
      const int start = batch_start(t.batch);
      for (int n0 = hull.first; n0 < hull.stop; n0 += KEYS, at.advance()) {
        ring.await_empty(at);
        ring.load(at, map, n0, start);
      }
    }
  }

  DEVICE void produce(const TensorMap& q_map, const TensorMap& k_map, const TensorMap& v_map) const {
    const int warp = warp_id() % 4;
    if (warp == 0) produce_queries(q_map);
    if (warp == 1) produce_keys(k, k_map, [&](int batch) { return p.key_start(batch); });
    if (warp == 2) produce_keys(v, v_map, [&](int batch) { return p.value_start(batch); });
  }

  // The consumers. A thread has the queries `row()` and `row() + 8` of a tile.

  static DEVICE int row() { return u32(thread_id()) / 32 * 16 + u32(thread_id()) % 32 / 4; }

  // For queries that the kernel computes, as with a rotary embedding.
  DEVICE void fill_queries(Tile t, int group) const {
    constexpr int ACROSS = (P::D + 15) / 16 * 2;
    UNROLL for (int i = 0; i < ACROSS / 2; ++i) {
      const u32 at = u32(thread_id()) % 128 + 128 * i, line = 64 * group + at / ACROSS, vector = at % ACROSS;
      const u32 place = vector / 8 * QueryRing::PANEL_BYTES + Swizzle<128>::place(128 * line + vector % 8 * 16);
      store(reinterpret_cast<T*>(dynamic_shared() + place), p.load_q(t.batch, t.m0 + line, vector));
    }
    fence_async_proxy();
    warpgroup_barrier(group);
  }

  static DEVICE void start_scores(Scores& scores, u32 queries, u32 keys) {
    const u64 a = Swizzle<128>::descriptor(queries), b = Swizzle<128>::descriptor(keys);
    wgmma_fence();
    UNROLL for (int d = 0; d < (P::D + 15) / 16; ++d)
      P::multiply_keys(scores, a + d / 4 * QueryRing::PANEL_BYTES / 16 + d % 4 * 2, b + d / 4 * KeyRing::PANEL_BYTES / 16 + d % 4 * 2, d);
    wgmma_commit();
  }

  static DEVICE void start_weighing(Accumulators& acc, const typename Softmax::Weights& weights, u32 values, bool adds) {
    const u64 b = Swizzle<128>::descriptor(values, ValueRing::PANEL_BYTES);
    wgmma_fence();
    UNROLL for (int j = 0; j < KEYS / 16; ++j) P::multiply_values(acc, weights[j], b + 128 * j, j || adds);
    wgmma_commit();
  }

  // Where a consumer thread is in a tile's keys.
  struct Sweep {
    int n0, stop, solid;
    int firsts[2], stops[2];  // of its own two queries
  };

  DEVICE Sweep begin_sweep(int stage) const {
    if constexpr (!P::RANGED) return {0, p.n(), true, {0, 0}, {p.n(), p.n()}};
    const KeyRange hull = ranges(stage)[QUERIES], upper = ranges(stage)[row()], lower = ranges(stage)[row() + 8];
    return {hull.first, hull.stop, hull.solid, {upper.first, lower.first}, {upper.stop, lower.stop}};
  }

  // Turn a step's products into scores, but for the factor that this returns.
  DEVICE float apply_score(Scores& scores, Tile t, const Sweep& s) const {
    const int key0 = s.n0 + thread_id() % 4 * 2;
    if (P::RANGED && !s.solid) {
      UNROLL for (int j = 0; j < KEYS / 8; ++j)
        LANES(4) scores[j][lane] = score_now(p, t.batch, t.m0 + row() + lane / 2 * 8, key0 + 8 * j + lane % 2, scores[j][lane]);
      return 1;
    }
    if constexpr (!P::SCALED) UNROLL for (int j = 0; j < KEYS / 8; ++j) LANES(4) scores[j][lane] = p.unmasked(scores[j][lane]);
    const bool edge = s.n0 < maximum(s.firsts[0], s.firsts[1]) || s.n0 + KEYS > minimum(s.stops[0], s.stops[1]);
    if (P::RANGED ? any_lane(edge) : edge)
      UNROLL for (int h = 0; h < 2; ++h) {
        const int low = s.firsts[h] - key0, high = s.stops[h] - key0;
        UNROLL for (int j = 0; j < KEYS / 8; ++j)
          UNROLL for (int i = 0, at = 8 * j; i < 2; ++i, ++at)
            scores[j][2 * h + i] = hidden_unless((!P::RANGED || at >= low) && at < high, scores[j][2 * h + i]);
      }
    return P::SCALED ? p.unmasked(1) : 1;
  }

  // Between the threads whose numbers differ by DISTANCE, swap the upper half of one's pairs for the lower of the other's.
  template <int DISTANCE>
  static DEVICE void swap_pairs(Vec<float, 8>& x) {
    const bool upper = thread_id() & DISTANCE;
    LANES(8) if (!(lane / 2 & DISTANCE)) {
      float &low = x[lane], &high = x[lane + 2 * DISTANCE];
      const float other = shuffle_xor(upper ? low : high, DISTANCE);
      low = upper ? other : low, high = upper ? high : other;
    }
  }

  // A quad transposes each four fragments, so that a thread has eight adjacent columns and stores 16 bytes at once.
  DEVICE void epilogue(Tile t, const Accumulators& acc, const float (&sums)[2]) const {
    constexpr int FRAGMENTS = P::E / 8, VECTORS = (FRAGMENTS + 3) / 4;
    UNROLL for (int h = 0; h < 2; ++h) {
      const float sum = team_reduce<Add, 4, 1, 32>(sums[h]);
      Vec<float, 8> x[VECTORS];
      UNROLL for (int i = 0; i < VECTORS; ++i) {
        LANES(8) x[i][lane] = acc[minimum(4 * i + lane / 2, FRAGMENTS - 1)][2 * h + lane % 2];
        swap_pairs<1>(x[i]);
        swap_pairs<2>(x[i]);
      }
      if (const int m = t.m0 + row() + 8 * h; m < p.m())
        UNROLL for (int i = 0; i < VECTORS; ++i) finish_attention(p, t.batch, m, 4 * i + u32(thread_id()) % 4, x[i], sum);
    }
  }

  // The first step has no weights yet, and the last no keys. Their products run all the same, on whatever is there,
  // since a wgmma under a condition makes the compiler wait for each one. Nothing reads those results.
  DEVICE void consume() const {
    const int group = warpgroup();
    typename QueryRing::Cursor q_at;
    typename KeyRing::Cursor k_at, v_at;
    Accumulators acc = {};
    typename Softmax::Weights weights = {};
    Softmax softmax;
    Sweep sweep;
    Tile t, weighed;  // the tiles of this step's keys, and of the accumulators
    bool begins = true, has_weights = false, adds = false;
    if (P::PING_PONG && group == P::GROUPS - 1) named_barrier_arrive(0);
    for (u32 round = 0;;) {
      const bool has_keys = !begins || tile_number(round) < tiles;
      if (begins && has_keys) {
        t = tile(tile_number(round++));
        if constexpr (!P::Q_BY_TMA) fill_queries(t, group);
        q.await_full(q_at);
        sweep = begin_sweep(q_at.stage);
      }
      if (has_keys) k.await_full(k_at);

      Scores scores;
      if (P::PING_PONG) named_barrier_sync(group);
      pin(acc);
      pin(weights);
      start_scores(scores, (P::Q_BY_TMA ? q.stage(q_at) : q.start) + group * 64 * 128, k.stage(k_at));
      if (has_weights) v.await_full(v_at);
      start_weighing(acc, weights, v.stage(v_at), adds);
      if (P::PING_PONG && (has_keys || group < P::GROUPS - 1)) named_barrier_arrive(group < P::GROUPS - 1 ? group + 1 : 0);
      wgmma_wait<1>();
      pin(scores);

      const float sums[2] = {softmax.rows[0].sum, softmax.rows[1].sum};
      const bool ends = sweep.n0 + KEYS >= sweep.stop;
      float decay[2];
      bool decays = false;
      if (has_keys) {
        k.release(k_at);
        if (ends) q.release(q_at);
        if (begins) softmax = {};
        const float unit = apply_score(scores, t, sweep);
        softmax.follow_max(scores, unit, [&](int h, float factor) { decay[h] = factor, decays = !begins; });
        softmax.exponentiate(scores, unit);
      }
      wgmma_wait<0>();
      pin(acc);
      pin(weights);

      if (has_weights) v.release(v_at);
      Softmax::narrow(scores, weights);
      if (decays) UNROLL for (int h = 0; h < 2; ++h) scale_row(acc, h, decay[h]);
      if (begins && has_weights) epilogue(weighed, acc, sums);
      if (!has_keys) return;
      weighed = t, has_weights = true, adds = !begins, begins = ends, sweep.n0 += KEYS;
    }
  }
};

template <class P>
DEVICE void attention_wgmma(const P p, const TensorMap& q, const TensorMap& k, const TensorMap& v) {
  typedef WgmmaAttention<P> Attention;
  const Attention attention{p};
  if (thread_id() == Attention::CONSUMERS) {
    prefetch_map(q), prefetch_map(k), prefetch_map(v);
    attention.q.init(32 + P::Q_BY_TMA, 4 * P::GROUPS);
    attention.k.init(1, 4 * P::GROUPS);
    attention.v.init(1, 4 * P::GROUPS);
    fence_mbarrier_init();
  }
  barrier();
  wait_for_inputs();
  if (attention.tile_number(0) >= attention.tiles) return;
  if (thread_id() >= Attention::CONSUMERS) {
    setmaxnreg_dec<P::PRODUCER_REGISTERS>();
    attention.produce(q, k, v);
  } else {
    setmaxnreg_inc<P::CONSUMER_REGISTERS>();
    attention.consume();
  }
}

template <class P>
DEVICE void attention_wgmma(const P p, const TensorMap& k, const TensorMap& v) { attention_wgmma(p, k, k, v); }

#endif
