// The four families of grouped 4-bit products, and the sorting that they share. grouped_4bit.cpp chooses among them.
#pragma once

#include "cuda/product_4bit.h"

namespace bnb::cuda {

// The routes, sorted into tiles of one expert each. Only the device knows how many tiles there are.
struct Routes {
  int* count;
  int* experts;  // of each tile
  int* slots;    // [tile][tile_rows]: a route, which is a row of the output, or -1 after the tile's last
  int tile_rows;
  int most_tiles;
  int fan;
};

// It also zeroes the output of routes that have no expert.
Routes sort_routes(Context& context, const Gpu& gpu, const Grouped4& args, int tile_rows);
// The input row of each slot. Rows are whole units of 16 bytes.
Buffer gather_rows(Context& context, const Gpu& gpu, const Grouped4& args, const Routes& routes);

// How many experts have a route, if routes are drawn evenly.
double experts_reached(const Grouped4& args);

// All experts' matrices as one.
inline Product4 stacked(const Grouped4& args) {
  Product4 product = args.product;
  product.n *= args.experts;
  return product;
}

// Any dtype, sizes and direction.
void grouped_4bit_fp32(Context& context, const Gpu& gpu, const Grouped4& args);
// The rest need a 16-bit dtype, and k a multiple of 32. This one is forward only, for few rows an expert.
void grouped_4bit_mma(Context& context, const Gpu& gpu, const Grouped4& args);
// Either direction. n is a multiple of 8.
void grouped_4bit_tiled(Context& context, const Gpu& gpu, const Grouped4& args);
// Forward, on Hopper. n is a multiple of 8.
constexpr int kGroupedWgmmaRows[] = {32, 64, 128, 256};
void grouped_4bit_wgmma(Context& context, const Gpu& gpu, const Grouped4& args, int tile_rows);

}  // namespace bnb::cuda
