// Stored among those of other strands, a tile's results would each be a write of their own to L2. So the Hopper
// product stores each row of results strand by strand, and this kernel puts it in order.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/strands.h"
#include "cuda/vectors.cuh"

namespace bnb::cuda {

// For a weight of n rows. With one strand it is the output's own.
struct StrandedResults {
  Strands strands;
  int n;

  __host__ __device__ int strand_pitch() const {
    return strands.shift == 0 ? n : (int(strands.most_rows(n)) + 15) & ~15;
  }
  __host__ __device__ int pitch() const { return strand_pitch() << strands.shift; }
  __device__ int column(int feature) const {
    return (feature & (strands.count() - 1)) * strand_pitch() + (feature >> strands.shift);
  }
};

constexpr int kInterleaveThreads = 256;

template <class T>
__global__ void __launch_bounds__(kInterleaveThreads)
    interleave_kernel(StrandedResults layout, const T* stranded, T* output, int64_t count) {
  const int64_t at = (int64_t{blockIdx.x} * kInterleaveThreads + threadIdx.x) * 8;
  const T* row = stranded + at / layout.n * layout.pitch();
  int feature = int(at % layout.n);
  await_previous_kernel();
  Vector<T, 8> results;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    if (at + i < count) results[i] = row[layout.column(feature)];
    if (++feature == layout.n) feature = 0, row += layout.pitch();
  }
  const auto words = reinterpret_cast<const Vector<uint32_t, 4>&>(results);
  if (at + 8 > count) return store_ragged<8>(output + at, words, int(count - at));
  *reinterpret_cast<Vector<uint32_t, 4>*>(output + at) = words;
}

// `multiply(results)` starts the product.
template <class Multiply>
void with_stranded_results(Context& context, const StrandedResults& layout, int64_t rows, const Buffer& output,
                           const Multiply& multiply) {
  if (layout.strands.count() == 1) return multiply(output);
  const Buffer stranded = context.allocate(context, 2 * rows * layout.pitch());
  multiply(stranded);
  const auto blocks = unsigned(ceil_div(rows * layout.n, 8 * kInterleaveThreads));
  launch<interleave_kernel<uint16_t>>(context, {.blocks = blocks, .threads = kInterleaveThreads, .early = true}, layout,
                                      static_cast<const uint16_t*>(stranded.data), static_cast<uint16_t*>(output.data),
                                      rows * layout.n);
}

}  // namespace bnb::cuda
