// All the rounds of a recurrent loop in one launch, with its weights on chip.
//
// A cluster takes eight rows of the batch. Each of its blocks owns UNITS hidden units: their states, in registers, and
// the weights of their GATES columns each, as mma.sync fragments. The first HELD steps along K are in registers and the
// rest in shared memory. In a round, a block multiplies, advances its units, and sends their new operand to every
// block. That exchange is all that synchronises them: no block can get two rounds ahead, so two buffers are enough.
//
// P gives the sizes rows(), width() and rounds(); load_weights, with two lanes; and the hooks on a unit's State: begin,
// operand, fetch_input with advance, and end. With two LAYERS, such as a layer's directions, block_y() picks one.
#ifndef ANYSHAPE_RECURRENCE
#define ANYSHAPE_RECURRENCE

#include "nvidia/ampere.hpp"
#include "nvidia/hopper.hpp"

// Names one layer's types, on which its hooks are overloaded.
#define RECURRENT_LAYER(i)        \
  struct Layer##i {               \
    typedef State##i State;       \
    typedef PerInput##i PerInput; \
  };                              \
  DEVICE void fetch_input(int row, int unit, int round, PerInput##i& x) const { fetch_input##i(row, unit, round, x); }

template <class P, class Layer>
struct Recurrence {
  typedef typename Layer::State State;
  typedef typename P::T T;
  typedef Vec<u32, 4> Fragment;
  static constexpr int BLOCKS = 8, ROWS = 8, K = BLOCKS * P::UNITS, STEPS = K / 16, THREADS = 32 * P::WARPS;
  static constexpr int EACH = (ROWS * P::UNITS + THREADS - 1) / THREADS;

  struct Shared {
    T operands[2][ROWS][K + 8];
    float sums[ROWS][16 * P::WARPS + 4];
    u64 arrived[2];
    Fragment weights[STEPS - P::HELD + 1][THREADS];
  };
  static_assert(sizeof(Shared) == P::SHARED_BYTES);

  // One row of one unit. Those past the sizes repeat the last, and are not live.
  struct Element {
    int own_row, own_unit, row, unit;
    bool live;
  };

  const P& p;
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared());
  const int rank = block_x() % BLOCKS, lane = u32(thread_id()) % 32, column = u32(thread_id()) / 32 * 16 + lane / 4;

  template <class F>
  DEVICE void each_element(F visit) const {
    UNROLL for (int i = 0; i < EACH; ++i) {
      const u32 at = thread_id() + THREADS * i;
      const int own_row = at / P::UNITS, own_unit = at % P::UNITS;
      const int row = block_x() / BLOCKS * ROWS + own_row, unit = rank * P::UNITS + own_unit;
      if (THREADS * (i + 1) <= ROWS * P::UNITS || own_row < ROWS)
        visit(i, Element{own_row, own_unit, minimum(row, p.rows() - 1), minimum(unit, p.width() - 1), row < p.rows() && unit < p.width()});
    }
  }

  DEVICE Mbarrier arrived(int round) const { return Mbarrier{shared_offset(shared.arrived)}[round & 1]; }

  DEVICE Fragment load_fragment(int step) const {
    Fragment a;
    UNROLL for (int i = 0; i < 4; ++i) {
      const int own = column + i % 2 * 8;
      a[i] = bit_cast<u32>(p.load_weights(own / P::UNITS, rank * P::UNITS + own % P::UNITS, 8 * step + i / 2 * 4 + lane % 4, State{}));
    }
    return a;
  }

  // Eight threads pool their numbers, and each sends all eight to another block.
  DEVICE void send(int round, Element e, const State& state) const {
    u32 words[4] = {e.live ? u32(bit_cast<u16>(p.operand(state))) << lane % 2 * 16 : 0};
    words[0] |= shuffle_xor(words[0], 1);
    UNROLL for (int count = 1; count < 4; count *= 2)
      UNROLL for (int i = 0; i < count; ++i) {
        const u32 own = words[i], other = shuffle_xor(own, 2 * count);
        words[i] = lane & 2 * count ? other : own, words[i + count] = lane & 2 * count ? own : other;
      }
    const u32 to = shared_offset(&shared.operands[round & 1][e.own_row][rank * P::UNITS + e.own_unit / 8 * 8]);
    const auto x = bit_cast<Vec<float, 4>>(Fragment{words[0], words[1], words[2], words[3]});
    store_async(lane % BLOCKS, to, arrived(round), x[0], x[1], x[2], x[3]);
  }

  DEVICE void multiply(int round, const Fragment (&held)[P::HELD]) const {
    float acc[4][4] = {};  // four chains, since each product waits for the last of its own
    UNROLL for (int step = 0; step < STEPS; step += 2) {
      const auto b = ldmatrix<false>(&shared.operands[round & 1][lane % 8][16 * step + lane / 8 * 8]);
      UNROLL for (int i = 0, at = step; i < 2; ++i, ++at)
        mma(T(), acc[at % 4], at < P::HELD ? held[at % P::HELD] : shared.weights[maximum(at - P::HELD, 0)][thread_id()], b[2 * i], b[2 * i + 1]);
    }
    UNROLL for (int i = 0; i < 4; ++i)
      shared.sums[lane % 4 * 2 + i % 2][column + i / 2 * 8] = acc[0][i] + acc[1][i] + (acc[2][i] + acc[3][i]);
  }

  DEVICE void run() const {
    if (thread_id() == 0) arrived(0).init(1), arrived(1).init(1), fence_mbarrier_init();
    barrier();
    cluster_arrive();
    wait_for_inputs();
    Fragment held[P::HELD];
    UNROLL for (int step = 0; step < P::HELD; ++step) held[step] = load_fragment(step);
    for (int step = P::HELD; step < STEPS; ++step) shared.weights[step - P::HELD][thread_id()] = load_fragment(step);
    cluster_wait();

    State states[EACH];
    typename Layer::PerInput inputs[EACH], next[EACH];
    each_element([&](int i, Element e) {
      p.begin(e.row, e.unit, states[i]);
      if (p.rounds()) send(0, e, states[i]), p.fetch_input(e.row, e.unit, 0, next[i]);
    });
    for (int round = 0; round < p.rounds(); ++round) {
      const bool is_last = round + 1 == p.rounds();
      if (thread_id() == 0) arrived(round).arrive_expecting(ROWS * K * sizeof(T));
      each_element([&](int i, Element e) { inputs[i] = next[i], p.fetch_input(e.row, e.unit, round + !is_last, next[i]); });
      arrived(round).wait(round >> 1 & 1);
      multiply(round, held);
      barrier();
      each_element([&](int i, Element e) {
        float sums[P::GATES];
        UNROLL for (int gate = 0; gate < P::GATES; ++gate) sums[gate] = shared.sums[e.own_row][gate * P::UNITS + e.own_unit];
        p.advance(e.row, e.unit, round, e.live, sums, inputs[i], states[i]);
        if (!is_last) send(round + 1, e, states[i]);
      });
    }
    each_element([&](int i, Element e) { p.end(e.row, e.unit, e.live, states[i]); });
  }
};

template <class P>
DEVICE void recurrence(const P p) {
  if constexpr (P::LAYERS == 2)
    if (block_y()) return Recurrence<P, typename P::Layer1>{p}.run();
  Recurrence<P, typename P::Layer0>{p}.run();
}

#endif
