// The inclusive scan of a row, by a block that takes 1024 adjacent elements at a time.
//
// With several chunks, a block takes one chunk of a row. Phase 0 then only leaves each chunk's total in the workspace.
// P gives the type T, which accumulators are kept in; Combine and nothing(); the size n(); and load_x and finish, with
// four lanes.
#ifndef ANYSHAPE_SCAN
#define ANYSHAPE_SCAN

// What the threads before this one in a block of 256 come to. `total` goes in as its own, and comes out as that of all.
template <class Combine, class T>
DEVICE T scan_block(T& total, T nothing) {
  SHARED T waves[256 / WAVE];
  T before = nothing;
  UNROLL for (int lanes = 1; lanes < WAVE; lanes *= 2) {
    const T other = shuffle_xor(total, lanes);
    if (thread_id() & lanes) before = Combine()(other, before);
    total = Combine()(total, other);
  }
  barrier();
  if (thread_id() % WAVE == 0) waves[thread_id() / WAVE] = total;
  barrier();
  total = nothing;
  UNROLL for (int wave = 0; wave < 256 / WAVE; ++wave) {
    if (wave == thread_id() / WAVE) before = Combine()(total, before);
    total = Combine()(total, waves[wave]);
  }
  return before;
}

template <class P>
DEVICE void scan(const P p, int phase, int chunks) {
  typedef typename P::T T;
  typedef typename P::Combine Combine;
  const int row = block_x(), chunk = block_y(), tiles = (p.n() + 1023) / 1024, run = (tiles + chunks - 1) / chunks;
  T* const totals = reinterpret_cast<T*>(p.workspace) + i64(row) * chunks;
  wait_for_inputs();
  T carried = p.nothing();
  if (phase && chunk) carried = team_reduce<Combine, 256, 1, 256>(thread_id() < chunk ? totals[thread_id()] : carried);
  for (int tile = chunk * run; tile < minimum(tiles, chunk * run + run); ++tile) {
    Vec<T, 4> x = p.load_x(0, row, 256 * tile + thread_id());
    LANES(3) x[lane + 1] = Combine()(x[lane], x[lane + 1]);
    T total = x[3];
    const T before = Combine()(carried, scan_block<Combine>(total, p.nothing()));
    carried = Combine()(carried, total);
    LANES(4) x[lane] = Combine()(before, x[lane]);
    if (phase) finish_now(p, 0, row, 256 * tile + thread_id(), x);
  }
  if (!phase && thread_id() == 0) totals[chunk] = carried;
}

// The scan of rows that lie side by side, as along an outer axis. A block takes 32 adjacent rows, and 64 elements of
// each at a time, of which a thread has 8. Here P also gives rows(), and its hooks have one lane.
template <class P>
DEVICE void scan_across(const P p, int phase, int chunks) {
  typedef typename P::T T;
  typedef typename P::Combine Combine;
  constexpr int ROWS = 32, PARTS = 256 / ROWS, STEPS = 8, TILE = PARTS * STEPS;
  SHARED T parts[PARTS][ROWS];
  const int slot = thread_id() % ROWS, part = thread_id() / ROWS, row = ROWS * block_x() + slot;
  const int chunk = block_y(), tiles = (p.n() + TILE - 1) / TILE, run = (tiles + chunks - 1) / chunks;
  T* const totals = reinterpret_cast<T*>(p.workspace);
  wait_for_inputs();
  T carried = p.nothing();
  if (phase && chunk) {
    T total = p.nothing();
    if (row < p.rows())
      for (int other = part; other < chunk; other += PARTS)
        total = Combine()(total, totals[i64(other) * p.rows() + row]);
    carried = team_reduce<Combine, PARTS, ROWS, 256>(total);
  }
  for (int tile = chunk * run; tile < minimum(tiles, chunk * run + run); ++tile) {
    const int first = TILE * tile + STEPS * part;
    T x[STEPS], before = carried;
    UNROLL for (int i = 0; i < STEPS; ++i) x[i] = p.load_x(0, row, first + i);
    UNROLL for (int i = 1; i < STEPS; ++i) x[i] = Combine()(x[i - 1], x[i]);
    barrier();
    parts[part][slot] = x[STEPS - 1];
    barrier();
    UNROLL for (int other = 0; other < PARTS; ++other) {
      if (other == part) before = carried;
      carried = Combine()(carried, parts[other][slot]);
    }
    if (phase)
      UNROLL for (int i = 0; i < STEPS; ++i) finish_now(p, 0, row, first + i, Combine()(before, x[i]));
  }
  if (!phase && part == 0 && row < p.rows()) totals[i64(chunk) * p.rows() + row] = carried;
}

#endif
