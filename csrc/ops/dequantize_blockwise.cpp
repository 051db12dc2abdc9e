#include <ATen/ops/empty.h>

#include "ops/checks.h"
#include "ops/registration.h"
#include "ops/scales.h"

namespace bnb::ops {
namespace {

at::Tensor dequantize_blockwise(const at::Tensor& codes, const at::Tensor& absmax, const at::Tensor& map,
                                int64_t blocksize, at::ScalarType dtype, const OptionalTensor& nested_absmax,
                                const OptionalTensor& nested_map, const OptionalTensor& offset) {
  constexpr const char* op = "bnb::dequantize_blockwise";
  TORCH_CHECK(codes.scalar_type() == at::kByte, op, ": codes must be Byte, not ", codes.scalar_type());
  check_map(op, "map", map, codes.device());
  check_float(op, "dtype", dtype);
  const int block_shift = checked_block_shift(op, blocksize);
  ScaleTensors scales{absmax, nested_absmax, nested_map, offset};
  scales.check(op, codes.device(), codes.sym_numel(), block_shift, block_shift);
  at::Tensor output = at::empty_symint(codes.sym_sizes(), codes.options().dtype(dtype));
  if (output.is_meta() || output.numel() == 0) return output;

  Call call(output.device());
  const at::Tensor bytes = dense(codes);
  const at::Tensor entries = dense(map);
  call->dequantize_8bit(call, {.codes = input_buffer(bytes),
                               .map = input_buffer(entries),
                               .scales = scales.buffers(block_shift, block_shift),
                               .count = output.numel(),
                               .output = output_buffer(output),
                               .dtype = backend_dtype(dtype)});
  return output;
}

TORCH_LIBRARY_FRAGMENT(bnb, library) {
  library.def(
      "dequantize_blockwise(Tensor codes, Tensor absmax, Tensor map, int blocksize, ScalarType dtype,"
      " Tensor? nested_absmax=None, Tensor? nested_map=None, Tensor? offset=None) -> Tensor",
      {at::Tag::pt2_compliant_tag});
  register_without_gradient(library, "dequantize_blockwise", TORCH_FN(dequantize_blockwise));
}

}  // namespace
}  // namespace bnb::ops
