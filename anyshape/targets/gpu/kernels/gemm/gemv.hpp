// GEMM for a few rows, as in decoding. The weights stream through once, and a team of threads shares out K.
//
// P gives the types A and B; ROWS, the rows that a block takes; K, which is static; LANES_K, the lanes of load_a and
// load_b; TEAM and THREADS; B_IS_WEIGHT; the size m(); and the epilogue, with LANES_N lanes, which are a team's
// columns. With SHARES_ROWS, make_rows stands in for load_a: it waits for the inputs, and fills shared memory with rows
// of A. Sum is the type of the sums, and for bytes dot4() adds four products to one.
#ifndef ANYSHAPE_GEMV
#define ANYSHAPE_GEMV

template <class P>
DEVICE void gemv(const P p) {
  typedef typename P::Sum Sum;
  constexpr int V = P::LANES_K, W = P::LANES_N, STEPS = (P::K + V * P::TEAM - 1) / (V * P::TEAM),
                TEAMS = P::THREADS / P::TEAM;
  const int groups = (p.result_vectors() + TEAMS - 1) / TEAMS, member = thread_id() % P::TEAM;
  const int batch = block_x() / groups, n = block_x() % groups * TEAMS + thread_id() / P::TEAM;
  const int m0 = block_y() * P::ROWS;

  if (!P::B_IS_WEIGHT) wait_for_inputs();
  Vec<typename P::B, V> weights[W][STEPS];
  UNROLL for (int j = 0; j < W; ++j)
    UNROLL for (int s = 0; s < STEPS; ++s) weights[j][s] = p.load_b(batch, W * n + j, s * P::TEAM + member);

  SHARED Vec<typename P::A, V> rows[P::ROWS][P::SHARES_ROWS ? P::K / V : 1];
  if constexpr (P::SHARES_ROWS) p.make_rows(batch, m0, rows[0][0].e);
  else if (P::B_IS_WEIGHT) wait_for_inputs();

  const bool finishes = member < P::ROWS && m0 + member < p.m() && n < p.result_vectors();  // member i takes row i
  typename P::PerColumn column = {};
  typename P::PerElement element = {};
  if (finishes) p.fetch_column(batch, n, column), p.fetch_element(batch, m0 + member, n, element);
  if (P::SHARES_ROWS) barrier();

  Vec<Sum, W> mine;
  UNROLL for (int i = 0; i < P::ROWS; ++i) {
    Sum even_odd[W][2] = {};
    UNROLL for (int s = 0; s < STEPS; ++s) {
      const int vector = s * P::TEAM + member;
      Vec<typename P::A, V> x;
      if constexpr (P::SHARES_ROWS) x = load<V>(rows[i][0].e + V * vector, vector < P::K / V);
      else x = p.load_a(batch, m0 + i, vector);
      UNROLL for (int j = 0; j < W; ++j) {
        if constexpr (is_byte<typename P::B>()) {
          const auto a = bit_cast<Vec<u32, V / 4>>(x), b = bit_cast<Vec<u32, V / 4>>(weights[j][s]);
          LANES(V / 4) even_odd[j][lane % 2] = P::dot4(a[lane], b[lane], even_odd[j][lane % 2]);
        } else {
          LANES(V) even_odd[j][lane % 2] += to_f32(x[lane]) * to_f32(weights[j][s][lane]);
        }
      }
    }
    LANES(W) {
      const Sum total = team_reduce<Add, P::TEAM, 1, P::THREADS>(even_odd[lane][0] + even_odd[lane][1]);
      if (i == 0 || member == i) mine[lane] = total;
    }
  }
  if (!finishes) return;
  if constexpr (W == 1) p.finish(batch, m0 + member, n, mine[0], true, column, element);
  else p.finish(batch, m0 + member, n, mine, true, column, element);
}

#endif
