// What the autograd formulas share.
#pragma once

#include <torch/csrc/autograd/custom_function.h>

namespace bnb::ops {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// Forward-mode tangents also enter the node, which refuses them. Skipping it would drop them silently.
inline bool is_tracked(const at::Tensor& tensor) {
  return tensor.defined() && ((tensor.requires_grad() && at::GradMode::is_enabled()) || tensor._fw_grad(0).defined());
}

template <class Linear>
at::Tensor dispatch_below_autograd(const Linear& linear) {
  const at::AutoDispatchBelowADInplaceOrView guard;
  return linear.dispatch();
}

inline at::Tensor bias_gradient(const at::Tensor& grad) { return grad.sum_to_size_symint({grad.sym_size(-1)}); }

}  // namespace bnb::ops
