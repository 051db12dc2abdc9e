// Estimates of a product's time on Hopper, in microseconds, for choosing among kernels and tiles.
// The constants were fitted on an H100 to weights from 1536x1536 to 28672x8192, at 1 to 1024 rows, and those for
// strands and panels to random weights of 256 to 16384 rows and columns.
#pragma once

#include "cuda/grouped.h"
#include "cuda/product_4bit.h"

namespace bnb::cuda {

struct WgmmaChoice {
  WgmmaPlan plan;
  double time;
};

WgmmaChoice best_wgmma(const Gpu& gpu, const Product4& args);
// The rows of the best tile, for experts that have so many rows on average.
int best_grouped_rows(double rows_of_expert);

constexpr int kInt8WgmmaRows[] = {16, 32, 48, 64, 96, 128, 144, 192, 256};
WgmmaShape best_int8_shape(const Gpu& gpu, const ProductInt8& args);

double mma_time(const Gpu& gpu, const Product4& args, const MmaPlan& plan);

// For a weight of one strand, and over 128 rows.
bool wgmma_beats_panels(const Gpu& gpu, const Product4& args);
// For a weight of several strands.
bool strands_beat_panels(const Gpu& gpu, const Product4& args);

}  // namespace bnb::cuda
