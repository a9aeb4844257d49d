// What every attention template shares: the online softmax, and the range of keys that a tile of queries may see.
//
// P gives what softmax.py adds: the type T; the sizes m() and n(); RANGED and key_range; normalized; and the epilogue.
#ifndef ANYSHAPE_SOFTMAX
#define ANYSHAPE_SOFTMAX

#ifndef HAS_exp
#define HAS_exp
DECLARE_LIBM(exp)
#endif

struct MaxNumber {
  DEVICE float operator()(float a, float b) const { return max_number(a, b); }
};

// One query's softmax over the keys so far. The running max passes over a NaN, which arrives through its own weight.
template <class T>
struct OnlineSoftmax {
  float running_max = -infinity(), sum = 0;

  static DEVICE float exp(float x) { return sizeof(T) == 2 ? fast_exp(x) : libm_exp(x); }

  // What is subtracted from each score. While every score is minus infinity, it must not be.
  DEVICE float shift() const { return running_max == -infinity() ? 0 : running_max; }

  // Raise the running max, and return the factor that the accumulators must take. A score counts `unit` times.
  DEVICE float raise(float highest, float unit = 1) {
    const float decay = highest == running_max ? 1 : exp((running_max - highest) * unit);
    running_max = highest;
    sum *= decay;
    return decay;
  }

  DEVICE float weigh(float score) {
    const float weight = exp(score - shift());
    sum += weight;
    return weight;
  }
};

// Divide by the row's sum of weights, and run the epilogue. The indices may be out of range.
template <class P, class Acc>
DEVICE void finish_attention(const P& p, int batch, int row, int vector, const Acc& acc, float sum) {
  finish_now(p, batch, row, vector, p.normalized(acc, sum));
}

// Load ROWS queries from m0 on, of ACROSS vectors each, and call put(row, vector, x) with each. P gives fetch_query and
// load_q. So many THREADS share the work, and each has about ROOM bytes of loads in flight.
template <int ROWS, int ACROSS, int THREADS, int ROOM, class P, class Put>
DEVICE void load_queries(const P& p, int batch, int m0, Put put) {
  constexpr int ALL = (ROWS * ACROSS + THREADS - 1) / THREADS,
                MOST = ROOM / sizeof(typename P::PerQuery) + (ROOM < sizeof(typename P::PerQuery));
  constexpr int TRIPS = (ALL + MOST - 1) / MOST, COUNT = (ALL + TRIPS - 1) / TRIPS;
  ROLLED for (u32 trip = 0; trip < TRIPS; ++trip) {
    const u32 first = trip * COUNT * THREADS + u32(thread_id()) % THREADS;
    const auto exists = [](u32 at) { return TRIPS * COUNT * THREADS == ROWS * ACROSS || at < ROWS * ACROSS; };
    typename P::PerQuery fetched[COUNT];
    UNROLL for (u32 i = 0, at = first; i < COUNT; ++i, at += THREADS) p.fetch_query(batch, m0 + at / ACROSS, at % ACROSS, fetched[i]);
    UNROLL for (u32 i = 0, at = first; i < COUNT; ++i, at += THREADS)
      if (exists(at)) put(at / ACROSS, at % ACROSS, p.load_q(batch, m0 + at / ACROSS, at % ACROSS, fetched[i]));
  }
}

// Keys outside first:stop have no weight. If the range is solid, no mask touches those inside it.
struct alignas(16) KeyRange {
  int first, stop, solid;
};

template <class P>
DEVICE KeyRange keys_of_row(const P& p, int batch, int row) {
  KeyRange keys = {0, p.n(), false};
  if constexpr (P::RANGED) p.key_range(batch, minimum(row, p.m() - 1), keys);
  return keys;
}

// The hull of the ranges of ROWS queries, which is solid if each of them is. `visit(i, range)` sees each query's in
// one lane. A whole wave must call it, and there must be a key.
template <int ROWS, class P, class Visit>
DEVICE KeyRange hull_of_rows(const P& p, int batch, int m0, Visit visit) {
  KeyRange hull = {p.n(), 0, true};
  UNROLL for (int step = 0; step < ROWS; step += WAVE) {
    const int i = minimum<int>(step + u32(thread_id()) % WAVE, ROWS - 1);
    const KeyRange own = keys_of_row(p, batch, m0 + i);
    visit(i, own);
    hull = {minimum(hull.first, own.first), maximum(hull.stop, own.stop), hull.solid & own.solid};
  }
  return {team_reduce<Min, WAVE, 1, WAVE>(hull.first), team_reduce<Max, WAVE, 1, WAVE>(hull.stop),
          team_reduce<Min, WAVE, 1, WAVE>(hull.solid)};
}

// The keys that ROWS queries must sweep. Of a `few`, there is so little to skip that waiting for the ranges costs more.
template <int ROWS, class P>
DEVICE KeyRange keys_to_sweep(const P& p, int batch, int m0, int few) {
  if (!P::RANGED || p.n() <= few) return {0, p.n(), false};
  return hull_of_rows<ROWS>(p, batch, m0, [](int, KeyRange) {});
}

template <int ROWS, class P>
DEVICE KeyRange keys_to_sweep(const P& p, int batch, int m0) {
  return keys_to_sweep<ROWS>(p, batch, m0, p.m() > 16 ? 128 : 2048);
}

#endif
