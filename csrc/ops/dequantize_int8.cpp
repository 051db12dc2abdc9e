#include <ATen/ops/empty.h>

#include "ops/call.h"
#include "ops/registration.h"
#include "ops/weight_int8.h"

namespace bnb::ops {
namespace {

at::Tensor dequantize_int8(const at::Tensor& codes, const at::Tensor& absmax, at::ScalarType dtype) {
  constexpr const char* op = "bnb::dequantize_int8";
  check_int8_rows(op, "codes", codes, absmax, codes.device());
  check_float(op, "dtype", dtype);
  at::Tensor output = at::empty_symint(codes.sym_sizes(), codes.options().dtype(dtype));
  if (output.is_meta() || output.numel() == 0) return output;

  Call call(output.device());
  const at::Tensor bytes = dense(codes);
  const at::Tensor scales = dense(absmax);
  call->dequantize_rows(call, {.codes = input_buffer(bytes),
                               .absmax = input_buffer(scales),
                               .rows = scales.numel(),
                               .columns = codes.size(-1),
                               .output = output_buffer(output),
                               .dtype = backend_dtype(dtype)});
  return output;
}

TORCH_LIBRARY_FRAGMENT(bnb, library) {
  library.def("dequantize_int8(Tensor codes, Tensor absmax, ScalarType dtype) -> Tensor", {at::Tag::pt2_compliant_tag});
  register_without_gradient(library, "dequantize_int8", TORCH_FN(dequantize_int8));
}

}  // namespace
}  // namespace bnb::ops
