// GEMM for a few rows, as in decoding. The weights stream through once, and a team of threads shares each column.
//
// P gives the types A and B; ROWS, the rows that a block takes; K, which is static; LANES_K, the lanes of load_a and
// load_b; TEAM and THREADS; B_IS_WEIGHT; the sizes m() and n(); and the epilogue, with one lane.
// With SHARES_ROWS, make_rows stands in for load_a: it waits for the inputs, and fills shared memory with rows of A.
#ifndef ANYSHAPE_GEMV
#define ANYSHAPE_GEMV

template <class P>
DEVICE void gemv(const P p) {
  constexpr int V = P::LANES_K, STEPS = (P::K + V * P::TEAM - 1) / (V * P::TEAM), COLUMNS = P::THREADS / P::TEAM;
  const int groups = (p.n() + COLUMNS - 1) / COLUMNS, member = thread_id() % P::TEAM;
  const int batch = block_x() / groups, n = block_x() % groups * COLUMNS + thread_id() / P::TEAM;
  const int m0 = block_y() * P::ROWS;

  if (!P::B_IS_WEIGHT) wait_for_inputs();
  Vec<typename P::B, V> weights[STEPS];
  UNROLL for (int s = 0; s < STEPS; ++s) weights[s] = p.load_b(batch, n, s * P::TEAM + member);

  SHARED Vec<typename P::A, V> rows[P::ROWS][P::SHARES_ROWS ? P::K / V : 1];
  if constexpr (P::SHARES_ROWS) p.make_rows(batch, m0, rows[0][0].e);
  else if (P::B_IS_WEIGHT) wait_for_inputs();

  const bool finishes = member < P::ROWS && m0 + member < p.m() && n < p.n();  // member i of the team finishes row i
  typename P::PerColumn column = {};
  typename P::PerElement element = {};
  if (finishes) p.fetch_column(batch, n, column), p.fetch_element(batch, m0 + member, n, element);
  if (P::SHARES_ROWS) barrier();

  Vec<float, P::ROWS> acc;
  UNROLL for (int i = 0; i < P::ROWS; ++i) {
    float even_odd[2] = {};
    UNROLL for (int s = 0; s < STEPS; ++s) {
      const int vector = s * P::TEAM + member;
      Vec<typename P::A, V> x;
      if constexpr (P::SHARES_ROWS) x = load<V>(rows[i][0].e + V * vector, vector < P::K / V);
      else x = p.load_a(batch, m0 + i, vector);
      LANES(V) even_odd[lane % 2] += to_f32(x[lane]) * to_f32(weights[s][lane]);
    }
    acc[i] = even_odd[0] + even_odd[1];
  }
  acc = team_reduce<Add, P::TEAM, 1, P::THREADS>(acc);
  float mine = acc[0];
  LANES(P::ROWS) if (member == lane) mine = acc[lane];
  if (finishes) p.finish(batch, m0 + member, n, mine, true, column, element);
}

#endif
