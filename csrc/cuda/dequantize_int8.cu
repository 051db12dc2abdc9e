// int8 codes, and int32 sums of their products, to floats.
#include "cuda/kernels.h"
#include "cuda/launch.cuh"
#include "cuda/picks.cuh"
#include "cuda/vectors.cuh"

namespace bnb::cuda {
namespace {

constexpr int kThreads = 256;

// Each of these is a row of the output. `at` reads a whole vector of it, which must be aligned.
struct RowOfCodes {
  const int8_t* codes;
  float step;

  __device__ RowOfCodes(const DequantizeRows& args, int64_t row) {
    const int64_t source = picked_row(args.picks, row);
    codes = static_cast<const int8_t*>(args.codes.data) + source * args.columns;
    step = int8_step(static_cast<const float*>(args.absmax.data)[source]);
  }

  template <int kWidth>
  __device__ Vector<float, kWidth> at(int64_t column) const {
    const auto loaded = *reinterpret_cast<const Vector<int8_t, kWidth>*>(codes + column);
    Vector<float, kWidth> values;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) values[i] = float(loaded[i]) * step;
    return values;
  }
};

template <bool kColumnsAligned>
struct RowOfSums {
  const int32_t* sums;
  float absmax;
  const float* column_absmax;
  const float* bias;

  __device__ RowOfSums(const DequantizeSums& args, int64_t row)
      : sums(static_cast<const int32_t*>(args.sums.data) + row * args.columns),
        absmax(static_cast<const float*>(args.row_absmax.data)[row]),
        column_absmax(static_cast<const float*>(args.column_absmax.data)),
        bias(static_cast<const float*>(args.bias.data)) {}

  template <int kWidth>
  static __device__ Vector<float, kWidth> of_columns(const float* from) {
    Vector<float, kWidth> floats;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) floats[i] = from[i];
    return kColumnsAligned ? load_floats<kWidth>(from) : floats;
  }

  template <int kWidth>
  __device__ Vector<float, kWidth> at(int64_t column) const {
    const auto loaded = *reinterpret_cast<const Vector<int32_t, kWidth>*>(sums + column);
    const auto scales = of_columns<kWidth>(column_absmax + column);
    Vector<float, kWidth> values = bias != nullptr ? of_columns<kWidth>(bias + column) : Vector<float, kWidth>{};
#pragma unroll
    for (int i = 0; i < kWidth; ++i) values[i] += scaled_sum(loaded[i], absmax, scales[i]);
    return values;
  }
};

// A warp takes a stretch of one row, and a lane kChunks vectors of it. Vectors are aligned in the flat output, and the
// first lanes take an element each of what that leaves at the row's ends.
template <class T, class Row, int kWidth, int kChunks, class Arguments>
__global__ void __launch_bounds__(kThreads) fill_rows_kernel(Arguments args, int64_t stretches) {
  const int64_t unit = int64_t{blockIdx.x} * (kThreads / 32) + threadIdx.x / 32;
  const int64_t row = unit / stretches;
  await_previous_kernel();
  if (row >= args.rows) return;
  const Row source(args, row);
  T* output = static_cast<T*>(args.output.data) + row * args.columns;
  const int64_t head = -row * args.columns & (kWidth - 1);
  const int64_t end = head + (args.columns - head) / kWidth * kWidth;
  const int64_t lane = (unit - row * stretches) * kChunks * 32 + threadIdx.x % 32;
  const int64_t first = head + lane * kWidth;
  const int64_t edge = lane < head ? lane : end + lane - head;
  Vector<float, kWidth> values[kChunks];
#pragma unroll
  for (int i = 0; i < kChunks; ++i)
    values[i] = source.template at<kWidth>(lesser(first + 32 * kWidth * i, end - kWidth));
  if (kWidth > 1 && edge < args.columns) output[edge] = T(source.template at<1>(edge)[0]);
#pragma unroll
  for (int i = 0; i < kChunks; ++i) {
    if (first + 32 * kWidth * i >= end) return;
    if constexpr (kWidth == 1) {
      output[first + 32 * i] = T(values[i][0]);
    } else {
      store_floats(output + first + 32 * kWidth * i, values[i]);
    }
  }
}

template <class Row, int kWidth, int kChunks, class Arguments>
void fill_rows(Context& context, const Arguments& args) {
  const Gpu gpu = use_gpu(context.device);
  const int64_t stretches = ceil_div(args.columns / kWidth, 32 * kChunks);
  const Grid grid{.blocks = unsigned(ceil_div(args.rows * stretches, kThreads / 32)),
                  .threads = kThreads,
                  .early = gpu.overlaps_kernels()};
  with_dtype(args.dtype, [&]<class T>(T) {
    launch<fill_rows_kernel<T, Row, kWidth, kChunks, Arguments>>(context, grid, args, stretches);
  });
}

}  // namespace

void dequantize_rows(Context& context, const DequantizeRows& args) {
  const bool like_output = args.columns % 8 == 0 || (args.picks.rows.data == nullptr && args.columns >= 16);
  if (!like_output || !is_aligned(args.codes, 8)) return fill_rows<RowOfCodes, 1, 16>(context, args);
  // A lane stores 16 bytes, so that a warp's stores leave no gaps.
  args.dtype == DType::f32 ? fill_rows<RowOfCodes, 4, 4>(context, args) : fill_rows<RowOfCodes, 8, 4>(context, args);
}

void dequantize_sums(Context& context, const DequantizeSums& args) {
  if (args.columns < 8 || !is_aligned(args.sums, 16)) return fill_rows<RowOfSums<false>, 1, 8>(context, args);
  const bool aligned = args.columns % 4 == 0 && is_aligned(args.column_absmax, 16) && is_aligned(args.bias, 16);
  aligned ? fill_rows<RowOfSums<true>, 4, 4>(context, args) : fill_rows<RowOfSums<false>, 4, 4>(context, args);
}

}  // namespace bnb::cuda
