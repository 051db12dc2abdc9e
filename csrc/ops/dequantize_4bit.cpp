#include <ATen/ops/empty.h>

#include "ops/checks.h"
#include "ops/registration.h"
#include "ops/weight_4bit.h"

namespace bnb::ops {
namespace {

at::Tensor dequantize_4bit(const at::Tensor& packed, const at::Tensor& absmax, c10::SymIntArrayRef shape,
                           int64_t blocksize, std::string_view quant_type, at::ScalarType dtype,
                           const OptionalTensor& nested_absmax, const OptionalTensor& nested_map,
                           const OptionalTensor& offset) {
  constexpr const char* op = "bnb::dequantize_4bit";
  WeightTensors weight{packed, {absmax, nested_absmax, nested_map, offset}, shape, blocksize, quant_type};
  weight.check(op, packed.device());
  check_float(op, "dtype", dtype);
  at::Tensor output = at::empty_symint(shape, packed.options().dtype(dtype));
  if (output.is_meta() || output.numel() == 0) return output;

  Call call(output.device());
  call->dequantize_4bit(call, {.weight = weight.buffers(op),
                               .first = 0,
                               .rows = 1,
                               .columns = output.numel(),
                               .pitch = 0,
                               .picks = {},
                               .output = output_buffer(output),
                               .output_pitch = 0,
                               .dtype = backend_dtype(dtype)});
  return output;
}

TORCH_LIBRARY_FRAGMENT(bnb, library) {
  library.def(
      "dequantize_4bit(Tensor packed, Tensor absmax, SymInt[] shape, int blocksize, str quant_type,"
      " ScalarType dtype, Tensor? nested_absmax=None, Tensor? nested_map=None, Tensor? offset=None)"
      " -> Tensor",
      {at::Tag::pt2_compliant_tag});
  register_without_gradient(library, "dequantize_4bit", TORCH_FN(dequantize_4bit));
}

}  // namespace
}  // namespace bnb::ops
