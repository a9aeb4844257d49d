// Operand tiles in shared memory, for the matrix cores.
//
// A chunk is 16 bytes of a row along K, and a slab is four chunks. Each family of matrix instructions has a header that
// defines Atom<T, U>: one wave's product of 16 rows of A and COLUMNS rows of B, over one slab, in STEPS steps. A holds
// T and B holds U, which is T unless they are bytes of different signs, or fp8 of different formats.
//
//   left(read, step)      the fragment of A, where read(row, chunk) gives a chunk of the slab
//   right(read, step)     the same for B, for 16 of its rows
//   multiply(acc, a, b)   add a step's product, where b holds COLUMNS / 16 fragments
//   run(acc, r)           the r-th of this thread's RUNS runs of RUN adjacent accumulators
//   row(r), chunk(r)      where that run lies
//   column(row)           the column that a tile's row of B holds, so that runs are adjacent; place() is its inverse
//   prepared(word)        four bytes of T, as the instruction wants them. With OFFSET, that makes each 128 less
//   end_step()            may keep the next step's fragments from being read early, where registers are short
//
// For floats COLUMNS is a slab's DEPTH, so accumulators have the shape of an operand, and attention can feed them
// straight back in. Bytes lie in tiles and fragments as if each pair were a 16-bit float, and so do their accumulators.
#ifndef ANYSHAPE_TILES
#define ANYSHAPE_TILES

#ifndef INLINED
#define INLINED
#endif

typedef Vec<u32, 4> Chunk;

template <bool FIRST, class X, class Y> struct Either {
  typedef X Type;
};
template <class X, class Y> struct Either<false, X, Y> {
  typedef Y Type;
};
template <class T, class X, class Y> using IfByte = typename Either<is_byte<T>(), X, Y>::Type;

template <class T>
struct AtomShape {
  typedef IfByte<T, i32, float> Sum;
  static constexpr int RUN = sizeof(T) == 4 ? 4 : 8, COLUMNS = 4 * RUN, PARTS = COLUMNS / 16, DEPTH = 64 / sizeof(T);
  static constexpr bool OFFSET = false;
  DEVICE static int lane() { return u32(thread_id()) % WAVE; }
  DEVICE static u32 prepared(u32 word) { return word; }
  DEVICE static void end_step() {}
};

struct InOrder {
  DEVICE static int column(int row) { return row; }
  DEVICE static int place(int column) { return column; }
};

// Shared memory has 32 banks of four bytes: eight chunks, or two rows of a slab. Within such a pair of rows the chunks
// are shuffled, so that each group of lanes that the hardware serves at once meets every bank once.
template <int ROWS, int SLABS>
struct Tile {
  Chunk chunks[SLABS * ROWS * 4];

  DEVICE Chunk& at(u32 row, u32 slab, u32 chunk) {
    const u32 side = (0x6996 >> row % 16 ^ slab) & 1;  // the parity of the row's four low bits
    return (chunks + (row / 2 * 2 + side) * 4 + (chunk ^ row / 2 % 4))[slab * ROWS * 4];
  }
  // What an atom reads through: 16 rows from `first`, which is a multiple of 16.
  DEVICE auto reader(int first, int slab) {
    return [=](int row, int chunk) -> Chunk& { return (&at(row, slab, chunk))[4 * first]; };
  }
};

// Carries a tile from an operand's hook to shared memory by way of registers, so that the loads for one step are in
// flight during the arithmetic of the step before. With TRANSPOSED, the hook's vectors run across rows and not along K.
template <class T, int ROWS, int SLABS, int THREADS, bool TRANSPOSED, class Order = InOrder>
struct Carrier {
  static constexpr int RUN = 16 / sizeof(T), PACK = TRANSPOSED ? 4 / sizeof(T) : 1, PIECES = ROWS * SLABS * 4 / PACK;
  static constexpr int LOADS = (PIECES + THREADS - 1) / THREADS;
  Chunk held[LOADS][PACK];  // as whole words: taking a pair of halves apart would wait for its load

  // load(line, vector) is the hook. `first_k` is a multiple of a slab's depth, and `first_row` of RUN.
  template <class Load>
  DEVICE void fetch(int first_row, int first_k, Load load) {
    UNROLL for (int i = 0; i < LOADS; ++i) {
      const u32 at = thread_id() + THREADS * i;
      if (PIECES % THREADS && at >= PIECES) break;
      if constexpr (TRANSPOSED) {
        const int k = first_k + (at / 16 / (ROWS / RUN) * 16 + at % 16) * PACK;
        UNROLL for (int j = 0; j < PACK; ++j) held[i][j] = bit_cast<Chunk>(load(k + j, u32(first_row) / RUN + at / 16 % (ROWS / RUN)));
      } else {
        held[i][0] = bit_cast<Chunk>(load(first_row + Order::column(at / (4 * SLABS)), u32(first_k) / RUN + at % (4 * SLABS)));
      }
    }
  }

  template <class Atom>
  DEVICE void put(Tile<ROWS, SLABS>& tile) const {
    UNROLL for (int i = 0; i < LOADS; ++i) {
      const u32 at = thread_id() + THREADS * i;
      if (PIECES % THREADS && at >= PIECES) break;
      if constexpr (TRANSPOSED) {
        LANES(RUN) {
          Vec<T, PACK> word;
          UNROLL for (int j = 0; j < PACK; ++j) word[j] = bit_cast<Vec<T, RUN>>(held[i][j])[lane];
          const int row = Order::place(at / 16 % (ROWS / RUN) * RUN + lane);
          tile.at(row, at / 16 / (ROWS / RUN), at % 16 / 4)[at % 4] = Atom::prepared(bit_cast<u32>(word));
        }
      } else {
        Chunk chunk = held[i][0];
        LANES(4) chunk[lane] = Atom::prepared(chunk[lane]);
        tile.at(at / (4 * SLABS), at / 4 % SLABS, at % 4) = chunk;
      }
    }
  }
};

#endif
