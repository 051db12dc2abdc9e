// The nearest entry of an 8-bit map, for a value in [-1, 1].
//
// A float's sign, exponent and top seven mantissa bits name a bucket. If no bucket holds two cuts, as in every
// usual map, one load and one addition give the code: the bucket's entry carries into the next code at its cut.
#pragma once

#include "cuda/vectors.cuh"
#include "format/nearest.h"

namespace bnb::cuda {

class CodeSearch {
  static constexpr float kSmallest = 0x1p-23F;  // smaller magnitudes share its code
  static constexpr int kSide = 23 * 128 + 1;    // buckets of one sign

 public:
  // For a whole thread block. Without `tabulate` only by_bisection works, and the block is spared the filling.
  // Returns whether by_table works.
  __device__ bool fill(const float* map, bool tabulate) {
    for (int node = 1 + threadIdx.x; node < 256; node += blockDim.x) tree_[node] = map_cut(map, cut_at_node(node, 8));
    __syncthreads();
    if (!tabulate) return false;

    const auto cut = [&](int i) { return i < 255 ? map_cut(map, i) : INFINITY; };
    const int share = (2 * kSide + blockDim.x - 1) / blockDim.x | 1;  // odd, for the banks
    const int first = threadIdx.x * share - kSide;
    bool fits = by_bisection(-kSmallest) == by_bisection(kSmallest);
    int code = by_bisection(value_of(first * 65536));
    float next_cut = cut(code);
    for (int bucket = first; bucket < min(first + share, kSide); ++bucket) {
      const int start = bucket * 65536;
      const float last = value_of(start + 65535);
      const bool holds_cut = next_cut <= last;
      buckets_[bucket + kSide] = code * 65536 - start + (holds_cut ? 65535 - (key_of(next_cut) - start) : 0);
      if (holds_cut) next_cut = cut(++code);
      fits = fits && next_cut > last;
    }
    return __syncthreads_and(fits) != 0;
  }

  // Any value; NaN gives 0.
  __device__ __forceinline__ uint32_t by_bisection(float value) const {
    uint32_t node = 1;
#pragma unroll
    for (int level = 0; level < 8; ++level) node = 2 * node + (value > tree_[node] ? 1 : 0);
    return node - 256;
  }

  // The code is in the third byte. The magnitude must be below 1 + 2^-7.
  __device__ __forceinline__ uint32_t by_table(float value) const {
    const int key = key_of(value);
    return buckets_[(key >> 16) + kSide] + key;
  }

  // Four codes in a word. `tabulated` must be false unless all four suit by_table.
  __device__ __forceinline__ uint32_t four_codes(const float* values, bool tabulated) const {
    if (tabulated) {
      return __byte_perm(__byte_perm(by_table(values[0]), by_table(values[1]), 0x62),
                         __byte_perm(by_table(values[2]), by_table(values[3]), 0x62), 0x5410);
    }
    return bisect_four(values[0], values[1], values[2], values[3]);
  }

 private:
  __device__ __noinline__ uint32_t bisect_four(float a, float b, float c, float d) const {
    return by_bisection(a) | by_bisection(b) << 8 | by_bisection(c) << 16 | by_bisection(d) << 24;
  }

  // An integer that orders like the value.
  static __device__ __forceinline__ int key_of(float value) {
    return (__float_as_int(fmaxf(fabsf(value), kSmallest)) - __float_as_int(kSmallest)) ^ (__float_as_int(value) >> 31);
  }
  static __device__ __forceinline__ float value_of(int key) {
    const float magnitude = __int_as_float((key ^ key >> 31) + __float_as_int(kSmallest));
    return key < 0 ? -magnitude : magnitude;
  }

  float tree_[256];
  int buckets_[2 * kSide];
};

// Whether a block times this reciprocal of its absmax is all numbers, of magnitude 1 or a rounding more.
__device__ __forceinline__ bool normalizes(float reciprocal) {
  return reciprocal >= 0x1p-126F && reciprocal < INFINITY;
}

}  // namespace bnb::cuda
