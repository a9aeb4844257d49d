// The online softmax over scores that lie as NVIDIA's matrix instructions leave them.
//
// A warp has 16 queries. Element i of a thread's fragment j is of its query i / 2, and of key 8 j + 2 (lane % 4) + i
// % 2.
#ifndef ANYSHAPE_FRAGMENT_SOFTMAX
#define ANYSHAPE_FRAGMENT_SOFTMAX

#include "kernels/attention/softmax.hpp"
#include "nvidia/ampere.hpp"

// `unit` is a positive factor that the scores have yet to take. It folds into the exponential for nothing.
template <class T, int FRAGMENTS>
struct FragmentSoftmax {
  typedef float Scores[FRAGMENTS][4];
  typedef Vec<u32, 4> Weights[FRAGMENTS / 2];  // as the left operand of the product with V
  static constexpr float LOG2E = 1.44269504f;
  static constexpr float SLACK = 5;  // by which the running max may lag: weights stay far inside a 16-bit float's range

  OnlineSoftmax<T> rows[2];  // a sum is this thread's part
  bool is_large = false;     // some running max of the warp is too large to be scaled before it is subtracted

  // Bring each running max near the highest score. Most tiles need nothing; otherwise it calls rescale(row, factor).
  template <class Rescale>
  DEVICE void follow_max(const Scores& scores, float unit, Rescale rescale) {
    float parts[4] = {rows[0].running_max, scores[0][1], rows[1].running_max, scores[0][3]};
    UNROLL for (int j = 0; j < FRAGMENTS; ++j) LANES(4) if (j || lane % 2 == 0) parts[lane] = max_number(parts[lane], scores[j][lane]);
    const float highest[2] = {max_number(parts[0], parts[1]), max_number(parts[2], parts[3])};
    const float lead = max_number(highest[0] - rows[0].running_max, highest[1] - rows[1].running_max);
    if (!any_lane(lead * unit > SLACK)) return;
    UNROLL for (int h = 0; h < 2; ++h) rescale(h, rows[h].raise(team_reduce<MaxNumber, 4, 1, 32>(highest[h]), unit));
    is_large = any_lane(max_number(magnitude(rows[0].shift()), magnitude(rows[1].shift())) * unit > 256);
  }

  // Turn the scores into weights, in place.
  DEVICE void exponentiate(Scores& scores, float unit) {
    float shift[2] = {rows[0].shift(), rows[1].shift()};
    if (is_large) {
      UNROLL for (int j = 0; j < FRAGMENTS; ++j) LANES(4) scores[j][lane] -= shift[lane / 2];
      shift[0] = shift[1] = 0;
    }
    const float factor = unit * LOG2E;
    UNROLL for (int j = 0; j < FRAGMENTS; ++j) {
      LANES(4) scores[j][lane] = fast_exp2(multiply_add(scores[j][lane], factor, shift[lane / 2] * -factor));
      UNROLL for (int h = 0; h < 2; ++h) rows[h].sum += scores[j][2 * h] + scores[j][2 * h + 1];
    }
  }

  static DEVICE void narrow(const Scores& scores, Weights& weights) {
    UNROLL for (int j = 0; j < FRAGMENTS; ++j)
      UNROLL for (int h = 0; h < 2; ++h) weights[j / 2][j % 2 * 2 + h] = pair_bits(scores[j][2 * h], scores[j][2 * h + 1], T());
  }
};

template <int FRAGMENTS>
DEVICE void scale_row(float (&acc)[FRAGMENTS][4], int h, float factor) {
  UNROLL for (int j = 0; j < FRAGMENTS; ++j) acc[j][2 * h] *= factor, acc[j][2 * h + 1] *= factor;
}

#endif
