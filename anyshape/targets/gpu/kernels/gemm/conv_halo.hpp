// Convolution of stride 1 with few outputs, on Hopper. Unfolding the windows would fetch each pixel once for each tap,
// for too little arithmetic. Here TMA brings in a tile of pixels once, with its halo, and a tap is an offset into it.
//
// Blocks are persistent, and keep the weights of COLUMNS outputs in shared memory. Each of the two consumer warpgroups
// has tiles, a ring and a producer warp of its own, so one's epilogue overlaps the other's products. A tile is two
// slabs of 64 pixels, side by side: squares of 8 by 8, or runs along the only axis. A stage is DEPTH channels of it,
// which are 128 bytes.
//
// P gives the convolution's GROUPS, and the CHANNELS and OUTPUTS of each; TAPS, DILATION and PAD along X, Y and Z; the
// tile's TILE_X by TILE_Y, and PATCH_X by PATCH_Y with the halo; the result's width(), height(), depth() and images();
// the instruction, as multiply(), and its accumulators' type Sum; and the epilogue, with LANES_N lanes, which orders
// the columns as in gemm_wgmma.hpp.
#ifndef ANYSHAPE_CONV_HALO
#define ANYSHAPE_CONV_HALO

#include "nvidia/hopper.hpp"
#include "nvidia/ring.hpp"
#include "nvidia/swizzle.hpp"

template <class P>
struct HaloConv {
  typedef RingCursor<P::STAGES> Cursor;
  typedef typename P::Sum Accumulators[2][P::COLUMNS / 8][4];
  static constexpr int DEPTH = P::DEPTH, UNIT = DEPTH / 8;  // a descriptor counts in units of 16 bytes
  static constexpr int V = P::LANES_N, ACROSS = P::COLUMNS / (4 * V), CHUNKS = (P::CHANNELS + DEPTH - 1) / DEPTH;
  static constexpr int PANELS = (P::TAPS_X * P::TAPS_Y * P::TAPS_Z * P::CHANNELS + DEPTH - 1) / DEPTH,
                       PANEL_BYTES = P::COLUMNS * 128;
  static constexpr int PATCH_BYTES = P::PATCH_X * P::PATCH_Y * 128, STAGE_BYTES = (PATCH_BYTES + 1023) / 1024 * 1024;
  static constexpr int SHARES = (P::OUTPUTS + P::COLUMNS - 1) / P::COLUMNS;  // of a group's outputs
  static constexpr int SLAB_X = P::TILE_X / 2, GROUP_BYTES = 128 * (P::TILE_Y > 1 ? P::PATCH_X : 8);

  struct Tile {
    int image, z, y, x;
  };

  const P& p;
  const int group;
  const u32 weights = shared_offset(dynamic_shared()), rings = weights + PANELS * PANEL_BYTES;
  const u32 ring = rings + group * P::STAGES * STAGE_BYTES;
  const Mbarrier loaded{rings + 2 * P::STAGES * STAGE_BYTES}, full = loaded[1 + 2 * P::STAGES * group],
                                                              empty = full[P::STAGES];
  const u32 tiles_x = (p.width() + P::TILE_X - 1) / P::TILE_X, tiles_y = (p.height() + P::TILE_Y - 1) / P::TILE_Y;
  const u32 tiles = tiles_x * tiles_y * p.depth() * p.images();
  const u32 first = block_x() + group * grid_x(), stride = 2 * grid_x();
  const u32 batch = P::GROUPS > 1 ? block_y() / SHARES : 0, n0 = (block_y() - batch * SHARES) * P::COLUMNS;

  DEVICE Tile tile(u32 number) const {
    const u32 line = number / tiles_x, plane = line / tiles_y, image = plane / u32(p.depth());
    return {int(image), int(plane - image * p.depth()), int(line - plane * tiles_y) * P::TILE_Y,
            int(number - line * tiles_x) * P::TILE_X};
  }

  DEVICE void load_weights(const TensorMap& map) const {
    loaded.arrive_expecting(PANELS * PANEL_BYTES);
    for (int i = 0; i < PANELS; ++i)
      if constexpr (V == 8)
        tma_load_shuffled<false>(weights + i * PANEL_BYTES, map, loaded, DEPTH * i, (batch * P::OUTPUTS + n0) / 32);
      else
        tma_load(weights + i * PANEL_BYTES, map, loaded, DEPTH * i, n0, batch);
  }

  DEVICE void produce(const TensorMap& map) const {
    Cursor at;
    for (u32 number = first; number < tiles; number += stride) {
      const Tile t = tile(number);
      for (int tap_z = 0; tap_z < P::TAPS_Z; ++tap_z)
        for (int chunk = 0; chunk < CHUNKS; ++chunk, at.advance()) {
          empty[at.stage].wait(at.phase ^ 1);
          full[at.stage].arrive_expecting(PATCH_BYTES);
          const int z = t.z + tap_z * P::DILATION_Z - P::PAD_Z;
          tma_load(ring + at.stage * STAGE_BYTES, map, full[at.stage], batch * P::CHANNELS + DEPTH * chunk,
                   t.x - P::PAD_X, t.y - P::PAD_Y, z, t.image);
        }
    }
  }

