// The gradients of a dense layer with the decoded weight: rounding passes them straight through.
#include <torch/library.h>

#include "ops/gradients.h"
#include "ops/linear_int8.h"

namespace bnb::ops {
namespace {

at::Tensor as_matrix(const at::Tensor& tensor) { return tensor.unsqueeze(0).flatten(0, -2); }

struct LinearInt8 : torch::autograd::Function<LinearInt8> {
  static constexpr bool is_traceable = true;

  // The first three arguments repeat parts of `linear`, because autograd looks for tensors only at this level.
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input, const OptionalTensor& bias,
                            const OptionalTensor& master, const LinearInt8Call& linear, const Computed& computed) {
    const bool trains_weight = master && master->requires_grad();
    context->save_for_backward({linear.weight, trains_weight ? input : at::Tensor()});
    context->saved_data["absmax"] = linear.absmax;
    context->saved_data["has_bias"] = bias.has_value();
    return computed.output;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const at::Tensor& grad = grads[0];
    const variable_list saved = context->get_saved_variables();
    variable_list results(5);
    if (context->needs_input_grad(0)) {
      results[0] = times_decoded(grad, saved[0], context->saved_data["absmax"].toTensor(), false);
    }
    if (context->saved_data["has_bias"].toBool() && context->needs_input_grad(1)) results[1] = bias_gradient(grad);
    if (saved[1].defined()) results[2] = fastest_matmul(as_matrix(grad).t(), as_matrix(saved[1]));
    return results;
  }
};

at::Tensor linear_with_autograd(LinearInt8Call& linear) {
  at::Tensor through_input = take_tangent(linear.input);
  at::Tensor through_weight = take_tangent(linear.master);
  const at::Tensor through_bias = take_tangent(linear.bias);
  at::Tensor output = dispatch_below_autograd(linear);
  if (is_tracked(linear.input) || is_tracked(linear.bias) || is_tracked(linear.master)) {
    output =
        record<LinearInt8>(linear.input, if_defined(linear.bias), if_defined(linear.master), linear, Computed{output});
  }
  if (through_input.defined()) through_input = times_decoded(through_input, linear.weight, linear.absmax, true);
  if (through_weight.defined()) through_weight = fastest_matmul(linear.input, through_weight.t());
  set_tangent(output, {through_input, through_weight, through_bias});
  return output;
}

TORCH_LIBRARY_IMPL(bnb, Autograd, library) {
  library.impl("linear_int8", TORCH_FN(linear_int8_kernel<linear_with_autograd>));
}

}  // namespace
}  // namespace bnb::ops
