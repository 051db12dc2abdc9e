// The fused 4-bit product of few rows without tensor cores: for fp32 activations, bf16 on sm75, and ragged weights of
// very few rows.
#include <iterator>
#include <numeric>

#include "cuda/launch.cuh"
#include "cuda/product_4bit.h"
#include "cuda/vectors.cuh"

namespace bnb::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kFeatures = 4;  // weight rows of a thread block, which share each load of activations
constexpr int kWidth = 8;     // weights in a word

// A ragged row starts inside a word, `lead` weights in. Rows that are `period` apart have the same lead.
template <class T, int kRows, bool kRagged>
__global__ void __launch_bounds__(kWarps * 32)
    product_fp32_kernel(Grouped args, const uint8_t* packed, ScaleView scales, int period,
                        const __grid_constant__ Codebook4 codebook) {
  __shared__ float values[16];
  __shared__ float partial[kWarps][kRows][kFeatures];
  if (threadIdx.x < 16) values[threadIdx.x] = codebook.values[threadIdx.x];
  __syncthreads();
  const int apart = kRagged ? period : 1;
  const int64_t first_feature = int64_t{blockIdx.x / apart} * kFeatures * apart + blockIdx.x % apart;
  const int64_t first_row = blockIdx.y * kRows;
  const bool routed = kRows == 1 && args.routes.data != nullptr;
  const uint64_t expert = routed ? static_cast<const int64_t*>(args.routes.data)[first_row] : 0;
  const int64_t start = (expert * args.n + first_feature) * args.k;
  const int lead = kRagged ? int(start % kWidth) : 0;
  const int words = expert < args.experts && first_feature < args.n ? int(ceil_div(lead + args.k, kWidth)) : 0;
  const int64_t bytes = ceil_div(args.experts * args.n * args.k, 2);

  float sums[kRows][kFeatures] = {};
#pragma unroll 2
  for (int word = threadIdx.x; word < words; word += kWarps * 32) {
    float weights[kFeatures][kWidth];
    float scale[kFeatures];
#pragma unroll
    for (int f = 0; f < kFeatures; ++f) {
      const int64_t index =
          uint64_t(start + (first_feature + f * apart < args.n ? f * apart * args.k : 0)) / kWidth + word;
      const uint8_t* from = packed + 4 * index;
      const uint32_t codes = kRagged && 4 * index + 4 > bytes ? load_ragged<4>(from, int(bytes % 4))[0]
                                                              : *reinterpret_cast<const uint32_t*>(from);
      scale[f] = block_scale(scales, index * kWidth >> scales.block_shift);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) weights[f][i] = values[codes >> 4 * (i ^ 1) & 15];
    }
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const int64_t source = routed ? blockIdx.y / uint32_t(args.fan) : lesser(first_row + r, args.m - 1);
      const T* row = static_cast<const T*>(args.input.data) + source * args.k;
      const int column = word * kWidth - lead;
      Vector<float, kWidth> x;
      if constexpr (kRagged) {
#pragma unroll
        for (int i = 0; i < kWidth; ++i) x[i] = uint32_t(column + i) < uint32_t(args.k) ? float(row[column + i]) : 0.0F;
      } else {
        x = load_floats<kWidth>(row + column);
      }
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
    const float sum = warp_sum(sums[i / kFeatures][i % kFeatures]);
    if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32][i / kFeatures][i % kFeatures] = sum;
  }
  __syncthreads();
  const int r = threadIdx.x / kFeatures;
  const int f = threadIdx.x % kFeatures;
  const int64_t feature = first_feature + f * apart;
  if (r >= kRows || first_row + r >= args.m || feature >= args.n) return;
  float sum = args.bias.data != nullptr ? float(static_cast<const T*>(args.bias.data)[feature]) : 0.0F;
  for (const auto& of_warp : partial) sum += of_warp[r][f];
  static_cast<T*>(args.output.data)[(first_row + r) * args.n + feature] = T(sum);
}

template <int kRows>
void launch_rows(Context& context, const Grouped& args, const Weight4& weight) {
  const int period = int(kWidth / std::gcd(args.k, kWidth));
  const Grid grid{dim3(unsigned(ceil_div(args.n, kFeatures * period) * period), unsigned(ceil_div(args.m, kRows))),
                  kWarps * 32};
  with_dtype(args.dtype, [&]<class T>(T) {
    const auto run = [&]<bool kRagged> {
      launch<product_fp32_kernel<T, kRows, kRagged>>(context, grid, args,
                                                     static_cast<const uint8_t*>(weight.packed.data),
                                                     view_of(weight.scales), period, *weight.codebook);
    };
    period > 1 ? run.template operator()<true>() : run.template operator()<false>();
  });
}

}  // namespace

void product_4bit_fp32(Context& context, const Grouped& args, const Weight4& weight) {
  constexpr decltype(&launch_rows<1>) launchers[] = {launch_rows<1>, launch_rows<2>, launch_rows<3>,
                                                     launch_rows<4>, launch_rows<5>, launch_rows<6>};
  launchers[args.routes.data != nullptr ? 0 : even_share(args.m, std::ssize(launchers)) - 1](context, args, weight);
}

}  // namespace bnb::cuda
