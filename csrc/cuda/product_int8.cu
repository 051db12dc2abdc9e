// LLM.int8's product for every GPU generation: a kernel of our own for few rows, and cuBLASLt for many.
#include "cuda/copy_rows.h"
#include "cuda/kernels.h"
#include "cuda/product_int8.cuh"

namespace bnb::cuda {
namespace {

constexpr int kWarps = kCodeWarps;
constexpr int kThreads = 32 * kWarps;

// Adds the outlier columns to a tile's integer sums, scales it and stores it. For a whole thread block.
template <int kRows, int kFeatures, class T, class Sum>
__device__ __forceinline__ void finish_tile(const Int8Operands<T>& operands, int first_row, int first_feature,
                                            const Sum& sum) {
  constexpr int kPiece = 32;
  constexpr int kStride = kThreads / kFeatures;
  constexpr int kOwned = (kRows + kStride - 1) / kStride;
  __shared__ float weights[kFeatures][kPiece + 1];
  __shared__ float4 inputs[kOwned * kStride][kPiece / 4];
  const Outliers& outliers = operands.input().outliers;
  const int f = threadIdx.x % kFeatures;
  const int lane = threadIdx.x % 32;
  const int count = *outliers.count;

  float extra[kOwned] = {};
  for (int first = 0; first < count; first += kPiece) {
    const bool listed = first + lane < count;
    const int column = listed ? outliers.columns[first + lane] : 0;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kFeatures; i += kWarps) {
      weights[i + threadIdx.x / 32][lane] = operands.weight_row(first_feature + i + threadIdx.x / 32)[column];
    }
#pragma unroll
    for (int i = 0; i < kOwned * kStride; i += kWarps) {
      const int row = min(first_row + i + threadIdx.x / 32, operands.m - 1);
      reinterpret_cast<float*>(inputs[i + threadIdx.x / 32])[lane] =
          listed ? float(outliers.values[row * outliers.pitch + first + lane]) : 0.0F;
    }
    __syncthreads();
    for (int c = 0; c < min(kPiece, count - first); c += 4) {
      const float* w = weights[f] + c;
#pragma unroll
      for (int i = 0; i < kOwned; ++i) {
        const float4 x = inputs[i * kStride + threadIdx.x / kFeatures][c / 4];
        extra[i] += w[0] * x.x + w[1] * x.y + w[2] * x.z + w[3] * x.w;
      }
    }
  }

  const int feature = first_feature + f;
  const float step = operands.feature_step(feature);
  const float bias = operands.bias_at(feature);
#pragma unroll
  for (int i = 0; i < kOwned; ++i) {
    const int r = i * kStride + threadIdx.x / kFeatures;
    if (r >= kRows || first_row + r >= operands.m || feature >= operands.n) continue;
    const float result = (float(sum(r, f)) * operands.row_step(first_row + r) + extra[i]) * step + bias;
    operands.output[int64_t{first_row + r} * operands.n + feature] = T(result);
  }
}

constexpr int kFinishTile = 64;

template <class T>
__global__ void __launch_bounds__(kThreads)
    finish_kernel(const __grid_constant__ Int8Operands<T> operands, const int* sums) {
  const int across = (operands.n + kFinishTile - 1) / kFinishTile;
  const int first_row = blockIdx.x / across * kFinishTile;
  const int first_feature = blockIdx.x % across * kFinishTile;
  finish_tile<kFinishTile, kFinishTile>(operands, first_row, first_feature, [&](int r, int f) {
    return sums[(first_row + r) * round_up(operands.n, 8) + first_feature + f];
  });
}

template <class T>
struct Finish {
  Int8Operands<T> operands;

  template <int kRows, int kFeatures, class Sum>
  __device__ __forceinline__ void tile(int first_row, int first_feature, const Sum& sum) const {
    finish_tile<kRows, kFeatures>(operands, first_row, first_feature, sum);
  }
};

}  // namespace

void product_int8(Context& context, const ProductInt8& given) {
  const Gpu gpu = use_gpu(context.device);
  const bool few_rows = given.m <= 32;
  PitchedInt8 args{given, given.k};
  if (args.k % 16 != 0) {
    const int64_t size = size_of(args.dtype);
    args.k = round_up(given.k, few_rows ? 16 : 128);  // the copy engine is faster on whole cache lines
    args.input = padded_copy(context, {given.input, args.m, given.k * size, {}, args.m, args.k * size});
  }
  if (fits_resident_int8(gpu, args)) return product_int8_resident(context, gpu, args);
  const bool aligned = given.k % 16 == 0 && is_aligned(given.weight, 16);
  if (!few_rows && !(aligned && (gpu.hopper || given.n % 8 == 0))) {
    args.weight = padded_copy(context, {given.weight, given.n, given.k, {}, round_up(given.n, 8), args.k});
    args.weight_pitch = args.k;
  }
#ifdef BNB_HOPPER
  if (gpu.hopper && (aligned || !few_rows)) return product_int8_wgmma(context, gpu, args);
#endif
  with_dtype(args.dtype, [&]<class T>(T) {
    const Int8Operands<T> operands(context, args, gpu.multiprocessors * kRowQuantizerThreads / 32);
    launch_row_quantizer(context, gpu, operands.quantizer);
    if (few_rows)
      return product_codes(context, {operands.codes, args.weight, args.m, args.n, given.k}, Finish<T>{operands});
    const Buffer sums =
        context.int8_gemm(context, operands.codes, args.weight, args.m, round_up(args.n, 8), args.weight_pitch);
    const auto blocks = unsigned(ceil_div(args.m, kFinishTile) * ceil_div(args.n, kFinishTile));
    launch<finish_kernel<T>>(context, {blocks, kThreads}, operands, static_cast<const int*>(sums.data));
  });
}

}  // namespace bnb::cuda
