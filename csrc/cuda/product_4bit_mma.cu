// The mma.sync product's tiles, and how many bands it cuts the weight into.
#include "cuda/product_4bit.h"
#include "cuda/product_4bit_mma.cuh"

namespace bnb::cuda {
namespace {

template <class Body>
auto with_tile(int rows, const Body& body) {
  return rows == 8 ? body(MmaTile<1, 16>{}) : rows == 16 ? body(MmaTile<2, 16>{}) : body(MmaTile<4, 8>{});
}

}  // namespace

MmaPlan plan_mma(const Gpu& gpu, const Product4& args) {
  const int64_t tiles = ceil_div(args.n, 16);
  // A short weight leaves multiprocessors idle, which can take a share of the rows instead.
  const int64_t rows = ceil_div(args.m, greater(gpu.multiprocessors / tiles, 1));
  const int tile_rows = rows <= 8 ? 8 : rows <= 16 ? 16 : 32;
  const int64_t row_tiles = ceil_div(args.m, tile_rows);
  const int64_t one_tile = with_tile(tile_rows, [&]<class Tile>(Tile) { return mma_shared_bytes<Tile>(args.m, 1); });
  const int64_t tallest = (gpu.shared_bytes - sizeof(DecodeTables)) / (one_tile - sizeof(DecodeTables));
  // As few waves as shared memory allows, and each of them full.
  const int64_t waves = ceil_div(ceil_div(tiles, tallest) * row_tiles, gpu.multiprocessors);
  return {tile_rows, int(lesser(tiles, waves * gpu.multiprocessors / row_tiles))};
}

void product_4bit_mma(Context& context, const Gpu& gpu, const Product4& args, const MmaPlan& plan) {
  with_tile(plan.tile_rows, [&]<class Tile>(Tile) {
    with_format(args, [&]<class F>(F) { launch_mma<F, Tile>(context, gpu, args, plan.bands); });
  });
}

}  // namespace bnb::cuda
