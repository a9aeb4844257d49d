// Intel's AMX, for an x86-64 Linux machine that lacks it. Each tile instruction raises SIGILL, whose handler decodes
// it, does what Intel's manual says, and steps over it. What the hardware or Linux would fault on ends the process.

#define _GNU_SOURCE
#include <errno.h>
#include <math.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

enum { TILES = 8, ROWS = 16, ROW_BYTES = 64, CELLS = ROW_BYTES / 4 };
enum { NO_PREFIX, PREFIX_66, PREFIX_F3, PREFIX_F2 };  // VEX.pp
enum { CONFIGURE = 0x49, MOVE = 0x4B, MULTIPLY_BF16 = 0x5C, MULTIPLY_BYTES = 0x5E };

typedef union {
  uint8_t bytes[ROW_BYTES];
  uint32_t cells[CELLS];
  float floats[CELLS];
} Row;

typedef struct {
  uint8_t palette, start_row, reserved[14];
  uint16_t row_bytes[16];
  uint8_t rows[16];
} Configuration;

typedef struct {
  int opcode, prefix, reg, rm, vvvv, length;
  bool in_memory, has_sib;
  uint8_t* base;   // with the displacement
  int64_t stride;  // the scaled index
} Instruction;

static bool permitted;
static __thread Configuration configuration;
static __thread Row tiles[TILES][ROWS];

int64_t configured_threads;  // that have not released their tiles

static void require(bool holds, const char* fault) {
  if (holds) return;
  fprintf(stderr, "AMX fault: %s\n", fault);
  abort();
}

