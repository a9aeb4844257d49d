// Flash attention on NVIDIA's matrix cores, from sm_80 on.
//
// A block has WARPS_M by WARPS_N warps. Each warp takes SLABS times 16 queries, and KEYS keys of each tile. The warps
// along N, and the SPLIT blocks of a cluster, merge their partial softmaxes at the end, which is what makes decoding
// parallel. K and V arrive by asynchronous copies, STAGES tiles deep. `Products` says how they lie, and multiplies.
//
// P gives the head sizes D and E; fetch_query, load_q and the epilogue, with eight lanes; and the score, as in
// fragment_scores.hpp. What the score reads is fetched a tile ahead. If the rows of K and V are ALIGNED runs of 16
// bytes, it gives keys(batch), values(batch) and their strides, and otherwise copy_key and copy_value, as in copies.py.
#ifndef ANYSHAPE_ATTENTION_MMA
#define ANYSHAPE_ATTENTION_MMA

#include "kernels/attention/fragment_scores.hpp"
#include "kernels/attention/fragment_softmax.hpp"
#include "nvidia/copies.hpp"
#include "nvidia/hopper.hpp"

// Eight columns of a query's weighted sum over some of the keys, with the softmax over those keys.
template <class T>
struct Partial {
  Vec<float, 8> acc;
  OnlineSoftmax<T> softmax;

  template <int COUNT, class Get>
  static DEVICE Partial merged(Get get) {
    if (COUNT == 1) return get(0);
    Partial all = {};
    UNROLL for (int i = 0; i < COUNT; ++i) all.softmax.running_max = max_number(all.softmax.running_max, get(i).softmax.running_max);
    UNROLL for (int i = 0; i < COUNT; ++i) {
      Partial part = get(i);
      const float share = part.softmax.raise(all.softmax.running_max);
      all.softmax.sum += part.softmax.sum;
      LANES(8) all.acc[lane] += share * part.acc[lane];
    }
    return all;
  }
};

template <class P, class Products>
struct FlashAttention {
  typedef typename P::T T;
  typedef typename P::PerKey PerKey;
  typedef Partial<T> Part;
  typedef FragmentSoftmax<T, Products::NS> Softmax;
  static constexpr int THREADS = 32 * P::WARPS_M * P::WARPS_N, QUERIES = 16 * P::SLABS * P::WARPS_M, SLABS = P::SLABS;
  static constexpr int TILE = P::KEYS * P::WARPS_N, STEP = TILE * P::SPLIT, DS = Products::DS, ES = Products::ES, NS = Products::NS;
  static constexpr int K_PITCH = Products::template PITCH<16 * DS>, V_PITCH = Products::template PITCH<16 * ES>;
  static constexpr int STAGE = TILE * (K_PITCH + V_PITCH);
  static constexpr int VECTORS = (P::E + 7) / 8, ITEMS = QUERIES * VECTORS, OWN_ITEMS = ITEMS / P::SPLIT;
  static_assert(TILE <= THREADS, "a thread fetches for one key");

  const P& p;
  T* const stages = reinterpret_cast<T*>(dynamic_shared());
  T* const queries = stages + P::STAGES * STAGE;
  PerKey* const per_key = reinterpret_cast<PerKey*>(queries + QUERIES * K_PITCH);
  Part* const inbox = reinterpret_cast<Part*>(dynamic_shared() + P::INBOX);

  const u32 tiles = (p.m() + QUERIES - 1) / QUERIES, number = u32(block_x()) / P::SPLIT;
  const int batch = number / tiles, m0 = number % tiles * QUERIES, rank = u32(block_x()) % P::SPLIT;
  const int warp = warp_id(), row0 = warp / P::WARPS_N * 16 * SLABS, key0 = warp % P::WARPS_N * P::KEYS;
  const int own_row = row0 + thread_id() % 32 / 4, own_key = key0 + thread_id() % 4 * 2;

  int stop;  // of the keys that this block sweeps
  bool solid;
  int firsts[SLABS][2], stops[SLABS][2];  // of its own queries
  float acc[SLABS][2 * ES][4] = {};
  Softmax softmax[SLABS];
  typename P::PerPair per_pair[SLABS][NS][4];

