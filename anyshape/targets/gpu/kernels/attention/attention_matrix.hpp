// Attention on AMD's matrix cores: one pass over the keys, with an online softmax.
//
// A wave takes DOWN times 16 queries, and each lane works for just one of each 16. The scores never leave its
// registers: the atom's left_of_runs(runs, step) makes them the left operand of the product with V.
//
// P gives the type T; the head sizes D and E; WAVES and DOWN; KEY_SLABS, the keys of a step; K_TRANSPOSED and
// V_TRANSPOSED, which say that K's hook gives vectors along the keys and that V's does not; the sizes m() and n(); and
// load_q, load_k, load_v, the score and the epilogue, with a chunk's lanes each. With HAS_UNMASKED, `unmasked` is the
// score of a key that no mask touches.
#ifndef ANYSHAPE_ATTENTION_MATRIX
#define ANYSHAPE_ATTENTION_MATRIX

#include "kernels/attention/softmax.hpp"

// A wave's queries, as the fragments of each step. They stay in registers, unless they would take more than 32.
template <class Core, int SLABS, int DOWN, int WAVES,
          bool IN_LDS = (DOWN * SLABS * Core::STEPS * sizeof(typename Core::Fragment) > 128)>
struct Queries {
  typename Core::Fragment held[DOWN][SLABS * Core::STEPS];

  template <class Load>
  DEVICE void fill(int i, Load load) {
    UNROLL for (int at = 0; at < SLABS * Core::STEPS; ++at)
      held[i][at] = Core::left([&](int row, int chunk) { return load(row, at / Core::STEPS * 4 + chunk); }, at % Core::STEPS);
  }
  DEVICE auto fragment(int i, int at) const { return held[i][at]; }
};

template <class Core, int SLABS, int DOWN, int WAVES>
struct Queries<Core, SLABS, DOWN, WAVES, true> {
  DEVICE static auto reader(int i, int slab) {
    SHARED Tile<16 * DOWN * WAVES, SLABS> tile;
    return tile.reader((u32(thread_id()) / WAVE * DOWN + i) * 16, slab);
  }

  // The block must pass a barrier between this and the first fragment.
  template <class Load>
  DEVICE void fill(int i, Load load) {
    UNROLL for (int slab = 0; slab < SLABS; ++slab)
      UNROLL for (int r = 0; r < Core::RUNS; ++r)
        reader(i, slab)(Core::row(r), Core::chunk(r)) = load(Core::row(r), 4 * slab + Core::chunk(r));
  }
  DEVICE auto fragment(int i, int at) const { return Core::left(reader(i, at / Core::STEPS), at % Core::STEPS); }
};

template <class P>
struct MatrixAttention {
  typedef typename P::T T;
  typedef Atom<T> Core;
  static constexpr int RUN = Core::RUN, RUNS = Core::RUNS, STEPS = Core::STEPS, COLUMNS = Core::COLUMNS, DOWN = P::DOWN;
  static constexpr int THREADS = P::WAVES * WAVE, QUERIES = 16 * DOWN * P::WAVES, KEYS = P::KEY_SLABS * COLUMNS;
  static constexpr int D_SLABS = (P::D + COLUMNS - 1) / COLUMNS, E_SLABS = (P::E + COLUMNS - 1) / COLUMNS;
  static constexpr float SLACK = 5;  // by which the running max may lag, so that few steps rescale the accumulators
  typedef Tile<KEYS, D_SLABS> KeyTile;
  typedef Tile<E_SLABS * COLUMNS, P::KEY_SLABS> ValueTile;
  typedef Vec<float, RUN> Scores[P::KEY_SLABS][DOWN][RUNS];

