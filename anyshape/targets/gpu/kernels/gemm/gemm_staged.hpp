// gemm_matrix.hpp's main loop for 16-bit floats and bytes, on cards with cp.async. Operands go straight to a ring of
// stages in shared memory, and each step's fragments are read during the products of the step before.
//
// P gives what gemm_matrix.hpp asks for, with copy_a and copy_b in place of the loads. BUFFERS counts the stages.
#ifndef ANYSHAPE_GEMM_STAGED
#define ANYSHAPE_GEMM_STAGED

#include "kernels/gemm/gemm_matrix.hpp"
#include "nvidia/copies.hpp"

// A stage's tile of an operand whose vectors run along K.
template <class Core, class Order, int ROWS, int SLABS, bool TRANSPOSED>
struct StagedTile {
  static constexpr int ACROSS = 4 * SLABS;
  Tile<ROWS, SLABS> tile;

  // copy(line, down, vector, to) is the hook. `down` is a multiple of 16, and more than `line`.
  template <class Copy>
  DEVICE void fill(int first_row, int first_k, u32 line, int down, u32 vector, Copy copy) {
    Chunk* const to = &tile.at(line, vector / 4, vector % 4);
    const int first_vector = u32(first_k) / (Core::DEPTH / 4);
    copy(first_row + Order::column(line), Order::column(down), first_vector + vector, to + 4 * down);
  }
  DEVICE auto reader(int first, int down, int step) {
    return [=](int row, int chunk) -> Chunk& { return (&tile.reader(first, step / 2)(row, chunk))[4 * down]; };
  }
  DEVICE Chunk left(int first, int down, int step) { return Core::left(reader(first, down, step), step % 2); }
  DEVICE Chunk right(int first, int down, int step) { return Core::right(reader(first, down, step), step % 2); }
};

// One whose vectors run across K. ldmatrix transposes it, so its rows keep their order.
template <class Core, class Order, int ROWS, int SLABS>
struct StagedTile<Core, Order, ROWS, SLABS, true> {
  static constexpr int ACROSS = ROWS / 8;
  static_assert(ACROSS % 8 == 0, "each line spans all the banks");
  Chunk chunks[32 * SLABS][ACROSS];

  template <class Copy>
  DEVICE void fill(int first_row, int first_k, u32 line, int down, u32 vector, Copy copy) {
    Chunk* const to = &chunks[line][vector ^ (line + down % 8) % 8];
    copy(first_k + line, down, u32(first_row) / 8 + vector, to + ACROSS * down);
  }
  DEVICE Chunk read(u32 row, int step, u32 upper_row, u32 upper_k) {
    const u32 line = Core::lane() % 8;
    return ldmatrix<true>(&chunks[8 * upper_k + line][(row / 8 + upper_row) ^ line] + 16 * step * ACROSS);
  }
  static DEVICE u32 matrix() { return Core::lane() / 8; }
  DEVICE Chunk left(int first, int down, int step) { return read(first + down, step, matrix() % 2, matrix() / 2); }
  DEVICE Chunk right(int first, int down, int step) { return read(first + down, step, matrix() / 2, matrix() % 2); }
};

template <class P>
struct StagedGemm : MatrixGemm<P> {
  typedef MatrixGemm<P> Base;
  typedef typename Base::Core Core;
  typedef typename Base::Run Run;
  static constexpr int DOWN = Base::DOWN, ACROSS = Base::ACROSS, DEPTH = Base::DEPTH;
  static constexpr int STAGES = P::BUFFERS, STEPS = 2 * P::SLABS;

  struct Stage {
    StagedTile<Core, InOrder, P::TILE_M, P::SLABS, P::A_TRANSPOSED> a;
    StagedTile<Core, Core, P::TILE_N, P::SLABS, P::B_TRANSPOSED> b;
  };
  struct Fragments {
    Chunk left[DOWN], right[ACROSS][2];
  } x[2];

  DEVICE StagedGemm(const P& p) : Base(p) {}

  template <class Part, class Copy>
  static DEVICE void fill(Part& part, int first_row, int first_k, Copy copy) {
    constexpr int LINES = Base::THREADS / Part::ACROSS;
    const u32 line = u32(thread_id()) / Part::ACROSS, vector = u32(thread_id()) % Part::ACROSS;
    UNROLL for (int i = 0; i < sizeof part / 16 / Base::THREADS; ++i)
      part.fill(first_row, first_k, line, LINES * i, vector, copy);
  }

  DEVICE void fill(Stage& stage, int k0) const {
    fill(stage.a, this->m0, k0, [&](int line, int down, int vector, Chunk* to) {
      this->p.copy_a(this->batch, line, down, vector, reinterpret_cast<typename P::A*>(to));
    });
    fill(stage.b, this->n0, k0, [&](int line, int down, int vector, Chunk* to) {
      this->p.copy_b(this->batch, line, down, vector, reinterpret_cast<typename P::B*>(to));
    });
  }

  DEVICE void read(Fragments& x, Stage& stage, int step) const {
    UNROLL for (int i = 0; i < DOWN; ++i) x.left[i] = stage.a.left(this->row, 16 * i, step);
    UNROLL for (int j = 0; j < 2 * ACROSS; ++j)
      x.right[j / 2][j % 2] = stage.b.right(this->column, 16 * j, step);
  }

  // The products of one stage. They have no branch, so that the compiler can spread the copies among them.
  template <bool REFILLS>
  DEVICE void multiply(Stage* stages, int& stage, int k0) {
    Stage& own = stages[stage];
    stage = stage == STAGES - 1 ? 0 : stage + 1;
    UNROLL for (int step = 0; step < STEPS; ++step) {
      if (step < STEPS - 1) {
        read(x[(step + 1) % 2], own, step + 1);
      } else {  // after the barrier the next stage is full, and no warp reads this one any more
        cp_async_wait<STAGES - 2>();
        barrier();
        read(x[0], stages[stage], 0);
        if constexpr (REFILLS) fill(own, k0);
        cp_async_commit();
      }
      UNROLL for (int i = 0; i < DOWN; ++i)
        UNROLL for (int j = 0; j < ACROSS; ++j)
          Core::multiply(this->acc[i][j], x[step % 2].left[i], x[step % 2].right[j]);
    }
  }

  DEVICE void main_loop(int first, int stop) {
    Stage* const stages = reinterpret_cast<Stage*>(dynamic_shared());
    ROLLED for (int s = 0; s < STAGES; ++s) {
      if (first + s * DEPTH < stop) fill(stages[s], first + s * DEPTH);
      cp_async_commit();
    }
    cp_async_wait<STAGES - 1>();
    barrier();
    read(x[0], stages[0], 0);
    int stage = 0, k0 = first + STAGES * DEPTH;  // of the next copies
    ROLLED for (; k0 < stop; k0 += DEPTH) multiply<true>(stages, stage, k0);
    ROLLED for (; k0 - STAGES * DEPTH < stop; k0 += DEPTH) multiply<false>(stages, stage, k0);
  }

  // Where B's rows kept their order, a thread has two columns of each eight. Four threads then exchange those pairs.
  DEVICE Run run(int i, int j, int r) const {
    Run x = Base::run(i, j, r);
    if constexpr (P::B_TRANSPOSED)
      UNROLL for (int bit = 1; bit <= 2; bit *= 2)
        LANES(8) if (!(lane & 2 * bit)) {
          auto &low = x[lane], &high = x[lane + 2 * bit];
          const bool is_high = thread_id() & bit;
          const auto got = shuffle_xor(is_high ? low : high, bit);
          low = is_high ? got : low, high = is_high ? high : got;
        }
    return x;
  }
};

#endif
