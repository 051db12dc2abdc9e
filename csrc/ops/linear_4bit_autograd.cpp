// Gradients for the input and the bias. The weight is a constant, and is saved as it is stored.
#include <torch/library.h>

#include "ops/gradients.h"
#include "ops/linear_4bit.h"

namespace bnb::ops {
namespace {

struct Linear4bit : torch::autograd::Function<Linear4bit> {
  // Compiled autograd may trace the backward, which calls only registered operators.
  static constexpr bool is_traceable = true;

  // The first two arguments repeat parts of `linear`, because autograd looks for tensors only at this level.
  static at::Tensor forward(AutogradContext* context, const at::Tensor& /*input*/, const OptionalTensor& bias,
                            const LinearCall& linear, const Computed& computed) {
    const WeightTensors& weight = linear.weight;
    const ScaleTensors& scales = weight.scales;
    context->save_for_backward({weight.packed, linear.routes});
    auto& saved = context->saved_data;
    // Not as saved variables: under checkpointing each of those costs three calls into Python.
    saved["absmax"] = scales.absmax;
    saved["nested_absmax"] = if_defined(scales.nested_absmax);
    saved["nested_map"] = if_defined(scales.nested_map);
    saved["offset"] = if_defined(scales.offset);
    saved["transposed"] = linear.transposed;
    saved["shape"] = weight.shape;
    saved["blocksize"] = weight.blocksize;
    saved["quant_type"] = std::string(weight.quant_type);
    saved["compute_dtype"] = linear.compute_dtype;
    saved["has_bias"] = bias.has_value();
    return computed.output;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const at::Tensor& grad = grads[0];
    auto& saved = context->saved_data;
    variable_list results(4);
    if (context->needs_input_grad(0)) {
      const variable_list stored = context->get_saved_variables();
      const std::vector<c10::SymInt> shape = saved["shape"].toSymIntVector();
      const auto nesting = [&](const char* name) { return saved[name].toOptional<at::Tensor>(); };
      const WeightTensors weight{
          stored[0],
          {saved["absmax"].toTensor(), nesting("nested_absmax"), nesting("nested_map"), nesting("offset")},
          shape,
          saved["blocksize"].toInt(),
          saved["quant_type"].toStringView()};
      const auto compute_dtype = saved["compute_dtype"].toOptional<at::ScalarType>();
      // Where routes share an input row, the engine adds up their gradients.
      results[0] = LinearCall{!saved["transposed"].toBool(), grad, weight, {}, compute_dtype, stored[1]}.dispatch();
    }
    if (saved["has_bias"].toBool() && context->needs_input_grad(1)) {
      results[1] = bias_gradient(grad);
    }
    return results;
  }
};

at::Tensor linear_with_autograd(LinearCall& linear) {
  at::Tensor through_input = take_tangent(linear.input);
  const at::Tensor through_bias = take_tangent(linear.bias);
  at::Tensor output = dispatch_below_autograd(linear);
  if (is_tracked(linear.input) || is_tracked(linear.bias)) {
    output = record<Linear4bit>(linear.input, if_defined(linear.bias), linear, Computed{output});
  }
  if (through_input.defined()) {
    through_input =
        LinearCall{linear.transposed, through_input, linear.weight, {}, linear.compute_dtype, linear.routes}.dispatch();
  }
  set_tangent(output, {through_input, through_bias});
  return output;
}

TORCH_LIBRARY_IMPL(bnb, Autograd, library) {
  for_each_linear<linear_with_autograd>([&](const char* name, auto function) { library.impl(name, function); });
}

}  // namespace
}  // namespace bnb::ops
