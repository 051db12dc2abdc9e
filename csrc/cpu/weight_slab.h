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
struct WeightSlab {
  const uint8_t* packed[kFeatures];
  float scales[kFeatures][kMaxDepth / kStep];  // one for each step
  int64_t first;
  int64_t depth;
  uint8_t last_row[kMaxDepth / 2];  // a copy, if its last step reaches past the weight

  void load(const Product4& args, int64_t first_feature, int64_t period = 1) {
    const ScaleView view = view_of(args.weight.scales);
    const int64_t steps = depth / kStep;
    for (int i = 0; i < kFeatures; ++i) {
      // Past the last row, the first one is computed again and dropped.
      const int64_t feature = first_feature + (first_feature + i * period < args.n ? i * period : 0);
      const int64_t element = ((args.skipped_rows + feature) * args.k & -kStep) + first;
      packed[i] = static_cast<const uint8_t*>(args.weight.packed.data) + element / 2;
      if (const int64_t left = (args.skipped_rows + args.n) * args.k - element; left < depth) {
        memset(last_row, 0, depth / 2);
        packed[i] = static_cast<const uint8_t*>(memcpy(last_row, packed[i], ceil_div(left, 2)));
      }
      const int64_t block = element >> view.block_shift;
      const int64_t blocks = ((element + depth - 1) >> view.block_shift) - block + 1;
      decode_scales<V>(view, block, blocks, scales[i]);
      if (blocks == steps && 1 << view.block_shift == kStep) continue;
      for (int64_t step = steps - 1; step > 0; --step) {
        scales[i][step] = scales[i][((element + step * kStep) >> view.block_shift) - block];
      }
    }
  }
};

}  // namespace
}  // namespace bnb::cpu
