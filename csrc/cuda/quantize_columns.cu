// A matrix to int8 codes with one scale a column. The grid strides by whole rows, so a thread stays in one column,
// and a warp's elements are consecutive for any shape.
#include "cuda/kernels.h"
#include "cuda/launch.cuh"
#include "cuda/vectors.cuh"

namespace bnb::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kBatch = 16;  // elements on their way from memory at once

template <class T>
struct Columns {
  const T* input;
  int64_t count;
  uint32_t columns;
  uint32_t stride;
  float limit;

  // `body(index, value)` gets this thread's elements, with zeros for the outliers.
  template <class Body>
  __device__ __forceinline__ void for_each(uint32_t thread, const Body& body) const {
    int64_t first = thread;
    for (; first + int64_t{kBatch - 1} * stride < count; first += int64_t{kBatch} * stride) {
      T values[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) values[i] = input[first + int64_t{i} * stride];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) body(first + int64_t{i} * stride, unless_outlier(float(values[i]), limit));
    }
    T values[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch - 1; ++i) values[i] = input[lesser(first + int64_t{i} * stride, count - 1)];
#pragma unroll
    for (int i = 0; i < kBatch - 1; ++i) {
      if (const int64_t at = first + int64_t{i} * stride; at < count) body(at, unless_outlier(float(values[i]), limit));
    }
  }
};

template <class T>
__global__ void __launch_bounds__(kThreads) column_absmax_kernel(Columns<T> matrix, uint32_t* absmax) {
  const uint32_t thread = blockIdx.x * kThreads + threadIdx.x;
  if (thread >= matrix.stride) return;
  uint32_t largest = 0;
  matrix.for_each(thread, [&](int64_t /*index*/, float value) { largest = max_magnitude(largest, value); });
  atomicMax(absmax + thread % matrix.columns, largest);
}

template <class T>
__global__ void __launch_bounds__(kThreads) column_codes_kernel(Columns<T> matrix, const float* absmax, int8_t* codes) {
  const uint32_t thread = blockIdx.x * kThreads + threadIdx.x;
  await_previous_kernel();
  if (thread >= matrix.stride) return;
  const float multiplier = int8_multiplier(absmax[thread % matrix.columns]);
  matrix.for_each(thread,
                  [&](int64_t index, float value) { codes[index] = int8_t(int8_code_bits(value, multiplier)); });
}

}  // namespace

void quantize_columns(Context& context, const QuantizeInt8& args) {
  const Gpu gpu = use_gpu(context.device);
  const int64_t rows_at_once =
      lesser(ceil_div(args.rows, kBatch), greater(gpu.multiprocessors * 1024 / args.columns, 1));
  const int64_t stride = rows_at_once * args.columns;
  const auto blocks = unsigned(ceil_div(stride, kThreads));
  check(cudaMemsetAsync(args.absmax.data, 0, args.columns * sizeof(float), static_cast<cudaStream_t>(context.stream)),
        "clear memory");
  with_dtype(args.dtype, [&]<class T>(T) {
    const Columns<T> matrix{static_cast<const T*>(args.input.data), args.rows * args.columns, uint32_t(args.columns),
                            uint32_t(stride), outlier_limit(args.threshold)};
    launch<column_absmax_kernel<T>>(context, {blocks, kThreads}, matrix, static_cast<uint32_t*>(args.absmax.data));
    launch<column_codes_kernel<T>>(context, {.blocks = blocks, .threads = kThreads, .early = gpu.overlaps_kernels()},
                                   matrix, static_cast<const float*>(args.absmax.data),
                                   static_cast<int8_t*>(args.codes.data));
  });
}

}  // namespace bnb::cuda
