#include "ops/linear_int8.h"

#include <ATen/ops/empty.h>

#include "ops/padding.h"
#include "ops/registration.h"
#include "ops/weight_int8.h"

namespace bnb::ops {
namespace {

// Returns the output's shape.
c10::SymDimVector check(const LinearInt8Call& linear) {
  constexpr const char* op = "bnb::linear_int8";
  const c10::SymIntArrayRef shape = linear.weight.sym_sizes();
  TORCH_CHECK(shape.size() == 2, op, ": the weight must be a matrix, but its shape is ", shape);
  check_int8_depth(op, shape);
  check_int8_rows(op, "weight", linear.weight, linear.absmax, linear.input.device());
  check_threshold(op, linear.threshold);
  if (linear.master.defined()) {
    check_float(op, "master", linear.master.scalar_type());
    check_device(op, "master", linear.master, linear.input.device());
    TORCH_CHECK(linear.master.sym_sizes() == shape, op, ": master has shape ", linear.master.sym_sizes(),
                ", but the weight's is ", shape);
  }
  return checked_product_shape(op, linear.input, shape, false, linear.bias);
}

at::Tensor linear_on_device(LinearInt8Call& linear) {
  at::Tensor output = at::empty_symint(check(linear), linear.input.options());
  if (output.is_meta() || output.numel() == 0) return output;
  const at::Tensor bias = dense(cast(linear.bias, output.scalar_type()));
  if (linear.input.numel() == 0) return bias.defined() ? output.copy_(bias) : output.zero_();
  const int64_t rows = output.numel() / output.size(-1);
  TORCH_CHECK(greater(rows, output.size(-1)) < 1 << 30, "bnb::linear_int8: rows and outputs must each be fewer ",
              "than 2^30, but the result would have shape ", output.sizes());

  Call call(output.device());
  const at::Tensor input = aligned(call, dense(linear.input));
  const at::Tensor weight = dense(linear.weight);
  const at::Tensor absmax = dense(linear.absmax);
  call->product_int8(call, {.weight = input_buffer(weight),
                            .absmax = input_buffer(absmax),
                            .m = rows,
                            .n = weight.size(0),
                            .k = weight.size(1),
                            .threshold = static_cast<float>(linear.threshold),
                            .dtype = backend_dtype(output.scalar_type()),
                            .input = input_buffer(input),
                            .bias = input_buffer(bias),
                            .output = output_buffer(output)});
  return output;
}

TORCH_LIBRARY_FRAGMENT(bnb, library) {
  library.def(
      "linear_int8(Tensor input, Tensor weight, Tensor absmax, float threshold=0., Tensor? bias=None,"
      " Tensor? master=None) -> Tensor",
      {at::Tag::pt2_compliant_tag});
  register_on_devices(library, "linear_int8", TORCH_FN(linear_int8_kernel<linear_on_device>));
}

}  // namespace

at::Tensor LinearInt8Call::dispatch() const {
  static const auto op = find_operator<decltype(linear_int8_kernel<linear_on_device>)>("bnb::linear_int8");
  return op.call(input, weight, absmax, threshold, if_defined(bias), if_defined(master));
}

at::Tensor fastest_matmul(const at::Tensor& left, const at::Tensor& right) {
  const at::ScalarType dtype = gemm_dtype(left);
  return left.to(dtype).matmul(right.to(dtype)).to(left.scalar_type());
}

at::Tensor times_decoded(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& absmax, bool transposed) {
  static const auto decode =
      find_operator<at::Tensor(const at::Tensor&, const at::Tensor&, at::ScalarType)>("bnb::dequantize_int8");
  const at::ScalarType dtype = gemm_dtype(input);
  const auto padding = [&](int64_t dimension) {
    const int64_t size = weight.sym_size(dimension).maybe_as_int().value_or(0);
    return gemm_size(size, input.is_cuda() && dtype != at::kFloat ? 8 : 1) - size;
  };
  const int64_t down = padding(0);
  const int64_t along = padding(1);
  const at::Tensor decoded = decode.call(grown(weight, down, along), grown(absmax.flatten(), 0, down), dtype);
  const at::Tensor whole =
      fastest_matmul(grown(input, 0, transposed ? along : down), transposed ? decoded.t() : decoded);
  return grown(whole, 0, transposed ? -down : -along);
}

}  // namespace bnb::ops
