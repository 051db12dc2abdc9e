#include <ATen/ops/empty.h>

#include "ops/call.h"
#include "ops/registration.h"
#include "ops/weight_int8.h"

namespace bnb::ops {
namespace {

at::Tensor dequantize_sums(const at::Tensor& sums, const at::Tensor& row_absmax, const at::Tensor& column_absmax,
                           at::ScalarType dtype, const OptionalTensor& bias) {
  constexpr const char* op = "bnb::dequantize_sums";
  TORCH_CHECK(sums.scalar_type() == at::kInt, op, ": sums must be int32, not ", sums.scalar_type());
  check_float(op, "dtype", dtype);
  const c10::SymInt rows = checked_element_count(op, row_shape(op, "sums", sums));
  const auto describe = [&] { return c10::str("sums of shape ", sums.sym_sizes()); };
  check_tensor(op, "row_absmax", row_absmax, sums.device(), at::kFloat, rows, describe);
  check_tensor(op, "column_absmax", column_absmax, sums.device(), at::kFloat, sums.sym_size(-1), describe);
  if (bias) {
    check_float(op, "bias", bias->scalar_type());
    check_tensor(op, "bias", *bias, sums.device(), bias->scalar_type(), sums.sym_size(-1), describe);
  }
  at::Tensor output = at::empty_symint(sums.sym_sizes(), sums.options().dtype(dtype));
  if (output.is_meta() || output.numel() == 0) return output;

  Call call(output.device());
  const at::Tensor integers = dense(sums);
  const at::Tensor of_rows = dense(row_absmax);
  const at::Tensor of_columns = dense(column_absmax);
  const at::Tensor shift = dense(cast(or_undefined(bias), at::kFloat));
  call->dequantize_sums(call, {.sums = input_buffer(integers),
                               .row_absmax = input_buffer(of_rows),
                               .column_absmax = input_buffer(of_columns),
                               .bias = input_buffer(shift),
                               .rows = of_rows.numel(),
                               .columns = sums.size(-1),
                               .output = output_buffer(output),
                               .dtype = backend_dtype(dtype)});
  return output;
}

TORCH_LIBRARY_FRAGMENT(bnb, library) {
  library.def(
      "dequantize_sums(Tensor sums, Tensor row_absmax, Tensor column_absmax, ScalarType dtype, Tensor? bias=None)"
      " -> Tensor",
      {at::Tag::pt2_compliant_tag});
  register_without_gradient(library, "dequantize_sums", TORCH_FN(dequantize_sums));
}

}  // namespace
}  // namespace bnb::ops
