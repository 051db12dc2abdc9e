// A stretch of some consecutive rows of a 4-bit weight, with its scales decoded.
#pragma once

#include "cpu/scales.h"

namespace bnb::cpu {
namespace {

// `kStep` weights always share a scale.
template <class V, int kFeatures, int kStep, int64_t kMaxDepth>
struct WeightSlab {
  const uint8_t* packed[kFeatures];
  float scales[kFeatures][kMaxDepth / kStep];  // one for each step
  int64_t first;
  int64_t depth;

  void load(const Product4& args, int64_t first_feature) {
    const ScaleView view = view_of(args.weight.scales);
    const int64_t steps = depth / kStep;
    for (int i = 0; i < kFeatures; ++i) {
      // Past the last row, the last one is computed again and dropped.
      const int64_t element = (args.skipped_rows + lesser(first_feature + i, args.n - 1)) * args.k + first;
      packed[i] = static_cast<const uint8_t*>(args.weight.packed.data) + element / 2;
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
