#include "ops/weight_4bit.h"

#include "ops/checks.h"

namespace bnb::ops {

const Codebook4& checked_codebook(const char* op, std::string_view quant_type) {
  static constexpr Codebook4 nf4 = nf4_codebook();
  static constexpr Codebook4 fp4 = fp4_codebook();
  TORCH_CHECK(quant_type == "nf4" || quant_type == "fp4", op, ": quant_type must be 'nf4' or 'fp4', not '", quant_type,
              "'");
  return quant_type == "nf4" ? nf4 : fp4;
}

void WeightTensors::check(const char* op, c10::Device device) const {
  checked_codebook(op, quant_type);
  const c10::SymInt count = checked_element_count(op, shape);
  check_device(op, "packed", packed, device);
  // Any dtype may label the bytes, since FSDP shards only floats. They are padded to a whole element of it.
  const int64_t element = packed.element_size();
  const c10::SymInt bytes = packed.sym_numel() * element;
  const c10::SymInt needed = (count + (2 * element - 1)) / (2 * element) * element;
  TORCH_SYM_CHECK(bytes.sym_eq(needed), op, ": packed has ", bytes, " bytes, but ", needed,
                  " are needed for a weight of shape ", shape);
  scales.check(op, device, count, checked_block_shift(op, blocksize), kNestedShift4bit);
}

Weight4 WeightTensors::buffers(const char* op) {
  packed = dense(packed);
  return {input_buffer(packed), scales.buffers(checked_block_shift(op, blocksize), kNestedShift4bit),
          &checked_codebook(op, quant_type)};
}

}  // namespace bnb::ops
