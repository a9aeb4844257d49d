// RDNA 4's WMMA at wave 32, for fp16 and bf16. tiles.hpp says what an atom offers.
//
// B goes in as the instruction's first operand, so that a lane's accumulators lie along a row. A lane feeds in one
// whole chunk: the order of K does not matter, as long as both operands use the same.
#ifndef ANYSHAPE_ATOM
#define ANYSHAPE_ATOM

#include "kernels/tiles.hpp"

typedef float Float8 __attribute__((vector_size(32)));
typedef u32 Words4 __attribute__((vector_size(16)));
typedef _Float16 Half8 __attribute__((vector_size(16)));
typedef short Short8 __attribute__((vector_size(16)));

DEVICE Float8 wmma(Words4 a, Words4 b, const Float8& c, f16) {
  return __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(bit_cast<Half8>(a), bit_cast<Half8>(b), c);
}
DEVICE Float8 wmma(Words4 a, Words4 b, const Float8& c, bf16) {
  return __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12(bit_cast<Short8>(a), bit_cast<Short8>(b), c);
}

template <class T>
struct Atom : AtomShape<T>, InOrder {
  typedef AtomShape<T> Shape;
  static constexpr int STEPS = 2, RUNS = 2;
  typedef Words4 Fragment;  // a true vector, or the compiler would split its load
  struct Accumulators {
    Float8 parts[2];
  };

  template <class Read>
  DEVICE static Fragment left(Read read, int step) {
    const Chunk& words = read(row(0), chunk(step));
    return *reinterpret_cast<const Fragment*>(&words);
  }
  template <class Read>
  DEVICE static Fragment right(Read read, int step) {
    return left(read, step);
  }
  DEVICE static Fragment left_of_runs(const Vec<T, 8> (&runs)[RUNS], int step) {
    return bit_cast<Fragment>(runs[step]);
  }

  DEVICE static void multiply(Accumulators& acc, const Fragment& a, const Fragment (&b)[2]) {
    UNROLL for (int part = 0; part < 2; ++part) acc.parts[part] = wmma(b[part], a, acc.parts[part], T());
  }

  DEVICE static Vec<float, 8> run(const Accumulators& acc, int r) { return bit_cast<Vec<float, 8>>(acc.parts[r]); }
  DEVICE static int row(int) { return Shape::lane() % 16; }
  DEVICE static int chunk(int r) { return 2 * r + Shape::lane() / 16; }
};

#endif
