// The kernels of one instruction set. Each of the level_*.cpp files compiles the same templates into one
// table.
#pragma once

#include "backend.h"

namespace bnb::cpu {

// The fused product takes so many rows at a time, and keeps their sums on the stack.
constexpr int64_t kMaxFusedRows = 64;
constexpr int kTileGroup = 32;  // features that a thread takes at a time, on AMX

struct Kernels {
  decltype(Backend::quantize_4bit) quantize_4bit;
  decltype(Backend::quantize_8bit) quantize_8bit;
  decltype(Backend::dequantize_4bit) dequantize_4bit;
  decltype(Backend::dequantize_8bit) dequantize_8bit;
  decltype(Backend::product_4bit) product_4bit;
  decltype(Backend::quantize_rows) quantize_rows;
  decltype(Backend::quantize_columns) quantize_columns;
  decltype(Backend::dequantize_rows) dequantize_rows;
  void (*matmul_int8)(Context&, const MatmulInt8&);
  decltype(Backend::dequantize_sums) dequantize_sums;
  decltype(Backend::optimizer_step) optimizer_step;
};

extern const Kernels scalar_kernels;
extern const Kernels avx2_kernels;
extern const Kernels avx512_kernels;
extern const Kernels neon_kernels;

// Products for one dot instruction each.
void product_4bit_bf16(Context& context, const Product4& args);  // in blocks of 64 or more
void product_4bit_amx(Context& context, const Product4& args);   // the same
void product_int8_amx(Context& context, const ProductInt8& args);
void product_int8_scalar(Context& context, const ProductInt8& args);
void product_int8_avx2(Context& context, const ProductInt8& args);
void product_int8_vnni(Context& context, const ProductInt8& args);
void product_int8_neon(Context& context, const ProductInt8& args);
void product_int8_neondot(Context& context, const ProductInt8& args);

static inline bool blocks_reach_64(const Product4& args) { return args.weight.scales.block_shift >= 6; }
static inline bool scale_covers_64(const Product4& args) { return args.k % 64 == 0 && blocks_reach_64(args); }

}  // namespace bnb::cpu
