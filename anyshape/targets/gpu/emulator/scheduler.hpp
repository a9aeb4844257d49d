// Running a grid: one block at a time, and in it one wave at a time, each as far as the next barrier.
//
// So waves are as far out of step as they may be on a card, and a missing barrier gives a wrong result every time.
// A thread keeps a fiber only once it has to wait, so a kernel with no barrier or shuffle runs as a plain loop.
#include <vector>

class Scheduler {
 public:
  static constexpr unsigned MOST_THREADS = 1024;

  // Returns what went wrong, if anything. Only one grid may run at a time.
  const char* run(const ModuleEntry& module, const KernelEntry& kernel, const unsigned long long* words,
                  unsigned blocks_x, unsigned blocks_y) {
    machine = module.machine, wave = module.wave, call = kernel.call, arguments = words, self = this;
    poison(module.shared_start, module.shared_end);
    // The last block goes first, onto the poison, since its tiles are the ones that are partly filled.
    for (unsigned y = blocks_y; y--;)
      for (unsigned x = blocks_x; x--;) {
        *machine = {0, x, y, unsigned(kernel.threads), blocks_x, barrier, meet};
        if (const char* fault = run_block()) return fault;
      }
    return nullptr;
  }

 private:
  enum State { FRESH, READY, AT_WAVE_OP, AT_BARRIER, DONE };

  static inline Scheduler* self;
  Machine* machine;
  unsigned wave, wave_end;
  void (*call)(const unsigned long long*);
  const unsigned long long* arguments;
  Context home;
  Fiber* running;
  std::vector<Fiber*> idle;
  int fibers_made = 0;
  State states[MOST_THREADS];
  Fiber* fibers[MOST_THREADS];
  WaveOp ops[MOST_THREADS];
  Operands operands[MOST_THREADS];

  // Not memset, which AddressSanitizer would stop at the gaps that it puts between variables.
  __attribute__((optimize("no-tree-loop-distribute-patterns"))) static void poison(char* start, char* end) {
    while (start < end) *start++ = -1;
  }

  const char* run_block() {
    const unsigned threads = machine->threads;
    for (unsigned t = 0; t < threads; ++t) states[t] = FRESH;
    for (bool waiting = true; waiting;) {
      for (unsigned first = 0; first < threads; first += wave)
        if (const char* fault = run_wave(first)) return fault;
      waiting = false;
      for (unsigned t = 0; t < threads; ++t)
        if (states[t] == AT_BARRIER) states[t] = READY, waiting = true;
    }
    return nullptr;
  }

  const char* run_wave(unsigned first) {
    wave_end = first + wave < machine->threads ? first + wave : machine->threads;
    for (;;) {
      for (unsigned t = first; t < wave_end; ++t)
        if (states[t] <= READY) resume(t);
      Operands lanes[64] = {};
      const WaveOp* op = nullptr;
      for (unsigned t = first; t < wave_end; ++t) {
        if (states[t] != AT_WAVE_OP) continue;
        if (op && *op != ops[t]) return "the lanes of a wave are at different instructions";
        op = &ops[t], lanes[t - first] = operands[t], states[t] = READY;
      }
      if (!op) return nullptr;
      if (const char* fault = perform(*op, lanes, wave)) return fault;
    }
  }

  void resume(unsigned t) {
    if (states[t] == FRESH) {
      if (idle.empty()) idle.push_back(new Fiber(work, fibers_made++));
      fibers[t] = idle.back();
      idle.pop_back();
    }
    machine->thread = t;
    home.switch_to(*(running = fibers[t]));
  }

  static void work() {
    for (;;) {
      self->call(self->arguments);
      unsigned& t = self->machine->thread;
      self->states[t] = DONE;
      if (t + 1 < self->wave_end && self->states[t + 1] == FRESH) {
        self->fibers[++t] = self->running;
      } else {
        self->idle.push_back(self->running);
        self->running->switch_to(self->home);
      }
    }
  }

  static void wait(State state) {
    self->states[self->machine->thread] = state;
    self->running->switch_to(self->home);
  }

  static void barrier() { wait(AT_BARRIER); }

  static void meet(WaveOp op, const void* a, const void* b, void* result) {
    self->ops[self->machine->thread] = op;
    self->operands[self->machine->thread] = {a, b, result};
    wait(AT_WAVE_OP);
  }
};
