// A stretch of some rows of a 4-bit weight, with its scales decoded.
#pragma once

#include "cpu/scales.h"

namespace bnb::cpu {
namespace {

// Where a row starts in its step. `kStep` weights always share a scale.
template <int kStep>
BNB_INLINE int64_t lead_of(const Product4& args, int64_t feature) {
  return (args.skipped_rows + feature) * args.k & (kStep - 1);
}

// The rows are `period` apart, so that all have the same lead. The stretch counts from the start of their first steps.
template <class V, int kFeatures, int kStep, int64_t kMaxDepth>
class WeightSlab {
 public:
  const uint8_t* packed[kFeatures];
  const float* scales[kFeatures];  // one for each step
  int64_t first;
  int64_t depth;

  void load(const Product4& args, int64_t first_feature, int64_t period = 1) {
    const ScaleView view = view_of(args.weight.scales);
    const int64_t steps = depth / kStep;
    // Whole rows lie one after another, and short ones have too few scales each to fill a vector.
    const bool adjoin = period == 1 && depth == args.k && first_feature + kFeatures <= args.n;
    if (adjoin) decode_steps(view, (args.skipped_rows + first_feature) * args.k, kFeatures * steps, decoded_);
    for (int i = 0; i < kFeatures; ++i) {
      // Past the last row, the first one is computed again and dropped.
      const int64_t feature = first_feature + (first_feature + i * period < args.n ? i * period : 0);
      const int64_t element = ((args.skipped_rows + feature) * args.k & -kStep) + first;
      packed[i] = static_cast<const uint8_t*>(args.weight.packed.data) + element / 2;
      scales[i] = decoded_ + i * steps;
      if (adjoin) continue;
      decode_steps(view, element, steps, decoded_ + i * steps);
      if (const int64_t left = (args.skipped_rows + args.n) * args.k - element; left < depth) {
        memset(last_row_, 0, depth / 2);
        packed[i] = static_cast<const uint8_t*>(memcpy(last_row_, packed[i], ceil_div(left, 2)));
      }
    }
  }

 private:
  static void decode_steps(const ScaleView& view, int64_t element, int64_t steps, float* to) {
    const int64_t block = element >> view.block_shift;
    decode_scales<V>(view, block, ((element + steps * kStep - 1) >> view.block_shift) - block + 1, to);
    if (1 << view.block_shift == kStep) return;
    for (int64_t step = steps - 1; step > 0; --step)
      to[step] = to[((element + step * kStep) >> view.block_shift) - block];
  }

  float decoded_[kFeatures * kMaxDepth / kStep];
  uint8_t last_row_[kMaxDepth / 2];  // a copy, if its last step reaches past the weight
};

}  // namespace
}  // namespace bnb::cpu
