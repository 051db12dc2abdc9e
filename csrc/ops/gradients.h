// What the autograd formulas share.
#pragma once

#include <ATen/FuncTorchTLS.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/custom_function.h>

#include <utility>

namespace bnb::ops {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

inline bool is_tracked(const at::Tensor& tensor) {
  return tensor.defined() && tensor.requires_grad() && at::GradMode::is_enabled();
}

// Leaves `tensor` as its primal, and returns its forward-mode tangent. Either may be undefined.
inline at::Tensor take_tangent(at::Tensor& tensor) {
  if (!tensor.defined()) return {};
  at::Tensor tangent = tensor._fw_grad(0);
  if (tangent.defined()) tensor = tensor._fw_primal(0);
  return tangent;
}

// The output's tangent is the sum of those terms that are defined.
inline void set_tangent(const at::Tensor& output, std::initializer_list<at::Tensor> terms) {
  at::Tensor sum;
  for (const at::Tensor& term : terms) {
    if (term.defined()) sum = sum.defined() ? sum.add(term) : term;
  }
  if (sum.defined())
    output._set_fw_grad(sum.to(output.scalar_type()).expand_symint(output.sym_sizes()).contiguous(), 0, false);
}

// An output that is already computed. Autograd would take a bare tensor for an input.
struct Computed {
  at::Tensor output;
};

// Gives an output its backward node. torch.func refuses C++ functions, since in general they span its levels.
// Ours do not: an Autograd kernel runs once for each level, and their forward calls no operator.
template <class Function, class... Arguments>
at::Tensor record(const Arguments&... arguments) {
  auto& transforms = at::functorch::functorchTLSAccessor();
  auto hidden = std::exchange(transforms, nullptr);
  const auto restore = c10::make_scope_exit([&] { transforms = std::move(hidden); });
  return Function::apply(arguments...);
}

template <class Linear>
at::Tensor dispatch_below_autograd(const Linear& linear) {
  const at::AutoDispatchBelowADInplaceOrView guard;
  return linear.dispatch();
}

inline at::Tensor bias_gradient(const at::Tensor& grad) { return grad.sum_to_size_symint({grad.sym_size(-1)}); }

}  // namespace bnb::ops
