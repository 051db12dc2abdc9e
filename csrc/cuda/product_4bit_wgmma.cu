// Compiles the Hopper product for each of its tiles.
#include "cuda/product_4bit.h"
#include "cuda/product_4bit_wgmma.cuh"

namespace bnb::cuda {
namespace {

template <int kShape = 0>
void launch_shape(Context& context, const Gpu& gpu, const Product4& args, const WgmmaPlan& plan) {
  if constexpr (kShape < std::extent_v<decltype(kWgmmaShapes)>) {
    if (plan.shape != kShape) return launch_shape<kShape + 1>(context, gpu, args, plan);
    using Tile = WgmmaTile<kWgmmaShapes[kShape].rows, kWgmmaShapes[kShape].features>;
    with_format(args, [&]<class F>(F) { launch_wgmma<F, Tile>(context, gpu, args, plan.block_steps); });
  }
}

}  // namespace

void product_4bit_wgmma(Context& context, const Gpu& gpu, const Product4& args, const WgmmaPlan& plan) {
  launch_shape(context, gpu, args, plan);
}

}  // namespace bnb::cuda
