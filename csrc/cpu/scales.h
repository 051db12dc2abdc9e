// Decoding runs of 8-bit codes, and of block scales.
#pragma once

#include "cpu/simd_scalar.h"

namespace bnb::cpu {
namespace {

template <class V, class T>
BNB_INLINE void decode_bytes(const uint8_t* codes, const float* map, float scale, int64_t count, T* to) {
  for_each_vector<V>(
      count, [=]<class W>(W, int64_t i) { W::store(to + i, W::mul(W::map_bytes(map, codes + i), W::splat(scale))); });
}

template <class V>
void decode_scales(const ScaleView& scales, int64_t first, int64_t count, float* to) {
  if (scales.nested_map == nullptr) {
    memcpy(to, static_cast<const float*>(scales.absmax) + first, count * sizeof(float));
    return;
  }
  const auto* codes = static_cast<const uint8_t*>(scales.absmax);
  for (int64_t block = first; block < first + count;) {
    const int64_t group = block >> scales.nested_shift;
    const int64_t stop = lesser(first + count, (group + 1) << scales.nested_shift);
    const auto factor = V::splat(scales.nested_absmax[group]);
    const auto offset = V::splat(*scales.offset);
    for (; block + V::kLanes <= stop; block += V::kLanes) {
      const auto values = V::map_bytes(scales.nested_map, codes + block);
      V::store(to + (block - first), V::add(V::mul(values, factor), offset));
    }
    for (; block < stop; ++block) to[block - first] = block_scale(scales, block);
  }
}

}  // namespace
}  // namespace bnb::cpu
