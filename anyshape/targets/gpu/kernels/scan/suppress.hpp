// Non-maximum suppression of a row of boxes, by a block that takes 256 of them at a time, one for each thread.
//
// A thread first tests its box against those kept from earlier tiles. Then each survivor in turn is kept, and strikes
// out later ones of its tile. So the boxes after the last that the limit admits are never tested.
// P gives the sizes n() and limit(), which is at most n(); load_box; load_eligible; strikes; and finish, with one lane.
#ifndef ANYSHAPE_SUPPRESS
#define ANYSHAPE_SUPPRESS

typedef Vec<float, 4> Box;

template <class P>
DEVICE bool strikes(const P& p, const Box a, const Box b) {
  return p.strikes(a[0], a[1], a[2], a[3], b[0], b[1], b[2], b[3]);
}

template <class P>
DEVICE void suppress(const P p) {
  SHARED Box boxes[256];
  SHARED bool survives[256];
  const int row = block_x(), own = thread_id();
  Box* const kept = reinterpret_cast<Box*>(p.workspace) + i64(row) * p.limit();
  int count = 0;  // of those kept, on which all threads agree
  wait_for_inputs();
  for (int first = 0; first < p.n(); first += 256) {
    bool alive = false, chosen = false;
    if (count < p.limit()) {
      Box box = {};
      if (first + own < p.n()) box = p.load_box(row, first + own), alive = p.load_eligible(row, first + own);
      barrier();  // all have left the last tile, and see the boxes that it kept
      if (alive)
        for (int i = 0; i < count; ++i) alive &= !strikes(p, kept[i], box);
      boxes[own] = box, survives[own] = alive;
      barrier();
      const int size = minimum(p.n() - first, 256);
      for (int i = 0; i < size && count < p.limit(); ++i) {
        if (!survives[i]) continue;  // which only the steps before this one wrote, each ahead of its barrier
        if (own == i) kept[count] = box, chosen = true;
        if (own > i && alive && strikes(p, boxes[i], box)) survives[own] = alive = false;
        ++count;
        barrier();
      }
    }
    finish_now(p, 0, row, first + own, chosen);
  }
}

#endif
