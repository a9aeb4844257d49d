// GEMM for few results and a long K. A block takes one result, so its sum is a tree, which also rounds far less.
//
// P gives the type Sum; the sizes m(), n() and k(); and the hooks load_a, load_b and finish, with one lane each.
#ifndef ANYSHAPE_GEMM_LONG
#define ANYSHAPE_GEMM_LONG

template <class P>
DEVICE void gemm_long(const P p) {
  typedef typename P::Sum Sum;
  const int n = block_x() % p.n(), m = block_x() / p.n() % p.m(), batch = block_x() / p.n() / p.m();
  wait_for_inputs();
  Sum acc[4] = {};
  for (int k = thread_id(); k < p.k(); k += 4 * 256)
    LANES(4)
      acc[lane] += summand<Sum>(p.load_a(batch, m, k + 256 * lane)) * summand<Sum>(p.load_b(batch, n, k + 256 * lane));
  const Sum total = team_reduce<Add, 256, 1, 256>(Sum(acc[0] + acc[1] + (acc[2] + acc[3])));
  if (thread_id() == 0) finish_now(p, batch, m, n, total);
}

#endif
