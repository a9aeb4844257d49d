// Flash attention on NVIDIA's matrix cores, from sm_80 on.
//
// A block has WARPS_M by WARPS_N warps. Each warp takes SLABS times 16 queries, and KEYS keys of each tile. The warps
// along N, and the SPLIT blocks of a cluster, merge their partial softmaxes at the end, which is what makes decoding
// parallel. K and V arrive by asynchronous copies, STAGES tiles deep. `Products` says how they lie, and multiplies.
//
// P gives the type T; the head sizes D and E; the sizes m() and n(); keys(batch), values(batch) and their row strides;
// load_q and finish, with eight lanes; and score, with one lane and no masks. What score reads is fetched ahead: by
// fetch_key if it is the same for all queries, and otherwise by fetch_pair.
#ifndef ANYSHAPE_ATTENTION_MMA
#define ANYSHAPE_ATTENTION_MMA

// Eight columns of a softmax's weighted sum over some of the keys, with the score whose weight is 1, and the total
// weight.
struct Partial {
  Vec<float, 8> sums;
  float peak, weight;

  template <int COUNT, class Get>
  static DEVICE Partial merged(Get get) {
    if (COUNT == 1) return get(0);
    Partial all = {{}, -infinity(), 0};
    UNROLL for (int i = 0; i < COUNT; ++i) all.peak = fmaxf(all.peak, get(i).peak);
    UNROLL for (int i = 0; i < COUNT; ++i) {
      const Partial part = get(i);
      const float share = part.peak == all.peak ? 1 : fast_exp(part.peak - all.peak);
      all.weight += share * part.weight;
      LANES(8) all.sums[lane] += share * part.sums[lane];
    }
    return all;
  }
};

template <class P, class Products>
struct FlashAttention {
  typedef typename P::T T;
  typedef typename P::PerKey PerKey;
  static constexpr int THREADS = 32 * P::WARPS_M * P::WARPS_N, QUERIES = 16 * P::SLABS * P::WARPS_M, SLABS = P::SLABS;
  static constexpr int TILE = P::KEYS * P::WARPS_N, STEP = TILE * P::SPLIT, DS = Products::DS, ES = Products::ES, NS = Products::NS;
  static constexpr int K_PITCH = 16 * DS + Products::PADDING, V_PITCH = 16 * ES + Products::PADDING, STAGE = TILE * (K_PITCH + V_PITCH);
  static constexpr int VECTORS = (P::E + 7) / 8, ITEMS = QUERIES * VECTORS, OWN_ITEMS = ITEMS / P::SPLIT;
  static constexpr float LOG2E = 1.44269504f, SLACK = 5;
  static_assert(TILE <= THREADS, "a thread fetches for one key");

  const P& p;
  T* const stages = reinterpret_cast<T*>(dynamic_shared());
  T* const queries = stages + P::STAGES * STAGE;
  PerKey* const per_key = reinterpret_cast<PerKey*>(queries + QUERIES * K_PITCH);
  Partial* const inbox = reinterpret_cast<Partial*>(dynamic_shared() + P::INBOX);

  const u32 tiles = (p.m() + QUERIES - 1) / QUERIES, number = u32(block_x()) / P::SPLIT;
  const int batch = number / tiles, m0 = number % tiles * QUERIES, rank = u32(block_x()) % P::SPLIT;
  const int warp = warp_id(), row0 = warp / P::WARPS_N * 16 * SLABS, key0 = warp % P::WARPS_N * P::KEYS;
  const int own_row = row0 + thread_id() % 32 / 4, own_key = key0 + thread_id() % 4 * 2;
  const T *const keys = p.keys(batch), *const values = p.values(batch);

  float sums[SLABS][2 * ES][4] = {}, peak[SLABS][2], weight[SLABS][2] = {};
  typename P::PerPair per_pair[SLABS][NS][4];

  DEVICE Mbarrier delivered() const { return {shared_offset(inbox + ITEMS)}; }
  DEVICE int row(int s, int h) const { return minimum(m0 + own_row + 16 * s + 8 * h, p.m() - 1); }
  DEVICE bool has_work(int n0) const { return Products::TOGETHER || (n0 + key0 < p.n() && m0 + row0 < p.m()); }

  // Rows are padded to whole 16s with zeros, and so is the tile from row `live` on.
  template <int WIDTH>
  static DEVICE void start_rows(T* to, const T* from, i64 stride, int live) {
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
    UNROLL for (int i = 0; i < (TILE * ACROSS + THREADS - 1) / THREADS; ++i) {
      const u32 at = thread_id() + i * THREADS;
      const int row = at / ACROSS, column = at % ACROSS * 8;
      const bool there = row < live && (WIDTH % 16 == 0 || column < WIDTH);
      if (TILE * ACROSS % THREADS == 0 || row < TILE)
        cp_async(to + Products::template place<TILE, 8 * ACROSS>(row, column), there ? from + row * stride + column : from, there);
    }
  }

