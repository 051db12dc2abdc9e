// A matrix to and from int8 codes with one scale a row.
#include "cuda/kernels.h"
#include "cuda/picks.cuh"
#include "cuda/rows_int8.cuh"

namespace bnb::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kChunks = 4;

// kWidth divides the rows.
template <class T, int kWidth>
__global__ void __launch_bounds__(kThreads) dequantize_rows_kernel(DequantizeRows args) {
  int64_t element = (int64_t{blockIdx.x} * kChunks * kThreads + threadIdx.x) * kWidth;
#pragma unroll
  for (int chunk = 0; chunk < kChunks; ++chunk, element += kThreads * kWidth) {
    if (element >= args.rows * args.columns) return;
    const int64_t row = element / args.columns;
    const int64_t source = picked_row(args.picks, row);
    const auto codes = *reinterpret_cast<const Vector<int8_t, kWidth>*>(static_cast<const int8_t*>(args.codes.data) +
                                                                        element + (source - row) * args.columns);
    const float step = int8_step(static_cast<const float*>(args.absmax.data)[source]);
    Vector<T, kWidth> values;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) values[i] = T(float(codes[i]) * step);
    using Bytes = Vector<uint8_t, sizeof(values)>;
    *reinterpret_cast<Bytes*>(static_cast<T*>(args.output.data) + element) = reinterpret_cast<const Bytes&>(values);
  }
}

template <class T, int kWidth>
void dequantize_by(Context& context, const DequantizeRows& args) {
  const auto blocks = unsigned(ceil_div(args.rows * args.columns, kChunks * kThreads * kWidth));
  launch<dequantize_rows_kernel<T, kWidth>>(context, {blocks, kThreads}, args);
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
  const bool aligned = args.columns % 8 == 0 && is_aligned(args.codes, 8);
  with_dtype(args.dtype,
             [&]<class T>(T) { (aligned ? dequantize_by<T, 16 / sizeof(T)> : dequantize_by<T, 1>)(context, args); });
}

}  // namespace bnb::cuda