  const P& p;
  const u32 tiles = (p.m() + QUERIES - 1) / QUERIES;
  const int batch = u32(block_x()) / tiles, block_m0 = u32(block_x()) % tiles * QUERIES;
  const int m0 = block_m0 + u32(thread_id()) / WAVE * 16 * DOWN;
  Queries<Core, D_SLABS, DOWN, P::WAVES> q;
  OnlineSoftmax<T> softmax[DOWN];
  typename Core::Accumulators acc[E_SLABS][DOWN];

  DEVICE int query(int i) const { return m0 + 16 * i + Core::row(0); }

  // One read of a tile's fragments serves all of the wave's queries.
  template <class AnyTile>
  static DEVICE void accumulate(typename Core::Accumulators (&to)[DOWN], const typename Core::Fragment (&left)[DOWN],
                                AnyTile& tile, int first, int slab, int step) {
    typename Core::Fragment right[Core::PARTS];
    UNROLL for (int part = 0; part < Core::PARTS; ++part) right[part] = Core::right(tile.reader(first + 16 * part, slab), step);
    UNROLL for (int i = 0; i < DOWN; ++i) Core::multiply(to[i], left[i], right);
    if constexpr (WAVE == 32)  // RDNA has half of CDNA's registers, and larger fragments
      UNROLL for (int i = 0; i < DOWN; ++i)
        UNROLL for (int part = 0; part < Core::PARTS; ++part) complete(to[i].parts[part]);
  }

  // The keys that every query of this wave sees with no mask.
  DEVICE KeyRange clear_keys() const {
    KeyRange clear = {0, p.n()};
    if (!P::HAS_UNMASKED || !P::RANGED || p.n() < KEYS) return clear;
    UNROLL for (int i = 0; i < DOWN; ++i) {
      const KeyRange own = keys_of_row(p, batch, query(i));
      clear = {maximum(clear.first, own.first), minimum(clear.stop, own.solid ? own.stop : 0)};
    }
    return {team_reduce<Max, 16, 1, WAVE>(clear.first), team_reduce<Min, 16, 1, WAVE>(clear.stop)};
  }

  DEVICE void score(Scores& scores, KeyTile& k, int n0, bool is_clear) const {
    UNROLL for (int slab = 0; slab < P::KEY_SLABS; ++slab) {
      typename Core::Accumulators products[DOWN] = {};
      UNROLL for (int at = 0; at < D_SLABS * STEPS; ++at) {
        typename Core::Fragment left[DOWN];
        UNROLL for (int i = 0; i < DOWN; ++i) left[i] = q.fragment(i, at);
        accumulate(products, left, k, slab * COLUMNS, at / STEPS, at % STEPS);
      }
      UNROLL for (int i = 0; i < DOWN; ++i) UNROLL for (int r = 0; r < RUNS; ++r) scores[slab][i][r] = Core::run(products[i], r);
    }
    const auto each = [&](auto visit) {
      UNROLL for (int slab = 0; slab < P::KEY_SLABS; ++slab)
        UNROLL for (int r = 0; r < RUNS; ++r)
          UNROLL for (int i = 0; i < DOWN; ++i) visit(scores[slab][i][r], i, u32(n0) / RUN + 4 * slab + Core::chunk(r));
    };
    if constexpr (P::HAS_UNMASKED)
      if (is_clear) return each([&](auto& x, int, int) { LANES(RUN) x[lane] = p.unmasked(x[lane]); });
    each([&](auto& x, int i, int vector) {
      x = score_now(p, batch, query(i), vector, x);
      if constexpr (DOWN > 1) LANES(RUN) complete(x[lane]);  // or all the masks would be held at once
    });
  }

  DEVICE void follow_max(const Scores& scores) {
    UNROLL for (int i = 0; i < DOWN; ++i) {
      float highest = softmax[i].running_max;
      UNROLL for (int slab = 0; slab < P::KEY_SLABS; ++slab)
        UNROLL for (int r = 0; r < RUNS; ++r) LANES(RUN) highest = max_number(highest, scores[slab][i][r][lane]);
      highest = team_reduce<MaxNumber, WAVE / 16, 16, THREADS>(highest);
      if (highest <= softmax[i].running_max + SLACK) continue;
      const float decay = softmax[i].raise(highest);
      UNROLL for (int e = 0; e < E_SLABS; ++e)
        UNROLL for (int part = 0; part < Core::PARTS; ++part) acc[e][i].parts[part] *= decay;
    }
  }