static Instruction decode(const greg_t* registers) {
  static const int slots[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                              REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
  const uint8_t* code = (const uint8_t*)registers[REG_RIP];
  require(code[0] == 0xC4 && (code[1] & 0x1F) == 2 && (code[2] & 0x84) == 0, "not VEX.128.0F38.W0");
  const int r = ~code[1] >> 4 & 8, x = ~code[1] >> 3 & 8, b = ~code[1] >> 2 & 8;
  const int mod = code[4] >> 6, rm = code[4] & 7;
  Instruction ins = {code[3], code[2] & 3, r | (code[4] >> 3 & 7), b | rm, ~code[2] >> 3 & 15, 5, mod != 3};
  if (!ins.in_memory) return ins;

  int base = ins.rm;
  if ((ins.has_sib = rm == 4)) {
    const int sib = code[ins.length++], index = x | (sib >> 3 & 7);
    ins.stride = index == 4 ? 0 : registers[slots[index]] * (1 << (sib >> 6));
    base = b | (sib & 7);
  }
  const bool has_base = mod != 0 || (base & 7) != 5;
  int32_t displacement = 0;
  if (mod == 1) {
    displacement = (int8_t)code[ins.length++];
  } else if (mod == 2 || !has_base) {
    memcpy(&displacement, code + ins.length, 4);
    ins.length += 4;
  }
  const greg_t origin = has_base ? registers[slots[base]] : ins.has_sib ? 0 : registers[REG_RIP] + ins.length;
  ins.base = (uint8_t*)(origin + displacement);
  return ins;
}

static void configure(const Configuration* given) {
  require(given->palette <= 1 && given->start_row == 0, "a bad palette or start row");
  for (int i = 0; i < 14; i++) require(given->reserved[i] == 0, "a reserved byte is set");
  for (int i = 0; i < 16; i++) {
    require(given->rows[i] <= ROWS * (i < TILES) && given->row_bytes[i] <= ROW_BYTES * (i < TILES), "too large a tile");
    require(!given->rows[i] == !given->row_bytes[i], "a tile with only rows or only columns");
  }
  __atomic_add_fetch(&configured_threads, given->palette - configuration.palette, __ATOMIC_RELAXED);
  configuration = *given;
  memset(tiles, 0, sizeof tiles);
}

static Row* tile(int number) {
  require(permitted, "the process has not asked Linux for the tiles");
  require(configuration.palette == 1, "this thread's tiles are not configured");
  require(number < TILES && configuration.rows[number] && configuration.row_bytes[number] % 4 == 0, "no such tile");
  return tiles[number];
}

static void move(Instruction ins) {
  require(ins.has_sib && ins.prefix != NO_PREFIX, "no such load or store");
  Row* rows = tile(ins.reg);
  for (int m = 0; m < configuration.rows[ins.reg]; m++) {
    if (ins.prefix == PREFIX_F3) {
      memcpy(ins.base + m * ins.stride, rows + m, configuration.row_bytes[ins.reg]);
    } else {
      memcpy(rows + m, ins.base + m * ins.stride, configuration.row_bytes[ins.reg]);
    }
  }
}

static float widened(uint32_t cell, int half) {
  const Row x = {.cells = {half ? cell & 0xFFFF0000 : cell << 16}};
  return x.floats[0];
}

// The even and the odd products are summed apart.
static void add_floats(Row* c, const Row* a, const Row* b, int depth) {
  float sums[2][CELLS] = {0};
  for (int k = 0; k < depth; k++)
    for (int half = 0; half < 2; half++)
      for (int n = 0; n < CELLS; n++)
        sums[half][n] = fmaf(widened(a->cells[k], half), widened(b[k].cells[n], half), sums[half][n]);
  for (int n = 0; n < CELLS; n++) c->floats[n] += sums[0][n] + sums[1][n];
}

static int32_t extended(uint32_t cell, int byte, bool is_signed) {
  const int32_t x = cell >> 8 * byte & 0xFF;
  return x - 2 * (x & 0x80 * is_signed);
}

static void add_bytes(Row* c, const Row* a, const Row* b, int depth, int prefix) {
  const bool a_signed = prefix == PREFIX_F2 || prefix == PREFIX_F3;
  const bool b_signed = prefix == PREFIX_F2 || prefix == PREFIX_66;
  Row sums = *c;
  for (int k = 0; k < depth; k++)
    for (int byte = 0; byte < 4; byte++)
      for (int n = 0; n < CELLS; n++)
        sums.cells[n] += extended(a->cells[k], byte, a_signed) * extended(b[k].cells[n], byte, b_signed);
  *c = sums;
}

static void multiply(Instruction ins) {
  const int c = ins.reg, a = ins.rm, b = ins.vvvv;
  require(!ins.in_memory && (ins.opcode == MULTIPLY_BYTES || ins.prefix == PREFIX_F3), "no such product");
  Row *sums = tile(c), *left = tile(a), *right = tile(b);
  const uint8_t* rows = configuration.rows;
  const uint16_t* bytes = configuration.row_bytes;
  require(c != a && c != b && a != b, "a product names a tile twice");
  require(rows[c] == rows[a] && bytes[c] == bytes[b] && bytes[a] == 4 * rows[b], "the tiles' shapes disagree");
  __builtin_ia32_ldmxcsr(0x9FC0);  // round to nearest even, with subnormals as zero. The handler's return undoes it
  for (int m = 0; m < rows[c]; m++) {
    if (ins.opcode == MULTIPLY_BF16) {
      add_floats(sums + m, left + m, right, rows[b]);
    } else {
      add_bytes(sums + m, left + m, right, rows[b], ins.prefix);
    }
  }
}

static void execute(int signal, siginfo_t* info, void* context) {
  greg_t* registers = ((ucontext_t*)context)->uc_mcontext.gregs;
  const Instruction ins = decode(registers);
  if (ins.opcode == MULTIPLY_BF16 || ins.opcode == MULTIPLY_BYTES) {
    multiply(ins);
  } else if (ins.opcode == MOVE && ins.vvvv == 0) {
    move(ins);
  } else {
    require(ins.opcode == CONFIGURE && ins.vvvv == 0 && (ins.in_memory || ins.rm == 0), "an unknown instruction");
    if (ins.prefix == PREFIX_F2 && !ins.in_memory) {  // tilezero
      memset(tile(ins.reg), 0, sizeof tiles[0]);
    } else {  // ldtilecfg, or tilerelease
      require(ins.prefix == NO_PREFIX && ins.reg == 0, "an unknown instruction");
      configure(ins.in_memory ? (const Configuration*)(ins.base + ins.stride) : &(const Configuration){0});
    }
  }
  registers[REG_RIP] += ins.length;
}

// Stands in for the C library's, and knows only ARCH_REQ_XCOMP_PERM of XFEATURE_XTILEDATA.
int arch_prctl(int request, unsigned long feature) {
  if (request != 0x1023 || feature != 18) {
    errno = EINVAL;
    return -1;
  }
  permitted = true;
  return 0;
}

int install(void) { return sigaction(SIGILL, &(struct sigaction){.sa_sigaction = execute, .sa_flags = SA_SIGINFO}, 0); }
