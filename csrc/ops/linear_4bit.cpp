#include "ops/linear_4bit.h"

#include <ATen/ops/empty.h>

#include "ops/checks.h"
#include "ops/padding.h"
#include "ops/registration.h"
#include "ops/routes.h"

namespace bnb::ops {
namespace {

// Returns the output's shape.
c10::SymDimVector check(const LinearCall& linear) {
  const char* op = linear.name();
  if (linear.compute_dtype) check_float(op, "compute_dtype", *linear.compute_dtype);
  linear.weight.check(op, linear.input.device());
  if (linear.routes.defined())
    return check_routes(op, linear.input, linear.routes, linear.weight.shape, linear.transposed);
  return checked_product_shape(op, linear.input, linear.weight.shape, linear.transposed, linear.bias);
}

void multiply_routed(Call& call, const RoutedProduct& routed, const Weight4& weight) {
  if (call->grouped_4bit != nullptr) return call->grouped_4bit(call, routed.arguments(), weight);
  Product4 product = product_of(routed.arguments(), weight);
  routed.expert_by_expert([&](int64_t expert, const at::Tensor& rows) {
    at::Tensor results = at::empty({rows.size(0), product.transposed ? product.k : product.n}, rows.options());
    product.m = rows.size(0);
    product.input = input_buffer(rows);
    product.output = output_buffer(results);
    product.skipped_rows = expert * product.n;
    Call own(rows.device());  // so that each expert's workspace is freed
    multiply(own, product, rows, {}, results);
    return results;
  });
}

at::Tensor linear_on_device(LinearCall& linear) {
  const c10::SymDimVector sizes = check(linear);
  const at::ScalarType result_dtype = linear.input.scalar_type();
  if (linear.input.is_meta()) return at::empty_symint(sizes, linear.input.options());

  // Sums are fp32 anyway, so widening a 16-bit input would change nothing that its result can show.
  const at::ScalarType asked = linear.compute_dtype.value_or(result_dtype);
  const at::ScalarType dtype = asked == at::kFloat ? result_dtype : asked;
  at::Tensor output = at::empty_symint(sizes, linear.input.options().dtype(dtype));
  if (output.numel() == 0) return cast(output, result_dtype);
  const at::Tensor bias = dense(cast(linear.bias, dtype));
  if (linear.input.numel() == 0 || linear.weight.packed.numel() == 0) {
    return cast(bias.defined() ? output.copy_(bias) : output.zero_(), result_dtype);
  }

  Call call(output.device());
  const at::Tensor input = aligned(call, dense(cast(linear.input, dtype)));
  const Weight4 weight = linear.weight.buffers(linear.name());
  if (linear.routes.defined()) {
    multiply_routed(call, {input, linear.routes, linear.weight.shape, linear.transposed, output}, weight);
    return cast(output, result_dtype);
  }
  const Product4 product{.weight = weight,
                         .m = output.numel() / output.size(-1),
                         .n = linear.weight.shape[0].expect_int(),
                         .k = linear.weight.shape[1].expect_int(),
                         .transposed = linear.transposed,
                         .dtype = backend_dtype(dtype),
                         .input = input_buffer(input),
                         .bias = input_buffer(bias),
                         .output = output_buffer(output)};
  multiply(call, product, input, bias, output);
  return cast(output, result_dtype);
}

TORCH_LIBRARY_FRAGMENT(bnb, library) {
  // The sizes are separate integers, because a list costs the host a microsecond more.
  const std::string weight =
      " SymInt n, SymInt k, int blocksize, str quant_type, Tensor? nested_absmax=None, Tensor? nested_map=None,"
      " Tensor? offset=None,";
  const std::string single = "(Tensor input, Tensor packed, Tensor absmax," + weight + " Tensor? bias=None,";
  const std::string grouped = "(Tensor input, Tensor routes, Tensor packed, Tensor absmax, SymInt experts," + weight;
  for_each_linear<linear_on_device>([&](const std::string& name, auto function) {
    const std::string schema =
        name + (name.starts_with("grouped") ? grouped : single) + " ScalarType? compute_dtype=None) -> Tensor";
    library.def(schema.c_str(), {at::Tag::pt2_compliant_tag});
    register_on_devices(library, name.c_str(), function);
  });
}

}  // namespace

at::Tensor LinearCall::dispatch() const {
  const ScaleTensors& scales = weight.scales;
  if (routes.defined()) {
    using Signature = decltype(grouped_kernel<linear_on_device, false>);
    static const auto forward_op = find_operator<Signature>("bnb::grouped_linear_4bit");
    static const auto transposed_op = find_operator<Signature>("bnb::grouped_linear_4bit_transposed");
    return (transposed ? transposed_op : forward_op)
        .call(input, routes, weight.packed, scales.absmax, weight.shape[0], weight.shape[1], weight.shape[2],
              weight.blocksize, weight.quant_type, if_defined(scales.nested_absmax), if_defined(scales.nested_map),
              if_defined(scales.offset), compute_dtype);
  }
  using Signature = decltype(linear_kernel<linear_on_device, false>);
  static const auto forward_op = find_operator<Signature>("bnb::linear_4bit");
  static const auto transposed_op = find_operator<Signature>("bnb::linear_4bit_transposed");
  return (transposed ? transposed_op : forward_op)
      .call(input, weight.packed, scales.absmax, weight.shape[0], weight.shape[1], weight.blocksize, weight.quant_type,
            if_defined(scales.nested_absmax), if_defined(scales.nested_map), if_defined(scales.offset),
            if_defined(bias), compute_dtype);
}

}  // namespace bnb::ops
