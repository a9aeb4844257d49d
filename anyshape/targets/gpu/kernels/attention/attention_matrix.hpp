// Attention on AMD's matrix cores: one pass over the keys, with an online softmax.
//
// A wave takes 16 queries, and each lane works for just one of them. The scores never leave its registers: the atom's
// left_of_runs(runs, step) makes them the left operand of the product with V.
//
// P gives the type T; the head sizes D and E; WAVES; KEY_SLABS, the keys of a step; K_TRANSPOSED and V_TRANSPOSED,
// which say that K's hook gives vectors along the keys and that V's does not; the sizes m() and n(); and the hooks
// load_q, load_k, load_v, score and finish, with a chunk's count of lanes each.
#ifndef ANYSHAPE_ATTENTION_MATRIX
#define ANYSHAPE_ATTENTION_MATRIX

#include "kernels/attention/softmax.hpp"

// A wave's queries, as the fragments of each step. They stay in registers, unless they would take more than 32.
template <class Core, int SLABS, int ROWS, bool IN_LDS = (SLABS * Core::STEPS * sizeof(typename Core::Fragment) > 128)>
struct Queries {
  typename Core::Fragment held[SLABS * Core::STEPS];

  template <class Load>
  DEVICE void fill(Load load) {
    UNROLL for (int at = 0; at < SLABS * Core::STEPS; ++at)
      held[at] = Core::left([&](int row, int i) { return load(row, at / Core::STEPS * 4 + i); }, at % Core::STEPS);
  }
  DEVICE auto fragment(int at) const { return held[at]; }
};

template <class Core, int SLABS, int ROWS>
struct Queries<Core, SLABS, ROWS, true> {
  DEVICE static auto reader(int slab) {
    SHARED Tile<ROWS, SLABS> tile;
    return tile.reader(u32(thread_id()) / WAVE * 16, slab);
  }

  // The block must pass a barrier between this and the first fragment.
  template <class Load>
  DEVICE void fill(Load load) {
    UNROLL for (int slab = 0; slab < SLABS; ++slab)
      UNROLL for (int r = 0; r < Core::RUNS; ++r)
        reader(slab)(Core::row(r), Core::chunk(r)) = load(Core::row(r), 4 * slab + Core::chunk(r));
  }
  DEVICE auto fragment(int at) const { return Core::left(reader(at / Core::STEPS), at % Core::STEPS); }
};

