// Flash attention on NVIDIA's mma.sync, from sm_80 on.
//
// A block has WARPS_M by WARPS_N warps. Each warp takes SLABS times 16 queries, and KEYS keys of each tile; the warps
// along N merge their partial softmaxes at the end, which is what makes decoding parallel. K and V arrive by
// asynchronous copies, two tiles deep.
//
// P gives the type T; the head sizes D and E; the sizes m() and n(); keys(batch), values(batch) and their row strides;
// load_q and finish, with eight lanes; and score, with one lane and no masks.
#ifndef ANYSHAPE_ATTENTION_MMA
#define ANYSHAPE_ATTENTION_MMA

// Start copying ROWS rows of WIDTH elements, padded to whole 16s, with zeros for the padding and from row `live` on.
template <int ROWS, int WIDTH, int THREADS, class T>
DEVICE void start_tile(T* to, const T* from, i64 stride, int live) {
  constexpr int VECTORS = (WIDTH + 15) / 16 * 2, PITCH = VECTORS * 8 + 8;
  UNROLL for (int i = 0; i < (ROWS * VECTORS + THREADS - 1) / THREADS; ++i) {
    const int at = thread_id() + i * THREADS, row = at / VECTORS, column = at % VECTORS * 8;
    const bool there = row < live && (WIDTH % 16 == 0 || column < WIDTH);
    if (ROWS * VECTORS % THREADS == 0 || row < ROWS)
      start_copy(to + row * PITCH + column, there ? from + row * stride + column : from, there);
  }
}

