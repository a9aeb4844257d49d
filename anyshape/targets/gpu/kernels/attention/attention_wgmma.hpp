// Flash attention on Hopper, for many queries: warp-specialised and persistent.
//
// A scheduler warp plans the block's tiles ahead, and three producer warps feed Q, K and V through TMA. Each of GROUPS
// consumer warpgroups takes 64 queries, and KEYS keys a step. In a step it starts this step's Q·Kᵀ and the last step's
// P·V together, and works on the softmax while they run. The pipeline does not drain between tiles of queries: a tile's
// last P·V goes with the next one's first Q·Kᵀ.
// With PING_PONG, the warpgroups start their products in a fixed order, so that their softmaxes do not coincide.
//
// P gives the head sizes D and E; batches(); the instructions multiply_keys and multiply_values; key_start and
// value_start, a batch's coordinate in its tensor map; query_start if Q_BY_TMA, and otherwise fetch_query and load_q;
// they and the epilogue have eight lanes; and the score, as in fragment_scores.hpp.
#ifndef ANYSHAPE_ATTENTION_WGMMA
#define ANYSHAPE_ATTENTION_WGMMA

#include "kernels/attention/fragment_scores.hpp"
#include "kernels/attention/fragment_softmax.hpp"
#include "nvidia/hopper.hpp"
#include "nvidia/ring.hpp"
#include "nvidia/swizzle.hpp"

// The mbarriers that guard a ring of stages.
template <int STAGES>
struct GuardedRing {
  typedef RingCursor<STAGES> Cursor;
  const Mbarrier full, empty = full[STAGES];

  DEVICE Mbarrier next_mbarrier() const { return empty[STAGES]; }
  DEVICE void await_full(Cursor at) const { full[at.stage].wait(at.phase); }
  DEVICE void await_empty(Cursor at) const { empty[at.stage].wait(at.phase ^ 1); }

  DEVICE void init(int producers, int consumers) const {
    UNROLL for (int s = 0; s < STAGES; ++s) full[s].init(producers), empty[s].init(consumers);
  }

  // By every consumer warp.
  DEVICE void release(Cursor& at) const {
    if (elect_one()) empty[at.stage].arrive();
    at.advance();
  }
};

// Stages of ROWS rows of WIDTH 16-bit numbers, in panels of 64 columns.
template <int STAGES, int ROWS, int WIDTH>
struct OperandRing : GuardedRing<STAGES> {
  typedef RingCursor<STAGES> Cursor;
  static constexpr int PANELS = (WIDTH + 63) / 64, PANEL_BYTES = ROWS * 128, BYTES = PANELS * PANEL_BYTES;

  const u32 start;

  DEVICE u32 end() const { return start + STAGES * BYTES; }
  DEVICE u32 stage(Cursor at) const { return start + at.stage * BYTES; }

