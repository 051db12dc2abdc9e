// The three families of fused 4-bit products. product_4bit.cpp chooses among them.
#pragma once

#include "cuda/device.h"

namespace bnb::cuda {

// Tensor-core kernels walk the reduction in steps of this many weights: a cache line of each row.
constexpr int kStep = 256;

// Any dtype, on fp32 units. k is a multiple of 8.
void product_4bit_fp32(Context& context, const Product4& args);

// 16-bit dtypes, on any GPU's tensor cores. k is a multiple of 32.
struct MmaPlan {
  int tile_rows;
  int bands;
};
MmaPlan plan_mma(const Gpu& gpu, const Product4& args);
void product_4bit_mma(Context& context, const Gpu& gpu, const Product4& args, const MmaPlan& plan);

// As above, on Hopper. n is a multiple of 8.
struct WgmmaShape {
  int rows;
  int features;
};
constexpr WgmmaShape kWgmmaShapes[] = {{16, 128},  {32, 128},  {64, 128}, {96, 128}, {128, 128},
                                       {192, 128}, {256, 128}, {32, 64},  {64, 64},  {128, 64}};
struct WgmmaPlan {
  int shape;  // in kWgmmaShapes
  int block_steps;
};
void product_4bit_wgmma(Context& context, const Gpu& gpu, const Product4& args, const WgmmaPlan& plan);

}  // namespace bnb::cuda
