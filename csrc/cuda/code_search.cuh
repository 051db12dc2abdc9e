// The nearest entry of an 8-bit map, for a value in [-1, 1].
#pragma once

#include "cuda/vectors.cuh"
#include "format/buckets.h"

namespace bnb::cuda {

class CodeSearch {
 public:
  // For a whole thread block. Without `tabulate` only by_bisection works, and the block is spared the filling.
  // Returns whether by_table works.
  __device__ bool fill(const float* map, bool tabulate) {
    for (int node = 1 + threadIdx.x; node < 256; node += blockDim.x) tree_[node] = map_cut(map, cut_at_node(node, 8));
    __syncthreads();
    if (!tabulate) return false;

    constexpr int kCount = 2 * kBucketsOfSign;
    const int share = (kCount + blockDim.x - 1) / blockDim.x | 1;  // odd, for the banks
    const int first = min(threadIdx.x * share, kCount);
    return __syncthreads_and(fill_buckets(map, first, min(first + share, kCount), buckets_)) != 0;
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
    const int key = bucket_key(value);
    // The dot product turns the key's signed upper half into an offset.
    return *reinterpret_cast<const int*>(reinterpret_cast<const uint8_t*>(buckets_ + kBucketsOfSign) +
                                         __dp2a_lo(key, 0x400, 0)) +
           key;
  }

  // `tabulated` must be false unless all the values suit by_table.
  __device__ __forceinline__ Vector<uint32_t, 2> eight_codes(const Vector<float, 8>& v, bool tabulated) const {
    if (!tabulated) return {bisect_four(v[0], v[1], v[2], v[3]), bisect_four(v[4], v[5], v[6], v[7])};
    const auto pair = [&](int i) { return __byte_perm(by_table(v[i]), by_table(v[i + 1]), 0x62); };
    return {__byte_perm(pair(0), pair(2), 0x5410), __byte_perm(pair(4), pair(6), 0x5410)};
  }

 private:
  __device__ __noinline__ uint32_t bisect_four(float a, float b, float c, float d) const {
    return by_bisection(a) | by_bisection(b) << 8 | by_bisection(c) << 16 | by_bisection(d) << 24;
  }

  float tree_[256];
  int buckets_[2 * kBucketsOfSign];
};

}  // namespace bnb::cuda
