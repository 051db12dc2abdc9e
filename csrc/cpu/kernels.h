// The kernels of one instruction set. Each of the level_*.cpp files compiles the same templates into one
// table.
#pragma once

#include "backend.h"

namespace bnb::cpu {

// The fused product keeps a tile's sums on the stack.
constexpr int64_t kMaxFusedRows = 64;

struct Kernels {
  decltype(Backend::quantize_4bit) quantize_4bit;
  decltype(Backend::quantize_8bit) quantize_8bit;
  decltype(Backend::dequantize_4bit) dequantize_4bit;
  decltype(Backend::dequantize_8bit) dequantize_8bit;
  decltype(Backend::product_4bit) product_4bit;
};

extern const Kernels scalar_kernels;
extern const Kernels avx2_kernels;
extern const Kernels avx512_kernels;
extern const Kernels avx512bf16_kernels;

}  // namespace bnb::cpu
