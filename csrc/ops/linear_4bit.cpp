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
  const at::Tensor& input = linear.input;
  const c10::SymIntArrayRef shape = linear.weight.shape;
  check_float(op, "input", input.scalar_type());
  if (linear.compute_dtype) check_float(op, "compute_dtype", *linear.compute_dtype);
  linear.weight.check(op, input.device());

  const c10::SymInt& inputs = shape[linear.transposed ? 0 : 1];
  const c10::SymInt& outputs = shape[linear.transposed ? 1 : 0];
  TORCH_CHECK(input.dim() > 0, op, ": input must have at least one dimension");
  TORCH_SYM_CHECK(input.sym_size(-1).sym_eq(inputs), op, ": input has shape ", input.sym_sizes(),
                  ", but a weight of shape ", shape, " needs its last size to be ", inputs);
  if (linear.bias.defined()) {
    check_float(op, "bias", linear.bias.scalar_type());
    check_device(op, "bias", linear.bias, input.device());
    TORCH_CHECK(linear.bias.dim() == 1 && linear.bias.sym_size(0) == outputs, op, ": bias has shape ",
                linear.bias.sym_sizes(), ", but a weight of shape ", shape, " needs [", outputs, "]");
  }
  c10::SymDimVector sizes(input.sym_sizes().begin(), input.sym_sizes().end());
  sizes.back() = outputs;
  return sizes;
}

at::Tensor cast(const at::Tensor& tensor, at::ScalarType dtype) {
  return !tensor.defined() || tensor.scalar_type() == dtype ? tensor : tensor.to(dtype);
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

OptionalTensor if_defined(const at::Tensor& tensor) { return tensor.defined() ? OptionalTensor(tensor) : std::nullopt; }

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
