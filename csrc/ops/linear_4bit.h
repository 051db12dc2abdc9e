// bnb::linear_4bit and bnb::grouped_linear_4bit. Each has a transposed twin of the same signature, and twins are
// each other's backward.
#pragma once

#include <c10/core/CompileTimeFunctionPointer.h>

#include "ops/weight_4bit.h"

namespace bnb::ops {

struct LinearCall {
  bool transposed;
  at::Tensor input;
  WeightTensors weight;
  at::Tensor bias;  // may be undefined
  std::optional<at::ScalarType> compute_dtype;
  at::Tensor routes;  // defined if the weight is a stack of experts

  const char* name() const {
    if (routes.defined()) return transposed ? "bnb::grouped_linear_4bit_transposed" : "bnb::grouped_linear_4bit";
    return transposed ? "bnb::linear_4bit_transposed" : "bnb::linear_4bit";
  }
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
                  compute_dtype,
                  {}};
  return Kernel(call);
}

template <at::Tensor (*Kernel)(LinearCall&), bool kTransposed>
at::Tensor grouped_kernel(const at::Tensor& input, const at::Tensor& routes, const at::Tensor& packed,
                          const at::Tensor& absmax, c10::SymInt experts, c10::SymInt n, c10::SymInt k,
                          int64_t blocksize, std::string_view quant_type, const OptionalTensor& nested_absmax,
                          const OptionalTensor& nested_map, const OptionalTensor& offset,
                          std::optional<at::ScalarType> compute_dtype) {
  const c10::SymInt shape[] = {std::move(experts), std::move(n), std::move(k)};
  LinearCall call{
      kTransposed, input,         {packed, {absmax, nested_absmax, nested_map, offset}, shape, blocksize, quant_type},
      {},          compute_dtype, routes};
  return Kernel(call);
}

// Calls `add(name, function)` for each of the four operators.
template <at::Tensor (*Kernel)(LinearCall&), class Add>
void for_each_linear(const Add& add) {
  add("linear_4bit", TORCH_FN((linear_kernel<Kernel, false>)));
  add("linear_4bit_transposed", TORCH_FN((linear_kernel<Kernel, true>)));
  add("grouped_linear_4bit", TORCH_FN((grouped_kernel<Kernel, false>)));
  add("grouped_linear_4bit_transposed", TORCH_FN((grouped_kernel<Kernel, true>)));
}

// Fused, or else by decoding the weight a panel at a time for torch's GEMM. The tensors are those of `product`.
void multiply(Call& call, const Product4& product, const at::Tensor& input, const at::Tensor& bias,
              const at::Tensor& output);

}  // namespace bnb::ops
