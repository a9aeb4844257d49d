// Attention for a lone query, as in decoding, without matrix cores.
//
// A block takes one query and one of SLICES slices of the value columns, so blocks have nothing to merge. A team of
// TEAM threads takes DEPTH keys an iteration: its members share out the columns of a key, and then those of its value.
//
// P gives those constants and THREADS; the sizes m() and n(); load_q and load_k, with LANES_D lanes; load_v, with
// LANES_E; and the score and the epilogue, with one.
#ifndef ANYSHAPE_ATTENTION_LONE
#define ANYSHAPE_ATTENTION_LONE

#include "kernels/attention/softmax.hpp"

template <class P>
DEVICE void attention_lone(const P p) {
  constexpr int TEAMS = P::THREADS / P::TEAM, WAVES = P::THREADS / WAVE, COLUMNS = P::TEAM * P::LANES_E;
  SHARED float wave_acc[WAVES][COLUMNS], wave_max[WAVES], wave_sum[WAVES];
  const u32 query = u32(block_x()) / P::SLICES, slice = u32(block_x()) % P::SLICES;
  const int batch = query / u32(p.m()), row = query % u32(p.m());
  const int team = u32(thread_id()) / P::TEAM, member = u32(thread_id()) % P::TEAM;

  Vec<typename P::T, P::LANES_D> keys[P::DEPTH];
  Vec<typename P::T, P::LANES_E> values[P::DEPTH];
  typename P::PerKey per_key[P::DEPTH] = {};
  typename P::PerPair pairs[P::DEPTH] = {};
  auto fetch = [&](int n0) {
  UNROLL for (int i = 0, key = n0 + team; i < P::DEPTH; ++i, key += TEAMS) {
      keys[i] = p.load_k(batch, key, member);
      values[i] = p.load_v(batch, key, slice * P::TEAM + member);
      if (key < p.n()) p.fetch_key(batch, key, per_key[i]), p.fetch_pair(batch, row, key, pairs[i]);
    }
  };
  wait_for_inputs();
  const KeyRange range = keys_to_sweep<1>(p, batch, row);
  fetch(range.first);
  const auto q = p.load_q(batch, row, member);

  OnlineSoftmax<typename P::T> softmax;  // its running max is that of the whole wave
  Vec<float, P::LANES_E> acc = {};
  for (int n0 = range.first; n0 < range.stop; n0 += TEAMS * P::DEPTH) {
    if (n0 != range.first) fetch(n0);
    float scores[P::DEPTH], highest = softmax.running_max;
    UNROLL for (int i = 0, key = n0 + team; i < P::DEPTH; ++i, key += TEAMS) {
      float product = 0;
      LANES(P::LANES_D) product += to_f32(q[lane]) * to_f32(keys[i][lane]);
      product = team_reduce<Add, P::TEAM, 1, P::THREADS>(product);
      scores[i] = key < p.n() ? p.score(batch, row, key, product, per_key[i], pairs[i]) : -infinity();
      highest = max_number(highest, scores[i]);
    }
    const float decay = softmax.raise(team_reduce<MaxNumber, WAVE / P::TEAM, P::TEAM, P::THREADS>(highest));
    LANES(P::LANES_E) acc[lane] *= decay;
    UNROLL for (int i = 0; i < P::DEPTH; ++i) {
      const float weight = softmax.weigh(scores[i]);
      LANES(P::LANES_E) acc[lane] += weight * to_f32(values[i][lane]);
    }
  }

  const int wave = u32(thread_id()) / WAVE;
  softmax.sum = team_reduce<Add, WAVE / P::TEAM, P::TEAM, P::THREADS>(softmax.sum);
  acc = team_reduce<Add, WAVE / P::TEAM, P::TEAM, P::THREADS>(acc);
  if (thread_id() % WAVE < P::TEAM) {
    LANES(P::LANES_E) wave_acc[wave][member * P::LANES_E + lane] = acc[lane];
    if (member == 0) wave_max[wave] = softmax.running_max, wave_sum[wave] = softmax.sum;
  }
  barrier();

  // Now a team of WAVES threads takes each column, and a member takes one wave's part of it.
  const int part = u32(thread_id()) % WAVES;
  softmax = {wave_max[part], wave_sum[part]};
  const float share = softmax.raise(team_reduce<MaxNumber, WAVES, 1, P::THREADS>(softmax.running_max));
  const float sum = team_reduce<Add, WAVES, 1, P::THREADS>(softmax.sum);
  UNROLL for (int first = 0; first < COLUMNS; first += WAVE) {
    const int column = first + u32(thread_id()) / WAVES;
    const float total = team_reduce<Add, WAVES, 1, P::THREADS>(share * wave_acc[part][column % COLUMNS]);
    if (part == 0 && column < COLUMNS) finish_attention(p, batch, row, slice * COLUMNS + column, total, sum);
  }
}

#endif
