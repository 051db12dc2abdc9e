// What the grouped products share.
#pragma once

#include <c10/util/FunctionRef.h>

#include "ops/call.h"

namespace bnb::ops {

// `shape` is the stack's. Returns the output's shape.
c10::SymDimVector check_routes(const char* op, const at::Tensor& input, const at::Tensor& routes,
                               c10::SymIntArrayRef shape, bool transposed);

// One grouped product of checked tensors, none of them empty. The input is dense and aligned.
class RoutedProduct {
 public:
  RoutedProduct(const at::Tensor& input, const at::Tensor& routes, c10::SymIntArrayRef shape, bool transposed,
                const at::Tensor& output);

  Grouped arguments() const;
  // For a device whose routes the host can read. `multiply(expert, rows)` returns their results.
  void expert_by_expert(c10::function_ref<at::Tensor(int64_t, const at::Tensor&)> multiply) const;

 private:
  const at::Tensor& input_;
  at::Tensor routes_;
  c10::IntArrayRef shape_;
  bool transposed_;
  const at::Tensor& output_;
};

}  // namespace bnb::ops
