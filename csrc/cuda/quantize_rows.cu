// A matrix to int8 codes with one scale a row. Without outliers each row stands alone, and is read only once.
#include "cuda/kernels.h"
#include "cuda/rows_int8.cuh"

namespace bnb::cuda {
namespace {

constexpr int kMostThreads = 1024;
constexpr int kHeld = 4;  // vectors of 8 that a thread keeps in registers

template <class T, bool kAligned>
__device__ __forceinline__ EightValues<T> load_eight(const T* from) {
  EightValues<T> words;
  if constexpr (kAligned) {
    words = *reinterpret_cast<const EightValues<T>*>(from);
  } else if constexpr (sizeof(T) == 4) {
#pragma unroll
    for (int i = 0; i < 8; ++i) words.words[i] = bits_of(from[i]);
  } else {
    // Three aligned pairs, with the two other elements after them or one on each side.
    const unsigned odd = reinterpret_cast<uintptr_t>(from) / 2 % 2;
    const auto* singles = reinterpret_cast<const uint16_t*>(from);
    const auto* pairs = reinterpret_cast<const uint32_t*>(from + odd);
    const uint32_t ends = singles[7] << 16 | singles[odd ? 0 : 6];
    const uint32_t padded[5] = {ends << 16, pairs[0], pairs[1], pairs[2], odd ? ends >> 16 : ends};
#pragma unroll
    for (int i = 0; i < 4; ++i) words.words[i] = __funnelshift_l(padded[i], padded[i + 1], 16 * odd);
  }
  return words;
}

// Over the threads of one threadIdx.y.
__device__ __forceinline__ uint32_t team_max(uint32_t value) {
  __shared__ uint32_t of_warp[kMostThreads / 32];
  const unsigned warps = blockDim.x / 32;
  uint32_t* team = of_warp + threadIdx.y * warps;
  value = warp_max(value);
  if (threadIdx.x % 32 == 0) team[threadIdx.x / 32] = value;
  __syncthreads();
  return warp_max(team[min(threadIdx.x % 32, warps - 1)]);
}

// A team of threads takes a row. Vectors are aligned in the flat matrix, and the first threads take an element each of
// what that leaves at the row's ends. What does not fit the registers is read again, from the cache.
template <class T, bool kAligned>
__global__ void __launch_bounds__(kMostThreads) quantize_each_row_kernel(QuantizeInt8 args) {
  // Past the end, the last row is written again.
  const int64_t row = lesser(int64_t{blockIdx.x} * blockDim.y + threadIdx.y, args.rows - 1);
  const T* input = static_cast<const T*>(args.input.data) + row * args.columns;
  int8_t* codes = static_cast<int8_t*>(args.codes.data) + row * args.columns;
  const int columns = int(args.columns);
  const int thread = int(threadIdx.x);
  const int head = min(int(-row * columns & 7), columns);
  const int vectors = (columns - head) / 8;
  const int edge = thread < head ? thread : 8 * vectors + thread;

  EightValues<T> held[kHeld] = {};
  const auto index_of = [&](int first, int i) { return first + i * int(blockDim.x) + thread; };
  const auto load = [&](int first) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      // Unaligned loads would wait for each other if each had a branch, so they repeat the last vector.
      if (kAligned ? index_of(first, i) < vectors : vectors > 0)
        held[i] = load_eight<T, kAligned>(input + head + 8 * min(index_of(first, i), vectors - 1));
    }
  };

  await_previous_kernel();
  const T at_edge = edge < columns ? input[edge] : T(0.0F);
  const int span = kHeld * blockDim.x;
  uint32_t largest = 0;
  int first = 0;
  for (;; first += span) {
    load(first);
#pragma unroll
    for (int i = 0; i < kHeld * 8; ++i) largest = max_magnitude(largest, held[i / 8][i % 8]);
    if (first + span >= vectors) break;
  }
  const float absmax = float_of(team_max(max_magnitude(largest, float(at_edge))));
  const float multiplier = int8_multiplier(absmax);
  for (;; load(first -= span)) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (index_of(first, i) < vectors)
        reinterpret_cast<uint2*>(codes + head)[index_of(first, i)] = held[i].codes(multiplier, 0);
    }
    if (first == 0) break;
  }
  if (edge < columns) codes[edge] = int8_t(int8_code_bits(float(at_edge), multiplier));
  if (thread == 0) static_cast<float*>(args.absmax.data)[row] = absmax;

  const int64_t threads = int64_t{gridDim.x} * blockDim.y * blockDim.x;
  for (int64_t i = (int64_t{blockIdx.x} * blockDim.y + threadIdx.y) * blockDim.x + thread; i < columns; i += threads)
    static_cast<bool*>(args.outlier_columns.data)[i] = false;
}

template <class T>
void quantize_each_row(Context& context, const Gpu& gpu, const QuantizeInt8& args) {
  const int64_t team = even_share(ceil_div(args.columns, 32 * 8 * kHeld), kMostThreads / 32) * 32;
  const int64_t teams = greater(128 / team, 1);
  const Grid grid{.blocks = unsigned(ceil_div(args.rows, teams)),
                  .threads = dim3(unsigned(team), unsigned(teams)),
                  .early = gpu.overlaps_kernels()};
  if (is_aligned(args.input, 16)) return launch<quantize_each_row_kernel<T, true>>(context, grid, args);
  launch<quantize_each_row_kernel<T, false>>(context, grid, args);
}

}  // namespace

void quantize_rows(Context& context, const QuantizeInt8& args) {
  const Gpu gpu = use_gpu(context.device);
  // A few long rows would leave most multiprocessors idle.
  const bool singly = args.columns <= 1 << 17 || 4 * args.rows >= gpu.multiprocessors;
  with_dtype(args.dtype, [&]<class T>(T) {
    if (args.threshold == 0 && singly) return quantize_each_row<T>(context, gpu, args);
    RowQuantizer<T> quantizer(args.input, args.rows, args.columns, args.threshold,
                              gpu.multiprocessors * kRowQuantizerThreads / 32);
    quantizer.result = {.codes = static_cast<int8_t*>(args.codes.data),
                        .absmax = static_cast<float*>(args.absmax.data),
                        .outlier_columns = static_cast<bool*>(args.outlier_columns.data)};
    allocate_parts(context, [&](const auto& take) { quantizer.place_scratch(take); });
    launch_row_quantizer(context, gpu, quantizer);
  });
}

}  // namespace bnb::cuda
