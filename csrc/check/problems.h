// One problem for each entry of the CPU and Metal backends, on sizes that are both whole and ragged.
#pragma once

#include "check/bench.h"

namespace bnb::check {

void quantize_4bit(Bench& bench, DType dtype);
void quantize_8bit(Bench& bench, DType dtype);
void dequantize_4bit(Bench& bench, DType dtype);
void dequantize_8bit(Bench& bench, DType dtype);
void product_4bit(Bench& bench, DType dtype);
void grouped_4bit(Bench& bench, DType dtype);
void grouped_int8(Bench& bench, DType dtype);
void quantize_rows(Bench& bench, DType dtype);
void quantize_columns(Bench& bench, DType dtype);
void dequantize_rows(Bench& bench, DType dtype);
void matmul_int8(Bench& bench, DType dtype);
void dequantize_sums(Bench& bench, DType dtype);
void product_int8(Bench& bench, DType dtype);
void optimizer_step(Bench& bench, DType dtype);

using Problem = void (*)(Bench&, DType);
constexpr Problem kProblems[] = {quantize_4bit, quantize_8bit,   dequantize_4bit, dequantize_8bit,  product_4bit,
                                 grouped_4bit,  grouped_int8,    quantize_rows,   quantize_columns, dequantize_rows,
                                 matmul_int8,   dequantize_sums, product_int8,    optimizer_step};

}  // namespace bnb::check
