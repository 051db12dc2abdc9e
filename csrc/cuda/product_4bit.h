// The three families of fused 4-bit products. product_4bit.cpp chooses among them.
#pragma once

#include "cuda/device.h"

namespace bnb::cuda {

// Any dtype, on fp32 units. k is a multiple of 8.
void product_4bit_fp32(Context& context, const Product4& args);
// 16-bit dtypes, on any GPU's tensor cores. k is a multiple of 32.
void product_4bit_mma(Context& context, const Gpu& gpu, const Product4& args);
// As above, on Hopper. n is a multiple of 8.
void product_4bit_wgmma(Context& context, const Gpu& gpu, const Product4& args);

}  // namespace bnb::cuda
