// The Hopper product's tile, and how its steps are shared out.
#include "cuda/product_4bit.h"
#include "cuda/product_4bit_wgmma.cuh"

namespace bnb::cuda {
namespace {

template <class Tile>
void launch_tile(Context& context, const Gpu& gpu, const Product4& args) {
  const int64_t tiles = ceil_div(args.m, Tile::kRows) * ceil_div(args.n, Tile::kFeatures);
  const int64_t steps = ceil_div(args.k, kStep);
  const int64_t block_steps = 2 * tiles > gpu.multiprocessors ? steps * ceil_div(tiles, gpu.multiprocessors)
                                                              : ceil_div(steps, gpu.multiprocessors / tiles);
  with_format(args, [&]<class F>(F) { launch_wgmma<F, Tile>(context, gpu, args, int(block_steps), 256); });
}

}  // namespace

void product_4bit_wgmma(Context& context, const Gpu& gpu, const Product4& args) {
  if (args.m <= 16) return launch_tile<WgmmaTile<16, 2, 256, 2, 108, 96>>(context, gpu, args);
  if (args.m <= 32) return launch_tile<WgmmaTile<32, 2, 256, 2, 132, 128>>(context, gpu, args);
  if (args.m <= 64) return launch_tile<WgmmaTile<64, 2, 256, 2>>(context, gpu, args);
  if (args.m <= 128) return launch_tile<WgmmaTile<128, 2, 128, 2>>(context, gpu, args);
  launch_tile<WgmmaTile<256, 2, 64, 1, 226>>(context, gpu, args);
}

}  // namespace bnb::cuda