  DEVICE Mbarrier delivered() const { return {shared_offset(inbox + ITEMS)}; }
  DEVICE int row(int s, int h) const { return minimum(m0 + own_row + 16 * s + 8 * h, p.m() - 1); }
  DEVICE bool reads() const { return P::READS || !solid; }
  DEVICE bool has_work(int n0) const { return Products::TOGETHER || (n0 + key0 < stop && m0 + row0 < p.m()); }

  // Loading

  // Call copy(to, row, vector) for this thread's share of a tile, whose rows are padded to whole 16s.
  template <int WIDTH, class Copy>
  static DEVICE void each_vector(T* to, Copy copy) {
    constexpr int ACROSS = (WIDTH + 15) / 16 * 2;
    UNROLL for (int i = 0; i < (TILE * ACROSS + THREADS - 1) / THREADS; ++i) {
      const u32 at = thread_id() + i * THREADS;
      const int row = at / ACROSS, vector = at % ACROSS;
      if (TILE * ACROSS % THREADS == 0 || row < TILE) copy(to + Products::template place<TILE, 8 * ACROSS>(row, 8 * vector), row, vector);
    }
  }

  // The padding is zeros, and so is the tile from row `live` on.
  template <int WIDTH>
  static DEVICE void copy_rows(T* to, const T* from, i64 stride, int live) {
    constexpr int ACROSS = (WIDTH + 15) / 16 * 2, DOWN = THREADS / ACROSS;
    if constexpr (WIDTH % 16 == 0 && THREADS % (8 * ACROSS) == 0 && TILE % DOWN == 0) {  // a thread's copies lie evenly apart
      const int row = u32(thread_id()) / ACROSS, column = u32(thread_id()) % ACROSS * 8;
      to += Products::template place<TILE, WIDTH>(row, column);
      const T* const first = from + row * stride + column;
      if (live >= TILE)
        UNROLL for (int i = 0; i < TILE; i += DOWN) cp_async(to + Products::template place<TILE, WIDTH>(i, 0), first + i * stride, true);
      else
        UNROLL for (int i = 0; i < TILE; i += DOWN)
          cp_async(to + Products::template place<TILE, WIDTH>(i, 0), row + i < live ? first + i * stride : from, row + i < live);
      return;
    }
    each_vector<WIDTH>(to, [&](T* place, int row, int vector) {
      const bool there = row < live && (WIDTH % 16 == 0 || 8 * vector < WIDTH);
      cp_async(place, there ? from + row * stride + 8 * vector : from, there);
    });
  }

  DEVICE void copy_tile(int n0, int stage) const {
    if (n0 < stop) {
      T *const k = stages + stage * STAGE, *const v = k + TILE * K_PITCH;
      if constexpr (P::ALIGNED) {
        copy_rows<P::D>(k, p.keys(batch) + n0 * p.key_stride(), p.key_stride(), stop - n0);
        copy_rows<P::E>(v, p.values(batch) + n0 * p.value_stride(), p.value_stride(), stop - n0);
      } else {
        const auto key = [&](int row) { return n0 + row < stop ? n0 + row : p.n(); };
        each_vector<P::D>(k, [&](T* to, int row, int vector) { p.copy_key(batch, key(row), 0, vector, to); });
        each_vector<P::E>(v, [&](T* to, int row, int vector) { p.copy_value(batch, key(row), 0, vector, to); });
      }
    }
    cp_async_commit();
  }

  DEVICE PerKey fetch_key(int n0) const {
    PerKey fetched = {};
    if (reads() && thread_id() < TILE && n0 + thread_id() < stop) p.fetch_key(batch, n0 + thread_id(), fetched);
    return fetched;
  }
  DEVICE void share_key(const PerKey& fetched, int stage) const {
    if (P::HAS_PER_KEY && reads() && thread_id() < TILE) per_key[stage * TILE + thread_id()] = fetched;
  }

  DEVICE void fetch_pairs(int n0) {
    if (!reads() || n0 >= stop || !has_work(n0)) return;
    const auto fetch = [&](int j, int i, i64 key) {
      UNROLL for (int s = 0; s < SLABS; ++s) p.fetch_pair(batch, row(s, i / 2), key, per_pair[s][j][i]);
    };
    if (n0 + key0 + P::KEYS <= stop) EACH_SCORE(NS) fetch(j, i, key_of(n0 + key0, j, i));
    else EACH_SCORE(NS) fetch(j, i, minimum<int>(key_of(n0 + key0, j, i), stop - 1));
  }

