// NVIDIA's mma.sync, as m16n8k16 for fp16 and bf16, m16n8k8 for tf32, and m16n8k32 for bytes and fp8. sm_75 has only
// m16n8k8 for fp16, and m8n8k16 for bytes. tiles.hpp says what an atom offers.
#ifndef ANYSHAPE_ATOM
#define ANYSHAPE_ATOM

#include "kernels/tiles.hpp"
#include "nvidia/ampere.hpp"

// For 16-bit floats. The other types have overloads.
template <class T> DEVICE void mma(Vec<float, 4>& c, const Chunk& a, u32 b0, u32 b1, T, T) { mma(T(), c.e, a, b0, b1); }

#if __CUDA_ARCH__ == 750
// The words of A are its upper and lower eight rows for the first half of K, and then for the second.
#define DEFINE_BYTE_MMA(T, U, types)                                                           \
  DEVICE void mma(Vec<i32, 4>& c, const Chunk& a, u32 b0, u32 b1, T, U) {                      \
    const u32 b[] = {b0, b1};                                                                  \
    UNROLL for (int i = 0; i < 4; ++i) {                                                       \
      asm("mma.sync.aligned.m8n8k16.row.col.s32." types ".s32 {%0, %1}, {%2}, {%3}, {%0, %1};" \
          : "+r"(c[i % 2 * 2]), "+r"(c[i % 2 * 2 + 1])                                         \
          : "r"(a[i]), "r"(b[i / 2]));                                                         \
    }                                                                                          \
  }
#else
DEVICE void mma(Vec<float, 4>& c, const Chunk& a, u32 b0, u32 b1, float, float) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}
#define DEFINE_BYTE_MMA(T, U, types)                                           \
  DEVICE void mma(Vec<i32, 4>& c, const Chunk& a, u32 b0, u32 b1, T, U) {      \
    asm("mma.sync.aligned.m16n8k32.row.col.s32." types                         \
        ".s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])                       \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));       \
  }
#endif

#if __CUDA_ARCH__ >= 890
// sm_89 sums these with only 13 bits of fraction, so each instruction starts from 0, and its result is added in fp32.
#define DEFINE_FP8_MMA(T, U)                                                   \
  DEVICE void mma(Vec<float, 4>& c, const Chunk& a, u32 b0, u32 b1, T, U) {    \
    Vec<float, 4> d = {};                                                      \
    asm("mma.sync.aligned.m16n8k32.row.col.f32." #T "." #U                     \
        ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));       \
    LANES(4) c[lane] += d[lane];                                               \
  }
DEFINE_FP8_MMA(e4m3, e4m3)
DEFINE_FP8_MMA(e4m3, e5m2)
DEFINE_FP8_MMA(e5m2, e4m3)
DEFINE_FP8_MMA(e5m2, e5m2)
#endif
DEFINE_BYTE_MMA(i8, i8, "s8.s8")
DEFINE_BYTE_MMA(i8, u8, "s8.u8")
DEFINE_BYTE_MMA(u8, i8, "u8.s8")
DEFINE_BYTE_MMA(u8, u8, "u8.u8")

template <class T, class U = T>
struct Atom : AtomShape<T> {
  typedef AtomShape<T> Shape;
  static constexpr int STEPS = 2, RUNS = 2, RUN = Shape::RUN, COLUMNS = Shape::COLUMNS;
  typedef typename Shape::Sum Sum;
  typedef Chunk Fragment;
  struct Accumulators {
    Vec<Sum, 4> eighths[COLUMNS / 8];
  };

  template <class Read>
  DEVICE static Fragment left(Read read, int step) {
    return ldmatrix<false>(&read(Shape::lane() % 16, 2 * step + Shape::lane() / 16));
  }
  template <class Read>
  DEVICE static Fragment right(Read read, int step) {
    return ldmatrix<false>(&read(Shape::lane() / 16 * 8 + Shape::lane() % 8, 2 * step + Shape::lane() / 8 % 2));
  }

  DEVICE static void multiply(Accumulators& acc, const Fragment& a, const Fragment (&b)[Shape::PARTS]) {
    UNROLL for (int i = 0; i < COLUMNS / 8; ++i)
      mma(acc.eighths[i], a, b[i / 2][i % 2 * 2], b[i / 2][i % 2 * 2 + 1], T(), U());
  }

  DEVICE static Vec<Sum, RUN> run(const Accumulators& acc, int r) {
    Vec<Sum, RUN> x;
    LANES(RUN) x[lane] = acc.eighths[lane / 2][2 * r + lane % 2];
    return x;
  }
  DEVICE static int row(int r) { return Shape::lane() / 4 + 8 * r; }
  DEVICE static int chunk(int) { return Shape::lane() % 4; }
  DEVICE static int column(u32 i) { return i / COLUMNS * COLUMNS + i % 8 / 2 * RUN + i % COLUMNS / 8 * 2 + i % 2; }
  DEVICE static int place(u32 n) { return n / COLUMNS * COLUMNS + n % RUN / 2 * 8 + n % COLUMNS / RUN * 2 + n % 2; }

  // The instruction itself would cut the low bits off, and so bias every product towards zero.
  DEVICE static u32 prepared(u32 word) {
    if constexpr (sizeof(T) == 4) asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(bit_cast<float>(word)));
    return word;
  }
};

#endif
