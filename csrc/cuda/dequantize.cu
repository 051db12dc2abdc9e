// 4-bit and 8-bit codes to floats. A thread writes a chunk of 16 bytes at a time, so that a warp's stores are
// contiguous.
#include "cuda/kernels.h"
#include "cuda/launch.cuh"
#include "cuda/picks.cuh"
#include "cuda/vectors.cuh"

namespace bnb::cuda {
namespace {

constexpr int kThreads = 256;
// Of a thread, which so has 32 codes on their way from memory.
template <class T>
constexpr int kChunks = 2 * sizeof(T);

// As in Dequantize4.
struct Window {
  const uint8_t* codes;
  ScaleView scales;
  int64_t first;
  int64_t rows;
  int64_t columns;
  int64_t pitch;
  int64_t output_pitch;
  Picks picks;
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

// A chunk of the output whose codes start anywhere, in one block or two. It may reach past either end of its row.
template <class T, class Codes>
class AnyChunk {
  static constexpr int kWidth = 16 / sizeof(T);
  static constexpr int kPerByte = 8 / Codes::kBits;

 public:
  // Where rows of the output are not aligned, each may touch one more chunk.
  static __host__ __device__ int64_t per_row(const Window& window) {
    return ceil_div(window.columns + (window.rows > 1 && window.output_pitch % kWidth != 0 ? kWidth - 1 : 0), kWidth);
  }

  __device__ __forceinline__ void load(const Window& window, int64_t row, int64_t chunk) {
    const int64_t column = chunk * kWidth - (row * window.output_pitch & (kWidth - 1));
    const int64_t start = greater(column, 0);
    count_ = row < window.rows ? int(lesser(column + kWidth, window.columns) - start) : 0;
    if (count_ <= 0) return;
    target_ = row * window.output_pitch + start;
    const uint64_t element = window.first + picked_row(window.picks, row) * window.pitch + start;
    const int skipped = element % kPerByte;
    bits_ = 0;
#pragma unroll
    for (int i = 0; i < kWidth / kPerByte + kPerByte - 1; ++i) {
      if (i * kPerByte < skipped + count_) bits_ |= uint64_t{window.codes[element / kPerByte + i]} << (56 - 8 * i);
    }
    bits_ <<= skipped * Codes::kBits;
    const uint64_t block = element >> window.scales.block_shift;
    in_first_block_ = int(((block + 1) << window.scales.block_shift) - element);
    scales_[0] = block_scale(window.scales, block);
    scales_[1] = block_scale(window.scales, block + (in_first_block_ < count_ ? 1 : 0));
  }

  __device__ __forceinline__ void store(const float* values, T* output) const {
    if (count_ <= 0) return;
    Vector<float, kWidth> decoded;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const uint32_t code = uint32_t(bits_ >> (64 - Codes::kBits * (i + 1))) & ((1 << Codes::kBits) - 1);
      decoded[i] = values[code] * (i < in_first_block_ ? scales_[0] : scales_[1]);
    }
    if (count_ == kWidth) return store_floats(output + target_, decoded);
#pragma unroll
    for (int i = 0; i < kWidth - 1; ++i) {
      if (i < count_) output[target_ + i] = T(decoded[i]);
    }
  }