  // Fill the stages, from the tile at n0 on, and bring in the queries. Wide accumulators leave room for few loads.
  DEVICE void prologue(int n0) {
    PerKey fetched[P::STAGES];
    UNROLL for (int stage = 0; stage < P::STAGES; ++stage) fetched[stage] = fetch_key(n0 + stage * STEP);
    UNROLL for (int stage = 0; stage < P::STAGES; ++stage) copy_tile(n0 + stage * STEP, stage);
    fetch_pairs(n0);
    load_queries<QUERIES, 2 * DS, THREADS, ES <= 8 ? 256 : 64>(p, batch, m0, [&](u32 line, u32 vector, Vec<T, 8> x) {
      store(queries + Products::template place<QUERIES, 16 * DS>(line, vector * 8), x);
    });
    UNROLL for (int stage = 0; stage < P::STAGES; ++stage) share_key(fetched[stage], stage);
  }

  // Have the cache fetch what the first tiles will need, while the kernel before still runs.
  DEVICE void prefetch() const {
    const int key = rank * TILE + thread_id() % TILE;
    UNROLL for (int stage = 0; stage < P::STAGES; ++stage)
      if (const int n = key + stage * STEP; thread_id() < TILE && n < p.n()) {
        UNROLL for (int column = 0; column < P::D; column += 64) prefetch_line(p.keys(batch) + n * p.key_stride() + column);
        UNROLL for (int column = 0; column < P::E; column += 64) prefetch_line(p.values(batch) + n * p.value_stride() + column);
      }
  }

  // The main loop

  DEVICE void attend_to_tile(const Products& products, int n0, int stage) {
    typename Softmax::Scores scores[SLABS];
    typename Softmax::Weights weights[SLABS];
    products.score(scores, stages + stage * STAGE + key0 * K_PITCH);
    const auto* const fetched = reinterpret_cast<const Vec<PerKey, 2>*>(per_key + stage * TILE + own_key);
    const auto score = [&](bool unmasked) {
      UNROLL for (int s = 0; s < SLABS; ++s)
        EACH_SCORE(NS) {
          float& x = scores[s][j][i];
          x = p.score(batch, row(s, i / 2), key_of(n0 + key0, j, i), x, unmasked, fetched[4 * j][i % 2], per_pair[s][j][i]);
        }
    };
    if (!solid) score(false);
    else if (!P::SCALED) score(true);
    const float unit = unit_of(p, solid);
    UNROLL for (int s = 0; s < SLABS; ++s) {
      Visibility<NS>(firsts[s], stops[s], n0 + key0).hide_the_rest(scores[s]);
      softmax[s].follow_max(scores[s], unit, [&](int h, float decay) { scale_row(acc[s], h, decay); });
      softmax[s].exponentiate(scores[s], unit);
      Softmax::narrow(scores[s], weights[s]);
    }
    products.weigh(acc, weights, stages + stage * STAGE + TILE * K_PITCH + key0 * V_PITCH);
  }

  DEVICE void main_loop() {
    const KeyRange range = keys_to_sweep<QUERIES>(p, batch, m0, P::WARPS_N == 1 ? 128 : P::STAGES * STEP);
    const int first = range.first + rank * TILE;
    stop = range.stop, solid = !P::RANGED || range.solid;
    UNROLL for (int s = 0; s < SLABS; ++s)
      UNROLL for (int h = 0; h < 2; ++h) {
        const KeyRange own = solid ? keys_of_row(p, batch, row(s, h)) : range;
        firsts[s][h] = own.first, stops[s][h] = own.stop;
      }
    PerKey later = fetch_key(first + P::STAGES * STEP);
    prologue(first);
    cp_async_wait<P::STAGES - 1>();
    Products::publish();
    barrier();
    const Products products(queries, row0);
    for (int n0 = first, stage = 0; n0 < stop; n0 += STEP, stage = stage + 1 < P::STAGES ? stage + 1 : 0) {
      const int ahead = n0 + P::STAGES * STEP;  // the tile that takes this stage next
      if (has_work(n0)) attend_to_tile(products, n0, stage);
      cp_async_wait<P::STAGES - 2>();
      Products::publish();
      fetch_pairs(n0 + STEP);
      barrier();
      if (ahead < stop) share_key(later, stage);
      later = fetch_key(ahead + STEP);  // before the copy, since loads return in order
      copy_tile(ahead, stage);
    }
    if (first >= stop) barrier();
  }

