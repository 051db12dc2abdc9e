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
  bool pads;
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

// A warp's part of one row, whose codes and output start anywhere. Its chunks are aligned in the output, so the first
// and last may be cut, and each lies in one block or two.
template <class T, class Codes>
class Stretch {
  static constexpr int kWidth = 16 / sizeof(T);
  static constexpr int kPerByte = 8 / Codes::kBits;
  static constexpr int kLength = 32 * kChunks<T> * kWidth;

 public:
  static __host__ __device__ int64_t per_row(const Window& window) {
    return ceil_div(window.columns + (window.rows > 1 && window.output_pitch % kWidth != 0 ? kWidth - 1 : 0), kLength);
  }

  // No load is under a branch, so that they all overlap.
  __device__ __forceinline__ Stretch(const Window& window, int64_t row, int64_t index) {
    const int64_t column = index * kLength - (row * window.output_pitch & (kWidth - 1));
    const int64_t start = greater(column, 0);
    margin_ = int(start - column);
    count_ = row < window.rows ? int(greater(lesser(column + kLength, window.columns) - start, 0)) : 0;
    stored_ = window.pads && count_ > 0 ? int(lesser(window.output_pitch - start, kLength)) : count_;
    if (count_ == 0) return;
    target_ = row * window.output_pitch + start;
    const uint64_t element = window.first + picked_row(window.picks, row) * window.pitch + start;
    const int shift = window.scales.block_shift;
    const int64_t block = element >> shift;
    const uint8_t* codes = window.codes + (block << shift) / kPerByte;
    // From here on, positions count from the start of that block.
    const auto origin = uint32_t(element - (block << shift));
    const uint32_t last = origin + count_ - 1;
#pragma unroll
    for (int i = 0; i < kChunks<T>; ++i) {
      const uint32_t at = min(origin + first_of(i), last);
      bits_[i] = 0;
#pragma unroll
      for (int byte = 0; byte < kWidth / kPerByte + kPerByte - 1; ++byte)
        bits_[i] |= uint64_t{codes[min(at / kPerByte + byte, last / kPerByte)]} << (56 - 8 * byte);
      bits_[i] <<= at % kPerByte * Codes::kBits;
      in_first_block_[i] = (((at >> shift) + 1) << shift) - at;
      scales_[i][0] = block_scale(window.scales, block + (at >> shift));
      scales_[i][1] = block_scale(window.scales, block + (min(at + kWidth - 1, last) >> shift));
    }
  }

  __device__ __forceinline__ void store(const float* values, T* output) const {
#pragma unroll
    for (int i = 0; i < kChunks<T>; ++i) {
      const int count = min(end_of(i), stored_) - first_of(i);
      if (count <= 0) return;
      Vector<float, kWidth> decoded;
#pragma unroll
      for (int j = 0; j < kWidth; ++j) {
        const uint32_t code = uint32_t(bits_[i] >> (64 - Codes::kBits * (j + 1))) & ((1 << Codes::kBits) - 1);
        decoded[j] = values[code] * (j < in_first_block_[i] ? scales_[i][0] : scales_[i][1]);
      }
      if (end_of(i) > count_) {
#pragma unroll
        for (int j = 0; j < kWidth; ++j) decoded[j] = first_of(i) + j < count_ ? decoded[j] : 0.0F;
      }
      T* to = output + target_ + first_of(i);
      if (count == kWidth) {
        store_floats(to, decoded);
        continue;
      }
#pragma unroll
      for (int j = 0; j < kWidth - 1; ++j) {
        if (j < count) to[j] = T(decoded[j]);
      }
    }
  }

 private:
  __device__ __forceinline__ int end_of(int chunk) const {
    return (32 * chunk + int(threadIdx.x % 32) + 1) * kWidth - margin_;
  }
  __device__ __forceinline__ int first_of(int chunk) const { return max(end_of(chunk) - kWidth, 0); }

  int64_t target_;
  int margin_;  // what is cut from the first chunk
  int count_;
  int stored_;                 // with the padding
  uint64_t bits_[kChunks<T>];  // the codes, from the top down
  int in_first_block_[kChunks<T>];
  float scales_[kChunks<T>][2];
};

__device__ __forceinline__ int64_t warp_in_grid() { return int64_t{blockIdx.x} * (kThreads / 32) + threadIdx.x / 32; }

template <class Codes>
__device__ __forceinline__ const float* share_values(const Codes& codes) {
  __shared__ float values[1 << Codes::kBits];
  if (threadIdx.x < 1 << Codes::kBits) values[threadIdx.x] = codes.value(threadIdx.x);
  return values;
}

template <class T, class Codes>
__global__ void __launch_bounds__(kThreads)
    dequantize_any_kernel(Window window, const __grid_constant__ Codes codes, T* output) {
  await_previous_kernel();
  const float* values = share_values(codes);
  const int64_t per_row = Stretch<T, Codes>::per_row(window);
  const Stretch<T, Codes> stretch(window, warp_in_grid() / per_row, warp_in_grid() % per_row);
  __syncthreads();
  stretch.store(values, output);
}

// No chunk crosses a block, and the codes of each load as one word. If `kFlat` there is one row, of any length.
template <class T, class Codes, bool kFlat>
__global__ void __launch_bounds__(kThreads)
    dequantize_aligned_kernel(Window window, const __grid_constant__ Codes codes, T* output) {
  constexpr int kWidth = 16 / sizeof(T);
  constexpr int kPerByte = 8 / Codes::kBits;
  using Bytes = Vector<uint8_t, kWidth / kPerByte>;
  await_previous_kernel();
  const float* values = share_values(codes);
  const int64_t first = int64_t{blockIdx.x} * kChunks<T> * kThreads + threadIdx.x;
  const int64_t per_row = ceil_div(window.columns, kWidth);

  if (kFlat && (blockIdx.x + int64_t{1}) * kChunks<T> * kThreads * kWidth > window.columns) {
    const Stretch<T, Codes> stretch(window, 0, warp_in_grid());
    __syncthreads();
    return stretch.store(values, output);
  }

  Bytes bytes[kChunks<T>];
  float scales[kChunks<T>];
  T* targets[kChunks<T>];
#pragma unroll
  for (int chunk = 0; chunk < kChunks<T>; ++chunk) {
    // Past the end, the last chunk is written again.
    const int64_t index =
        kFlat ? first + chunk * kThreads : lesser(first + chunk * kThreads, window.rows * per_row - 1);
    const int64_t row = kFlat ? 0 : index / per_row;
    const int64_t column = (index - row * per_row) * kWidth;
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
  const Gpu gpu = use_gpu(context.device);
  const bool flat = window.rows == 1 && window.picks.rows.data == nullptr;
  const bool aligned = reinterpret_cast<uintptr_t>(window.codes) % Codes::kBits == 0 && window.first % 8 == 0 &&
                       (flat || (window.pitch | window.columns | window.output_pitch) % 8 == 0);
  with_dtype(dtype, [&]<class T>(T) {
    const int64_t blocks = aligned ? ceil_div(window.rows * window.columns * sizeof(T), 16 * kChunks<T> * kThreads)
                                   : ceil_div(window.rows * Stretch<T, Codes>::per_row(window), kThreads / 32);
    const Grid grid{.blocks = unsigned(blocks), .threads = kThreads, .early = gpu.overlaps_kernels()};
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
                      .picks = args.picks,
                      .pads = args.pads};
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