  // By one thread.
  DEVICE void load(Cursor& at, const TensorMap& map, int row, int batch_start) const {
    const Mbarrier full = this->full[at.stage];
    this->await_empty(at);
    full.arrive_expecting(BYTES);
    UNROLL for (int i = 0; i < PANELS; ++i) tma_load(stage(at) + i * PANEL_BYTES, map, full, 64 * i, row, batch_start);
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

  struct Tile { int batch, m0; };
  // A tile, with its queries' ranges of keys and their hull. The plan after the last has a negative batch.
  struct Plan {
    Tile tile;
    KeyRange hull, rows[P::RANGED ? QUERIES : 1];
  };
  typedef GuardedRing<P::PLANS> PlanRing;
  static constexpr int PLANS_AT = P::Q_STAGES * QueryRing::BYTES + P::STAGES * (KeyRing::BYTES + ValueRing::BYTES);

  const P& p;
  const u32 base = shared_offset(dynamic_shared());
  const PlanRing plans{{base + PLANS_AT + P::PLANS * u32(sizeof(Plan))}};
  const QueryRing q{{plans.next_mbarrier()}, base};
  const KeyRing k{{q.next_mbarrier()}, q.end()};
  const ValueRing v{{k.next_mbarrier()}, k.end()};
  const u32 tiles_m = (p.m() + QUERIES - 1) / QUERIES, tiles = p.batches() * tiles_m;

  static DEVICE Plan& plan(typename PlanRing::Cursor at) { return reinterpret_cast<Plan*>(dynamic_shared() + PLANS_AT)[at.stage]; }

  // The schedule. Under a causal mask a tile's work grows with its position. In a few rounds, whose keys all fit in
  // the cache, the tiles are sorted, longest first, and dealt back and forth. In more, heads stay in order: a head's
  // tiles are numbered from both ends inwards, the next head's outwards, and a block takes them in pairs.

  DEVICE bool is_sorted() const { return P::SLOPED && tiles <= 5 * u32(grid_x()); }

  DEVICE u32 tile_number(u32 round) const {
    const u32 blocks = grid_x();
    if (is_sorted()) return round * blocks + (round % 2 ? blocks - 1 - block_x() : block_x());
    const bool paired = P::SLOPED && (round | 1) * blocks < tiles;
    return paired ? (round & ~1) * blocks + 2 * block_x() + round % 2 : round * blocks + block_x();
  }

  DEVICE Tile tile(u32 number) const {
    const u32 inner = is_sorted() ? p.batches() : tiles_m, outer = number / inner, place = number - outer * inner;
    if (!P::SLOPED) return {int(outer), int(place) * QUERIES};
    if (is_sorted()) return {int(place), int(tiles_m - 1 - outer) * QUERIES};
    const u32 i = outer % 2 ? tiles_m - 1 - place : place;
    return {int(outer), int(i % 2 ? i / 2 : tiles_m - 1 - i / 2) * QUERIES};
  }

  DEVICE void schedule() const {
    typename PlanRing::Cursor at;
    for (u32 round = 0, more = true; more; ++round, at.advance()) {
      more = tile_number(round) < tiles;
      const Tile t = more ? tile(tile_number(round)) : Tile{-1, 0};
      plans.await_empty(at);
      Plan& to = plan(at);
      if (P::RANGED && more) {
        const KeyRange hull = hull_of_rows<QUERIES>(p, t.batch, t.m0, [&](int i, KeyRange own) { to.rows[i] = own; });
        if (thread_id() % 32 == 0) to.hull = hull;
      }
      if (thread_id() % 32 == 0) to.tile = t;
      plans.full[at.stage].arrive();
    }
  }

  // The producers, each of one thread

  template <class Produce>
  DEVICE void each_plan(Produce produce) const {
    for (typename PlanRing::Cursor at;; at.advance()) {
      plans.await_full(at);
      const Tile t = plan(at).tile;
      if (t.batch < 0) return;
      produce(t, P::RANGED ? plan(at).hull : KeyRange{0, p.n()});
      plans.empty[at.stage].arrive();
    }
  }

  template <class Ring, class Start>
  DEVICE void produce_keys(const Ring& ring, const TensorMap& map, Start batch_start) const {
    typename Ring::Cursor at;
    each_plan([&](Tile t, KeyRange hull) {
      const int start = batch_start(t.batch);
      ROLLED for (int n0 = hull.first; n0 < hull.stop; n0 += KEYS) ring.load(at, map, n0, start);
    });
  }

  DEVICE void produce(const TensorMap& q_map, const TensorMap& k_map, const TensorMap& v_map) const {
    const int warp = warp_id() % 4;
    if (warp == 3) return schedule();
    if (thread_id() % 32) return;
    if (warp == 1) produce_keys(k, k_map, [&](int batch) { return p.key_start(batch); });
    if (warp == 2) produce_keys(v, v_map, [&](int batch) { return p.value_start(batch); });
    if constexpr (P::Q_BY_TMA) {
      typename QueryRing::Cursor at;
      if (warp == 0) each_plan([&](Tile t, KeyRange) { q.load(at, q_map, t.m0, p.query_start(t.batch)); });
    }
  }

  // The consumers. A thread has the queries `row()` and `row() + 8` of a tile.

  static DEVICE int row() { return u32(thread_id()) / 32 * 16 + u32(thread_id()) % 32 / 4; }

  // For queries that the kernel computes, as with a rotary embedding. As many loads fly as the idle registers hold.
  DEVICE void fill_queries(Tile t, int group) const {
    constexpr int ACROSS = (P::D + 15) / 16 * 2, IDLE_BYTES = 4 * (P::CONSUMER_REGISTERS - P::E / 2 - KEYS / 4 - 40);
    load_queries<64, ACROSS, 128, IDLE_BYTES>(p, t.batch, t.m0 + 64 * group, [&](u32 line, u32 vector, Vec<T, 8> x) {
      const u32 place = Swizzle<128>::place(128 * (64 * group + line) + vector % 8 * 16);
      store(reinterpret_cast<T*>(dynamic_shared() + vector / 8 * QueryRing::PANEL_BYTES + place), x);
    });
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
    Tile tile;
    int n0, stop, solid;
    int firsts[2], stops[2];  // of its own two queries
  };

  DEVICE Sweep begin_sweep(const Plan& plan) const {
    if constexpr (!P::RANGED) return {plan.tile, 0, p.n(), true, {0, 0}, {p.n(), p.n()}};
    const KeyRange hull = plan.hull, upper = plan.rows[row()], lower = plan.rows[row() + 8];
    return {plan.tile, hull.first, hull.stop, hull.solid, {upper.first, lower.first}, {upper.stop, lower.stop}};
  }

  // Turn a step's products into scores, but for the factor `unit_of`.
  DEVICE void apply_score(Scores& scores, const Sweep& s, bool solid) const {
    EACH_SCORE(KEYS / 8) {
      const int query = minimum(s.tile.m0 + row() + i / 2 * 8, p.m() - 1), key = minimum<int>(key_of(s.n0, j, i), p.n() - 1);
      typename P::PerKey per_key;
      typename P::PerPair per_pair;
      p.fetch_key(s.tile.batch, key, per_key);
      p.fetch_pair(s.tile.batch, query, key, per_pair);
      scores[j][i] = p.score(s.tile.batch, query, key, scores[j][i], solid, per_key, per_pair);
    }
  }

  // Between the threads whose numbers differ by DISTANCE, swap the upper half of one's pairs for the lower of the other's.
  template <int DISTANCE, int WORDS>
  static DEVICE void swap_pairs(Vec<u32, WORDS>& x) {
    constexpr int PAIR = WORDS / 4;
    const bool upper = thread_id() & DISTANCE;
    LANES(WORDS) if (!(lane / PAIR & DISTANCE)) {
      u32 &low = x[lane], &high = x[lane + PAIR * DISTANCE];
      const u32 other = shuffle_xor_bits(upper ? low : high, DISTANCE);
      low = upper ? other : low, high = upper ? high : other;
    }
  }

  // A quad transposes four fragments of a row, so that a thread has eight adjacent columns and stores 16 bytes at once.
  template <class Number>
  static DEVICE Vec<Number, 8> transposed(const Vec<Number, 8>& x) {
    auto words = bit_cast<Vec<u32, 2 * sizeof(Number)>>(x);
    swap_pairs<1>(words);
    swap_pairs<2>(words);
    return bit_cast<Vec<Number, 8>>(words);
  }

  // Results that the epilogue would only round are ROUNDED first, which halves the shuffles.
  DEVICE auto result(const Accumulators& acc, int h, int first, float sum) const {
    Vec<float, 8> x;
    LANES(8) x[lane] = acc[minimum(first + lane / 2, P::E / 8 - 1)][2 * h + lane % 2];
    if constexpr (P::ROUNDED) return transposed(narrowed<T>(p.normalized(x, sum)));
    else return transposed(p.normalized(x, sum));
  }

  DEVICE void epilogue(Tile t, const Accumulators& acc, const float (&sums)[2]) const {
    constexpr int VECTORS = (P::E + 31) / 32;
    const float totals[2] = {team_reduce<Add, 4, 1, 32>(sums[0]), team_reduce<Add, 4, 1, 32>(sums[1])};
    decltype(result(acc, 0, 0, 0)) x[2][VECTORS];
    UNROLL for (int h = 0; h < 2; ++h)
      UNROLL for (int i = 0; i < VECTORS; ++i) x[h][i] = result(acc, h, 4 * i, totals[h]);
    UNROLL for (int h = 0; h < 2; ++h)
      if (const int m = t.m0 + row() + 8 * h; m < p.m())
        UNROLL for (int i = 0; i < VECTORS; ++i) finish_now(p, t.batch, m, 4 * i + u32(thread_id()) % 4, x[h][i]);
  }

  // The first step has no weights yet, and the last no keys. Their products run all the same, on whatever is there,
  // since a wgmma under a condition makes the compiler wait for each one. Nothing reads those results.
  DEVICE void consume() const {
    const int group = warpgroup();
    typename PlanRing::Cursor plan_at;
    typename QueryRing::Cursor q_at;
    typename KeyRing::Cursor k_at, v_at;
    Accumulators acc = {};
    typename Softmax::Weights weights = {};
    Softmax softmax;
    Sweep sweep;
    Tile weighed;  // the tile of the accumulators
    bool begins = true, has_weights = false, adds = false;
    if (P::PING_PONG && group == P::GROUPS - 1) named_barrier_arrive(0);
    for (;;) {
      if (begins) {
        plans.await_full(plan_at);
        sweep = begin_sweep(plan(plan_at));
      }
      const bool has_keys = sweep.tile.batch >= 0;
      if (begins && has_keys) {
        if constexpr (P::Q_BY_TMA) q.await_full(q_at);
        else fill_queries(sweep.tile, group);
      }
      if (has_keys) k.await_full(k_at);

      Scores scores;
      if (P::PING_PONG) named_barrier_sync(group);
      pin(acc);
      pin(weights);
      start_scores(scores, q.stage(q_at) + group * 64 * 128, k.stage(k_at));
      Visibility<KEYS / 8> visibility(sweep.firsts, sweep.stops, sweep.n0);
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
        if (ends) plans.release(plan_at);
        if (P::Q_BY_TMA && ends) q.release(q_at);
        if (begins) softmax = {};
        if (P::RANGED && !sweep.solid) apply_score(scores, sweep, false);
        else if (!P::SCALED) apply_score(scores, sweep, true);
        visibility.hide_the_rest(scores);
        const float unit = unit_of(p, sweep.solid);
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
      weighed = sweep.tile, has_weights = true, adds = !begins, begins = ends, sweep.n0 += KEYS;
    }
  }
};

template <class P>
DEVICE void attention_wgmma(const P p, const TensorMap& q, const TensorMap& k, const TensorMap& v) {
  typedef WgmmaAttention<P> Attention;
  const Attention attention{p};
  if (thread_id() == Attention::CONSUMERS) {
    prefetch_map(q), prefetch_map(k), prefetch_map(v);
    attention.plans.init(32, 4 * P::GROUPS + 2 + P::Q_BY_TMA);
    attention.q.init(1, 4 * P::GROUPS);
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
