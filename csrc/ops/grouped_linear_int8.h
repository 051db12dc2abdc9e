// bnb::grouped_linear_int8 and its transposed twin, which are each other's backward.
#pragma once

#include <c10/core/CompileTimeFunctionPointer.h>

#include "ops/call.h"

namespace bnb::ops {

struct GroupedInt8Call {
  bool transposed;
  at::Tensor input;
  const at::Tensor& routes;
  const at::Tensor& weight;
  const at::Tensor& absmax;
  double threshold;

  const char* name() const { return transposed ? "bnb::grouped_linear_int8_transposed" : "bnb::grouped_linear_int8"; }
  // Calls the operator through the dispatcher.
  at::Tensor dispatch() const;
};

// Gives `Kernel` the schema's signature, so that each dispatch key's kernel takes one argument.
template <at::Tensor (*Kernel)(GroupedInt8Call&), bool kTransposed>
at::Tensor grouped_int8_kernel(const at::Tensor& input, const at::Tensor& routes, const at::Tensor& weight,
                               const at::Tensor& absmax, double threshold) {
  GroupedInt8Call call{kTransposed, input, routes, weight, absmax, threshold};
  return Kernel(call);
}

// Calls `add(name, function)` for both operators.
template <at::Tensor (*Kernel)(GroupedInt8Call&), class Add>
void for_each_grouped_int8(const Add& add) {
  add("grouped_linear_int8", TORCH_FN((grouped_int8_kernel<Kernel, false>)));
  add("grouped_linear_int8_transposed", TORCH_FN((grouped_int8_kernel<Kernel, true>)));
}

}  // namespace bnb::ops
