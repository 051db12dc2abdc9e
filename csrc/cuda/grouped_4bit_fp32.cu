// The grouped product without tensor cores: for fp32 activations, bf16 on sm75, and awkward sizes.
#include "cuda/grouped_4bit.h"
#include "cuda/launch.cuh"
#include "cuda/vectors.cuh"

namespace bnb::cuda {
namespace {

constexpr int kSide = 64;  // routes and outputs of a tile; a thread has 4 by 4
constexpr int kDepth = 32;
constexpr int kThreads = 256;

template <class T>
__global__ void __launch_bounds__(kThreads)
    grouped_fp32_kernel(Product4 args, ScaleView scales, const __grid_constant__ Codebook4 codebook, Routes routes) {
  __shared__ __align__(16) float activations[kDepth][kSide + 4];
  __shared__ __align__(16) float weights[kDepth][kSide + 4];
  __shared__ float values[16];
  const int64_t outputs = args.transposed ? args.k : args.n;
  const int64_t depth = args.transposed ? args.n : args.k;
  const int64_t tile = blockIdx.x / ceil_div(outputs, kSide);
  const int64_t first_output = blockIdx.x % ceil_div(outputs, kSide) * kSide;
  if (tile >= *routes.count) return;
  const int* slots = routes.slots + tile * kSide;
  const int64_t first_element = routes.experts[tile] * args.n * args.k;
  const int own_row = threadIdx.x / 16 * 4;
  const int own_output = threadIdx.x % 16 * 4;
  const bool has_rows = slots[own_row] >= 0;
  if (threadIdx.x < 16) values[threadIdx.x] = codebook.values[threadIdx.x];

  float sums[4][4] = {};
  for (int64_t first = 0; first < depth; first += kDepth) {
    __syncthreads();
#pragma unroll
    for (int i = threadIdx.x; i < kSide * kDepth; i += kThreads) {
      const int route = slots[i / kDepth];
      const int64_t at = first + i % kDepth;
      activations[i % kDepth][i / kDepth] =
          route >= 0 && at < depth ? float(static_cast<const T*>(args.input.data)[route / routes.fan * depth + at]) : 0;
      // Neighbouring threads decode neighbouring weights.
      const int down = args.transposed ? i / kSide : i % kDepth;
      const int across = args.transposed ? i % kSide : i / kDepth;
      const int64_t row = args.transposed ? first + down : first_output + across;
      const int64_t column = args.transposed ? first_output + across : first + down;
      const int64_t element = first_element + row * args.k + column;
      weights[down][across] =
          row < args.n && column < args.k
              ? values[code_in_byte(static_cast<const uint8_t*>(args.weight.packed.data)[element / 2], element)] *
                    block_scale(scales, element >> scales.block_shift)
              : 0;
    }
    __syncthreads();
    if (!has_rows) continue;
    // Short runs are summed apart, since one long chain would lose fp32's accuracy.
    float run[4][4] = {};
#pragma unroll 8
    for (int down = 0; down < kDepth; ++down) {
      const auto x = load_floats<4>(&activations[down][own_row]);
      const auto w = load_floats<4>(&weights[down][own_output]);
#pragma unroll
      for (int i = 0; i < 16; ++i) run[i / 4][i % 4] += x[i / 4] * w[i % 4];
    }
#pragma unroll
    for (int i = 0; i < 16; ++i) sums[i / 4][i % 4] += run[i / 4][i % 4];
  }
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const int route = slots[own_row + i / 4];
    const int64_t output = first_output + own_output + i % 4;
    if (route >= 0 && output < outputs)
      static_cast<T*>(args.output.data)[route * outputs + output] = T(sums[i / 4][i % 4]);
  }
}

}  // namespace

void grouped_4bit_fp32(Context& context, const Gpu& gpu, const Grouped4& args) {
  const Product4& product = args.product;
  const Routes routes = sort_routes(context, gpu, args, kSide);
  const Grid grid{unsigned(routes.most_tiles * ceil_div(product.transposed ? product.k : product.n, kSide)), kThreads};
  with_dtype(product.dtype, [&]<class T>(T) {
    launch<grouped_fp32_kernel<T>>(context, grid, product, view_of(product.weight.scales), *product.weight.codebook,
                                   routes);
  });
}

}  // namespace bnb::cuda
