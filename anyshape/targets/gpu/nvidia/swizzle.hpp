// How Hopper's warpgroup products find an operand in shared memory.
#ifndef ANYSHAPE_SWIZZLE
#define ANYSHAPE_SWIZZLE

// A matrix is cut into panels whose rows are BYTES long: 128, 64 or 32. A panel starts on a multiple of 1024 bytes.
template <int BYTES>
struct Swizzle {
  // Where the byte at offset `at` of a plain panel really lies.
  static DEVICE u32 place(u32 at) { return at ^ (at >> 7) % (BYTES / 16) << 4; }

  // `panel`, the bytes from one panel to the next, matters only where a panel's rows run across K. `group` is the bytes
  // from eight rows to the next eight. The swizzle follows addresses, so a matrix may start at any row.
  static DEVICE u64 descriptor(u32 at, u32 panel = 16, u32 group = 8 * BYTES) {
    return (at & 0x3ffff) >> 4 | u64(panel >> 4) << 16 | u64(group >> 4) << 32 |
           u64(BYTES == 32 ? 3 : 128 / BYTES) << 62;
  }
};

#endif
