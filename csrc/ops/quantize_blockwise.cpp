#include <ATen/ops/empty.h>

#include "ops/checks.h"
#include "ops/registration.h"
#include "ops/scales.h"

namespace bnb::ops {
namespace {

Quantized quantize_blockwise(const at::Tensor& input, const at::Tensor& map, int64_t blocksize,
                             const OptionalTensor& nested_map) {
  constexpr const char* op = "bnb::quantize_blockwise";
  check_map(op, "map", map, input.device());
  const int block_shift = checked_block_shift(op, blocksize);
  const at::Tensor codes = at::empty_symint(input.sym_sizes(), input.options().dtype(at::kByte));
  return quantize(op, input, codes, block_shift, or_undefined(nested_map), block_shift,
                  [&](Call& call, Quantize& arguments) {
                    const at::Tensor entries = dense(map);
                    call->quantize_8bit(call, arguments, input_buffer(entries));
                  });
}

TORCH_LIBRARY_FRAGMENT(bnb, library) {
  library.def(
      "quantize_blockwise(Tensor input, Tensor map, int blocksize, Tensor? nested_map=None)"
      " -> (Tensor codes, Tensor absmax, Tensor nested_absmax, Tensor offset)",
      {at::Tag::pt2_compliant_tag});
  register_without_gradient(library, "quantize_blockwise", TORCH_FN(quantize_blockwise));
}

}  // namespace
}  // namespace bnb::ops
