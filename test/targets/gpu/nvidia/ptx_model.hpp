// An interpreter for the PTX that atom_mma.hpp and bytes.hpp hold, so that their own text is what runs. A test turns
// each asm statement into a call of ptx(). The layouts and meanings follow the PTX manual. It follows hopper_model.hpp.
#include <stdlib.h>

#include <algorithm>
#include <string>

typedef i8 s8;
void mma_k8(float (&)[4], u32, u32, u32) { abort(); }

// Static shared arrays lie within 2 GiB of this.
static char shared_window;
inline u32 __cvta_generic_to_shared(const void* p) { return static_cast<const char*>(p) - &shared_window; }

// An instruction's name, cut at its dots, and the numbers of its operands in the order of the text.
struct Ptx {
  std::vector<std::string> name{""};
  std::vector<int> operands;

  explicit Ptx(const char* text) {
    for (; *text != ' '; ++text) *text == '.' ? name.push_back("") : name.back().push_back(*text);
    while ((text = strchr(text, '%'))) operands.push_back(atoi(++text));
  }
};

inline i32 byte_of(const u32* words, int i, const std::string& type) {
  const u8 byte = words[i / 4] >> i % 4 * 8;
  return type[0] == 's' ? i32(i8(byte)) : i32(byte);
}

// mma.sync.aligned.SHAPE.row.col.s32.A.B.s32 d, a, b, c. The manual says which row and column each lane's i-th item is.
// m8n8k16 has the first items of m16n8k32.
inline void integer_mma(const Ptx& ins, u32** x) {
  const bool large = ins.name[3] == "m16n8k32";
  if ((!large && ins.name[3] != "m8n8k16") || ins.name[6] != "s32") abort();
  const int a_words = large ? 4 : 1, b_words = large ? 2 : 1, sums = large ? 4 : 2;
  u32 mine[6], d[4];
  for (int i = 0; i < a_words + b_words; ++i) mine[i] = *x[sums + i];
  exchange(mine, sizeof mine, [&](auto all, int lane) {
    static i32 a[32][16][32], b[32][32][8];  // for each warp; its first lane to get here fills them
    static int rounds[32];
    const int warp = thread_id() / 32;
    for (int l = 0; l < 32 && rounds[warp] == 0; ++l) {
      const int group = l >> 2, member = l % 4;
      for (int i = 0; i < 4 * a_words; ++i) {
        const int row = i < 4 || (8 <= i && i < 12) ? group : group + 8;
        a[warp][row][member * 4 + (i & 3) + (i >= 8 ? 16 : 0)] = byte_of(all[l], i, ins.name[7]);
      }
      for (int i = 0; i < 4 * b_words; ++i)
        b[warp][member * 4 + (i & 3) + (i >= 4 ? 16 : 0)][group] = byte_of(all[l] + a_words, i, ins.name[8]);
    }
    rounds[warp] = (rounds[warp] + 1) % 32;
    for (int i = 0; i < sums; ++i) {
      d[i] = *x[sums + a_words + b_words + i];
      for (int k = 0; k < (large ? 32 : 16); ++k)
        d[i] += a[warp][(lane >> 2) + (i >= 2 ? 8 : 0)][k] * b[warp][k][lane % 4 * 2 + (i & 1)];
    }
  });
  for (int i = 0; i < sums; ++i) *x[i] = d[i];
}

inline void perform(const Ptx& ins, u32** x) {
  const auto& name = ins.name;
  if (name[0] == "mma") {
    integer_mma(ins, x);
  } else if (name[0] == "ldmatrix") {
    const Vec<u32, 4> words = ldmatrix<false>(&shared_window + i32(*x[4]));
    LANES(4) *x[lane] = words[lane];
  } else if (name[0] == "dp4a") {
    u32 d = *x[3];
    LANES(4) d += byte_of(x[1], lane, name[1]) * byte_of(x[2], lane, name[2]);
    *x[0] = d;
  } else if (name[0] == "add" && name[2] == "f32") {
    *x[0] = bit_cast<u32>(bit_cast<float>(*x[1]) + bit_cast<float>(*x[2]));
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
