// 4-bit and 8-bit codes to floats. A thread writes 16 bytes at a time, so that a warp's stores are
// contiguous.
#include "cuda/kernels.h"
#include "cuda/launch.cuh"
#include "cuda/picks.cuh"
#include "cuda/vectors.cuh"

namespace bnb::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kChunks = 4;

struct Window {
  const uint8_t* codes;
  ScaleView scales;
  int64_t first;
  int64_t columns;
  int64_t pitch;  // 0 for a single row
  Picks picks;
  int64_t count;
  bool aligned;  // no chunk crosses a row or a block, and each loads and stores as one word

  __device__ __forceinline__ int64_t source(int64_t i) const {
    if (pitch == 0) return first + i;
    const int64_t row = i / columns;
    return first + picked_row(picks, row) * pitch + (i - row * columns);
  }
};

struct Codes4 {
  static constexpr int kBits = 4;
  Codebook4 codebook;
  __device__ float value(int code) const { return codebook.values[code]; }
  static __device__ int code(uint8_t byte, int64_t element) { return code_in_byte(byte, element); }
};

struct Codes8 {
  static constexpr int kBits = 8;
  const float* map;
  __device__ float value(int code) const { return map[code]; }
  static __device__ int code(uint8_t byte, int64_t /*element*/) { return byte; }
};

template <class T, class Codes, bool kFlat>
__global__ void __launch_bounds__(kThreads)
    dequantize_kernel(Window window, const __grid_constant__ Codes codes, T* output) {
  constexpr int kWidth = 16 / sizeof(T);
  constexpr int kPerByte = 8 / Codes::kBits;
  constexpr int kSpan = kThreads * kChunks * kWidth;
  using Bytes = Vector<uint8_t, kWidth / kPerByte>;
  __shared__ float values[1 << Codes::kBits];
  if (threadIdx.x < 1 << Codes::kBits) values[threadIdx.x] = codes.value(threadIdx.x);
  const int64_t start = int64_t{blockIdx.x} * kSpan;

  if (!window.aligned || start + kSpan > window.count) {
    __syncthreads();
    for (int64_t i = start + threadIdx.x; i < lesser(start + kSpan, window.count); i += kThreads) {
      const int64_t element = window.source(i);
      output[i] = T(values[Codes::code(window.codes[element / kPerByte], element)] *
                    block_scale(window.scales, element >> window.scales.block_shift));
    }
    return;
  }

  Bytes bytes[kChunks];
  float scales[kChunks];
#pragma unroll
  for (int chunk = 0; chunk < kChunks; ++chunk) {
    const int64_t i = start + (chunk * kThreads + threadIdx.x) * kWidth;
    const uint64_t element = kFlat ? window.first + i : window.source(i);
    bytes[chunk] = *reinterpret_cast<const Bytes*>(window.codes + element / kPerByte);
    scales[chunk] = block_scale(window.scales, element >> window.scales.block_shift);
  }
  __syncthreads();
#pragma unroll
  for (int chunk = 0; chunk < kChunks; ++chunk) {
    Vector<float, kWidth> decoded;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) decoded[i] = values[Codes::code(bytes[chunk][i / kPerByte], i)] * scales[chunk];
    store_floats(output + start + (chunk * kThreads + threadIdx.x) * kWidth, decoded);
  }
}

template <class Codes>
void dequantize(Context& context, Window window, const Codes& codes, Buffer output, DType dtype) {
  use_gpu(context.device);
  window.aligned = reinterpret_cast<uintptr_t>(window.codes) % Codes::kBits == 0 && is_aligned(output, 16) &&
                   window.first % 8 == 0 && (window.pitch == 0 || (window.pitch | window.columns) % 8 == 0);
  with_dtype(dtype, [&]<class T>(T) {
    const auto blocks = unsigned(ceil_div(window.count, kThreads * kChunks * 16 / sizeof(T)));
    auto* to = static_cast<T*>(output.data);
    if (Codes::kBits == 8 || window.pitch == 0)
      return launch<dequantize_kernel<T, Codes, true>>(context, {blocks, kThreads}, window, codes, to);
    if constexpr (Codes::kBits == 4)
      launch<dequantize_kernel<T, Codes, false>>(context, {blocks, kThreads}, window, codes, to);
  });
}

}  // namespace

void dequantize_4bit(Context& context, const Dequantize4& args) {
  const Window window{.codes = static_cast<const uint8_t*>(args.weight.packed.data),
                      .scales = view_of(args.weight.scales),
                      .first = args.first,
                      .columns = args.columns,
                      .pitch = args.pitch,
                      .picks = args.picks,
                      .count = args.rows * args.columns};
  dequantize(context, window, Codes4{*args.weight.codebook}, args.output, args.dtype);
}

void dequantize_8bit(Context& context, const Dequantize8& args) {
  const Window window{
      .codes = static_cast<const uint8_t*>(args.codes.data), .scales = view_of(args.scales), .count = args.count};
  dequantize(context, window, Codes8{static_cast<const float*>(args.map.data)}, args.output, args.dtype);
}

}  // namespace bnb::cuda
