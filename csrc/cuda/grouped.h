// The grouped products that decode into registers, and the sorting of routes. grouped.cpp chooses among them.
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
Routes sort_routes(Context& context, const Gpu& gpu, const Grouped& args, int tile_rows);
// The input row of each slot, for each of `copies` inputs that stand one after another. Rows are whole units of 16
// bytes.
Buffer gather_rows(Context& context, const Gpu& gpu, const Routes& routes, const void* input, int64_t rows,
                   int64_t row_bytes, int copies);

// How many experts have a route, if routes are drawn evenly.
double experts_reached(const Grouped& args);

// Both are forward only, and need a 16-bit dtype. This one is for few rows an expert.
void grouped_4bit_mma(Context& context, const Gpu& gpu, const Grouped& args, const Weight4& weight);
// On Hopper. For int8, k is a multiple of 16.
constexpr int kGroupedWgmmaRows[] = {32, 64, 128, 256};
template <class Weight>
void grouped_wgmma(Context& context, const Gpu& gpu, const Grouped& args, const Weight& weight, int tile_rows);

}  // namespace bnb::cuda
