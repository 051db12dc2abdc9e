#include "ops/grouped_linear_int8.h"

#include <ATen/ops/empty.h>

#include "ops/linear_int8.h"
#include "ops/padding.h"
#include "ops/registration.h"
#include "ops/routes.h"
#include "ops/weight_int8.h"

namespace bnb::ops {
namespace {

// Returns the output's shape.
c10::SymDimVector check(const GroupedInt8Call& linear) {
  const char* op = linear.name();
  const c10::SymIntArrayRef shape = linear.weight.sym_sizes();
  TORCH_CHECK(shape.size() == 3, op, ": the weight must be a stack of matrices, but its shape is ", shape);
  check_int8_depth(op, shape);
  check_int8_rows(op, "weight", linear.weight, linear.absmax, linear.input.device());
  check_threshold(op, linear.threshold);
  return check_routes(op, linear.input, linear.routes, shape, linear.transposed);
}

at::Tensor linear_on_device(GroupedInt8Call& linear) {
  at::Tensor output = at::empty_symint(check(linear), linear.input.options());
  if (output.is_meta() || output.numel() == 0) return output;
  if (linear.weight.numel() == 0) return output.zero_();

  Call call(output.device());
  const at::Tensor input = aligned(call, dense(linear.input));
  const at::Tensor weight = dense(linear.weight);
  const at::Tensor absmax = dense(linear.absmax);
  const RoutedProduct product(input, linear.routes, weight.sym_sizes(), linear.transposed, output);
  const WeightInt8 stack{input_buffer(weight), input_buffer(absmax)};
  if (call->grouped_int8 != nullptr) {
    call->grouped_int8(call, product.arguments(), stack);
    return output;
  }
  product.expert_by_expert([&](int64_t expert, const at::Tensor& rows) {
    const at::Tensor codes = weight[expert];
    const at::Tensor scales = absmax.view({weight.size(0), -1})[expert];
    if (linear.transposed) return times_decoded(rows, codes, scales, false);
    return LinearInt8Call{rows, codes, scales, linear.threshold, {}, {}}.dispatch();
  });
  return output;
}

TORCH_LIBRARY_FRAGMENT(bnb, library) {
  for_each_grouped_int8<linear_on_device>([&](const std::string& name, auto function) {
    const std::string schema =
        name + "(Tensor input, Tensor routes, Tensor weight, Tensor absmax, float threshold=0.) -> Tensor";
    library.def(schema.c_str(), {at::Tag::pt2_compliant_tag});
    register_on_devices(library, name.c_str(), function);
  });
}

}  // namespace

at::Tensor GroupedInt8Call::dispatch() const {
  using Signature = decltype(grouped_int8_kernel<linear_on_device, false>);
  static const auto forward_op = find_operator<Signature>("bnb::grouped_linear_int8");
  static const auto transposed_op = find_operator<Signature>("bnb::grouped_linear_int8_transposed");
  return (transposed ? transposed_op : forward_op).call(input, routes, weight, absmax, threshold);
}

}  // namespace bnb::ops