 private:
  uint64_t bits_;  // the codes, from the top down
  int64_t target_;
  int count_;
  int in_first_block_;
  float scales_[2];
};

template <class Codes>
__device__ __forceinline__ const float* share_values(const Codes& codes) {
  __shared__ float values[1 << Codes::kBits];
  if (threadIdx.x < 1 << Codes::kBits) values[threadIdx.x] = codes.value(threadIdx.x);
  return values;
}

template <class T, class Codes>
__global__ void __launch_bounds__(kThreads)
    dequantize_any_kernel(Window window, const __grid_constant__ Codes codes, T* output) {
  const float* values = share_values(codes);
  const int64_t per_row = AnyChunk<T, Codes>::per_row(window);
  AnyChunk<T, Codes> chunks[kChunks<T>];
#pragma unroll
  for (int i = 0; i < kChunks<T>; ++i) {
    const int64_t index = (int64_t{blockIdx.x} * kChunks<T> + i) * kThreads + threadIdx.x;
    const int64_t row = index / per_row;
    chunks[i].load(window, row, index - row * per_row);
  }
  __syncthreads();
#pragma unroll
  for (const auto& chunk : chunks) chunk.store(values, output);
}

// No chunk crosses a block, and the codes of each load as one word. If `kFlat` there is one row, of any length.
template <class T, class Codes, bool kFlat>
__global__ void __launch_bounds__(kThreads)
    dequantize_aligned_kernel(Window window, const __grid_constant__ Codes codes, T* output) {
  constexpr int kWidth = 16 / sizeof(T);
  constexpr int kPerByte = 8 / Codes::kBits;
  using Bytes = Vector<uint8_t, kWidth / kPerByte>;
  const float* values = share_values(codes);
  const int64_t first = int64_t{blockIdx.x} * kChunks<T> * kThreads + threadIdx.x;
  const int64_t per_row = ceil_div(window.columns, kWidth);

  if ((blockIdx.x + int64_t{1}) * kChunks<T> * kThreads * kWidth > window.rows * window.columns) {
    __syncthreads();
#pragma unroll 1
    for (int64_t index = first; index < window.rows * per_row; index += kThreads) {
      AnyChunk<T, Codes> chunk;
      chunk.load(window, kFlat ? 0 : index / per_row, kFlat ? index : index % per_row);
      chunk.store(values, output);
    }
    return;
  }

  Bytes bytes[kChunks<T>];
  float scales[kChunks<T>];
  T* targets[kChunks<T>];
#pragma unroll
  for (int chunk = 0; chunk < kChunks<T>; ++chunk) {
    const int64_t row = kFlat ? 0 : (first + chunk * kThreads) / per_row;
    const int64_t column = (first + chunk * kThreads - row * per_row) * kWidth;
    const uint64_t element = window.first + (kFlat ? 0 : picked_row(window.picks, row) * window.pitch) + column;
    bytes[chunk] = *reinterpret_cast<const Bytes*>(window.codes + element / kPerByte);
    scales[chunk] = block_scale(window.scales, element >> window.scales.block_shift);
    targets[chunk] = output + row * window.output_pitch + column;
  }
  __syncthreads();
#pragma unroll
  for (int chunk = 0; chunk < kChunks<T>; ++chunk) {
    Vector<float, kWidth> decoded;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) decoded[i] = values[Codes::code(bytes[chunk][i / kPerByte], i)] * scales[chunk];
    store_floats(targets[chunk], decoded);
  }
}

template <class Codes>
void dequantize(Context& context, const Window& window, const Codes& codes, Buffer output, DType dtype) {
  use_gpu(context.device);
  const bool flat = window.rows == 1 && window.picks.rows.data == nullptr;
  const bool aligned = reinterpret_cast<uintptr_t>(window.codes) % Codes::kBits == 0 && window.first % 8 == 0 &&
                       (flat || (window.pitch | window.columns | window.output_pitch) % 8 == 0);
  with_dtype(dtype, [&]<class T>(T) {
    const Grid grid{unsigned(ceil_div(window.rows * AnyChunk<T, Codes>::per_row(window), kThreads * kChunks<T>)),
                    kThreads};
    auto* to = static_cast<T*>(output.data);
    if (!aligned) return launch<dequantize_any_kernel<T, Codes>>(context, grid, window, codes, to);
    if (flat) return launch<dequantize_aligned_kernel<T, Codes, true>>(context, grid, window, codes, to);
    if constexpr (Codes::kBits == 4)
      launch<dequantize_aligned_kernel<T, Codes, false>>(context, grid, window, codes, to);
  });
}

}  // namespace

void dequantize_4bit(Context& context, const Dequantize4& args) {
  const Window window{.codes = static_cast<const uint8_t*>(args.weight.packed.data),
                      .scales = view_of(args.weight.scales),
                      .first = args.first,
                      .rows = args.rows,
                      .columns = args.columns,
                      .pitch = args.pitch,
                      .output_pitch = args.output_pitch,
                      .picks = args.picks};
  dequantize(context, window, Codes4{*args.weight.codebook}, args.output, args.dtype);
}

void dequantize_8bit(Context& context, const Dequantize8& args) {
  const Window window{.codes = static_cast<const uint8_t*>(args.codes.data),
                      .scales = view_of(args.scales),
                      .rows = 1,
                      .columns = args.count};
  dequantize(context, window, Codes8{static_cast<const float*>(args.map.data)}, args.output, args.dtype);
}

}  // namespace bnb::cuda
