// LLM.int8's product for every GPU generation: a kernel of our own for few rows, and cuBLASLt for many.
#include "cuda/kernels.h"
#include "cuda/product_int8.cuh"

namespace bnb::cuda {
namespace {

constexpr int kWarps = 8;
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

// A thread block owns 16 weight rows, and its warps share the reduction. As in the 4-bit kernel, a lane loads
// consecutive weights and the activations that meet them.
template <class T, int kRows>
__global__ void __launch_bounds__(kThreads)
    product_mma_kernel(const __grid_constant__ Int8Operands<T> operands, bool aligned) {
  constexpr int kLoads = kRows > 8 ? 2 : 4;
  __shared__ int partial[kWarps][kRows][16];
  const QuantizedRows& input = operands.input();
  const int row_tiles = (operands.m + kRows - 1) / kRows;
  const int first_row = blockIdx.x % row_tiles * kRows;
  const int first_feature = blockIdx.x / row_tiles * 16;
  const int warp = warp_index();
  const int lane = threadIdx.x % 32;

  int sums[2][kRows / 8][2] = {};
  for (int start = warp * kLoads * 64; start < operands.k; start += kWarps * kLoads * 64) {
    Vector<uint32_t, 4> w[kLoads][2] = {};
    Vector<uint32_t, 4> x[kLoads][kRows / 8] = {};
#pragma unroll
    for (int load = 0; load < kLoads; ++load) {
      const int k = start + load * 64 + lane % 4 * 16;
      if (k >= operands.k) continue;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int8_t* row = operands.weight_row(first_feature + 8 * half + lane / 4);
        w[load][half] = aligned ? load_once(row + k) : load_ragged<16>(row + k, operands.k - k);
      }
#pragma unroll
      for (int r = 0; r < kRows / 8; ++r) {
        const int row = first_row + 8 * r + lane / 4;
        if (row < operands.m)
          x[load][r] = *reinterpret_cast<const Vector<uint32_t, 4>*>(input.codes + row * input.pitch + k);
      }
    }
#pragma unroll
    for (int i = 0; i < kLoads * 4; ++i) {
#pragma unroll
      for (int j = 0; j < 2 * (kRows / 8); ++j) {
        mma_int8(sums[j % 2][j / 2], w[i / 4][j % 2][i % 4], x[i / 4][j / 2][i % 4]);
      }
    }
  }

#pragma unroll
  for (int j = 0; j < 4 * (kRows / 8); ++j) {
    partial[warp][j / 4 * 8 + lane % 4 * 2 + j % 2][j / 2 % 2 * 8 + lane / 4] = sums[j / 2 % 2][j / 4][j % 2];
  }
  __syncthreads();
  finish_tile<kRows, 16>(operands, first_row, first_feature, [&](int r, int f) {
    int sum = 0;
    for (const auto& of_warp : partial) sum += of_warp[r][f];
    return sum;
  });
}

template <class T, int kRows>
void launch_mma(Context& context, const Int8Operands<T>& operands, bool aligned) {
  const auto blocks = unsigned(ceil_div(operands.m, kRows) * ceil_div(operands.n, 16));
  launch<product_mma_kernel<T, kRows>>(context, {blocks, kThreads}, operands, aligned);
}

__global__ void __launch_bounds__(kThreads) pad_kernel(ProductInt8 args, Vector<uint32_t, 4>* padded, int64_t count) {
  const int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t row = i / ceil_div(args.k, 16);
  const int64_t column = i % ceil_div(args.k, 16) * 16;
  const int8_t* from = static_cast<const int8_t*>(args.weight.data) + row * args.k + column;
  if (i < count) padded[i] = load_ragged<16>(from, row < args.n ? int(args.k - column) : 0);
}

// A passing copy of the weight, with zeros up to whole units of 8 rows and of 16 bytes.
PitchedInt8 padded(Context& context, const ProductInt8& args) {
  PitchedInt8 result{args, round_up(args.k, 16)};
  const int64_t count = ceil_div(args.n, 8) * 8 * result.weight_pitch / 16;
  result.weight = context.allocate(context, 16 * count);
  launch<pad_kernel>(context, {unsigned(ceil_div(count, kThreads)), kThreads}, args,
                     static_cast<Vector<uint32_t, 4>*>(result.weight.data), count);
  return result;
}

}  // namespace

void product_int8(Context& context, const ProductInt8& given) {
  const Gpu gpu = use_gpu(context.device);
  const bool aligned = given.k % 16 == 0 && is_aligned(given.weight, 16);
  if (aligned && is_aligned(given.input, 16) && fits_resident_int8(gpu, given))
    return product_int8_resident(context, gpu, given);
  const bool few_rows = given.m <= 32;
  const bool as_it_is = few_rows || (aligned && (gpu.hopper || given.n % 8 == 0));
  const PitchedInt8 args = as_it_is ? PitchedInt8{given, given.k} : padded(context, given);
#ifdef BNB_HOPPER
  if (gpu.hopper && (aligned || !few_rows)) return product_int8_wgmma(context, gpu, args);
#endif
  with_dtype(args.dtype, [&]<class T>(T) {
    const Int8Operands<T> operands(context, args, gpu.multiprocessors * kRowQuantizerThreads / 32);
    launch_row_quantizer(context, gpu, operands.quantizer);
    if (few_rows) {
      return (args.m <= 8    ? launch_mma<T, 8>
              : args.m <= 16 ? launch_mma<T, 16>
                             : launch_mma<T, 32>)(context, operands, aligned);
    }
    const Buffer sums =
        context.int8_gemm(context, operands.codes, args.weight, args.m, round_up(args.n, 8), args.weight_pitch);
    const auto blocks = unsigned(ceil_div(args.m, kFinishTile) * ceil_div(args.n, kFinishTile));
    launch<finish_kernel<T>>(context, {blocks, kThreads}, operands, static_cast<const int*>(sums.data));
  });
}

}  // namespace bnb::cuda
