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
// Where k is odd, a row may be read one byte past its last step.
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
    const int64_t k = args.k;
    const int64_t start = (args.skipped_rows + first_feature) * k;
    const int64_t left = args.n - first_feature;
    // Whole rows lie one after another, and short ones have too few scales each to fill a vector. Seamed ones read
    // into the row after them.
    if (depth >= k && left >= kFeatures + int{kSeamed} && decode_adjoining(view, start, start + kFeatures * k)) {
      BNB_UNROLL for (int i = 0; i < kFeatures; ++i) {
        const int64_t element = place(args, i, start + row_of(i, k) * k);
        scales[i] = decoded_ + ((element >> kStepShift) - (start >> kStepShift));
      }
      return;
    }
    const int64_t steps = depth / kStep;
    for (int i = 0; i < kFeatures; ++i) {
      // Past the last row, the first one is computed again and dropped.
      const int64_t row = start + (row_of(i, k) < left ? row_of(i, k) * k : 0);
      const int64_t element = place(args, i, row);
      const int64_t end = lesser(element + depth + int{kSeamed}, row + k);
      float* own = decoded_ + i * (steps + 1);
      decode_steps(view, element, end, own);
      scales[i] = own;
      if constexpr (kSeamed) {
        // Weights past the row meet zeros, but the next row's scale might be NaN.
        own[steps] = own[(end - 1) / kStep - element / kStep];
        if (const int64_t stored = start + left * k - element; stored < depth + k % 2) {
          memset(last_row_, 0, depth / 2 + 1);
          packed[i] = static_cast<const uint8_t*>(memcpy(last_row_, packed[i], ceil_div(stored, 2)));
        }
      }
    }
  }

  static BNB_INLINE int64_t row_of(uint64_t feature, int64_t k) {
    return int64_t(kSeamed && k % 2 != 0 ? 2 * feature % kFeatures + 2 * feature / kFeatures : feature);
  }

 private:
  // Returns the slab's first element in the row that starts at element `row`.
  BNB_INLINE int64_t place(const Product4& args, int feature, int64_t row) {
    const int64_t element = (row & -2) + first;
    packed[feature] = static_cast<const uint8_t*>(args.weight.packed.data) + (element >> 1);
    if constexpr (kSeamed) seams[feature] = (kStep - (element & (kStep - 1))) >> 1;
    return element;
  }

  // Whether the rows can share these scales: a seamed row's last step multiplies the next row's by zeros.
  bool decode_adjoining(const ScaleView& view, int64_t begin, int64_t end) {
    decode_steps(view, begin, end, decoded_);
    if constexpr (!kSeamed) return true;
    const int64_t count = (end - 1) / kStep - begin / kStep + 1;
    V::store(decoded_ + count, V::splat(0));
    auto magnitudes = V::zeros();
    for (int64_t i = 0; i < count; i += V::kLanes) magnitudes = V::max_magnitude(magnitudes, V::load(decoded_ + i));
    return V::largest(magnitudes) < 0x1p127F;  // finite in bf16 too
  }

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
  float decoded_[kMaxScales];
  uint8_t last_row_[kMaxDepth / 2 + 1];  // a copy, if its last step reaches past the weight
};

}  // namespace
}  // namespace bnb::cpu
