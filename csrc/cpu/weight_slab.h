// A stretch of some rows of a 4-bit weight, with its scales decoded.
#pragma once

#include "cpu/scales.h"

namespace bnb::cpu {
namespace {

// Where k is odd, every second row starts in the middle of a byte.
BNB_INLINE int64_t row_period(const Product4& args) { return 1 + args.k % 2; }

// The block that each step lies in, for blocks of 1, 2, 4... steps.
struct Spread {
  static constexpr int kMostRepeats = kMaxBlockShift - kMinBlockShift;
  uint8_t blocks[kMostRepeats + 1][(1 << kMostRepeats) + 16] = {};

  constexpr Spread() {
    for (int repeats = 0; repeats <= kMostRepeats; ++repeats) {
      for (int step = 0; step < int{sizeof(blocks[0])}; ++step) blocks[repeats][step] = uint8_t(step >> repeats);
    }
  }
};
constexpr Spread kSpread;

// A step is `kStep` weights. They share a scale, unless `kSeamed`: then a block may end inside each step.
// Rows count from the start of their first byte, and those of one parity come before those of the other.
template <class V, int kFeatures, int kStep, int64_t kMaxDepth, bool kSeamed = false>
class WeightSlab {
 public:
  const uint8_t* packed[kFeatures];
  const float* scales[kFeatures];  // at the start of each step, and if seamed, at the end of the last
  int64_t seams[kFeatures];        // how many of a step's bytes have the first of its two scales
  int64_t first;
  int64_t depth;

  void load(const Product4& args, int64_t first_feature) {
    const ScaleView view = view_of(args.weight.scales);
    const int64_t steps = depth / kStep;
    const int64_t start = (args.skipped_rows + first_feature) * args.k;
    // Whole rows lie one after another, and short ones have too few scales each to fill a vector.
    const bool adjoin = depth >= args.k && first_feature + kFeatures <= args.n;
    if (adjoin) decode_steps(view, start, start + kFeatures * args.k, adjoining_);
    for (int i = 0; i < kFeatures; ++i) {
      const int offset = kSeamed && row_period(args) == 2 ? 2 * i % kFeatures + 2 * i / kFeatures : i;
      // Past the last row, the first one is computed again and dropped.
      const int64_t row = start + (first_feature + offset < args.n ? offset * args.k : 0);
      const int64_t element = (row & -2) + first;
      packed[i] = static_cast<const uint8_t*>(args.weight.packed.data) + element / 2;
      const int64_t end = lesser(element + depth, row + args.k);
      const int64_t in_adjoining = element / kStep - start / kStep;
      float* own = own_ + i * (steps + 1);
      scales[i] = own;
      if (!adjoin) {
        decode_steps(view, element, end, own);
      } else if (kSeamed) {  // a copy, since its last scale is replaced
        for (int64_t step = 0; step <= steps; step += V::kLanes)
          V::store(own + step, V::load(adjoining_ + in_adjoining + step));
      } else {
        scales[i] = adjoining_ + in_adjoining;
      }
      if constexpr (kSeamed) {
        seams[i] = (kStep - element % kStep) / 2;
        // Weights past the row meet zeros, but the next row's scale might be NaN.
        own[steps] = own[(end - 1) / kStep - element / kStep];
        if (const int64_t left = (args.skipped_rows + args.n) * args.k - element; left < depth) {
          memset(last_row_, 0, depth / 2);
          packed[i] = static_cast<const uint8_t*>(memcpy(last_row_, packed[i], ceil_div(left, 2)));
        }
      }
    }
  }

 private:
  // One scale for each multiple of kStep, from the last at or before `begin`.
  static void decode_steps(const ScaleView& view, int64_t begin, int64_t end, float* to) {
    const int64_t block = begin >> view.block_shift;
    decode_scales<V>(view, block, ((end - 1) >> view.block_shift) - block + 1, to);
    if (1 << view.block_shift == kStep) return;
    const int repeats = view.block_shift - kStepShift;
    const int64_t lead = begin / kStep - (block << repeats);
    // From the end, since it spreads in place.
    for (int64_t step = ((end - 1) / kStep - begin / kStep) & -V::kLanes; step >= 0; step -= V::kLanes) {
      const int64_t at = lead + step;
      const auto blocks = V::load_bytes(kSpread.blocks[repeats] + (at & ((1 << repeats) - 1)));
      V::store(to + step, V::template lookup<V::kLanes>(to + (at >> repeats), blocks));
    }
  }

  static constexpr int kStepShift = kStep == 64 ? 6 : 5;
  static constexpr int64_t kMaxScales = kFeatures * (kMaxDepth / kStep + 1) + 16;  // and a vector past the last
  float adjoining_[kMaxScales];
  float own_[kMaxScales];
  uint8_t last_row_[kMaxDepth / 2];  // a copy, if its last step reaches past the weight
};

}  // namespace
}  // namespace bnb::cpu
