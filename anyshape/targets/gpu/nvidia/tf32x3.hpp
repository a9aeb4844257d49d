// A product of fp32 as three of tf32. Each operand is the sum of a high and a low part, and only the product of the two
// low parts is dropped. The matrix cores cut their sums towards zero, so the caller must promote them after each step.
#ifndef ANYSHAPE_TF32X3
#define ANYSHAPE_TF32X3

// The nearest finite tf32. An infinity or a NaN so stays in the low part alone, where it meets no other low part, which
// might be zero or have the wrong sign.
DEVICE float high_tf32(float x) {
  constexpr float LARGEST = 0x1.ffcp127f;
  const float finite = -max_number(-max_number(x, -LARGEST), -LARGEST);
  return bit_cast<float>((bit_cast<u32>(finite) + 0x1000) & ~0x1fffu);
}

// BYTES of floats in shared memory become their high parts, and the low parts follow them. The matrix cores ignore the
// last 13 bits of those.
template <int BYTES, int THREADS>
DEVICE void cut_into_tf32(char* shared, int thread) {
  constexpr int VECTORS = BYTES / 16, BATCH = 4;  // whose loads are under way together
  Vec<float, 4>* const vectors = reinterpret_cast<Vec<float, 4>*>(shared) + thread;
  UNROLL for (int first = 0; first < VECTORS; first += BATCH * THREADS) {
    Vec<float, 4> x[BATCH];
    UNROLL for (int i = 0, at = first; i < BATCH; ++i, at += THREADS)
      if (at + THREADS <= VECTORS || (at < VECTORS && at + thread < VECTORS)) x[i] = vectors[at];
    UNROLL for (int i = 0, at = first; i < BATCH; ++i, at += THREADS)
      if (at + THREADS <= VECTORS || (at < VECTORS && at + thread < VECTORS)) {
        Vec<float, 4> high, low;
        LANES(4) high[lane] = high_tf32(x[i][lane]), low[lane] = x[i][lane] - high[lane];
        vectors[at] = high, vectors[VECTORS + at] = low;
      }
  }
}

#endif