  DEVICE void weigh(const Scores& scores, ValueTile& v) {
    UNROLL for (int slab = 0; slab < P::KEY_SLABS; ++slab) {
      Vec<T, RUN> weights[DOWN][RUNS];
      UNROLL for (int i = 0; i < DOWN; ++i)
        UNROLL for (int r = 0; r < RUNS; ++r) {
          Vec<float, RUN> x;
          LANES(RUN) x[lane] = softmax[i].weigh(scores[slab][i][r][lane]);
          if constexpr (sizeof(T) == 2) weights[i][r] = narrowed<T>(x);
          else weights[i][r] = x;
        }
      UNROLL for (int step = 0; step < STEPS; ++step) {
        typename Core::Fragment left[DOWN];
        UNROLL for (int i = 0; i < DOWN; ++i) left[i] = Core::left_of_runs(weights[i], step);
        UNROLL for (int e = 0; e < E_SLABS; ++e) accumulate(acc[e], left, v, e * COLUMNS, slab, step);
      }
    }
  }

  DEVICE void main_loop() {
    SHARED KeyTile k[2];
    SHARED ValueTile v[2];
    Carrier<T, KEYS, D_SLABS, THREADS, P::K_TRANSPOSED, Core> next_k;
    Carrier<T, E_SLABS * COLUMNS, P::KEY_SLABS, THREADS, P::V_TRANSPOSED, Core> next_v;
    const auto fetch = [&](int n0) {
      next_k.fetch(n0, 0, [&](int line, int vector) { return p.load_k(batch, line, vector); });
      next_v.fetch(0, n0, [&](int line, int vector) { return p.load_v(batch, line, vector); });
    };
    UNROLL for (int i = 0; i < DOWN; ++i)
      q.fill(i, [&](int row, int chunk) {
        Chunk words = bit_cast<Chunk>(p.load_q(batch, m0 + 16 * i + row, chunk));
        if constexpr (WAVE == 32) LANES(4) complete(words[lane]);  // the hook may compute, as for a rotary embedding
        return words;
      });
    const KeyRange keys = keys_to_sweep<QUERIES>(p, batch, block_m0), clear = clear_keys();
    const int first = u32(keys.first) / COLUMNS * COLUMNS;
    fetch(first);
    ROLLED for (int n0 = first, side = 0; n0 < keys.stop; n0 += KEYS, side ^= 1) {
      next_k.template put<Core>(k[side]);
      next_v.template put<Core>(v[side]);
      barrier();
      if (n0 + KEYS < keys.stop) fetch(n0 + KEYS);
      if (in_unison(m0 >= p.m())) continue;  // this wave has no query, and only helps with the loads
      Scores scores;
      score(scores, k[side], n0, in_unison(clear.first <= n0 && n0 + KEYS <= clear.stop));
      follow_max(scores);
      weigh(scores, v[side]);
    }
  }

  DEVICE void epilogue() const {
    UNROLL for (int i = 0; i < DOWN; ++i) {
      const float sum = team_reduce<Add, WAVE / 16, 16, THREADS>(softmax[i].sum);
      UNROLL for (int e = 0; e < E_SLABS; ++e)
        UNROLL for (int r = 0; r < RUNS; ++r)
          finish_attention(p, batch, query(i), 4 * e + Core::chunk(r), Core::run(acc[e][i], r), sum);
    }
  }
};

template <class P>
DEVICE void attention_matrix(const P p) {
  MatrixAttention<P> attention{p};
  wait_for_inputs();
  attention.main_loop();
  attention.epilogue();
}

#endif
