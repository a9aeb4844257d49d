// A scatter of single elements that stay within their rows. A block keeps a row in shared memory.
//
// It takes 256 updates at a time. In each round the earliest that waits for a place is applied, so the order is the
// op's own, and updates that go to different places need only one round.
//
// P gives T and Combine; MOST, a bound on places(); the size updates(); place_of; load_update, with one lane; and
// load_data and finish, with four.
#ifndef ANYSHAPE_SCATTER_SHARED
#define ANYSHAPE_SCATTER_SHARED

struct Replace {
  template <class T> DEVICE T operator()(T, T update) const { return update; }
};

template <class P>
DEVICE void scatter_shared(const P p) {
  typedef typename P::T T;
  SHARED Vec<T, 4> values[P::MOST / 4];
  SHARED Vec<int, 4> claims[P::MOST / 4];
  SHARED int unfinished;  // the last round in which an update had to wait
  const int row = block_x(), vectors = (p.places() + 3) / 4;
  if (thread_id() == 0) unfinished = 0;
  wait_for_inputs();
  for (int vector = thread_id(); vector < vectors; vector += 256)
    values[vector] = p.load_data(0, row, vector), claims[vector] = {};
  for (int first = 0, round = 0; first < p.updates(); first += 256) {
    const int own = minimum(first + thread_id(), p.updates() - 1), place = p.place_of(row, own);
    const T update = p.load_update(0, row, own);
    T& value = values[place / 4][place % 4];
    int& claim = claims[place / 4][place % 4];
    bool waits = first + thread_id() < p.updates();
    barrier();
    do {
      const int ticket = 256 * ++round + 255 - thread_id();
      if (waits) atomic_max(&claim, ticket);
      barrier();
      if (waits && claim == ticket) value = typename P::Combine()(value, update), waits = false;
      if (waits) unfinished = round;
      barrier();
    } while (unfinished == round);
  }
  for (int vector = thread_id(); vector < vectors; vector += 256) finish_now(p, 0, row, vector, values[vector]);
}

#endif
