// Compiles the Hopper product for each of its tiles.
#include "cuda/product_4bit.h"
#include "cuda/product_wgmma.cuh"

namespace bnb::cuda {
namespace {

template <int kShape = 0>
void launch_shape(Context& context, const Gpu& gpu, const Product4& args, const WgmmaPlan& plan) {
  if constexpr (kShape < std::extent_v<decltype(kWgmmaShapes)>) {
    if (plan.shape != kShape) return launch_shape<kShape + 1>(context, gpu, args, plan);
    using Tile = WgmmaTile<kWgmmaShapes[kShape].rows, kWgmmaShapes[kShape].features>;
    Schedule schedule(args.m, args.n, ceil_div(args.k, kStep), Tile::kRows, Tile::kFeatures, plan.block_steps);
    allocate_pieces(context, schedule);
    with_format(as_grouped(args), args.weight, [&]<class F>(F) {
      using T = typename F::Element;
      const Operands<T> operands(as_grouped(args), args.weight);
      launch_wgmma<F, Tile>(context, operands, schedule, schedule.blocks());
      gather_pieces<T>(context, gpu, schedule, {operands.output, operands.bias, operands.m, operands.n});
    });
  }
}

__global__ void unpad_kernel(const uint16_t* __restrict__ padded, uint16_t* __restrict__ output, int n) {
  const int64_t row = blockIdx.x;
#pragma unroll 4
  for (int i = blockIdx.y * blockDim.x + threadIdx.x; i < n; i += gridDim.y * blockDim.x) {
    output[row * n + i] = padded[row * padded_pitch(n) + i];
  }
}

}  // namespace

void product_4bit_wgmma(Context& context, const Gpu& gpu, const Product4& args, const WgmmaPlan& plan) {
  const int64_t pitch = padded_pitch(int(args.n));
  if (pitch == args.n) return launch_shape(context, gpu, args, plan);
  Product4 padded = args;
  padded.output = context.allocate(context, 2 * args.m * pitch);
  launch_shape(context, gpu, padded, plan);
  launch<unpad_kernel>(context, {dim3(unsigned(args.m), unsigned(lesser(ceil_div(args.n, 1024), 1024))), 256},
                       static_cast<const uint16_t*>(padded.output.data), static_cast<uint16_t*>(args.output.data),
                       int(args.n));
}

}  // namespace bnb::cuda
