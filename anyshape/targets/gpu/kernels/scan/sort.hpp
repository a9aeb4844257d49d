// A merge sort of rows of keys, which keeps the least k of each. Blocks have 256 threads; sort.py gives their grids.
//
// Phase 0 sorts tiles in registers with a bitonic network. Short rows share a tile. Each later phase merges four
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
  static constexpr int TILE = 1024, THREADS = 256, HELD = TILE / THREADS, WAYS = 4;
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

  static DEVICE void order(Key& low, Key& high) {
    const Key first = low;
    if (high < first) low = high, high = first;
  }

  // Keep the lesser or the greater of each pair with the thread whose number differs in the bits of `mask`.
  template <bool MIRRORED>
  static DEVICE void exchange(Key (&keys)[HELD], Key* tile, int mask, bool lesser) {
    Key theirs[HELD];
    if (mask < WAVE) {
      LANES(HELD) theirs[lane] = shuffle_xor(keys[lane], mask);
    } else {
      barrier();
      LANES(HELD) tile[lane * THREADS + thread_id()] = keys[lane];
      barrier();
      LANES(HELD) theirs[lane] = tile[lane * THREADS + (thread_id() ^ mask)];
    }
    LANES(HELD) {
      const Key other = theirs[MIRRORED ? HELD - 1 - lane : lane];
      if ((other < keys[lane]) == lesser) keys[lane] = other;
    }
  }

  // A thread holds four adjacent slots. Each merge is mirrored at first, so that all runs ascend.
  static DEVICE void sort_segments(Key (&keys)[HELD], int bits) {
    SHARED Key tile[TILE];
    if (bits > 0) order(keys[0], keys[1]), order(keys[2], keys[3]);
    if (bits > 1) order(keys[0], keys[3]), order(keys[1], keys[2]), order(keys[0], keys[1]), order(keys[2], keys[3]);
    for (int threads = 2; HELD * threads <= 1 << bits; threads *= 2) {
      exchange<true>(keys, tile, threads - 1, !(thread_id() & threads / 2));
      for (int gap = threads / 4; gap; gap /= 2) exchange<false>(keys, tile, gap, !(thread_id() & gap));
      order(keys[0], keys[2]), order(keys[1], keys[3]), order(keys[0], keys[1]), order(keys[2], keys[3]);
    }
  }

  // A tile is segments of 2^bits slots, each of which holds a run. Spare slots sort last.
  DEVICE void sort_tiles() const {
    int bits = 0;
    while (1 << bits < minimum(s.n(), TILE)) ++bits;
    int row[HELD], run[HELD], place[HELD];
    Key keys[HELD];
    UNROLL for (int i = 0; i < HELD; ++i) {
      const int slot = HELD * thread_id() + i;
      const u32 segment = block_x() * (TILE >> bits) + (slot >> bits);
      row[i] = segment / runs(TILE), run[i] = segment % runs(TILE), place[i] = slot & ((1 << bits) - 1);
      keys[i].at = keys[i].rank = -1;
      if (row[i] < s.rows() && run[i] * TILE + place[i] < s.n()) keys[i] = s.key(row[i], run[i] * TILE + place[i]);
    }
    sort_segments(keys, bits);
    UNROLL for (int i = 0; i < HELD; ++i)
      if (row[i] < s.rows() && place[i] < length(run[i], TILE)) put(0, row[i], TILE, run[i], place[i], keys[i]);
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
