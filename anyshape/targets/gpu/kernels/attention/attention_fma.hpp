// Attention without matrix cores: one pass over the keys, with an online softmax.
//
// A team of 16 threads takes each query. Its members share out a tile's keys for the scores, and then the columns of
// the output. P gives the head sizes D and E; the sizes m() and n(); load_q, load_k, load_v and finish, with four
// lanes; and score, with one.
#ifndef ANYSHAPE_ATTENTION_FMA
#define ANYSHAPE_ATTENTION_FMA

#include "kernels/attention/softmax.hpp"

template <int VECTORS, int ROWS, int PITCH, class Load>
DEVICE void fill_tile(Vec<float, 4> (&tile)[ROWS][PITCH], Load load) {
  for (int at = thread_id(); at < ROWS * VECTORS; at += 256) {
    const auto x = load(at / VECTORS, at % VECTORS);
    LANES(4) tile[at / VECTORS][at % VECTORS][lane] = to_f32(x[lane]);
  }
}

template <class P>
DEVICE void attention_fma(const P p) {
  constexpr int QUERIES = 16, DV = (P::D + 3) / 4, EV = (P::E + 3) / 4, OWN = (EV + 15) / 16;
  constexpr int PITCH = (DV > EV ? DV : EV) | 1, KEYS = PITCH <= 17 ? 64 : PITCH <= 33 ? 32 : 16, EACH = KEYS / 16;
  SHARED Vec<float, 4> q[QUERIES][DV | 1], tile[KEYS][PITCH];  // the keys, and then the values
  SHARED float weights[QUERIES][KEYS + 1];

  const int tiles = (p.m() + QUERIES - 1) / QUERIES, batch = block_x() / tiles, m0 = block_x() % tiles * QUERIES;
  const int query = thread_id() / 16, member = thread_id() % 16;
  wait_for_inputs();
  fill_tile<DV>(q, [&](int row, int vector) { return p.load_q(batch, m0 + row, vector); });

  const KeyRange keys = keys_to_sweep<QUERIES>(p, batch, m0);
  OnlineSoftmax<typename P::T> softmax;
  Vec<float, 4> acc[OWN] = {};
  for (int n0 = keys.first; n0 < keys.stop; n0 += KEYS) {
    barrier();
    fill_tile<DV>(tile, [&](int row, int vector) { return p.load_k(batch, n0 + row, vector); });
    barrier();
    float scores[EACH] = {}, highest = softmax.running_max;
  UNROLL_SPARINGLY for (int d = 0; d < DV; ++d) {
      const Vec<float, 4> x = q[query][d];
      UNROLL for (int i = 0; i < EACH; ++i) LANES(4) scores[i] += x[lane] * tile[member + 16 * i][d][lane];
    }
    UNROLL for (int i = 0; i < EACH; ++i) {
      scores[i] = score_now(p, batch, m0 + query, n0 + member + 16 * i, scores[i]);
      highest = max_number(highest, scores[i]);
    }
    const float decay = softmax.raise(team_reduce<MaxNumber, 16, 1, 256>(highest));
    UNROLL for (int i = 0; i < EACH; ++i) weights[query][member + 16 * i] = softmax.weigh(scores[i]);
    barrier();
    fill_tile<EV>(tile, [&](int row, int vector) { return p.load_v(batch, n0 + row, vector); });
    barrier();
    UNROLL for (int i = 0; i < OWN; ++i) {
      if (member + 16 * i >= EV) break;
      LANES(4) acc[i][lane] *= decay;
      UNROLL_SPARINGLY for (int key = 0; key < KEYS; ++key)
        LANES(4) acc[i][lane] += weights[query][key] * tile[key][member + 16 * i][lane];
    }
  }
  const float sum = team_reduce<Add, 16, 1, 256>(softmax.sum);
  UNROLL for (int i = 0; i < OWN; ++i) finish_attention(p, batch, m0 + query, member + 16 * i, acc[i], sum);
}

#endif
