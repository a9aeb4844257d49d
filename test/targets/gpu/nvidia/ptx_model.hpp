// An interpreter for the PTX that the headers for bytes, fp8 and 4 bits hold, so that their own text is what runs. A
// test turns each asm statement into a call of ptx(). The layouts and meanings follow the PTX manual. It follows
// hopper_model.hpp.
#include <stdlib.h>

#include <algorithm>
#include <string>

typedef i8 s8;
void mma_k8(float (&)[4], u32, u32, u32) { abort(); }

// An instruction's name, cut at its dots, and the numbers of its operands in the order of the text.
struct Ptx {
  std::vector<std::string> name{""};
  std::vector<int> operands;
  const int immediate;  // its last operand, if that is a number
  const bool starts_with_vector;

  explicit Ptx(const char* text)
      : immediate(strtol(strrchr(text, ' '), nullptr, 0)), starts_with_vector(strchr(text, ' ')[1] == '{') {
    for (; *text != ' '; ++text) *text == '.' ? name.push_back("") : name.back().push_back(*text);
    while ((text = strchr(text, '%'))) operands.push_back(atoi(++text));
  }
};

inline i32 byte_of(const u32* words, int i, const std::string& type) {
  const u8 byte = words[i / 4] >> i % 4 * 8;
  return type[0] == 's' ? i32(i8(byte)) : i32(byte);
}

inline float number_of(const u32* words, int i, const std::string& type) {
  return type[0] == 'e' ? fp8_value(byte_of(words, i, "u8"), type == "e4m3") : byte_of(words, i, type);
}

// The nearest finite code, or the even one of two.
inline u32 nearest_fp8(float x, bool is_e4m3) {
  if (x != x) return 127;
  u32 code = 0;
  for (; isfinite(fp8_value(code + 1, is_e4m3)); ++code) {
    const float middle = (fp8_value(code, is_e4m3) + fp8_value(code + 1, is_e4m3)) / 2;
    if (fabsf(x) < middle || (fabsf(x) == middle && code % 2 == 0)) break;
  }
  return code | (signbit(x) ? 128 : 0);
}

// mma.sync.aligned.SHAPE.row.col.D.A.B.C d, a, b, c. The manual says which row and column each lane's i-th item is.
// m8n8k16 has the first items of m16n8k32.
inline void byte_mma(const Ptx& ins, u32** x) {
  const bool large = ins.name[3] == "m16n8k32";
  const bool of_fp8 = ins.name[7][0] == 'e';
  if ((!large && ins.name[3] != "m8n8k16") || ins.name[6] != (of_fp8 ? "f32" : "s32")) abort();
  const int a_words = large ? 4 : 1, b_words = large ? 2 : 1, sums = large ? 4 : 2;
  u32 mine[6], d[4];
  for (int i = 0; i < a_words + b_words; ++i) mine[i] = *x[sums + i];
  exchange(mine, sizeof mine, [&](auto all, int lane) {
    static float a[32][16][32], b[32][8][32];  // for each warp; its first lane to get here fills them
    static int rounds[32];
    const int warp = thread_id() / 32;
    for (int l = 0; l < 32 && rounds[warp] == 0; ++l) {
      const int group = l >> 2, member = l % 4;
      for (int i = 0; i < 4 * a_words; ++i) {
        const int row = i < 4 || (8 <= i && i < 12) ? group : group + 8;
        a[warp][row][member * 4 + (i & 3) + (i >= 8 ? 16 : 0)] = number_of(all[l], i, ins.name[7]);
      }
      for (int i = 0; i < 4 * b_words; ++i)
        b[warp][group][member * 4 + (i & 3) + (i >= 4 ? 16 : 0)] = number_of(all[l] + a_words, i, ins.name[8]);
    }
    rounds[warp] = (rounds[warp] + 1) % 32;
    for (int i = 0; i < sums; ++i) {
      d[i] = *x[sums + a_words + b_words + i];
      const float *row = a[warp][(lane >> 2) + (i >= 2 ? 8 : 0)], *column = b[warp][lane % 4 * 2 + (i & 1)];
      if (of_fp8) d[i] = bit_cast<u32>(short_sum(bit_cast<float>(d[i]), row, column));
      for (int k = 0; k < (large ? 32 : 16) && !of_fp8; ++k) d[i] += i32(row[k] * column[k]);
    }
  });
  for (int i = 0; i < sums; ++i) *x[i] = d[i];
}

