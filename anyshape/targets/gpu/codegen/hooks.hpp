// Calling the parts of a hook together, at any index, for templates that fetch nothing ahead. See hooks.py.
#ifndef ANYSHAPE_HOOKS
#define ANYSHAPE_HOOKS

template <class P, class Acc>
DEVICE void finish_now(const P& p, int batch, int row, int vector, const Acc& acc) {
  if (row >= p.result_rows() || vector >= p.result_vectors()) return;
  typename P::PerColumn column;
  typename P::PerElement element;
  p.fetch_column(batch, vector, column);
  p.fetch_element(batch, row, vector, element);
  p.finish(batch, row, vector, acc, true, column, element);
}

// The even or the odd lanes of a vector.
template <int FIRST, class T, int N>
DEVICE auto alternate_lanes(const Vec<T, N>& x) {
  if constexpr (N == 2) {
    return x[FIRST];
  } else {
    Vec<T, N / 2> half;
    LANES(N / 2) half[lane] = x[2 * lane + FIRST];
    return half;
  }
}

// A gated product's epilogue takes the even and the odd columns apart. This gives it the usual form.
#define GATED_FINISH(...)                                                                                        \
  DEVICE void finish(int batch, int row, int vector, const __VA_ARGS__& acc, bool live, const PerColumn& column, \
                     const PerElement& element) const {                                                          \
    finish(batch, row, vector, alternate_lanes<0>(acc), alternate_lanes<1>(acc), live, column, element);         \
  }

DEVICE float hidden_unless(bool there, float score) { return there ? score : -infinity(); }

template <int N>
DEVICE Vec<float, N> hidden_unless(bool there, Vec<float, N> scores) {
  LANES(N) scores[lane] = hidden_unless(there, scores[lane]);
  return scores;
}

// Minus infinity past the last key. There must be a query and a key.
template <class P, class Acc>
DEVICE Acc score_now(const P& p, int batch, int row, int vector, const Acc& acc) {
  const int last = u32(p.n() - 1) / (sizeof(Acc) / sizeof(float));
  const int safe_row = minimum(row, p.m() - 1), safe_vector = minimum(vector, last);
  typename P::PerKey key;
  typename P::PerPair pair;
  p.fetch_key(batch, safe_vector, key);
  p.fetch_pair(batch, safe_row, safe_vector, pair);
  return hidden_unless(vector <= last, p.score(batch, safe_row, safe_vector, acc, key, pair));
}

#endif
