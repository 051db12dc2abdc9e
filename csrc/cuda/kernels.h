// The launchers behind the CUDA backend's table.
#pragma once

#include "cuda/device.h"

namespace bnb::cuda {

void quantize_4bit(Context& context, const Quantize& args, const Codebook4& codebook);
void quantize_8bit(Context& context, const Quantize& args, Buffer map);
void dequantize_4bit(Context& context, const Dequantize4& args);
void dequantize_8bit(Context& context, const Dequantize8& args);
Route route_4bit(Context& context, const Product4& args);
void product_4bit(Context& context, const Product4& args);
void grouped_4bit(Context& context, const Grouped& args, const Weight4& weight);
void grouped_int8(Context& context, const Grouped& args, const WeightInt8& weight);
void quantize_rows(Context& context, const QuantizeInt8& args);
void quantize_columns(Context& context, const QuantizeInt8& args);
void dequantize_rows(Context& context, const DequantizeRows& args);
bool matmul_int8(Context& context, const MatmulInt8& args);
void dequantize_sums(Context& context, const DequantizeSums& args);
void product_int8(Context& context, const ProductInt8& args);
void optimizer_step(Context& context, const OptimizerStep& args);
void copy_rows(Context& context, const CopyRows& args);

void* allocate_paged(int device, int64_t bytes);
void free_paged(void* data);
void prefetch_paged(Context& context, Buffer data, int64_t bytes, bool to_host);

}  // namespace bnb::cuda