  // The epilogue. The accumulators go through a table in shared memory, to be merged and to leave as whole vectors.
  // An item is one vector of one query. A line of the table ends with its query's running max and sum.

  static DEVICE float* line(int warp_n, int query) {
    return reinterpret_cast<float*>(dynamic_shared()) + (warp_n * QUERIES + query) * (16 * ES + 8);
  }

  DEVICE void fill_table() const {
    UNROLL for (int s = 0; s < SLABS; ++s)
      UNROLL for (int h = 0; h < 2; ++h) {
        float* const to = line(warp % P::WARPS_N, own_row + 16 * s + 8 * h);
        const float sum = team_reduce<Add, 4, 1, THREADS>(softmax[s].rows[h].sum);
        UNROLL for (int e = 0; e < 2 * ES; ++e)
          store(to + 8 * e + thread_id() % 4 * 2, Vec<float, 2>{acc[s][e][2 * h], acc[s][e][2 * h + 1]});
        if (thread_id() % 4 == 0) store(to + 16 * ES, Vec<float, 2>{softmax[s].rows[h].running_max * unit_of(p, solid), sum});
      }
  }

  static DEVICE Part merged_over_warps(u32 item) {
    return Part::template merged<P::WARPS_N>([&](int warp_n) {
      const float* const from = line(warp_n, item / VECTORS);
      return Part{load<8>(from + item % VECTORS * 8), {from[16 * ES], from[16 * ES + 1]}};
    });
  }

  DEVICE void send_to_owner(u32 item, const Part& x) const {
    const u32 to = shared_offset(inbox + rank * OWN_ITEMS + item % OWN_ITEMS), owner = item / OWN_ITEMS;
    UNROLL for (int q = 0; q < 8; q += 4)
      store_async(owner, to + 4 * q, delivered(), x.acc[q], x.acc[q + 1], x.acc[q + 2], x.acc[q + 3]);
    store_async(owner, to + 32, delivered(), x.softmax.running_max, x.softmax.sum, 0, 0);
  }

  DEVICE void finish(u32 item, const Part& x) const {
    finish_attention(p, batch, m0 + item / VECTORS, item % VECTORS, x.acc, x.softmax.sum);
  }

  DEVICE void epilogue() const {
    fill_table();
    barrier();
    if constexpr (P::SPLIT > 1) cluster_wait();
    UNROLL for (u32 i = 0, item = thread_id(); i < (ITEMS + THREADS - 1) / THREADS; ++i, item += THREADS) {
      if (ITEMS % THREADS && item >= ITEMS) break;
      if constexpr (P::SPLIT > 1) send_to_owner(item, merged_over_warps(item));
      else finish(item, merged_over_warps(item));
    }
    if constexpr (P::SPLIT > 1)
      for (int i = thread_id(); i < OWN_ITEMS; i += THREADS) {
        delivered().wait(0);
        finish(rank * OWN_ITEMS + i, Part::template merged<P::SPLIT>([&](int from) { return inbox[from * OWN_ITEMS + i]; }));
      }
  }
};

template <template <class> class Products, class P>
DEVICE void attention_mma(const P p) {
  FlashAttention<P, Products<P>> attention{p};
  if constexpr (P::SPLIT > 1) {
    if (thread_id() == 0) {
      attention.delivered().init(1);
      attention.delivered().arrive_expecting(attention.ITEMS * sizeof(Partial<typename P::T>));
      fence_mbarrier_init();
    }
    cluster_arrive();
  }
  if constexpr (P::ALIGNED && P::WARPS_N > 1) attention.prefetch();
  wait_for_inputs();
  attention.main_loop();
  attention.epilogue();
}

#endif
