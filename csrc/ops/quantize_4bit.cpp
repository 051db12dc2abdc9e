#include <ATen/ops/empty.h>

#include "ops/checks.h"
#include "ops/registration.h"
#include "ops/weight_4bit.h"

namespace bnb::ops {
namespace {

Quantized quantize_4bit(const at::Tensor& input, int64_t blocksize, std::string_view quant_type,
                        const OptionalTensor& nested_map, bool scale_search) {
  constexpr const char* op = "bnb::quantize_4bit";
  const Codebook4& codebook = checked_codebook(op, quant_type);
  const int block_shift = checked_block_shift(op, blocksize);
  const at::Tensor packed = at::empty_symint({(input.sym_numel() + 1) / 2, 1}, input.options().dtype(at::kByte));
  return quantize(op, input, packed, block_shift, or_undefined(nested_map), kNestedShift4bit,
                  [&](Call& call, Quantize& arguments) {
                    arguments.exact_zeros = true;
                    arguments.search = scale_search;
                    call->quantize_4bit(call, arguments, codebook);
                  });
}

TORCH_LIBRARY_FRAGMENT(bnb, library) {
  library.def(
      "quantize_4bit(Tensor input, int blocksize, str quant_type, Tensor? nested_map=None, bool scale_search=False)"
      " -> (Tensor packed, Tensor absmax, Tensor nested_absmax, Tensor offset)",
      {at::Tag::pt2_compliant_tag});
  register_without_gradient(library, "quantize_4bit", TORCH_FN(quantize_4bit));
}

}  // namespace
}  // namespace bnb::ops
