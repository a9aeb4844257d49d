// The best elements of long rows, which `chunks` blocks share. A row is read twice, and only k of its keys are sorted.
//
// The k-th best of the threads' own best keys is no better than the row's k-th, and seldom much worse. So the keys up
// to it are few, and one block selects among those.
//
// P gives what select.hpp needs; FIRST_PHASE; the sizes rows() and k(); sort_bytes(); and finish, with one lane.
#ifndef ANYSHAPE_TOP_K_FILTER
#define ANYSHAPE_TOP_K_FILTER

#include "kernels/scan/select.hpp"
#include "kernels/scan/sort.hpp"

template <class P>
struct FilteredRows {
  typedef SortKey<u32> Key;
  const P& p;
  int chunks, room;

  // After the sort's own memory, each row has its bound, its k best, and a list for each chunk: a count, and `room` for
  // the keys. At first those are the threads' best, and then the candidates.
  DEVICE u64* bound(int row) const {
    return reinterpret_cast<u64*>(p.workspace + p.sort_bytes()) + row * (1 + p.k() + chunks * (1ll + room));
  }
  DEVICE u64* best(int row) const { return bound(row) + 1; }
  DEVICE u64* list(int row, int chunk) const { return best(row) + p.k() + chunk * (1ll + room); }

  // What the sort sees.
  DEVICE int rows() const { return p.rows(); }
  DEVICE int n() const { return p.k(); }
  DEVICE int k() const { return p.k(); }
  DEVICE Key key(int row, int at) const { return bit_cast<Key>(best(row)[at]); }
  DEVICE void take(int row, int place, Key key) const { finish_now(p, 0, row, place, i64(key.at)); }

  // Of a row's lists, with 32 threads to each.
  DEVICE auto sweep(int row) const {
    return [this, row](auto visit) {
      for (int chunk = thread_id() / 32; chunk < chunks; chunk += 256 / 32) {
        const u64* const keys = list(row, chunk) + 1;
        for (int first = thread_id() % 32, count = keys[-1]; first < count; first += 8 * 32) {
          Vec<u64, 8> some;
          LANES(8) some[lane] = first + 32 * lane < count ? keys[first + 32 * lane] : NO_KEY;
          each_key(some, visit);
        }
      }
    };
  }

  DEVICE void find_own_best(int row, int chunk) const {
    u64 least = NO_KEY;
    each_batch(p, row, chunk, chunks, [&](const auto& keys) {
      LANES(int(sizeof keys / 8)) least = minimum(least, keys[lane]);
    });
    list(row, chunk)[1 + thread_id()] = least;
    if (thread_id() == 0) *list(row, chunk) = 256;
  }

  DEVICE void find_bound(int row) const {
    const u64 found = radix_select(p.k(), sweep(row));
    if (thread_id() == 0) *bound(row) = minimum(found, NO_KEY - 1);
  }

  DEVICE void collect(int row, int chunk) const {
    SHARED int count;
    if (thread_id() == 0) count = 0;
    const u64 worst = *bound(row);
    u64* const own = list(row, chunk);
    barrier();
    each_batch(p, row, chunk, chunks, [&](const auto& keys) {
      LANES(int(sizeof keys / 8))
        if (keys[lane] <= worst) own[1 + atomic_add(&count, 1)] = keys[lane];
    });
    barrier();
    if (thread_id() == 0) *own = count;
  }
};

// The sort has the phases below FIRST_PHASE, though it runs last.
template <class P>
DEVICE void top_k_filter(const P p, int phase, int chunks, int room) {
  const FilteredRows<P> s{p, chunks, room};
  const int row = block_x();
  wait_for_inputs();
  switch (phase - P::FIRST_PHASE) {
    case 0:
      return s.find_own_best(row, block_y());
    case 1:
      return s.find_bound(row);
    case 2:
      return s.collect(row, block_y());
    case 3:
      return keep_best(s.best(row), p.k(), s.sweep(row));
    default:
      return sort_phase(s, p.workspace, phase);
  }
}

#endif
