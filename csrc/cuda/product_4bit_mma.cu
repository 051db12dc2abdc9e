// The mma.sync product's tiles, and how many bands it cuts the weight into.
#include "cuda/product_4bit.h"
#include "cuda/product_4bit_mma.cuh"

namespace bnb::cuda {
namespace {

template <class Body>
auto with_tile(int rows, const Body& body) {
  return rows == 8 ? body(MmaTile<1, 16>{}) : rows == 16 ? body(MmaTile<2, 16>{}) : body(MmaTile<4, 8>{});
}

Product4 folded(Product4 args, int shift) {
  args.m <<= shift;
  args.n <<= shift;
  args.k >>= shift;
  return args;
}

// The fold that leaves the busiest multiprocessor the fewest items.
int best_fold(const Gpu& gpu, const Product4& args) {
  const auto items = [&](int shift) {
    return ceil_div(ceil_div(args.n << shift, 16), gpu.multiprocessors) * ceil_div(args.k >> shift, kStep);
  };
  int best = 0;
  for (int shift = 1; args.m << shift <= 8 && args.k % (64 << shift) == 0; ++shift) {
    // Each further piece of the input costs the loads of about two items.
    if (items(shift) + 2 * (args.m << shift) < items(best) + 2 * (args.m << best)) best = shift;
  }
  return best;
}

}  // namespace

MmaPlan plan_mma(const Gpu& gpu, const Product4& whole) {
  const int fold_shift = best_fold(gpu, whole);
  const Product4 args = folded(whole, fold_shift);
  const Strands strands = Strands::of(args.k);
  const int64_t tiles = ceil_div(strands.most_rows(args.n), 16);
  // A short weight leaves multiprocessors idle, which can take a share of the rows instead.
  const int64_t rows = ceil_div(args.m, greater(gpu.multiprocessors / (tiles * strands.count()), 1));
  const int tile_rows = rows <= 8 ? 8 : rows <= 16 ? 16 : 32;
  const int64_t blocks_of_band = ceil_div(args.m, tile_rows) * strands.count();
  const int64_t one_tile = with_tile(tile_rows, [&]<class Tile>(Tile) { return mma_shared_bytes<Tile>(args.m, 1); });
  const int64_t tallest = (gpu.shared_bytes - sizeof(DecodeTables)) / (one_tile - sizeof(DecodeTables));
  // As few waves as shared memory allows, and each of them full.
  const int64_t waves = ceil_div(ceil_div(tiles, tallest) * blocks_of_band, gpu.multiprocessors);
  return {tile_rows, int(lesser(tiles, waves * gpu.multiprocessors / blocks_of_band)), fold_shift};
}

void product_4bit_mma(Context& context, const Gpu& gpu, const Product4& whole, const MmaPlan& plan) {
  const Product4 args = folded(whole, plan.fold_shift);
  with_tile(plan.tile_rows, [&]<class Tile>(Tile) {
    with_format(as_grouped(args), args.weight, [&]<class F>(F) { launch_mma<F, Tile>(context, gpu, args, plan); });
  });
}

}  // namespace bnb::cuda
