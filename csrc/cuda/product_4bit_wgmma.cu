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
    Schedule schedule(args.m, args.n, args.k, Tile::kRows, Tile::kFeatures, plan.block_steps);
    allocate_pieces(context, schedule);
    with_format(as_grouped(args), args.weight, [&]<class F>(F) {
      using T = typename F::Element;
      const Operands<T> operands(context, as_grouped(args), args.weight);
      launch_wgmma<F, Tile>(context, operands, schedule, schedule.blocks());
      gather_pieces<T>(context, gpu, schedule, {operands.output, operands.bias, operands.m, operands.n});
    });
  }
}

}  // namespace

void product_4bit_wgmma(Context& context, const Gpu& gpu, const Product4& args, const WgmmaPlan& plan) {
  with_stranded_results(context, {Strands::of(args.k), int(args.n)}, args.m, args.output, [&](const Buffer& results) {
    Product4 product = args;
    product.output = results;
    launch_shape(context, gpu, product, plan);
  });
}

}  // namespace bnb::cuda
