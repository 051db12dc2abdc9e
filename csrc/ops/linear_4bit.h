// bnb::linear_4bit and bnb::linear_4bit_transposed. They share a signature, and each is the other's backward.
#pragma once

#include "ops/weight_4bit.h"

namespace bnb::ops {

struct LinearCall {
  bool transposed;
  at::Tensor input;
  WeightTensors weight;
  at::Tensor bias;  // may be undefined
  std::optional<at::ScalarType> compute_dtype;

  const char* name() const { return transposed ? "bnb::linear_4bit_transposed" : "bnb::linear_4bit"; }
  // Calls the operator through the dispatcher.
  at::Tensor dispatch() const;
};

// Gives `Kernel` the schema's signature, so that each dispatch key's kernel takes one argument.
template <at::Tensor (*Kernel)(LinearCall&), bool kTransposed>
at::Tensor linear_kernel(const at::Tensor& input, const at::Tensor& packed, const at::Tensor& absmax, c10::SymInt n,
                         c10::SymInt k, int64_t blocksize, std::string_view quant_type,
                         const OptionalTensor& nested_absmax, const OptionalTensor& nested_map,
                         const OptionalTensor& offset, const OptionalTensor& bias,
                         std::optional<at::ScalarType> compute_dtype) {
  const c10::SymInt shape[] = {std::move(n), std::move(k)};
  LinearCall call{kTransposed,
                  input,
                  {packed, {absmax, nested_absmax, nested_map, offset}, shape, blocksize, quant_type},
                  or_undefined(bias),
                  compute_dtype};
  return Kernel(call);
}

// Decodes the weight a panel at a time, and multiplies with torch's GEMM. `input` and `output` are matrices.
void multiply_by_panels(Call& call, const Product4& product, const Route& route, const at::Tensor& input,
                        const at::Tensor& bias, const at::Tensor& output);

}  // namespace bnb::ops
