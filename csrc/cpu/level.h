// Compiles every kernel for one vector type.
#pragma once

#include "cpu/columns_int8.h"
#include "cpu/dequantize.h"
#include "cpu/kernels.h"
#include "cpu/matmul_int8.h"
#include "cpu/optimizer.h"
#include "cpu/product_4bit.h"
#include "cpu/quantize.h"
#include "cpu/rows_int8.h"

namespace bnb::cpu {
namespace {

template <class V>
constexpr Kernels kernels_for() {
  return {quantize_4bit<V>, quantize_8bit<V>,   dequantize_4bit<V>,  dequantize_8bit<V>,
          product_4bit<V>,  quantize_rows<V>,   quantize_columns<V>, dequantize_rows<V>,
          matmul_by_words,  dequantize_sums<V>, optimizer_step<V>};
}

}  // namespace
}  // namespace bnb::cpu
