// The gradient for the input. The weight is a constant, and is saved as it is stored.
#include <torch/library.h>

#include "ops/gradients.h"
#include "ops/grouped_linear_int8.h"

namespace bnb::ops {
namespace {

struct GroupedLinearInt8 : torch::autograd::Function<GroupedLinearInt8> {
  static constexpr bool is_traceable = true;

  static at::Tensor forward(AutogradContext* context, const at::Tensor& /*input*/, const GroupedInt8Call& linear,
                            const Computed& computed) {
    context->save_for_backward({linear.routes, linear.weight});
    context->saved_data["absmax"] = linear.absmax;
    context->saved_data["transposed"] = linear.transposed;
    return computed.output;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list stored = context->get_saved_variables();
    auto& saved = context->saved_data;
    const GroupedInt8Call twin{!saved["transposed"].toBool(), grads[0], stored[0], stored[1],
                               saved["absmax"].toTensor(),    0};
    return {twin.dispatch(), {}, {}};
  }
};

at::Tensor linear_with_autograd(GroupedInt8Call& linear) {
  const at::Tensor tangent = take_tangent(linear.input);
  at::Tensor output = dispatch_below_autograd(linear);
  if (is_tracked(linear.input)) output = record<GroupedLinearInt8>(linear.input, linear, Computed{output});
  if (tangent.defined()) {
    linear.input = tangent;
    set_tangent(output, {linear.dispatch()});
  }
  return output;
}

TORCH_LIBRARY_IMPL(bnb, Autograd, library) {
  for_each_grouped_int8<linear_with_autograd>([&](const char* name, auto function) { library.impl(name, function); });
}

}  // namespace
}  // namespace bnb::ops