  DEVICE void multiply_line(Accumulators& acc, u64 a, u64 b, u32 tap_z, u32 tap_y, int chunk) const {
    UNROLL for (int tap_x = 0; tap_x < P::TAPS_X; ++tap_x) {
      const int pixel = tap_y * P::DILATION_Y * P::PATCH_X + tap_x * P::DILATION_X;
      UNROLL for (int c = 0; c < DEPTH && DEPTH * chunk + c < P::CHANNELS; c += 2 * UNIT) {
        const u32 k = ((tap_z * P::TAPS_Y + tap_y) * P::TAPS_X + tap_x) * P::CHANNELS + DEPTH * chunk + c;
        UNROLL for (int s = 0; s < 2; ++s)
          P::multiply(acc[s], a + 8 * (pixel + s * SLAB_X) + c / UNIT, b + k / DEPTH * (PANEL_BYTES / 16) + k % DEPTH / UNIT, k != 0);
      }
    }
  }

  // The products of one stage: every tap of a plane, for one chunk of the channels. Unrolled, a LARGE window's
  // descriptors would spill.
  DEVICE void multiply(Accumulators& acc, u32 stage, int tap_z, int chunk) const {
    const u64 a = Swizzle<128>::descriptor(stage, 16, GROUP_BYTES), b = Swizzle<128>::descriptor(weights);
    if constexpr (P::LARGE) {
      ROLLED for (int tap_y = 0; tap_y < P::TAPS_Y; ++tap_y) {
        wgmma_fence();
        multiply_line(acc, a, b, tap_z, tap_y, chunk);
        wgmma_commit();
      }
    } else {
      wgmma_fence();
      UNROLL for (int tap_y = 0; tap_y < P::TAPS_Y; ++tap_y) multiply_line(acc, a, b, tap_z, tap_y, chunk);
      wgmma_commit();
    }
  }

  // The row of the result that is this thread's h-th in slab s, or -1 if that pixel lies outside.
  DEVICE int row(Tile t, int s, int h) const {
    const int own = u32(thread_id()) % 128 / 32 * 16 + 8 * h + u32(thread_id()) % 32 / 4;
    const int x = t.x + s * SLAB_X + own % SLAB_X, y = t.y + own / SLAB_X;
    return x < p.width() && y < p.height() ? ((t.image * p.depth() + t.z) * p.height() + y) * p.width() + x : -1;
  }

  DEVICE int vector(int i) const { return n0 / V + 4 * i + u32(thread_id()) % 4; }
  DEVICE int safe_vector(int i) const { return minimum(vector(i), p.result_vectors() - 1); }

  DEVICE void consume() const {
    typename P::PerColumn columns[ACROSS];
    UNROLL for (int i = 0; i < ACROSS; ++i) p.fetch_column(batch, safe_vector(i), columns[i]);
    loaded.wait(0);
    Cursor at;
    for (u32 number = first; number < tiles; number += stride) {
      const Tile t = tile(number);
      typename P::PerElement elements[4][ACROSS];
      UNROLL for (int r = 0; r < 4; ++r)
        UNROLL for (int i = 0; i < ACROSS; ++i) p.fetch_element(batch, maximum(row(t, r / 2, r % 2), 0), safe_vector(i), elements[r][i]);

      Accumulators acc;
      ROLLED for (int tap_z = 0; tap_z < P::TAPS_Z; ++tap_z)
        UNROLL for (int chunk = 0; chunk < CHUNKS; ++chunk, at.advance()) {
          full[at.stage].wait(at.phase);
          multiply(acc, ring + at.stage * STAGE_BYTES, tap_z, chunk);
          wgmma_wait<0>();
          if (thread_id() % 128 == 0) empty[at.stage].arrive();
        }
      pin(acc);

      UNROLL for (int r = 0; r < 4; ++r)
        UNROLL for (int i = 0; i < ACROSS; ++i) {
          Vec<typename P::Sum, V> x;
          LANES(V) x[lane] = acc[r / 2][i * V / 2 + lane / 2][r % 2 * 2 + lane % 2];
          const int m = row(t, r / 2, r % 2);
          p.finish(batch, maximum(m, 0), safe_vector(i), x, m >= 0 && vector(i) == safe_vector(i), columns[i], elements[r][i]);
        }
    }
  }
};

template <class P>
DEVICE void conv_halo(const P p, const TensorMap& x, const TensorMap& w) {
  const int warp = u32(thread_id()) / 32, role = warpgroup();
  const HaloConv<P> conv{p, role < 2 ? role : warp % 2};
  const bool produces = role == 2 && thread_id() % 32 == 0;
  if (produces) {
    if (conv.group == 0) conv.loaded.init(1);
    UNROLL for (int s = 0; s < P::STAGES; ++s) conv.full[s].init(1), conv.empty[s].init(1);
    fence_mbarrier_init();
  }
  barrier();
  if (produces && conv.group == 0) conv.load_weights(w);
  wait_for_inputs();
  if (produces) conv.produce(x);
  if (role < 2) conv.consume();
}

#endif
