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

}  // namespace bnb::cuda
