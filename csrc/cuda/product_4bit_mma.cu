// The mma.sync product's tile, and the height of its bands.
#include "cuda/product_4bit.h"
#include "cuda/product_4bit_mma.cuh"

namespace bnb::cuda {
namespace {

template <class Tile>
void launch_bands(Context& context, const Gpu& gpu, const Product4& args) {
  const int64_t per_tile = mma_shared_bytes<Tile>(args.m, 1) - sizeof(DecodeTables);
  const int64_t tallest = (gpu.shared_bytes - sizeof(DecodeTables)) / per_tile;
  const int64_t tiles = ceil_div(args.n, 16);
  const int64_t row_tiles = ceil_div(args.m, Tile::kRows);
  // As few waves as shared memory allows, and each of them full.
  const int64_t waves = ceil_div(ceil_div(tiles, tallest) * row_tiles, gpu.multiprocessors);
  const int64_t band_tiles = ceil_div(tiles, waves * gpu.multiprocessors / row_tiles);
  with_format(args, [&]<class F>(F) {
    launch_mma<F, Tile>(context, gpu, args, int(band_tiles), gpu.level == kSm90 ? 32768 : 0);
  });
}

}  // namespace

void product_4bit_mma(Context& context, const Gpu& gpu, const Product4& args) {
  if (args.m <= 8) return launch_bands<MmaTile<1, 16>>(context, gpu, args);
  if (args.m <= 16) return launch_bands<MmaTile<2, 16>>(context, gpu, args);
  launch_bands<MmaTile<4, 8>>(context, gpu, args);
}

}  // namespace bnb::cuda
