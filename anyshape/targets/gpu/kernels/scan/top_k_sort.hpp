// The best elements of each row, by a sort that the whole card shares.
//
// P gives LARGEST; the sizes rows(), n() and k(); and load_x and finish, with one lane.
#ifndef ANYSHAPE_TOP_K_SORT
#define ANYSHAPE_TOP_K_SORT

#include "kernels/scan/ranks.hpp"
#include "kernels/scan/sort.hpp"

template <class P, class Rank>
struct RankedRows : P {
  typedef SortKey<Rank> Key;
  DEVICE Key key(int row, int at) const {
    const Rank rank = ascending(this->load_x(0, row, at));
    return {Rank(at), P::LARGEST ? ~rank : rank};
  }
  DEVICE void take(int row, int place, Key key) const { finish_now(*this, 0, row, place, i64(key.at)); }
};

template <class P>
DEVICE void top_k_sort(const P p, int phase) {
  wait_for_inputs();
  sort_phase(RankedRows<P, decltype(ascending(p.load_x(0, 0, 0)))>{p}, p.workspace, phase);
}

#endif
