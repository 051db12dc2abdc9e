// The scale of each block, plain or nested.
#pragma once

#include "format/portable.h"

namespace bnb {

// Block sizes are powers of two, and kernels know them by their logarithm.
BNB_CONSTANT int kMinBlockShift = 5;
BNB_CONSTANT int kMaxBlockShift = 12;
BNB_CONSTANT int kNestedShift4bit = 8;

BNB_FORMAT float nested_scale(float map_value, float nested_absmax, float offset) {
  return rounded_product(map_value, nested_absmax) + offset;
}

// What a block is multiplied by before it is encoded. Under `exact_zeros` a block with no normal number in it
// encodes as zeros, which stay zeros under an inexact nested scale. Otherwise 0 * inf gives rank 0.
BNB_FORMAT float block_reciprocal(float absmax, bool exact_zeros) {
  constexpr float smallest_normal = 0x1p-126F;
  return exact_zeros && fabsf(absmax) < smallest_normal ? 0.0F : 1.0F / absmax;
}

struct ScaleView {
  const BNB_DEVICE void* absmax;  // float, or uint8_t codes if nested
  const BNB_DEVICE float* nested_absmax;
  const BNB_DEVICE float* nested_map;  // null for plain scales
  const BNB_DEVICE float* offset;
  int block_shift;
  int nested_shift;
};

BNB_FORMAT float block_scale(const BNB_THREAD ScaleView& scales, int64_t block) {
  if (scales.nested_map == nullptr) return static_cast<const BNB_DEVICE float*>(scales.absmax)[block];
  return nested_scale(scales.nested_map[static_cast<const BNB_DEVICE uint8_t*>(scales.absmax)[block]],
                      scales.nested_absmax[block >> scales.nested_shift], *scales.offset);
}

}  // namespace bnb
