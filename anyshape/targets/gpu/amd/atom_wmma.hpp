// RDNA 3's WMMA at wave 32, for fp16, bf16 and bytes. tiles.hpp says what an atom offers.
//
// B goes in as the instruction's first operand, so that a lane's accumulators lie along a row. Both halves of the wave
// hold the whole of each operand, and they get the even and the odd results.
#ifndef ANYSHAPE_ATOM
#define ANYSHAPE_ATOM

#include "kernels/tiles.hpp"

typedef float Float8 __attribute__((vector_size(32)));
typedef i32 Int8 __attribute__((vector_size(32)));
typedef i32 Int4 __attribute__((vector_size(16)));
typedef u32 Words4 __attribute__((vector_size(16)));
typedef u32 Words8 __attribute__((vector_size(32)));
typedef _Float16 Half16 __attribute__((vector_size(32)));
typedef short Short16 __attribute__((vector_size(32)));

DEVICE Float8 wmma(const Words8& a, const Words8& b, const Float8& c, f16, f16) {
  return __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(bit_cast<Half16>(a), bit_cast<Half16>(b), c);
}
DEVICE Float8 wmma(const Words8& a, const Words8& b, const Float8& c, bf16, bf16) {
  return __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(bit_cast<Short16>(a), bit_cast<Short16>(b), c);
}
// The instruction is as deep as for floats, so a fragment feeds two. Its flags say which operands are signed.
template <class X, class Y>
DEVICE Int8 wmma(const Words8& a, const Words8& b, Int8 c, X, Y) {
  UNROLL for (int at = 0; at < 8; at += 4) {
    const Words4 x = {a[at], a[at + 1], a[at + 2], a[at + 3]}, y = {b[at], b[at + 1], b[at + 2], b[at + 3]};
    c = __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32(is_i8<X>(), Int4(x), is_i8<Y>(), Int4(y), c, false);
  }
  return c;
}

template <class T, class U = T>
struct Atom : AtomShape<T> {
  typedef AtomShape<T> Shape;
  typedef Vec<typename Shape::Sum, 8> Run;
  static constexpr int STEPS = 2, RUNS = 2;
  typedef Words8 Fragment;  // made of true vectors, or the compiler would split their loads
  struct Accumulators {
    IfByte<T, Int8, Float8> parts[2];
  };

  template <class Read>
  DEVICE static Fragment left(Read read, int step) {
    const Chunk &first = read(row(0), 2 * step), &second = read(row(0), 2 * step + 1);
    const Words4 x = *reinterpret_cast<const Words4*>(&first), y = *reinterpret_cast<const Words4*>(&second);
    return Fragment{x[0], x[1], x[2], x[3], y[0], y[1], y[2], y[3]};
  }
  template <class Read>
  DEVICE static Fragment right(Read read, int step) {
    return left(read, step);
  }
  DEVICE static Fragment left_of_runs(const Vec<T, 8> (&runs)[RUNS], int step) {
    const Chunk own = bit_cast<Chunk>(runs[step]), other = shuffle_xor(own, 16);
    Vec<Chunk, 2> both;
    LANES(4) {
      both[0][lane] = Shape::lane() < 16 ? own[lane] : other[lane];
      both[1][lane] = Shape::lane() < 16 ? other[lane] : own[lane];
    }
    return bit_cast<Fragment>(both);
  }

  DEVICE static void multiply(Accumulators& acc, const Fragment& a, const Fragment (&b)[2]) {
    UNROLL for (int part = 0; part < 2; ++part) acc.parts[part] = wmma(b[part], a, acc.parts[part], U(), T());
  }

  DEVICE static void end_step() { keep_order(); }

  DEVICE static Run run(const Accumulators& acc, int r) { return bit_cast<Run>(acc.parts[r]); }
  DEVICE static int row(int) { return Shape::lane() % 16; }
  DEVICE static int chunk(int r) { return 2 * r + Shape::lane() / 16; }
  DEVICE static int column(u32 row) { return row / 16 * 16 + row % 2 * 8 + row % 16 / 2; }
  DEVICE static int place(u32 n) { return n / 16 * 16 + n % 8 * 2 + n % 16 / 8; }
};

#endif
