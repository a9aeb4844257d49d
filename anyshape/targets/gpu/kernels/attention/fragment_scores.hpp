// From products that lie as in fragment_softmax.hpp to scores.
//
// P gives the score with one lane, which leaves the masks out if it is told that the ranges are solid. If what remains
// is SCALED, it is only the factor unmasked(1). Otherwise it may be one that READS from memory.
#ifndef ANYSHAPE_FRAGMENT_SCORES
#define ANYSHAPE_FRAGMENT_SCORES

#include "kernels/attention/softmax.hpp"
#include "nvidia/ampere.hpp"

#define EACH_SCORE(FRAGMENTS) UNROLL for (int j = 0; j < FRAGMENTS; ++j) UNROLL for (int i = 0; i < 4; ++i)

// The key of element i of this thread's fragment j, in a tile that starts at n0.
DEVICE i64 key_of(int n0, int j, int i) { return i64(n0 + thread_id() % 4 * 2) + (8 * j + i % 2); }

// The factor that scores have yet to take.
template <class P>
DEVICE float unit_of(const P& p, bool solid) {
  if constexpr (P::SCALED) return solid ? p.unmasked(1) : 1;
  return 1;
}

// Which of a thread's scores in a tile lie within the ranges of keys of its two queries. They are bits, since those
// become predicates seven at a time, where a comparison makes one.
template <int FRAGMENTS>
struct Visibility {
  static constexpr int WORDS = (FRAGMENTS + 15) / 16;
  bool is_whole;  // for all of the warp, and then the bits are not set
  u32 bits[2][WORDS];

  static DEVICE u32 bits_below(int keys) {
    const int count = maximum(2 * (keys >> 3) + minimum(keys & 7, 2), 0);
    return count < 32 ? (1u << count) - 1 : ~0u;
  }

  DEVICE Visibility(const int (&firsts)[2], const int (&stops)[2], int n0) {
    is_whole = !any_lane(n0 < maximum(firsts[0], firsts[1]) || n0 + 8 * FRAGMENTS > minimum(stops[0], stops[1]));
    if (is_whole) return;
    UNROLL for (int h = 0; h < 2; ++h)
      UNROLL for (int w = 0; w < WORDS; ++w) {
        const int key = key_of(n0, 16 * w, 0);
        bits[h][w] = bits_below(stops[h] - key) & ~bits_below(firsts[h] - key);
        keep_whole(bits[h][w]);
      }
  }

  DEVICE void hide_the_rest(float (&scores)[FRAGMENTS][4]) const {
    if (is_whole) return;
    UNROLL for (int h = 0; h < 2; ++h)
      UNROLL for (int at = 0; at < 2 * FRAGMENTS; ++at) {
        float& score = scores[at / 2][2 * h + at % 2];
        score = hidden_unless(bits[h][at / 32] & 1u << at % 32, score);
      }
  }
};

#endif
