// A matrix to and from int8 codes with one scale a row.
#include "cuda/kernels.h"
#include "cuda/picks.cuh"
#include "cuda/rows_int8.cuh"

namespace bnb::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kChunks = 4;
constexpr int kStretch = 512;

// A warp takes a stretch of one row, so that any alignment reads and writes whole lines.
// `Row(args, row)(column)` is an element of the output.
template <class T, class Row, class Arguments>
__global__ void __launch_bounds__(kThreads) fill_rows_kernel(Arguments args, int64_t stretches) {
  const int64_t unit = int64_t{blockIdx.x} * (kThreads / 32) + threadIdx.x / 32;
  const int64_t row = unit / stretches;
  if (row >= args.rows) return;
  const Row source(args, row);
  const int64_t first = (unit - row * stretches) * kStretch + threadIdx.x % 32;
  float values[kStretch / 32];
#pragma unroll
  for (int i = 0; i < kStretch / 32; ++i) values[i] = source(lesser(first + 32 * i, args.columns - 1));
  T* output = static_cast<T*>(args.output.data) + row * args.columns + first;
#pragma unroll
  for (int i = 0; i < kStretch / 32; ++i) {
    if (first + 32 * i < args.columns) output[32 * i] = T(values[i]);
  }
}

template <class Row, class Arguments>
void fill_rows(Context& context, const Arguments& args) {
  const int64_t stretches = ceil_div(args.columns, kStretch);
  const Grid grid{unsigned(ceil_div(args.rows * stretches, kThreads / 32)), kThreads};
  with_dtype(args.dtype,
             [&]<class T>(T) { launch<fill_rows_kernel<T, Row, Arguments>>(context, grid, args, stretches); });
}

struct RowOfCodes {
  const int8_t* codes;
  float step;

  __device__ RowOfCodes(const DequantizeRows& args, int64_t row) {
    const int64_t source = picked_row(args.picks, row);
    codes = static_cast<const int8_t*>(args.codes.data) + source * args.columns;
    step = int8_step(static_cast<const float*>(args.absmax.data)[source]);
  }
  __device__ float operator()(int64_t column) const { return float(codes[column]) * step; }
};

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
  __device__ float operator()(int64_t column) const {
    return scaled_sum(sums[column], absmax, column_absmax[column]) + (bias != nullptr ? bias[column] : -0.0F);
  }
};

// For rows of whole, aligned words.
template <class T>
__global__ void __launch_bounds__(kThreads) dequantize_words_kernel(DequantizeRows args) {
  constexpr int kWidth = 16 / sizeof(T);
  int64_t element = (int64_t{blockIdx.x} * kChunks * kThreads + threadIdx.x) * kWidth;
#pragma unroll
  for (int chunk = 0; chunk < kChunks; ++chunk, element += kThreads * kWidth) {
    if (element >= args.rows * args.columns) return;
    const int64_t row = element / args.columns;
    const RowOfCodes source(args, row);
    const auto codes = *reinterpret_cast<const Vector<int8_t, kWidth>*>(source.codes + (element - row * args.columns));
    Vector<float, kWidth> values;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) values[i] = float(codes[i]) * source.step;
    store_floats(static_cast<T*>(args.output.data) + element, values);
  }
}

}  // namespace

void quantize_rows(Context& context, const QuantizeRows& args) {
  const Gpu gpu = use_gpu(context.device);
  with_dtype(args.dtype, [&]<class T>(T) {
    RowQuantizer<T> quantizer(args.input, args.rows, args.columns, args.threshold,
                              gpu.multiprocessors * kRowQuantizerThreads / 32);
    quantizer.result = {.codes = static_cast<int8_t*>(args.codes.data),
                        .pitch = args.columns,
                        .absmax = static_cast<float*>(args.absmax.data),
                        .outlier_columns = static_cast<bool*>(args.outlier_columns.data)};
    allocate_parts(context, [&](const auto& take) { quantizer.place_scratch(take); });
    launch_row_quantizer(context, gpu, quantizer);
  });
}

void dequantize_rows(Context& context, const DequantizeRows& args) {
  use_gpu(context.device);
  if (args.columns % 8 != 0 || !is_aligned(args.codes, 8)) return fill_rows<RowOfCodes>(context, args);
  const auto blocks = unsigned(ceil_div(args.rows * args.columns * size_of(args.dtype), kChunks * kThreads * 16));
  with_dtype(args.dtype, [&]<class T>(T) { launch<dequantize_words_kernel<T>>(context, {blocks, kThreads}, args); });
}

void dequantize_sums(Context& context, const DequantizeSums& args) {
  use_gpu(context.device);
  fill_rows<RowOfSums>(context, args);
}

}  // namespace bnb::cuda
