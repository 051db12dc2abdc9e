// The fused 4-bit product without tensor cores: for fp32 activations, bf16 on sm75, and rows of awkward
// length.
#include "cuda/launch.cuh"
#include "cuda/product_4bit.h"
#include "cuda/vectors.cuh"

namespace bnb::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kFeatures = 4;  // weight rows of a thread block, which share each load of activations
constexpr int kWidth = 8;     // weights in a word

template <class T, int kRows>
__global__ void __launch_bounds__(kWarps * 32)
    product_fp32_kernel(Product4 args, ScaleView scales, const __grid_constant__ Codebook4 codebook) {
  __shared__ float values[16];
  __shared__ float partial[kWarps][kRows][kFeatures];
  if (threadIdx.x < 16) values[threadIdx.x] = codebook.values[threadIdx.x];
  __syncthreads();
  const int64_t first_feature = int64_t{blockIdx.x} * kFeatures;
  const int64_t first_row = blockIdx.y * kRows;
  const int words = int(args.k / kWidth);

  float sums[kRows][kFeatures] = {};
#pragma unroll 2
  for (int word = threadIdx.x; word < words; word += kWarps * 32) {
    float weights[kFeatures][kWidth];
    float scale[kFeatures];
#pragma unroll
    for (int f = 0; f < kFeatures; ++f) {
      const int64_t index = lesser(first_feature + f, args.n - 1) * words + word;
      const uint32_t codes = static_cast<const uint32_t*>(args.weight.packed.data)[index];
      scale[f] = block_scale(scales, index * kWidth >> scales.block_shift);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) weights[f][i] = values[codes >> 4 * (i ^ 1) & 15];
    }
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const T* row = static_cast<const T*>(args.input.data) + lesser(first_row + r, args.m - 1) * args.k;
      const auto x = load_floats<kWidth>(row + word * kWidth);
#pragma unroll
      for (int f = 0; f < kFeatures; ++f) {
        float dot = 0;
#pragma unroll
        for (int i = 0; i < kWidth; ++i) dot += weights[f][i] * x[i];
        sums[r][f] += dot * scale[f];
      }
    }
  }

#pragma unroll
  for (int i = 0; i < kRows * kFeatures; ++i) {
    float sum = sums[i / kFeatures][i % kFeatures];
#pragma unroll
    for (int lanes = 16; lanes > 0; lanes /= 2) sum += __shfl_xor_sync(kAllLanes, sum, lanes);
    if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32][i / kFeatures][i % kFeatures] = sum;
  }
  __syncthreads();
  const int r = threadIdx.x / kFeatures;
  const int f = threadIdx.x % kFeatures;
  if (r >= kRows || first_row + r >= args.m || first_feature + f >= args.n) return;
  float sum = args.bias.data != nullptr ? float(static_cast<const T*>(args.bias.data)[first_feature + f]) : 0.0F;
  for (const auto& of_warp : partial) sum += of_warp[r][f];
  static_cast<T*>(args.output.data)[(first_row + r) * args.n + first_feature + f] = T(sum);
}

template <int kRows>
void launch_rows(Context& context, const Product4& args) {
  const dim3 blocks(unsigned(ceil_div(args.n, kFeatures)), unsigned(ceil_div(args.m, kRows)));
  with_dtype(args.dtype, [&]<class T>(T) {
    launch<product_fp32_kernel<T, kRows>>(context, {blocks, kWarps * 32}, args, view_of(args.weight.scales),
                                          *args.weight.codebook);
  });
}

}  // namespace

void product_4bit_fp32(Context& context, const Product4& args) {
  constexpr decltype(&launch_rows<1>) launchers[] = {launch_rows<1>, launch_rows<2>, launch_rows<3>,
                                                     launch_rows<4>, launch_rows<5>, launch_rows<6>};
  // As few tiles as can be, all about as full.
  launchers[ceil_div(args.m, ceil_div(args.m, std::ssize(launchers))) - 1](context, args);
}

}  // namespace bnb::cuda
