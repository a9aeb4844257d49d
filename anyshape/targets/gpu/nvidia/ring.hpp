// The bookkeeping of a pipeline of shared-memory stages.
#ifndef ANYSHAPE_RING
#define ANYSHAPE_RING

// A place in a ring of stages, and the parity of its mbarriers' phase.
template <int STAGES>
struct RingCursor {
  int stage = 0;
  u32 phase = 0;
  DEVICE void advance(int steps = 1) {
    stage += steps % STAGES;
    phase ^= steps / STAGES & 1;
    if (stage >= STAGES) stage -= STAGES, phase ^= 1;
  }
};

#endif