template <class P>
DEVICE void attention_matrix(const P p) {
  typedef typename P::T T;
  typedef Atom<T> Core;
  constexpr int RUN = Core::RUN, RUNS = Core::RUNS, STEPS = Core::STEPS, COLUMNS = Core::COLUMNS;
  constexpr int THREADS = P::WAVES * WAVE, QUERIES = 16 * P::WAVES, KEYS = P::KEY_SLABS * COLUMNS;
  constexpr int D_SLABS = (P::D + COLUMNS - 1) / COLUMNS, E_SLABS = (P::E + COLUMNS - 1) / COLUMNS;
  SHARED Tile<KEYS, D_SLABS> k[2];
  SHARED Tile<E_SLABS * COLUMNS, P::KEY_SLABS> v[2];

  const u32 tiles = (p.m() + QUERIES - 1) / QUERIES, block = block_x();
  const int batch = block / tiles, m0 = block % tiles * QUERIES + u32(thread_id()) / WAVE * 16, m = m0 + Core::row(0);
  Carrier<T, KEYS, D_SLABS, THREADS, P::K_TRANSPOSED, Core> next_k;
  Carrier<T, E_SLABS * COLUMNS, P::KEY_SLABS, THREADS, P::V_TRANSPOSED, Core> next_v;
  const auto load_k = [&](int line, int vector) { return p.load_k(batch, line, vector); };
  const auto load_v = [&](int line, int vector) { return p.load_v(batch, line, vector); };
  const auto accumulate = [](auto& acc, const auto& left, auto& tile, int first, int slab, int step) {
    typename Core::Fragment right[Core::PARTS];
    UNROLL for (int part = 0; part < Core::PARTS; ++part)
      right[part] = Core::right(tile.reader(first + 16 * part, slab), step);
    Core::multiply(acc, left, right);
    if constexpr (WAVE == 32)  // RDNA has half of CDNA's registers, and larger fragments
      UNROLL for (int part = 0; part < Core::PARTS; ++part) complete(acc.parts[part]);
  };
  wait_for_inputs();

  Queries<Core, D_SLABS, QUERIES> q;
  q.fill([&](int row, int chunk) {
    Chunk words = bit_cast<Chunk>(p.load_q(batch, m0 + row, chunk));
    if constexpr (WAVE == 32) LANES(4) complete(words[lane]);  // the hook may compute, as for a rotary embedding
    return words;
  });
  const KeyRange keys = keys_to_sweep<QUERIES>(p, batch, block % tiles * QUERIES);
  const int first = u32(keys.first) / COLUMNS * COLUMNS;
  OnlineSoftmax<T> softmax;
  typename Core::Accumulators acc[E_SLABS] = {};
  next_k.fetch(first, 0, load_k);
  next_v.fetch(0, first, load_v);
  ROLLED for (int n0 = first, side = 0; n0 < keys.stop; n0 += KEYS, side ^= 1) {
    next_k.template put<Core>(k[side]);
    next_v.template put<Core>(v[side]);
    barrier();
    if (n0 + KEYS < keys.stop) {
      next_k.fetch(n0 + KEYS, 0, load_k);
      next_v.fetch(0, n0 + KEYS, load_v);
    }
    if (m0 >= p.m()) continue;  // this wave has no query, and only helps with the loads

    Vec<float, RUN> scores[P::KEY_SLABS][RUNS];
    float highest = softmax.running_max;
    UNROLL for (int slab = 0; slab < P::KEY_SLABS; ++slab) {
      typename Core::Accumulators products = {};
      UNROLL for (int at = 0; at < D_SLABS * STEPS; ++at)
        accumulate(products, q.fragment(at), k[side], slab * COLUMNS, at / STEPS, at % STEPS);
      UNROLL for (int r = 0; r < RUNS; ++r) {
        scores[slab][r] = score_now(p, batch, m, u32(n0) / RUN + 4 * slab + Core::chunk(r), Core::run(products, r));
        LANES(RUN) highest = max_number(highest, scores[slab][r][lane]);
      }
    }
    const float decay = softmax.raise(team_reduce<MaxNumber, WAVE / 16, 16, THREADS>(highest));
    UNROLL for (int e = 0; e < E_SLABS; ++e)
      UNROLL for (int part = 0; part < Core::PARTS; ++part) acc[e].parts[part] *= decay;

    UNROLL for (int slab = 0; slab < P::KEY_SLABS; ++slab) {
      Vec<T, RUN> weights[RUNS];
      UNROLL for (int r = 0; r < RUNS; ++r) {
        Vec<float, RUN> x;
        LANES(RUN) x[lane] = softmax.weigh(scores[slab][r][lane]);
        if constexpr (sizeof(T) == 2) weights[r] = narrowed<T>(x);
        else weights[r] = x;
      }
      UNROLL for (int step = 0; step < STEPS; ++step) {
        const auto left = Core::left_of_runs(weights, step);
        UNROLL for (int e = 0; e < E_SLABS; ++e) accumulate(acc[e], left, v[side], e * COLUMNS, slab, step);
      }
    }
  }
  const float sum = team_reduce<Add, WAVE / 16, 16, THREADS>(softmax.sum);
  UNROLL for (int e = 0; e < E_SLABS; ++e)
    UNROLL for (int r = 0; r < RUNS; ++r) finish_attention(p, batch, m, 4 * e + Core::chunk(r), Core::run(acc[e], r), sum);
}

#endif
