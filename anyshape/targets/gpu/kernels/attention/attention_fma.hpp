// Attention without matrix cores: one pass over the keys, with an online softmax.
//
// A block has TEAMS teams of MEMBERS threads, and a team takes ROWS queries. Its members share out a step's KEYS for
// the scores, and then the columns of the output. So each read of shared memory serves several multiply-adds.
//
// P gives the head sizes D and E; the sizes m() and n(); load_q, load_k, load_v and the epilogue, with four lanes; and
// the score, with one.
#ifndef ANYSHAPE_ATTENTION_FMA
#define ANYSHAPE_ATTENTION_FMA

#include "kernels/attention/softmax.hpp"

// Carries LINES rows of an operand from its hook to shared memory, so that its loads fly during the arithmetic before.
template <class T, int LINES, int VECTORS, int THREADS>
struct RowCarrier {
  static constexpr int LOADS = (LINES * VECTORS + THREADS - 1) / THREADS;
  Vec<T, 4> held[LOADS];

  template <class Visit>
  static DEVICE void each(Visit visit) {
    UNROLL for (u32 i = 0, at = thread_id(); i < LOADS; ++i, at += THREADS)
      if ((i + 1) * THREADS <= LINES * VECTORS || at < LINES * VECTORS) visit(i, at / VECTORS, at % VECTORS);
  }

  template <class Load>
  DEVICE void fetch(Load load) {
    each([&](int i, int line, int vector) { held[i] = load(line, vector); });
  }

  template <int PITCH>
  DEVICE void put(Vec<float, 4> (*tile)[PITCH]) const {
    each([&](int i, int line, int vector) { LANES(4) tile[line][vector][lane] = to_f32(held[i][lane]); });
  }
};

template <class P>
struct FmaAttention {
  typedef typename P::T T;
  static constexpr int TEAMS = P::TEAMS, MEMBERS = P::MEMBERS, ROWS = P::ROWS, KEYS = P::KEYS;
  static constexpr int THREADS = TEAMS * MEMBERS, QUERIES = TEAMS * ROWS, DV = (P::D + 3) / 4, EV = (P::E + 3) / 4;
  static constexpr int OWN_KEYS = KEYS / MEMBERS, OWN_VECTORS = (EV + MEMBERS - 1) / MEMBERS;
  typedef float Scores[ROWS][OWN_KEYS];

  // An odd pitch spreads adjacent rows over the banks.
  struct Tiles {
    Vec<float, 4> q[QUERIES][DV | 1], weights[QUERIES][KEYS / 4 | 1];
    Vec<float, 4> operand[KEYS][(DV > EV ? DV : EV) | 1];  // the keys, and then the values
  };

  const P& p;
  Tiles& tiles;
  const u32 tiles_m = (p.m() + QUERIES - 1) / QUERIES;
  const int batch = u32(block_x()) / tiles_m, m0 = u32(block_x()) % tiles_m * QUERIES;
  // Two teams interleave, since shared memory serves adjacent lanes that read the same 16 bytes as one.
  const int member = u32(thread_id()) / 2 % MEMBERS, team = u32(thread_id()) / (2 * MEMBERS) * 2 + thread_id() % 2;
  OnlineSoftmax<T> softmax[ROWS];
  Vec<float, 4> acc[ROWS][OWN_VECTORS] = {};

  DEVICE int row(int r) const { return team + TEAMS * r; }
  DEVICE int own(int i) const { return member + MEMBERS * i; }

  DEVICE void load_queries() const {
    ROLLED for (int r = 0; r < ROWS; ++r) {
      RowCarrier<T, TEAMS, DV, THREADS> q;
      q.fetch([&](int line, int vector) { return p.load_q(batch, m0 + TEAMS * r + line, vector); });
      q.put(tiles.q + TEAMS * r);
    }
  }

  DEVICE void multiply_keys(Scores& scores) const {
    UNROLL_TWICE for (int d = 0; d < DV; ++d) {
      Vec<float, 4> q[ROWS];
      UNROLL for (int r = 0; r < ROWS; ++r) q[r] = tiles.q[row(r)][d];
      UNROLL for (int i = 0; i < OWN_KEYS; ++i) {
        const Vec<float, 4> k = tiles.operand[own(i)][d];
        LANES(4) UNROLL for (int r = 0; r < ROWS; ++r) scores[r][i] = multiply_add(q[r][lane], k[lane], scores[r][i]);
      }
    }
  }

  DEVICE void store_weights(Scores& scores, int n0) {
    UNROLL for (int r = 0; r < ROWS; ++r) {
      float highest = softmax[r].running_max;
      UNROLL for (int i = 0; i < OWN_KEYS; ++i) {
        scores[r][i] = score_now(p, batch, m0 + row(r), n0 + own(i), scores[r][i]);
        highest = max_number(highest, scores[r][i]);
      }
      const float decay = softmax[r].raise(team_reduce<MaxNumber, MEMBERS, 2, THREADS>(highest));
      UNROLL for (int e = 0; e < OWN_VECTORS; ++e) LANES(4) acc[r][e][lane] *= decay;
      UNROLL for (int i = 0; i < OWN_KEYS; ++i) tiles.weights[row(r)][own(i) / 4][own(i) % 4] = softmax[r].weigh(scores[r][i]);
    }
  }

  // A member with no column of its own repeats the last, and stores nothing.
  DEVICE void multiply_values() {
    UNROLL_TWICE for (int four = 0; four < KEYS / 4; ++four) {
      Vec<float, 4> weights[ROWS];
      UNROLL for (int r = 0; r < ROWS; ++r) weights[r] = tiles.weights[row(r)][four];
      UNROLL for (int i = 0; i < 4; ++i)
        UNROLL for (int e = 0; e < OWN_VECTORS; ++e) {
          const Vec<float, 4> v = tiles.operand[4 * four + i][minimum(own(e), EV - 1)];
          UNROLL for (int r = 0; r < ROWS; ++r) LANES(4) acc[r][e][lane] = multiply_add(weights[r][i], v[lane], acc[r][e][lane]);
        }
    }
  }

  DEVICE void main_loop() {
    RowCarrier<T, KEYS, DV, THREADS> k;
    RowCarrier<T, KEYS, EV, THREADS> v;
    const auto fetch_keys = [&](int n0) { k.fetch([&](int line, int vector) { return p.load_k(batch, n0 + line, vector); }); };
    const KeyRange keys = keys_to_sweep<QUERIES>(p, batch, m0);
    fetch_keys(keys.first);
    load_queries();
    ROLLED for (int n0 = keys.first; n0 < keys.stop; n0 += KEYS) {
      barrier();
      k.put(tiles.operand);
      v.fetch([&](int line, int vector) { return p.load_v(batch, n0 + line, vector); });
      barrier();
      Scores scores = {};
      multiply_keys(scores);
      store_weights(scores, n0);
      barrier();
      v.put(tiles.operand);
      fetch_keys(n0 + KEYS);
      barrier();
      multiply_values();
    }
  }

  DEVICE void epilogue() const {
    UNROLL for (int r = 0; r < ROWS; ++r) {
      const float sum = team_reduce<Add, MEMBERS, 2, THREADS>(softmax[r].sum);
      UNROLL for (int e = 0; e < OWN_VECTORS; ++e) finish_attention(p, batch, m0 + row(r), own(e), acc[r][e], sum);
    }
  }
};

template <class P>
DEVICE void attention_fma(const P p) {
  SHARED typename FmaAttention<P>::Tiles tiles;
  FmaAttention<P> attention{p, tiles};
  wait_for_inputs();
  attention.main_loop();
  attention.epilogue();
}

#endif
