// Tensor-core kernels read a 4-bit weight in aligned groups of 32, each of which has one scale. If k is no multiple
// of 32, a row starts inside a group, after a lead of other rows' weights. Rows with the same lead form a strand. To a
// kernel a strand is a regular weight, provided that the input has zeros where it meets the other rows.
#pragma once

#include <cuda_runtime_api.h>

#include <bit>

#include "format/portable.h"

namespace bnb::cuda {

// The kernels walk the reduction in steps of this many weights: a cache line of each row.
constexpr int kStep = 256;

// The rows of a strand are count() apart.
struct Strands {
  int shift = 0;

  static Strands of(int64_t k) { return {5 - std::countr_zero(static_cast<uint64_t>(k) | 32)}; }

  __host__ __device__ int count() const { return 1 << shift; }
  __host__ __device__ int64_t most_rows(int64_t n) const { return (n + count() - 1) >> shift; }
  // With the longest lead.
  __host__ __device__ int steps(int64_t k) const { return (int(k) + 32 - (32 >> shift) + kStep - 1) / kStep; }

  // A tile has `height` rows of one strand. Tiles are numbered by their first rows.
  __host__ __device__ int64_t tiles(int64_t n, int64_t height) const {
    return (n / (height << shift) << shift) + lesser(n % (height << shift), count());
  }
  __host__ __device__ int first_row(int tile, int height) const {
    return ((tile >> shift) * height << shift) + (tile & (count() - 1));
  }

  // Loads of 16 bytes can move the input by eight elements at a time. For each other lead it has a shifted copy.
  __host__ __device__ int input_copies() const { return (count() + 3) / 4; }
  __host__ __device__ int copy_for(int lead) const { return lead % 8 >> (5 - shift); }
};

}  // namespace bnb::cuda
