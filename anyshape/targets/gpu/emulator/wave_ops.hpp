// The instructions in which a wave's lanes exchange data.
//
// The matrix instructions compute D = A B + C. Each layout below answers, as AMD's documents do, which lane holds a
// given element, and in which item of its registers. The kernels work from the other direction and share none of it.
// The sources are on GitHub: matrix_calculator.py in ROCm/amd_matrix_instruction_calculator for CDNA and RDNA 3, and
// WmmaTraitsBase<gfx12_t> in ROCm/composable_kernel for RDNA 4.
#include <cstring>

// A lane's operands. The pointers are null for a lane that takes no part.
struct Operands {
  const void *a, *b;
  void* result;
};

struct Place {
  int lane, item;
};

// CDNA: the V_MFMA_F32_16X16 and V_MFMA_I32_16X16 instructions of one block, at each depth.
template <int DEPTH>
struct Mfma {
  static constexpr int WAVE = 64, K = DEPTH, COPIES = 1, PER_LANE = K / (64 / 16);
  static Place a(int i, int k) { return {i + 16 * (k / PER_LANE), k % PER_LANE}; }
  static Place b(int k, int j) { return {j + 16 * (k / PER_LANE), k % PER_LANE}; }
  static Place d(int i, int j) { return {j + 16 * (i / 4), i % 4}; }
};

// RDNA 3: V_WMMA_F32_16X16X16_F16 and _BF16, and V_WMMA_I32_16X16X16_IU8, in wave32. Lanes 16 to 31 must repeat the A
// and B of lanes 0 to 15.
struct Wmma {
  static constexpr int WAVE = 32, K = 16, COPIES = 2;
  static Place a(int i, int k) { return {i, k}; }
  static Place b(int k, int j) { return {j, k}; }
  static Place d(int i, int j) { return {16 * i % 32 + j, i / 2}; }
};

// RDNA 4: the same instructions, with nothing repeated.
struct Wmma12 {
  static constexpr int WAVE = 32, K = 16, COPIES = 1;
  static Place a(int i, int k) { return {16 * (k / 8) + i, k % 8}; }
  static Place b(int k, int j) { return {16 * (k / 8) + j, k % 8}; }
  static Place d(int i, int j) { return {16 * (i / 8) + j, i % 8}; }
};

struct Brain {
  unsigned short bits;
  operator float() const { return __builtin_bit_cast(float, unsigned(bits) << 16); }
};

// An item of a lane's operand. Integers are summed as unsigned ones, which wrap as the instructions' do.
template <class T, class Sum>
Sum item_of(const void* operand, int item) {
  return Sum(static_cast<const T*>(operand)[item]);
}
template <>
inline unsigned item_of<FlaggedBytes, unsigned>(const void* operand, int item) {
  const FlaggedBytes& x = *static_cast<const FlaggedBytes*>(operand);
  return x.is_signed ? (signed char)x.bytes[item] : int(x.bytes[item]);
}

template <class Layout, class T, class Sum = float>
const char* multiply(const Operands* lanes, int wave) {
  if (wave != Layout::WAVE) return "a matrix instruction is for another wave width";
  for (int lane = 0; lane < wave; ++lane)
    if (!lanes[lane].result) return "a matrix instruction needs every lane of its wave";
  bool repeated = true;
  const auto read = [&](const void* Operands::* operand, Place at) {
    const Sum first = item_of<T, Sum>(lanes[at.lane].*operand, at.item);
    if (Layout::COPIES == 2) {
      const Sum second = item_of<T, Sum>(lanes[at.lane + 16].*operand, at.item);
      repeated &= !memcmp(&first, &second, sizeof first);
    }
    return first;
  };
  Sum a[16][Layout::K], b[Layout::K][16];
  for (int k = 0; k < Layout::K; ++k)
    for (int x = 0; x < 16; ++x) {
      a[x][k] = read(&Operands::a, Layout::a(x, k));
      b[k][x] = read(&Operands::b, Layout::b(k, x));
    }
  if (!repeated) return "the halves of a wave disagree about an operand of WMMA";
  for (int i = 0; i < 16; ++i) {
    Sum row[16] = {};
    for (int k = 0; k < Layout::K; ++k)
      for (int j = 0; j < 16; ++j) row[j] += a[i][k] * b[k][j];
    for (int j = 0; j < 16; ++j) static_cast<Sum*>(lanes[Layout::d(i, j).lane].result)[Layout::d(i, j).item] += row[j];
  }
  return nullptr;
}

// DS_BPERMUTE_B32: each lane names a lane by a byte address, and gets its value. An absent lane gives poison.
inline const char* permute(const Operands* lanes, int wave) {
  for (int lane = 0; lane < wave; ++lane) {
    if (!lanes[lane].result) continue;
    const Operands& source = lanes[*static_cast<const unsigned*>(lanes[lane].a) / 4 % wave];
    *static_cast<int*>(lanes[lane].result) = source.result ? *static_cast<const int*>(source.b) : -1;
  }
  return nullptr;
}

// Carry out an instruction, and say what is wrong with it, if anything.
inline const char* perform(WaveOp op, const Operands* lanes, int wave) {
  switch (op) {
    case WaveOp::bpermute:
      return permute(lanes, wave);
    case WaveOp::mfma_f16:
      return multiply<Mfma<16>, _Float16>(lanes, wave);
    case WaveOp::mfma_bf16:
      return multiply<Mfma<16>, Brain>(lanes, wave);
    case WaveOp::mfma_f32:
      return multiply<Mfma<4>, float>(lanes, wave);
    case WaveOp::mfma_bf16_k8:
      return multiply<Mfma<8>, Brain>(lanes, wave);
    case WaveOp::mfma_f16_k32:
      return multiply<Mfma<32>, _Float16>(lanes, wave);
    case WaveOp::mfma_bf16_k32:
      return multiply<Mfma<32>, Brain>(lanes, wave);
    case WaveOp::wmma_f16:
      return multiply<Wmma, _Float16>(lanes, wave);
    case WaveOp::wmma_bf16:
      return multiply<Wmma, Brain>(lanes, wave);
    case WaveOp::wmma12_f16:
      return multiply<Wmma12, _Float16>(lanes, wave);
    case WaveOp::wmma12_bf16:
      return multiply<Wmma12, Brain>(lanes, wave);
    case WaveOp::mfma_i8:
      return multiply<Mfma<16>, signed char, unsigned>(lanes, wave);
    case WaveOp::mfma_i8_k32:
      return multiply<Mfma<32>, signed char, unsigned>(lanes, wave);
    case WaveOp::mfma_i8_k64:
      return multiply<Mfma<64>, signed char, unsigned>(lanes, wave);
    case WaveOp::wmma_iu8:
      return multiply<Wmma, FlaggedBytes, unsigned>(lanes, wave);
    case WaveOp::wmma12_iu8:
      return multiply<Wmma12, FlaggedBytes, unsigned>(lanes, wave);
  }
  return "an unknown instruction";
}
