// What a module of emulated kernels and the runtime know about each other.

// The instructions in which the lanes of a wave meet.
enum class WaveOp {
  bpermute,
  mfma_f16,
  mfma_bf16,
  mfma_f32,
  mfma_bf16_k8,
  mfma_f16_k32,
  mfma_bf16_k32,
  wmma_f16,
  wmma_bf16,
  wmma12_f16,
  wmma12_bf16,
  mfma_i8,
  mfma_i8_k32,
  mfma_i8_k64,
  wmma_iu8,
  wmma12_iu8,
};

// An operand of a WMMA of bytes: its flag, and up to four registers.
struct FlaggedBytes {
  unsigned char bytes[16];
  bool is_signed;
};

// The state that the runtime keeps up to date for the thread that is running, and its services.
struct Machine {
  unsigned thread, block_x, block_y, threads, blocks_x;
  void (*barrier)();
  void (*meet)(WaveOp op, const void* a, const void* b, void* result);
};

struct KernelEntry {
  const char* name;
  void (*call)(const unsigned long long* arguments);
  int arguments, threads;
};

// A module exports one of these, as `emulated_module`.
struct ModuleEntry {
  Machine* machine;
  int wave;
  const KernelEntry* kernels;  // the last has no name
  char *shared_start, *shared_end;
};