inline void perform(const Ptx& ins, u32** x) {
  const auto& name = ins.name;
  if (name[0] == "mma") {
    byte_mma(ins, x);
  } else if (name[0] == "dp4a") {
    u32 d = *x[3];
    LANES(4) d += byte_of(x[1], lane, name[1]) * byte_of(x[2], lane, name[2]);
    *x[0] = d;
  } else if (name[0] == "add" && name[2] == "f32") {
    *x[0] = bit_cast<u32>(bit_cast<float>(*x[1]) + bit_cast<float>(*x[2]));
  } else if (name[0] == "fma" && name[1] == "rn") {  // f16x2 or bf16x2
    const bool is_f16 = name[2] == "f16x2";
    const auto half = [&](int i, int lane) {
      const u16 bits = *x[i] >> 16 * lane;
      return is_f16 ? to_f32(f16{bits}) : to_f32(bf16{bits});
    };
    float d[2];
    LANES(2) d[lane] = fmaf(half(1, lane), half(2, lane), half(3, lane));
    *x[0] = is_f16 ? pair_bits(d[0], d[1], f16()) : pair_bits(d[0], d[1], bf16());
  } else if (name[0] == "mov" && ins.starts_with_vector) {  // {a, b}, c: a is the lower half
    *(u16*)x[0] = *x[2], *(u16*)x[1] = *x[2] >> 16;
  } else if (name[0] == "mov") {  // d, {a, b}
    *x[0] = *(u16*)x[1] | u32(*(u16*)x[2]) << 16;
  } else if (name[0] == "lop3") {  // d, a, b, c, table: the bits of a, b and c, the highest first, index the table
    u32 d = 0;
    LANES(32)
      d |= u32(ins.immediate >> ((*x[1] >> lane & 1) * 4 + (*x[2] >> lane & 1) * 2 + (*x[3] >> lane & 1)) & 1) << lane;
    *x[0] = d;
  } else if (name[0] == "prmt") {  // d, a, b, c: each digit of c picks a byte of a, and from 4 on of b
    const u32 both[] = {*x[1], *x[2]};
    u32 d = 0;
    LANES(4) {
      const int digit = *x[3] >> 4 * lane & 15, byte = byte_of(both, digit & 7, "u8");
      d |= u32(digit & 8 ? byte / 128 * 255 : byte) << 8 * lane;
    }
    *x[0] = d;
  } else if (name[0] == "cvt" && name[1] == "pack") {  // d, a, b, c: b is the lowest byte, then a, and then c's
    const i32 lowest = name[3] == "s8" ? -128 : 0;
    const auto byte = [&](u32 value) { return u32(u8(std::clamp(i32(value), lowest, lowest + 255))); };
    *x[0] = byte(*x[2]) | byte(*x[1]) << 8 | *x[3] << 16;
  } else if (name[0] == "cvt" && name[2] == "s32" && (name[1] == "rni" || name[1] == "rzi")) {
    const double value = bit_cast<float>(*x[1]), whole = name[1] == "rni" ? rint(value) : trunc(value);
    *x[0] = value != value ? 0 : i32(std::clamp(whole, -0x1p31, 0x1p31 - 1));
  } else if (name[0] == "cvt" && name[1] == "rn" && name[2] == "satfinite") {  // d, a, b: a gives the upper byte
    const auto code = [&](int i) { return nearest_fp8(bit_cast<float>(*x[i]), name[3] == "e4m3x2"); };
    *(u16*)x[0] = code(1) << 8 | code(2);
  } else if (name[0] == "cvt" && name[2] == "f16x2" && name[3] == "e4m3x2") {
    const auto half = [&](int i) { return u32(to_f16(fp8_value(*(u16*)x[1] >> 8 * i, true)).bits); };
    *x[0] = half(1) << 16 | half(0);
  } else {
    abort();
  }
}

template <class... Operands>
void ptx(const char* text, const Operands&... given) {
  static std::map<const char*, Ptx> parsed;
  const Ptx& ins = parsed.try_emplace(text, text).first->second;
  u32 *const numbered[] = {(u32*)&given...}, *written[14];
  for (size_t i = 0; i < ins.operands.size(); ++i) written[i] = numbered[ins.operands[i]];
  perform(ins, written);
}
