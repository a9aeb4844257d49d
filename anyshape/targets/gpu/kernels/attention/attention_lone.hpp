// Attention for a lone query, as in decoding, without matrix cores.
//
// A block takes one query and one of SLICES slices of the value columns, so blocks have nothing to merge. A team of
// TEAM threads takes DEPTH keys an iteration: its members share out the columns of a key, and then those of its value.
//
// P gives those constants and THREADS; the sizes m() and n(); load_q and load_k, with LANES_D lanes; load_v, with
// LANES_E; and fetch_pair, score and finish, with one.
#ifndef ANYSHAPE_ATTENTION_LONE
#define ANYSHAPE_ATTENTION_LONE

template <class P>
DEVICE void attention_lone(const P p) {
  constexpr int TEAMS = P::THREADS / P::TEAM, WAVES = P::THREADS / WAVE, COLUMNS = P::TEAM * P::LANES_E;
  SHARED float wave_sums[WAVES][COLUMNS], wave_peaks[WAVES], wave_weights[WAVES];
  const u32 query = u32(block_x()) / P::SLICES, slice = u32(block_x()) % P::SLICES;
  const int batch = query / u32(p.m()), row = query % u32(p.m());
  const int team = u32(thread_id()) / P::TEAM, member = u32(thread_id()) % P::TEAM;

  Vec<typename P::T, P::LANES_D> keys[P::DEPTH];
  Vec<typename P::T, P::LANES_E> values[P::DEPTH];
  typename P::PerPair pairs[P::DEPTH] = {};
  auto fetch = [&](int n0) {
  UNROLL for (int i = 0, key = n0 + team; i < P::DEPTH; ++i, key += TEAMS) {
      keys[i] = p.load_k(batch, key, member);
      values[i] = p.load_v(batch, key, slice * P::TEAM + member);
      if (key < p.n()) p.fetch_pair(batch, row, key, pairs[i]);
    }
  };
  wait_for_inputs();
  fetch(0);
  const auto q = p.load_q(batch, row, member);

  float peak = -infinity(), weight = 0;  // the peak is that of the whole wave
  Vec<float, P::LANES_E> sums = {};
  for (int n0 = 0; n0 < p.n(); n0 += TEAMS * P::DEPTH) {
    if (n0) fetch(n0);
    float scores[P::DEPTH], highest = peak;
    UNROLL for (int i = 0, key = n0 + team; i < P::DEPTH; ++i, key += TEAMS) {
      float product = 0;
      LANES(P::LANES_D) product += to_f32(q[lane]) * to_f32(keys[i][lane]);
      product = team_reduce<Add, P::TEAM, 1, P::THREADS>(product);
      scores[i] = key < p.n() ? p.score(batch, row, key, product, pairs[i]) : -infinity();
      highest = maximum(highest, scores[i]);
    }
    highest = team_reduce<Max, WAVE / P::TEAM, P::TEAM, P::THREADS>(highest);
    const float shift = highest == -infinity() ? 0 : highest, decay = p.exp(peak - shift);
    peak = highest;
    weight *= decay;
    LANES(P::LANES_E) sums[lane] *= decay;
    UNROLL for (int i = 0; i < P::DEPTH; ++i) {
      const float share = p.exp(scores[i] - shift);
      weight += share;
      LANES(P::LANES_E) sums[lane] += share * to_f32(values[i][lane]);
    }
  }

  const int wave = u32(thread_id()) / WAVE;
  weight = team_reduce<Add, WAVE / P::TEAM, P::TEAM, P::THREADS>(weight);
  sums = team_reduce<Add, WAVE / P::TEAM, P::TEAM, P::THREADS>(sums);
  if (thread_id() % WAVE < P::TEAM) {
    LANES(P::LANES_E) wave_sums[wave][member * P::LANES_E + lane] = sums[lane];
    if (member == 0) wave_peaks[wave] = peak, wave_weights[wave] = weight;
  }
  barrier();

  // Now a team of WAVES threads takes each column, and a member takes one wave's part of it.
  const int part = u32(thread_id()) % WAVES;
  const float own = wave_peaks[part], highest = team_reduce<Max, WAVES, 1, P::THREADS>(own);
  const float share = p.exp(own - (highest == -infinity() ? 0 : highest));
  weight = team_reduce<Add, WAVES, 1, P::THREADS>(share * wave_weights[part]);
  UNROLL for (int first = 0; first < COLUMNS; first += WAVE) {
    const int column = first + u32(thread_id()) / WAVES;
    const float total = team_reduce<Add, WAVES, 1, P::THREADS>(share * wave_sums[part][column % COLUMNS]);
    if (part == 0 && column < COLUMNS) p.finish(batch, row, slice * COLUMNS + column, total, weight);
  }
}

#endif
