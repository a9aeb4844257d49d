// A merge sort of rows of keys, which keeps the least k of each. Blocks have 256 threads; sort.py gives their grids.
//
// Phase 0 sorts tiles in shared memory with a bitonic network. Short rows share a tile. Each later phase merges four
// runs into one: a thread takes a key, and finds its rank in the other three by binary search. Runs lie side by side,
// cut to k keys, and the phases alternate between the two halves of the workspace.
// S gives the type Key; rows(), n() and k(); key(row, at); and take(row, place, key), which gets the result.
#ifndef ANYSHAPE_SORT
#define ANYSHAPE_SORT

// Ordered by rank and then by position, so that no two of a row are equal, and the sort is stable.
template <class Rank>
struct alignas(2 * sizeof(Rank)) SortKey {
  Rank at, rank;
};
DEVICE bool operator<(SortKey<u32> a, SortKey<u32> b) { return bit_cast<u64>(a) < bit_cast<u64>(b); }
DEVICE bool operator<(SortKey<u64> a, SortKey<u64> b) { return a.rank == b.rank ? a.at < b.at : a.rank < b.rank; }

template <class S>
struct MergeSort {
  typedef typename S::Key Key;
  static constexpr int TILE = 1024, THREADS = 256, WAYS = 4;
  const S& s;
  Key* workspace;

  // How many runs of `span` keys a row has, and how many keys each keeps. Only the last may have fewer.
  DEVICE int runs(int span) const { return u32(s.n() + span - 1) / u32(span); }
  DEVICE int kept(int span) const { return minimum(s.k(), span); }
  DEVICE int length(int run, int span) const { return minimum(kept(span), s.n() - run * span); }
  DEVICE int room(int span) const { return minimum(s.n(), runs(span) * kept(span)); }
  DEVICE Key* written_by(int phase, int row) const {
    return workspace + (i64(phase % 2) * s.rows() + row) * room(TILE);
  }

  DEVICE void put(int phase, int row, int span, int run, int place, Key key) const {
    if (place >= s.k()) return;
    if (s.n() <= span)
      s.take(row, place, key);
    else
      written_by(phase, row)[run * kept(span) + place] = key;
  }

  // A tile is segments of 2^bits slots, each of which holds a run. Spare slots sort last.
  DEVICE void sort_tiles() const {
    SHARED Key tile[TILE];
    int bits = 0;
    while (1 << bits < minimum(s.n(), TILE)) ++bits;
    int row[TILE / THREADS], run[TILE / THREADS], place[TILE / THREADS];
    UNROLL for (int i = 0; i < TILE / THREADS; ++i) {
      const int slot = i * THREADS + thread_id();
      const u32 segment = block_x() * (TILE >> bits) + (slot >> bits);
      row[i] = segment / runs(TILE), run[i] = segment % runs(TILE), place[i] = slot & ((1 << bits) - 1);
      Key key;
      key.at = key.rank = -1;
      if (row[i] < s.rows() && run[i] * TILE + place[i] < s.n()) key = s.key(row[i], run[i] * TILE + place[i]);
      tile[slot] = key;
    }
    for (int size = 2; size <= 1 << bits; size *= 2)
      for (int gap = size / 2; gap; gap /= 2) {
        barrier();
        UNROLL for (int i = 0; i < TILE / 2 / THREADS; ++i) {
          const int pair = i * THREADS + thread_id(), low = 2 * pair - (pair & (gap - 1));
          const int high = low ^ (2 * gap == size ? size - 1 : gap);  // mirrored at first, so that all runs ascend
          const Key a = tile[low], b = tile[high];
          if (b < a) tile[low] = b, tile[high] = a;
        }
      }
    barrier();
    UNROLL for (int i = 0; i < TILE / THREADS; ++i)
      if (row[i] < s.rows() && place[i] < length(run[i], TILE))
        put(0, row[i], TILE, run[i], place[i], tile[i * THREADS + thread_id()]);
  }

  DEVICE void merge(int phase) const {
    const int span = TILE << 2 * (phase - 1), stride = kept(span), blocks = (room(span) + THREADS - 1) / THREADS;
    const int row = block_x() / blocks, own = block_x() % blocks * THREADS + thread_id();
    const int run = own / stride, at = own % stride;
    if (run >= runs(span) || at >= length(run, span)) return;
    const Key* const keys = written_by(phase - 1, row);
    const Key key = keys[own];
    int step = span, below[WAYS - 1] = {};
    while (step > stride) step /= 2;
    for (; step; step /= 2)
      UNROLL for (int i = 0; i < WAYS - 1; ++i) {  // with no branch, so that the searches' loads overlap
        const int other = run ^ (i + 1), last = below[i] + step - 1;
        below[i] += keys[last < length(other, span) ? other * stride + last : own] < key ? step : 0;
      }
    put(phase, row, WAYS * span, run / WAYS, at + below[0] + below[1] + below[2], key);
  }
};

// The caller has waited for its inputs.
template <class S>
DEVICE void sort_phase(const S& s, void* workspace, int phase) {
  const MergeSort<S> sort{s, static_cast<typename S::Key*>(workspace)};
  if (phase)
    sort.merge(phase);
  else
    sort.sort_tiles();
}

#endif