  DEVICE void start_tile(int n0, int stage) const {
    if (n0 < p.n()) {
      start_rows<P::D>(stages + stage * STAGE, keys + n0 * p.key_stride(), p.key_stride(), p.n() - n0);
      start_rows<P::E>(stages + stage * STAGE + TILE * K_PITCH, values + n0 * p.value_stride(), p.value_stride(), p.n() - n0);
    }
    cp_async_commit();
  }

  DEVICE PerKey fetch_key(int n0) const {
    PerKey fetched = {};
    if (thread_id() < TILE && n0 + thread_id() < p.n()) p.fetch_key(batch, n0 + thread_id(), fetched);
    return fetched;
  }
  DEVICE void share_key(const PerKey& fetched, int stage) const {
    if (P::HAS_PER_KEY && thread_id() < TILE) per_key[stage * TILE + thread_id()] = fetched;
  }

  // Visit this thread's scores of a tile, as (s, j, i, key, whether the key exists).
  template <class Visit>
  DEVICE void each_score(int n0, Visit visit) const {
    const bool whole = n0 + key0 + P::KEYS <= p.n();
#define EACH UNROLL for (int j = 0; j < NS; ++j) UNROLL for (int s = 0; s < SLABS; ++s) UNROLL for (int i = 0; i < 4; ++i)
    if (whole) EACH visit(s, j, i, i64(n0 + own_key) + (8 * j + i % 2), true);
    else EACH visit(s, j, i, minimum(n0 + own_key + 8 * j + i % 2, p.n() - 1), 8 * j + i % 2 < p.n() - n0 - own_key);
#undef EACH
  }

  DEVICE void fetch_pairs(int n0) {
    if (n0 < p.n() && has_work(n0))
      each_score(n0, [&](int s, int j, int i, i64 key, bool) { p.fetch_pair(batch, row(s, i / 2), key, per_pair[s][j][i]); });
  }

  DEVICE void fill(int n0) {
    constexpr int ACROSS = 2 * DS, COUNT = (QUERIES * ACROSS + THREADS - 1) / THREADS;
    Vec<T, 8> q[COUNT];
    PerKey fetched[P::STAGES];
    UNROLL for (int stage = 0; stage < P::STAGES; ++stage) start_tile(n0 + stage * STEP, stage);
    UNROLL for (int stage = 0; stage < P::STAGES; ++stage) fetched[stage] = fetch_key(n0 + stage * STEP);
    fetch_pairs(n0);
    UNROLL for (u32 i = 0, at = thread_id(); i < COUNT; ++i, at += THREADS) q[i] = p.load_q(batch, m0 + at / ACROSS, at % ACROSS);
    UNROLL for (u32 i = 0, at = thread_id(); i < COUNT; ++i, at += THREADS)
      if (at < QUERIES * ACROSS) store(queries + Products::template place<QUERIES, 16 * DS>(at / ACROSS, at % ACROSS * 8), q[i]);
    UNROLL for (int stage = 0; stage < P::STAGES; ++stage) share_key(fetched[stage], stage);
  }

  // Bring a slab's `peak` near its highest score. It may lag by SLACK, so most tiles leave it and the sums alone.
  // A NaN is passed over by fmaxf, and arrives through its own weight.
  DEVICE void follow_peak(int s, const float (&scores)[NS][4]) {
    float highest[2] = {peak[s][0], peak[s][1]};
    UNROLL for (int j = 0; j < NS; ++j) LANES(4) highest[lane / 2] = fmaxf(highest[lane / 2], scores[j][lane]);
    if (!any_lane(highest[0] > peak[s][0] + SLACK || highest[1] > peak[s][1] + SLACK)) return;
    UNROLL for (int h = 0; h < 2; ++h) {
      highest[h] = fmaxf(highest[h], shuffle_xor(highest[h], 1));
      highest[h] = fmaxf(highest[h], shuffle_xor(highest[h], 2));
      const float decay = highest[h] == peak[s][h] ? 1 : fast_exp(peak[s][h] - highest[h]);
      peak[s][h] = highest[h];
      weight[s][h] *= decay;
      UNROLL for (int e = 0; e < 2 * ES; ++e) sums[s][e][2 * h] *= decay, sums[s][e][2 * h + 1] *= decay;
    }
  }

  DEVICE void exponentiate(int s, float (&scores)[NS][4], Vec<u32, 4> (&weights)[NS / 2]) {
    float shift[2];
    UNROLL for (int h = 0; h < 2; ++h) shift[h] = peak[s][h] == -infinity() ? 0 : peak[s][h];
    if (any_lane(fmaxf(magnitude(shift[0]), magnitude(shift[1])) > 256)) {  // too large to be scaled before it is subtracted
      UNROLL for (int j = 0; j < NS; ++j) LANES(4) scores[j][lane] -= shift[lane / 2];
      shift[0] = shift[1] = 0;
    }
    UNROLL for (int j = 0; j < NS; ++j)
      UNROLL for (int h = 0; h < 2; ++h) {
        const float low = fast_exp2(fmaf(scores[j][2 * h], LOG2E, shift[h] * -LOG2E));
        const float high = fast_exp2(fmaf(scores[j][2 * h + 1], LOG2E, shift[h] * -LOG2E));
        weight[s][h] += low + high;
        weights[j / 2][j % 2 * 2 + h] = pair_bits(low, high, T());
      }
  }