template <class P>
DEVICE void attention_mma(const P p) {
  typedef typename P::T T;
  constexpr int THREADS = 32 * P::WARPS_M * P::WARPS_N, QUERIES = 16 * P::SLABS * P::WARPS_M, TILE = P::KEYS * P::WARPS_N;
  constexpr int DS = (P::D + 15) / 16, ES = (P::E + 15) / 16, K_PITCH = 16 * DS + 8, V_PITCH = 16 * ES + 8;
  constexpr int STAGE = TILE * (K_PITCH + V_PITCH), SLABS = P::SLABS, NS = P::KEYS / 8;
  constexpr float LOG2E = 1.44269504f;
  T* const stages = reinterpret_cast<T*>(dynamic_shared());
  T* const queries = stages + 2 * STAGE;

  const u32 tiles = (p.m() + QUERIES - 1) / QUERIES;
  const int batch = block_x() / tiles, m0 = block_x() % tiles * QUERIES, lane = thread_id() % 32, warp = thread_id() / 32;
  const int row0 = warp / P::WARPS_N * 16 * SLABS, key0 = warp % P::WARPS_N * P::KEYS;
  const T *const keys = p.keys(batch), *const values = p.values(batch);
  auto start = [&](int n0, int side) {
    if (n0 < p.n()) {
      T* const to = stages + side * STAGE;
      start_tile<TILE, P::D, THREADS>(to, keys + n0 * p.key_stride(), p.key_stride(), p.n() - n0);
      start_tile<TILE, P::E, THREADS>(to + TILE * K_PITCH, values + n0 * p.value_stride(), p.value_stride(), p.n() - n0);
    }
    commit_copies();
  };
  let_next_kernel_start();
  wait_for_inputs();
  start(0, 0);
  start(TILE, 1);
  UNROLL for (int i = 0; i < (QUERIES * 2 * DS + THREADS - 1) / THREADS; ++i) {
    const int at = thread_id() + i * THREADS, row = at / (2 * DS), vector = at % (2 * DS);
    if (row < QUERIES) store(queries + row * K_PITCH + vector * 8, p.load_q(batch, m0 + row, vector));
  }
  int rows[SLABS][2];
  UNROLL for (int s = 0; s < SLABS; ++s)
    UNROLL for (int h = 0; h < 2; ++h) rows[s][h] = minimum(m0 + row0 + 16 * s + 8 * h + lane / 4, p.m() - 1);
  barrier();
  Vec<u32, 4> q[SLABS][DS];
  UNROLL for (int s = 0; s < SLABS; ++s)
    UNROLL for (int d = 0; d < DS; ++d)
      q[s][d] = load_matrices<false>(queries + (row0 + 16 * s + lane % 16) * K_PITCH + 16 * d + lane / 16 * 8);

  float sums[SLABS][2 * ES][4] = {}, peak[SLABS][2], weight[SLABS][2] = {};
  UNROLL for (int s = 0; s < SLABS; ++s) peak[s][0] = peak[s][1] = -infinity();
  for (int n0 = 0, side = 0; n0 < p.n(); n0 += TILE, side ^= 1) {
    await_copies<1>();
    barrier();
    if (n0 + key0 < p.n() && m0 + row0 < p.m()) {
      const T* const k = stages + side * STAGE + key0 * K_PITCH;
      const T* const v = stages + side * STAGE + TILE * K_PITCH + key0 * V_PITCH;
      float scores[SLABS][NS][4] = {};
      UNROLL for (int d = 0; d < DS; ++d)
        UNROLL for (int j = 0; j < NS; j += 2) {
          const auto b = load_matrices<false>(k + (8 * j + lane / 16 * 8 + lane % 8) * K_PITCH + 16 * d + lane / 8 % 2 * 8);
          UNROLL for (int s = 0; s < SLABS; ++s) {
            mma(T(), scores[s][j], q[s][d], b[0], b[1]);
            mma(T(), scores[s][j + 1], q[s][d], b[2], b[3]);
          }
        }
      auto each_score = [&](auto change) {
        UNROLL for (int j = 0; j < NS; ++j)
          UNROLL for (int s = 0; s < SLABS; ++s)
            UNROLL for (int i = 0; i < 4; ++i)
              scores[s][j][i] = change(rows[s][i / 2], i64(n0 + key0 + lane % 4 * 2) + (8 * j + i % 2), scores[s][j][i]);
      };
      if (n0 + key0 + P::KEYS <= p.n())
        each_score([&](int m, i64 n, float x) { return p.score(batch, m, n, x); });
      else
        each_score([&](int m, i64 n, float x) {
          const float score = p.score(batch, m, minimum(int(n), p.n() - 1), x);
          return int(n) < p.n() ? score : -infinity();
        });

      // A NaN score is passed over by fmaxf, and then reaches the sums through its own weight.
      UNROLL for (int s = 0; s < SLABS; ++s)
        UNROLL for (int h = 0; h < 2; ++h) {
          float highest = peak[s][h];
          UNROLL for (int j = 0; j < NS; ++j) highest = fmaxf(highest, fmaxf(scores[s][j][2 * h], scores[s][j][2 * h + 1]));
          highest = fmaxf(highest, shuffle_xor(highest, 1));
          highest = fmaxf(highest, shuffle_xor(highest, 2));
          const float shift = highest == -infinity() ? 0 : highest, decay = fast_exp2((peak[s][h] - shift) * LOG2E);
          peak[s][h] = highest;
          weight[s][h] *= decay;
          UNROLL for (int i = 2 * h; i < 2 * h + 2; ++i) {
            UNROLL for (int j = 0; j < NS; ++j) weight[s][h] += scores[s][j][i] = fast_exp2((scores[s][j][i] - shift) * LOG2E);
            UNROLL for (int e = 0; e < 2 * ES; ++e) sums[s][e][i] *= decay;
          }
        }
      UNROLL for (int j = 0; j < NS; j += 2) {
        Vec<u32, 4> a[SLABS];
        UNROLL for (int s = 0; s < SLABS; ++s)
          UNROLL for (int i = 0; i < 4; ++i) a[s][i] = pair_bits(scores[s][j + i / 2][i % 2 * 2], scores[s][j + i / 2][i % 2 * 2 + 1], T());
        UNROLL for (int e = 0; e < ES; ++e) {
          const auto b = load_matrices<true>(v + (8 * j + lane % 16) * V_PITCH + 16 * e + lane / 16 * 8);
          UNROLL for (int s = 0; s < SLABS; ++s) {
            mma(T(), sums[s][2 * e], a[s], b[0], b[1]);
            mma(T(), sums[s][2 * e + 1], a[s], b[2], b[3]);
          }
        }
      }
    }
    barrier();
    start(n0 + 2 * TILE, side);
  }

  // The sums go through shared memory, to be merged and to leave as whole vectors. A row's padding holds its statistics.
  constexpr int PITCH = 16 * ES + 8, PEAK = 16 * ES, WEIGHT = PEAK + 1, VECTORS = (P::E + 7) / 8;
  float* const partial = reinterpret_cast<float*>(dynamic_shared());
  if (p.n() == 0) barrier();
  UNROLL for (int s = 0; s < SLABS; ++s)
    UNROLL for (int h = 0; h < 2; ++h) {
      float* const row = partial + (warp % P::WARPS_N * QUERIES + row0 + 16 * s + 8 * h + lane / 4) * PITCH;
      const float total = team_reduce<Add, 4, 1, THREADS>(weight[s][h]);
      UNROLL for (int e = 0; e < 2 * ES; ++e) store(row + 8 * e + lane % 4 * 2, Vec<float, 2>{sums[s][e][2 * h], sums[s][e][2 * h + 1]});
      if (lane % 4 == 0) store(row + PEAK, Vec<float, 2>{peak[s][h], total});
    }
  barrier();
  UNROLL for (int i = 0; i < (QUERIES * VECTORS + THREADS - 1) / THREADS; ++i) {
    const int at = thread_id() + i * THREADS, row = at / VECTORS, vector = at % VECTORS;
    if (row >= QUERIES) break;
    float highest = -infinity(), total = 0;
    UNROLL for (int w = 0; w < P::WARPS_N; ++w) highest = fmaxf(highest, partial[(w * QUERIES + row) * PITCH + PEAK]);
    Vec<float, 8> merged = {};
    UNROLL for (int w = 0; w < P::WARPS_N; ++w) {
      const float* const part = partial + (w * QUERIES + row) * PITCH;
      const float share = P::WARPS_N == 1 || part[PEAK] == highest ? 1 : fast_exp2((part[PEAK] - highest) * LOG2E);
      const auto x = load<8>(part + 8 * vector);
      total += share * part[WEIGHT];
      LANES(8) merged[lane] += share * x[lane];
    }
    p.finish(batch, m0 + row, vector, merged, total);
  }
}

#endif
