// What a copy hook calls. See codegen/copies.py.
#ifndef ANYSHAPE_COPIES
#define ANYSHAPE_COPIES

#include "nvidia/ampere.hpp"

// `own` is kept apart from `common`, so that it becomes the instruction's constant offset.
template <int LANES, class T>
DEVICE void copy_piece(T* to, int first, const T* from, i64 common, i64 own, bool there) {
  cp_async<LANES * sizeof(T)>(to + first, from + common + own, there);
}

#endif
