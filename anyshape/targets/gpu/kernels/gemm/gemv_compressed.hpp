// GEMM for a few rows and compressed weights, which are decoded in registers. As in gemv.hpp, a team shares out K.
//
// A thread takes STEPS runs of K, in each of its team's LANES_N columns. A run is WORDS words of CODES codes each, and
// lies within one block. P also gives the type A; ROWS, TEAM and THREADS; the size m(); the loads of A, in vectors of
// LANES_A, and of a run's cells, scale and zero point; decode, for one word; and the epilogue. With MAKES_ROWS, it
// gives K and make_rows, as in gemv.hpp.
#ifndef ANYSHAPE_GEMV_COMPRESSED
#define ANYSHAPE_GEMV_COMPRESSED

template <class P>
struct CodeRun {
  Vec<u32, P::WORDS> words;
  typename P::Scale scale;
  typename P::Zero zero;

  DEVICE void fetch(const P& p, int column, int run) {
    words = bit_cast<Vec<u32, P::WORDS>>(p.load_cells(0, column, run));
    scale = p.load_scale(0, column, run / P::RUNS_IN_BLOCK);
    zero = p.load_zero(0, column, run / P::RUNS_IN_BLOCK);
  }
};

// Add the products of some columns' runs with each row's. load_a(row, vector) counts vectors from the run's start.
template <class P, class Load>
DEVICE void multiply_runs(const P& p, const CodeRun<P>* runs, Load load_a, Vec<float, P::LANES_N>* totals) {
  constexpr int V = P::LANES_A;
  float sums[P::ROWS][P::LANES_N] = {};
  UNROLL for (int vector = 0; vector < P::WORDS * P::CODES / V; ++vector) {
    Vec<typename P::A, V> x[P::ROWS];
    UNROLL for (int i = 0; i < P::ROWS; ++i) x[i] = load_a(i, vector);
    UNROLL for (int j = 0; j < P::LANES_N; ++j)
      LANES(V) {
        const int k = vector * V + lane;
        const float weight = p.decode(runs[j].words[k / P::CODES], k % P::CODES, runs[j].zero);
        UNROLL for (int i = 0; i < P::ROWS; ++i) sums[i][j] += to_f32(x[i][lane]) * weight;
      }
  }
  UNROLL for (int i = 0; i < P::ROWS; ++i) LANES(P::LANES_N) totals[i][lane] += sums[i][lane] * to_f32(runs[lane].scale);
}

template <class P>
DEVICE void gemv_compressed(const P p) {
  constexpr int V = P::LANES_A, W = P::LANES_N, TEAMS = P::THREADS / P::TEAM, VECTORS = P::WORDS * P::CODES / V;
  const int groups = (p.result_vectors() + TEAMS - 1) / TEAMS, member = thread_id() % P::TEAM;
  const int batch = block_x() / groups, n = block_x() % groups * TEAMS + thread_id() / P::TEAM;
  const int m0 = block_y() * P::ROWS;

  if (!P::B_IS_WEIGHT) wait_for_inputs();
  CodeRun<P> runs[P::STEPS][W];
  UNROLL for (int s = 0; s < P::STEPS; ++s)
    UNROLL for (int j = 0; j < W; ++j) runs[s][j].fetch(p, W * n + j, s * P::TEAM + member);

  SHARED Vec<typename P::A, V> rows[P::ROWS][P::MAKES_ROWS ? P::K / V : 1];
  if constexpr (P::MAKES_ROWS) p.make_rows(batch, m0, rows[0][0].e), barrier();
  else if (P::B_IS_WEIGHT) wait_for_inputs();

  Vec<float, W> totals[P::ROWS] = {};
  UNROLL for (int s = 0; s < P::STEPS; ++s) {
    const int first = (s * P::TEAM + member) * VECTORS;
    const auto load_a = [&](int i, int vector) {
      if constexpr (P::MAKES_ROWS) return load<V>(rows[i][0].e + V * (first + vector), first + vector < P::K / V);
      else return p.load_a(batch, m0 + i, first + vector);
    };
    multiply_runs(p, runs[s], load_a, totals);
  }

  Vec<float, W> mine;  // member i finishes row i
  UNROLL for (int i = 0; i < P::ROWS; ++i) {
    const Vec<float, W> total = team_reduce<Add, P::TEAM, 1, P::THREADS>(totals[i]);
    if (i == 0 || member == i) mine = total;
  }
  if (member < P::ROWS && m0 + member < p.m() && n < p.result_vectors()) finish_now(p, batch, m0 + member, n, mine);
}

#endif
