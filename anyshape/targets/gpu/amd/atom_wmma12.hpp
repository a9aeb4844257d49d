// RDNA 4's WMMA at wave 32, for fp16, bf16, bytes and fp8. tiles.hpp says what an atom offers.
//
// B goes in as the instruction's first operand, so that a lane's accumulators lie along a row. A lane feeds in one
// whole chunk: the order of K does not matter, as long as both operands use the same.
#ifndef ANYSHAPE_ATOM
#define ANYSHAPE_ATOM

#include "kernels/tiles.hpp"

typedef float Float8 __attribute__((vector_size(32)));
typedef i32 Int8 __attribute__((vector_size(32)));
typedef i32 Int2 __attribute__((vector_size(8)));
typedef u32 Words4 __attribute__((vector_size(16)));
typedef _Float16 Half8 __attribute__((vector_size(16)));
typedef short Short8 __attribute__((vector_size(16)));

DEVICE Float8 wmma(Words4 a, Words4 b, const Float8& c, f16, f16) {
  return __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(bit_cast<Half8>(a), bit_cast<Half8>(b), c);
}
DEVICE Float8 wmma(Words4 a, Words4 b, const Float8& c, bf16, bf16) {
  return __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12(bit_cast<Short8>(a), bit_cast<Short8>(b), c);
}
// The instruction is as deep as for floats, so a fragment feeds two. Its flags say which operands are signed.
template <class X, class Y>
DEVICE Int8 wmma(Words4 a, Words4 b, Int8 c, X, Y) {
  UNROLL for (int at = 0; at < 4; at += 2) {
    const Int2 x = {i32(a[at]), i32(a[at + 1])}, y = {i32(b[at]), i32(b[at + 1])};
    c = __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32_gfx12(is_i8<X>(), x, is_i8<Y>(), y, c, false);
  }
  return c;
}
#define DEFINE_FP8_WMMA(X, Y, types)                                                  \
  DEVICE Float8 wmma(Words4 a, Words4 b, Float8 c, X, Y) {                            \
    UNROLL for (int at = 0; at < 4; at += 2) {                                        \
      const Int2 x = {i32(a[at]), i32(a[at + 1])}, y = {i32(b[at]), i32(b[at + 1])};  \
      c = __builtin_amdgcn_wmma_f32_16x16x16_##types##_w32_gfx12(x, y, c);            \
    }                                                                                 \
    return c;                                                                         \
  }
DEFINE_FP8_WMMA(e4m3, e4m3, fp8_fp8)
DEFINE_FP8_WMMA(e4m3, e5m2, fp8_bf8)
DEFINE_FP8_WMMA(e5m2, e4m3, bf8_fp8)
DEFINE_FP8_WMMA(e5m2, e5m2, bf8_bf8)

template <class T, class U = T>
struct Atom : AtomShape<T>, InOrder {
  typedef AtomShape<T> Shape;
  typedef Vec<typename Shape::Sum, 8> Run;
  static constexpr int STEPS = 2, RUNS = 2;
  typedef Words4 Fragment;  // a true vector, or the compiler would split its load
  struct Accumulators {
    IfByte<T, Int8, Float8> parts[2];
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
    UNROLL for (int part = 0; part < 2; ++part) acc.parts[part] = wmma(b[part], a, acc.parts[part], U(), T());
  }

  DEVICE static Run run(const Accumulators& acc, int r) { return bit_cast<Run>(acc.parts[r]); }
  DEVICE static int row(int) { return Shape::lane() % 16; }
  DEVICE static int chunk(int r) { return 2 * r + Shape::lane() / 16; }
};

#endif
