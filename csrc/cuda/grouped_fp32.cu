// The grouped product without tensor cores: for fp32 activations, bf16 on sm75, and awkward sizes.
#include "cuda/grouped.h"
#include "cuda/launch.cuh"
#include "cuda/stored_weights.cuh"

namespace bnb::cuda {
namespace {

constexpr int kSide = 64;  // routes and outputs of a tile; a thread has 4 by 4
constexpr int kDepth = 32;
constexpr int kThreads = 256;

template <class T, class Stored>
__global__ void __launch_bounds__(kThreads)
    grouped_fp32_kernel(Grouped args, const __grid_constant__ Stored stack, Routes routes) {
  __shared__ __align__(16) float activations[kDepth][kSide + 4];
  __shared__ __align__(16) float weights[kDepth][kSide + 4];
  __shared__ typename Stored::Table table;
  const int64_t outputs = args.transposed ? args.k : args.n;
  const int64_t depth = args.transposed ? args.n : args.k;
  const int64_t tile = blockIdx.x / ceil_div(outputs, kSide);
  const int64_t first_output = blockIdx.x % ceil_div(outputs, kSide) * kSide;
  if (tile >= *routes.count) return;
  const int* slots = routes.slots + tile * kSide;
  const int64_t first_row = routes.experts[tile] * args.n;
  const int own_row = threadIdx.x / 16 * 4;
  const int own_output = threadIdx.x % 16 * 4;
  const bool has_rows = slots[own_row] >= 0;
  stack.fill(table);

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
      weights[down][across] = row < args.n && column < args.k ? stack.at(table, first_row + row, column) : 0;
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

template <class Weight>
void grouped_fp32(Context& context, const Gpu& gpu, const Grouped& args, const Weight& weight) {
  const Routes routes = sort_routes(context, gpu, args, kSide);
  const Grid grid{unsigned(routes.most_tiles * ceil_div(args.transposed ? args.k : args.n, kSide)), kThreads};
  auto stack = stored(weight, args.k);
  with_dtype(args.dtype,
             [&]<class T>(T) { launch<grouped_fp32_kernel<T, decltype(stack)>>(context, grid, args, stack, routes); });
}

template void grouped_fp32(Context&, const Gpu&, const Grouped&, const Weight4&);
template void grouped_fp32(Context&, const Gpu&, const Grouped&, const WeightInt8&);

}  // namespace bnb::cuda
