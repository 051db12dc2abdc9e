// bnb::linear_int8.
#pragma once

#include "ops/call.h"

namespace bnb::ops {

struct LinearInt8Call {
  at::Tensor input;
  const at::Tensor& weight;
  const at::Tensor& absmax;
  double threshold;
  at::Tensor bias;    // may be undefined
  at::Tensor master;  // optional: the float weight that `weight` was made from, which gets its gradient

  // Calls the operator through the dispatcher.
  at::Tensor dispatch() const;
};

// Gives `Kernel` the schema's signature, so that each dispatch key's kernel takes one argument.
template <at::Tensor (*Kernel)(LinearInt8Call&)>
at::Tensor linear_int8_kernel(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& absmax,
                              double threshold, const OptionalTensor& bias, const OptionalTensor& master) {
  LinearInt8Call call{input, weight, absmax, threshold, or_undefined(bias), or_undefined(master)};
  return Kernel(call);
}

// Multiplies in the gemm_dtype of `left`, and returns the dtype of `left`.
at::Tensor fastest_matmul(const at::Tensor& left, const at::Tensor& right);

// `input @ W`, or `input @ W.T`, with nothing quantized but the weight.
at::Tensor times_decoded(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& absmax, bool transposed);

}  // namespace bnb::ops
