// The products on Intel's matrix tiles.
#include "cpu/product_4bit_amx.h"
#include "cpu/product_int8.h"

namespace bnb::cpu {
namespace {

// Multiplies a whole group of weight rows at once.
struct TileDot {
  using Scope = Tiles;
  static constexpr int kBytes = 64;
  static constexpr int kTileRows = kSide;
  static constexpr int kWeightBias = 0;

  // A tile of fewer rows is narrower in memory. What is read beside it lands in sums that are dropped.
  static void multiply_group(const int8_t* weights, int64_t pitch, const int8_t* codes, int64_t depth, int64_t rows,
                             uint32_t (*sums)[kSide]) {
    for (int64_t first = 0; first < rows; first += 4 * kSide) {
      const auto height = [&](int64_t tile) { return lesser(kSide, rows - first - tile * kSide); };
      zero_sums();
      for (int64_t k = 0; k < depth; k += kBytes) {
        const auto at = [&](int64_t tile) { return codes + (first + tile * kSide) * depth + k * height(tile); };
        for (int64_t line = 0; line < kSide && first == 0; ++line)
          Avx512::prefetch(weights, kSide * (pitch + k) + 64 * line);
        _tile_loadd(4, weights + k, pitch);
        _tile_loadd(5, at(0), 4 * height(0));
        _tile_dpbssd(0, 4, 5);
        if (height(1) <= 0) continue;
        _tile_loadd(6, at(1), 4 * height(1));
        _tile_dpbssd(1, 4, 6);
        if (height(2) <= 0) continue;
        _tile_loadd(7, at(2), 4 * height(2));
        _tile_dpbssd(2, 4, 7);
        if (height(3) <= 0) continue;
        _tile_loadd(5, at(3), 4 * height(3));
        _tile_dpbssd(3, 4, 5);
      }
      Tile turned[4];
      store_sums(turned);
      order_memory();
      for (int64_t tile = 0; tile < 4 && height(tile) > 0; ++tile) {
        const Tile upright = turned[tile].transposed();
        memcpy(sums[first + tile * kSide], &upright, sizeof(upright));
      }
    }
  }
};

}  // namespace

// A few rows would leave the tiles almost empty, and on these processors fp32 is faster than the bf16 dot product.
void product_4bit_amx(Context& context, const Product4& args) {
  if (args.m < 3) return avx512_kernels.product_4bit(context, args);
  if (scale_covers_64(args)) return TileProduct<false>(context, args).run(context);
  TileProduct<true>(context, args).run(context);
}

void product_int8_amx(Context& context, const ProductInt8& args) {
  if (args.m < 16) return product_int8_vnni(context, args);
  product_int8<Avx512, TileDot>(context, args);
}

}  // namespace bnb::cpu
