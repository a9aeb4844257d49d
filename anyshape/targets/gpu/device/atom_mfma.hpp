// CDNA's MFMA at wave 64, for fp16, bf16 and fp32. tiles.hpp says what an atom offers.
//
// B goes in as the instruction's first operand, so that a lane's sums lie along a row. A lane feeds in one whole
// chunk, a piece at a time: the order of K does not matter, as long as both operands use the same.
#ifndef ANYSHAPE_ATOM
#define ANYSHAPE_ATOM

typedef float Float4 __attribute__((vector_size(16)));
typedef _Float16 Half4 __attribute__((vector_size(8)));
typedef short Short4 __attribute__((vector_size(8)));

DEVICE Float4 mfma(Vec<f16, 4> a, Vec<f16, 4> b, Float4 c) {
  return __builtin_amdgcn_mfma_f32_16x16x16f16(bit_cast<Half4>(a), bit_cast<Half4>(b), c, 0, 0, 0);
}
DEVICE Float4 mfma(Vec<bf16, 4> a, Vec<bf16, 4> b, Float4 c) {
  return __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(bit_cast<Short4>(a), bit_cast<Short4>(b), c, 0, 0, 0);
}
DEVICE Float4 mfma(Vec<float, 1> a, Vec<float, 1> b, Float4 c) {
  return __builtin_amdgcn_mfma_f32_16x16x4f32(a[0], b[0], c, 0, 0, 0);
}

template <class T>
struct Atom : AtomShape<T> {
  typedef AtomShape<T> Shape;
  static constexpr int STEPS = 1, RUNS = 1, PARTS = Shape::PARTS, PIECE = sizeof(T) == 2 ? 4 : 1;
  typedef Vec<Vec<T, PIECE>, Shape::RUN / PIECE> Fragment;
  struct Sums { Float4 parts[PARTS]; };

  template <class Read>
  DEVICE static Fragment left(Read read, int) { return bit_cast<Fragment>(Chunk(read(row(0), chunk(0)))); }
  template <class Read>
  DEVICE static Fragment right(Read read, int step) { return left(read, step); }
  DEVICE static Fragment left_of_runs(const Vec<T, Shape::RUN> (&runs)[RUNS], int) { return bit_cast<Fragment>(runs[0]); }

  DEVICE static void multiply(Sums& sums, const Fragment& a, const Fragment (&b)[PARTS]) {
    UNROLL for (int piece = 0; piece < Shape::RUN / PIECE; ++piece)
      UNROLL for (int part = 0; part < PARTS; ++part) sums.parts[part] = mfma(b[part][piece], a[piece], sums.parts[part]);
  }

  DEVICE static Vec<float, Shape::RUN> run(const Sums& sums, int) { return bit_cast<Vec<float, Shape::RUN>>(sums); }
  DEVICE static int row(int) { return Shape::lane() % 16; }
  DEVICE static int chunk(int) { return Shape::lane() / 16; }
  DEVICE static int column(u32 row) { return PARTS == 1 ? row : row / 32 * 32 + row % 16 / 4 * 8 + row % 32 / 16 * 4 + row % 4; }
  DEVICE static int place(u32 n) { return PARTS == 1 ? n : n / 32 * 32 + n % 8 / 4 * 16 + n % 32 / 8 * 4 + n % 4; }
};

#endif
