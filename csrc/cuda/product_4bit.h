// The families of fused 4-bit products. product_4bit.cpp chooses among them.
#pragma once

#include "cuda/device.h"
#include "cuda/strands.h"

namespace bnb::cuda {

inline bool has_tensor_cores(const Gpu& gpu, DType dtype) {
  return dtype == DType::f16 || (dtype == DType::bf16 && gpu.level > kSm75);
}

// Whether a matrix can be read 16 bytes at a time, with 32-bit indices.
inline bool is_addressable(const void* data, int64_t rows, int64_t columns) {
  return rows * columns < int64_t{1} << 36 && greater(rows, columns) < 1 << 28 &&
         reinterpret_cast<uintptr_t>(data) % 16 == 0;
}

// Whether each strand has a row, and a row of each together are still addressable.
inline bool has_strands(int64_t n, int64_t k) { return n >= Strands::of(k).count() && k < 1 << 26; }

// Any dtype and any k, on fp32 units, for a few rows. Routes share no work, and there are fewer than 2^16.
void product_4bit_fp32(Context& context, const Grouped& args, const Weight4& weight);

// Any sizes, alignment and direction, with or without routes. `Weight` is Weight4 or WeightInt8.
template <class Weight>
void tiles_mma(Context& context, const Gpu& gpu, const Grouped& args, const Weight& weight);
template <class Weight>
void tiles_fp32(Context& context, const Gpu& gpu, const Grouped& args, const Weight& weight);
template <class Weight>
void multiply_tiles(Context& context, const Gpu& gpu, const Grouped& args, const Weight& weight) {
  (has_tensor_cores(gpu, args.dtype) ? tiles_mma<Weight> : tiles_fp32<Weight>)(context, gpu, args, weight);
}

// 16-bit dtypes, on any GPU's tensor cores.
struct MmaPlan {
  int tile_rows;
  int bands;  // of each strand
  // With few rows, each row of the weight and of the input can be read as 2^fold_shift shorter ones. The tensor cores
  // have columns to spare for that, and the smaller tiles spread more evenly over the multiprocessors.
  int fold_shift;
};
MmaPlan plan_mma(const Gpu& gpu, const Product4& args);
void product_4bit_mma(Context& context, const Gpu& gpu, const Product4& args, const MmaPlan& plan);

// As above, on Hopper.
struct WgmmaShape {
  int rows;
  int features;
};
constexpr WgmmaShape kWgmmaShapes[] = {{16, 128},  {32, 128},  {48, 128}, {64, 128}, {96, 128}, {128, 128}, {144, 128},
                                       {192, 128}, {256, 128}, {32, 64},  {48, 64},  {64, 64},  {96, 64},   {128, 64}};
struct WgmmaPlan {
  int shape;  // in kWgmmaShapes
  int block_steps;
};
void product_4bit_wgmma(Context& context, const Gpu& gpu, const Product4& args, const WgmmaPlan& plan);

}  // namespace bnb::cuda