  DEVICE void sweep() {
    UNROLL for (int s = 0; s < SLABS; ++s) peak[s][0] = peak[s][1] = -infinity();
    fill(rank * TILE);
    cp_async_wait<P::STAGES - 1>();
    Products::publish();
    barrier();
    const Products products(queries, row0);
    for (int n0 = rank * TILE, stage = 0; n0 < p.n(); n0 += STEP, stage = stage + 1 < P::STAGES ? stage + 1 : 0) {
      const PerKey later = fetch_key(n0 + P::STAGES * STEP);
      if (has_work(n0)) {
        float scores[SLABS][NS][4];
        Vec<u32, 4> weights[SLABS][NS / 2];
        products.score(scores, stages + stage * STAGE + key0 * K_PITCH);
        const auto* const shared = reinterpret_cast<const Vec<PerKey, 2>*>(per_key + stage * TILE + own_key);
        each_score(n0, [&](int s, int j, int i, i64 key, bool there) {
          const float score = p.score(batch, row(s, i / 2), key, scores[s][j][i], shared[4 * j][i % 2], per_pair[s][j][i]);
          scores[s][j][i] = there ? score : -infinity();
        });
        UNROLL for (int s = 0; s < SLABS; ++s) follow_peak(s, scores[s]), exponentiate(s, scores[s], weights[s]);
        products.weigh(sums, weights, stages + stage * STAGE + TILE * K_PITCH + key0 * V_PITCH);
      }
      cp_async_wait<P::STAGES - 2>();
      Products::publish();
      fetch_pairs(n0 + STEP);
      barrier();
      start_tile(n0 + P::STAGES * STEP, stage);
      if (n0 + P::STAGES * STEP < p.n()) share_key(later, stage);
    }
    if (rank * TILE >= p.n()) barrier();
  }

  // The sums go through shared memory, to be merged and to leave as whole vectors. A row's padding holds its statistics.
  DEVICE void finish() const {
    constexpr int PITCH = 16 * ES + 8, PEAK = 16 * ES;
    float* const table = reinterpret_cast<float*>(dynamic_shared());
    UNROLL for (int s = 0; s < SLABS; ++s)
      UNROLL for (int h = 0; h < 2; ++h) {
        float* const line = table + (warp % P::WARPS_N * QUERIES + own_row + 16 * s + 8 * h) * PITCH;
        const float total = team_reduce<Add, 4, 1, THREADS>(weight[s][h]);
        UNROLL for (int e = 0; e < 2 * ES; ++e)
          store(line + 8 * e + thread_id() % 4 * 2, Vec<float, 2>{sums[s][e][2 * h], sums[s][e][2 * h + 1]});
        if (thread_id() % 4 == 0) store(line + PEAK, Vec<float, 2>{peak[s][h], total});
      }
    barrier();
    auto leave = [&](u32 item, const Partial& x) { p.finish(batch, m0 + item / VECTORS, item % VECTORS, x.sums, x.weight); };
    if constexpr (P::SPLIT > 1) cluster_wait();
    UNROLL for (u32 i = 0, item = thread_id(); i < (ITEMS + THREADS - 1) / THREADS; ++i, item += THREADS) {
      if (ITEMS % THREADS && item >= ITEMS) break;
      const Partial x = Partial::merged<P::WARPS_N>([&](int w) {
        const float* const line = table + (w * QUERIES + item / VECTORS) * PITCH;
        return Partial{load<8>(line + item % VECTORS * 8), line[PEAK], line[PEAK + 1]};
      });
      if constexpr (P::SPLIT > 1) {
        const u32 to = shared_offset(inbox + rank * OWN_ITEMS + item % OWN_ITEMS), owner = item / OWN_ITEMS;
        UNROLL for (int q = 0; q < 8; q += 4) store_async(owner, to + 4 * q, delivered(), x.sums[q], x.sums[q + 1], x.sums[q + 2], x.sums[q + 3]);
        store_async(owner, to + 32, delivered(), x.peak, x.weight, 0, 0);
      } else {
        leave(item, x);
      }
    }
    if constexpr (P::SPLIT > 1)
      for (int i = thread_id(); i < OWN_ITEMS; i += THREADS) {
        delivered().wait(0);
        leave(rank * OWN_ITEMS + i, Partial::merged<P::SPLIT>([&](int from) { return inbox[from * OWN_ITEMS + i]; }));
      }
  }
};

template <template <class> class Products, class P>
DEVICE void attention_mma(const P p) {
  FlashAttention<P, Products<P>> attention{p};
  if constexpr (P::SPLIT > 1) {
    if (thread_id() == 0) {
      attention.delivered().init(1);
      attention.delivered().arrive_expecting(attention.ITEMS * sizeof(Partial));
      fence_mbarrier_init();
    }
    cluster_arrive();
  }
  wait_for_inputs();
  attention.sweep();
  attention.finish();
}

#endif
