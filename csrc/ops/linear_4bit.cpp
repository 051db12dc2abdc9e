#include "ops/linear_4bit.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>

#include "ops/checks.h"
#include "ops/registration.h"

namespace bnb::ops {
namespace {

// Returns the output's shape.
c10::SymDimVector check(const LinearCall& linear) {
  const char* op = linear.name();
  if (linear.compute_dtype) check_float(op, "compute_dtype", *linear.compute_dtype);
  linear.weight.check(op, linear.input.device());
  return checked_product_shape(op, linear.input, linear.weight.shape, linear.transposed, linear.bias);
}

at::Tensor aligned(const at::Tensor& tensor) {
  return reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % 16 == 0 ? tensor : tensor.clone();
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
  if (linear.input.numel() == 0) {
    return cast(bias.defined() ? output.copy_(bias) : output.zero_(), result_dtype);
  }

  Call call(output.device());
  const at::Tensor input = aligned(dense(cast(linear.input, dtype)));
  const Product4 product{.weight = linear.weight.buffers(linear.name()),
                         .m = input.numel() / input.size(-1),
                         .n = linear.weight.shape[0].expect_int(),
                         .k = linear.weight.shape[1].expect_int(),
                         .transposed = linear.transposed,
                         .dtype = backend_dtype(dtype),
                         .input = input_buffer(input),
                         .bias = input_buffer(bias),
                         .output = output_buffer(output)};
  if (const Route route = call->route_4bit(call, product); route.fused) {
    call->product_4bit(call, product);
  } else {
    multiply_by_panels(call, product, route, input.view({product.m, -1}), bias, output.view({product.m, -1}));
  }
  return cast(output, result_dtype);
}

template <bool kTransposed>
void define(torch::Library& library, const char* name) {
  // Two integers, because a list costs the host a microsecond more.
  const std::string schema =
      std::string(name) +
      "(Tensor input, Tensor packed, Tensor absmax, SymInt n, SymInt k, int blocksize, str quant_type,"
      " Tensor? nested_absmax=None, Tensor? nested_map=None, Tensor? offset=None, Tensor? bias=None,"
      " ScalarType? compute_dtype=None) -> Tensor";
  library.def(schema.c_str(), {at::Tag::pt2_compliant_tag});
  register_on_devices(library, name, TORCH_FN((linear_kernel<linear_on_device, kTransposed>)));
}

TORCH_LIBRARY_FRAGMENT(bnb, library) {
  define<false>(library, "linear_4bit");
  define<true>(library, "linear_4bit_transposed");
}

}  // namespace

at::Tensor LinearCall::dispatch() const {
  const auto find = [](const char* name) {
    using Signature = decltype(linear_kernel<linear_on_device, false>);
    return c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<Signature>();
  };
  static const auto forward_op = find("bnb::linear_4bit");
  static const auto transposed_op = find("bnb::linear_4bit_transposed");
  const ScaleTensors& scales = weight.scales;
  return (transposed ? transposed_op : forward_op)
      .call(input, weight.packed, scales.absmax, weight.shape[0], weight.shape[1], weight.blocksize, weight.quant_type,
            if_defined(scales.nested_absmax), if_defined(scales.nested_map), if_defined(scales.offset),
            if_defined(bias), compute_dtype);
}

}  // namespace bnb::ops
