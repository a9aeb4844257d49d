// A scatter that combines, with no atomics. The updates are sorted by their place, and the thread at the start of each
// place's segment combines it with the data. Each thread takes one vector of a place's elements.
//
// A segment of up to IN_ORDER updates is combined one by one, as the op's meaning says. A longer one would hold up the
// whole card, so aligned stretches of 32, 32^2 and 32^3 sorted updates that share a place are combined beforehand.
// The order then depends on the indices alone, and every run gives the same bits.
//
// P gives T, WIDTH and Combine; the phases COPY, FIRST_LEVEL and APPLY; the sizes batches(), places(), updates() and
// vectors(); sort_bytes(); place_of; and load_data, load_update and finish, with WIDTH lanes of T.
#ifndef ANYSHAPE_SCATTER_SORT
#define ANYSHAPE_SCATTER_SORT

#include "kernels/scan/sort.hpp"

template <class P>
struct SortedUpdates {
  typedef SortKey<u32> Key;
  typedef Vec<typename P::T, P::WIDTH> Item;
  static constexpr int IN_ORDER = 512, BITS = 5, LEVELS = P::APPLY - P::FIRST_LEVEL;
  const P& p;
  int batch, vector;

  DEVICE int rows() const { return 1; }
  DEVICE int n() const { return p.updates(); }
  DEVICE int k() const { return p.updates(); }
  DEVICE Key key(int, int update) const { return {u32(update), p.place_of(update)}; }
  DEVICE void take(int, int at, Key key) const { sorted()[at] = key; }

  // The workspace holds the sort's own memory, the sorted keys, and the partial results of each level.
  DEVICE Key* sorted() const { return reinterpret_cast<Key*>(p.workspace + p.sort_bytes()); }
  DEVICE Item& partial(int level, int number) const {
    for (int below = 1; below < level; ++below) number += n() >> BITS * below;
    Item* const partials = reinterpret_cast<Item*>(sorted() + (n() + 1) / 2 * 2);
    return partials[(i64(number) * p.batches() + batch) * p.vectors() + vector];
  }

  DEVICE bool goes_to(int at, u32 place) const { return u32(at) < u32(n()) && sorted()[at].rank == place; }

  // Level 0 is the updates themselves.
  template <bool UPDATES>
  DEVICE Item item(int level, int number) const {
    if constexpr (UPDATES)
      return bit_cast<Item>(p.load_update(batch, sorted()[number].at, vector));
    else
      return partial(level, number);
  }

  template <bool UPDATES>
  DEVICE void fold(Item& total, int level, int first, int stop) const {
    constexpr int DEPTH = 4;  // loads that are under way together; more would spill on some cards
    for (; first < stop; first += DEPTH) {
      Item x[DEPTH];
    UNROLL for (int i = 0; i < DEPTH; ++i) x[i] = item<UPDATES>(level, minimum(first + i, stop - 1));
      UNROLL for (int i = 0; i < DEPTH; ++i)
        if (first + i < stop) LANES(P::WIDTH) total[lane] = typename P::Combine()(total[lane], x[i][lane]);
    }
  }

  // Combine into `total` the sorted updates from `at` to `stop`, in stretches of up to level `top`.
  DEVICE void combine(Item& total, int at, int stop, int top) const {
    while (at < stop) {
      int level = top;
      while (level && ((at & ((1 << BITS * level) - 1)) || stop - at < 1 << BITS * level)) --level;
      const int first = at >> BITS * level, whole = stop >> BITS * level;
      const int end = level == top ? whole : minimum(whole, (first | ((1 << BITS) - 1)) + 1);
      if (level)
        fold<false>(total, level, first, end);
      else
        fold<true>(total, level, first, end);
      at = end << BITS * level;
    }
  }

  DEVICE void make_partial(int level, int number) const {
    const int first = number << BITS * level, last = first + (1 << BITS * level) - 1;
    constexpr int REACH = (IN_ORDER - (1 << BITS)) / 2;  // a long segment goes on so far on one side of any stretch
    const u32 place = sorted()[first].rank;
    const bool is_wanted = level > 1 || goes_to(first - REACH, place) || goes_to(last + REACH, place);
    if (!goes_to(last, place) || !is_wanted) return;
    Item total = level > 1 ? item<false>(level - 1, number << BITS) : item<true>(0, first);
    combine(total, first + (1 << BITS * (level - 1)), last + 1, level - 1);
    partial(level, number) = total;
  }

  DEVICE void apply(int start) const {
    const u32 place = sorted()[start].rank;
    if (goes_to(start - 1, place)) return;
    auto data = p.load_data(batch, place, vector);
    int last = start, step = 1;  // a galloping search for the segment's end
    for (; goes_to(last + step, place); step *= 2) last += step;
    for (step /= 2; step; step /= 2) last += goes_to(last + step, place) ? step : 0;
    Item total = bit_cast<Item>(data);
    combine(total, start, last + 1, last - start < IN_ORDER ? 0 : LEVELS);
    finish_now(p, batch, place, vector, bit_cast<decltype(data)>(total));
  }
};

template <class P>
DEVICE void scatter_sort(const P p, int phase) {
  wait_for_inputs();
  if (phase < P::COPY) return sort_phase(SortedUpdates<P>{p}, p.workspace, phase);
  const int level = phase - P::FIRST_LEVEL + 1, own = 256 * block_x() + thread_id();
  const int count = phase == P::COPY    ? p.places()
                    : phase == P::APPLY ? p.updates()
                                        : p.updates() >> SortedUpdates<P>::BITS * level;
  const u32 line = u32(own) / p.vectors();
  const int vector = u32(own) % p.vectors(), number = line % count, batch = line / count;
  if (batch >= p.batches()) return;
  if (phase == P::COPY)
    finish_now(p, batch, number, vector, p.load_data(batch, number, vector));
  else if (phase == P::APPLY)
    SortedUpdates<P>{p, batch, vector}.apply(number);
  else
    SortedUpdates<P>{p, batch, vector}.make_partial(level, number);
}

#endif
