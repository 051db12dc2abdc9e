#include <ATen/ops/empty.h>

#include "ops/call.h"
#include "ops/registration.h"
#include "ops/weight_int8.h"

namespace bnb::ops {
namespace {

void check_extent(const char* op, const at::Tensor& input) {
  TORCH_CHECK(input.size(-1) < 1 << 30 && input.numel() / input.size(-1) < 1 << 30, op,
              ": rows and columns must each be fewer than 2^30, but the input has shape ", input.sizes());
}

QuantizeInt8 arguments_of(const at::Tensor& values, double threshold, const at::Tensor& codes,
                          const at::Tensor& absmax) {
  return {.input = input_buffer(values),
          .dtype = backend_dtype(values.scalar_type()),
          .rows = values.numel() / values.size(-1),
          .columns = values.size(-1),
          .threshold = static_cast<float>(threshold),
          .codes = output_buffer(codes),
          .absmax = output_buffer(absmax)};
}

std::tuple<at::Tensor, at::Tensor, at::Tensor> quantize_int8(const at::Tensor& input, double threshold) {
  constexpr const char* op = "bnb::quantize_int8";
  check_float(op, "input", input.scalar_type());
  check_threshold(op, threshold);
  const at::Tensor absmax = at::empty_symint(row_shape(op, "input", input), input.options().dtype(at::kFloat));
  const at::Tensor codes = at::empty_symint(input.sym_sizes(), input.options().dtype(at::kChar));
  const at::Tensor outliers = at::empty_symint({input.sym_size(-1)}, input.options().dtype(at::kBool));
  if (input.is_meta()) return {codes, absmax, outliers};
  if (input.numel() == 0) return {codes, absmax.zero_(), outliers.zero_()};
  check_extent(op, input);
  TORCH_CHECK(threshold == 0 || input.size(-1) < kMaxInt8Depth, op, ": with a threshold there must be fewer than ",
              kMaxInt8Depth, " columns, but the input has shape ", input.sizes());

  Call call(input.device());
  const at::Tensor values = dense(input);
  QuantizeInt8 args = arguments_of(values, threshold, codes, absmax);
  args.outlier_columns = output_buffer(outliers);
  call->quantize_rows(call, args);
  return {codes, absmax, outliers};
}

std::tuple<at::Tensor, at::Tensor> quantize_int8_columns(const at::Tensor& input, double threshold) {
  constexpr const char* op = "bnb::quantize_int8_columns";
  check_float(op, "input", input.scalar_type());
  check_threshold(op, threshold);
  check_not_scalar(op, "input", input);
  const at::Tensor absmax = at::empty_symint({input.sym_size(-1)}, input.options().dtype(at::kFloat));
  const at::Tensor codes = at::empty_symint(input.sym_sizes(), input.options().dtype(at::kChar));
  if (input.is_meta()) return {codes, absmax};
  if (input.numel() == 0) return {codes, absmax.zero_()};
  check_extent(op, input);

  Call call(input.device());
  const at::Tensor values = dense(input);
  call->quantize_columns(call, arguments_of(values, threshold, codes, absmax));
  return {codes, absmax};
}

TORCH_LIBRARY_FRAGMENT(bnb, library) {
  library.def("quantize_int8(Tensor input, float threshold=0.) -> (Tensor codes, Tensor absmax, Tensor outliers)",
              {at::Tag::pt2_compliant_tag});
  register_without_gradient(library, "quantize_int8", TORCH_FN(quantize_int8));
  library.def("quantize_int8_columns(Tensor input, float threshold=0.) -> (Tensor codes, Tensor absmax)",
              {at::Tag::pt2_compliant_tag});
  register_without_gradient(library, "quantize_int8_columns", TORCH_FN(quantize_int8_columns));
}

}  // namespace
}  // namespace bnb::ops
