#include "ops/checks.h"

#include "format/scales.h"

namespace bnb::ops {

void check_float(const char* op, const char* name, at::ScalarType dtype) {
  TORCH_CHECK(dtype == at::kFloat || dtype == at::kHalf || dtype == at::kBFloat16, op, ": ", name,
              " must be float32, float16 or bfloat16, not ", dtype);
}

void check_integer(const char* op, const char* name, at::ScalarType dtype) {
  TORCH_CHECK(dtype == at::kLong || dtype == at::kInt, op, ": ", name, " must be Long or Int, not ", dtype);
}

void check_not_scalar(const char* op, const char* name, const at::Tensor& tensor) {
  TORCH_CHECK(tensor.dim() > 0, op, ": ", name, " must have at least one dimension");
}

void check_device(const char* op, const char* name, const at::Tensor& tensor, c10::Device device) {
  TORCH_CHECK(tensor.device() == device, op, ": ", name, " is on ", tensor.device(), ", but the first argument is on ",
              device);
}

void check_map(const char* op, const char* name, const at::Tensor& map, c10::Device device) {
  check_tensor(op, name, map, device, at::kFloat, 256, [] { return "an 8-bit map"; });
}

int checked_block_shift(const char* op, int64_t blocksize) {
  int shift = kMinBlockShift;
  while (shift < kMaxBlockShift && (int64_t{1} << shift) < blocksize) ++shift;
  TORCH_CHECK((int64_t{1} << shift) == blocksize, op, ": blocksize must be a power of two from ", 1 << kMinBlockShift,
              " to ", 1 << kMaxBlockShift, ", not ", blocksize);
  return shift;
}

c10::SymInt checked_element_count(const char* op, c10::SymIntArrayRef shape) {
  // A checkpoint can claim any shape, and a product that wrapped around could pass the size checks.
  constexpr double limit = 0x1p60;
  double bound = 1;
  c10::SymInt count = 1;
  for (const c10::SymInt& size : shape) {
    if (const auto known = size.maybe_as_int()) {
      bound *= static_cast<double>(greater(*known, 1));
      TORCH_CHECK(*known >= 0 && bound < limit, op, ": no tensor has the shape ", shape);
    }
    count *= size;
  }
  return count;
}

c10::SymDimVector checked_product_shape(const char* op, const at::Tensor& input, c10::SymIntArrayRef shape,
                                        bool transposed, const at::Tensor& bias) {
  const c10::SymInt& inputs = shape[transposed ? 0 : 1];
  const c10::SymInt& outputs = shape[transposed ? 1 : 0];
  check_float(op, "input", input.scalar_type());
  check_not_scalar(op, "input", input);
  TORCH_SYM_CHECK(input.sym_size(-1).sym_eq(inputs), op, ": input has shape ", input.sym_sizes(),
                  ", but a weight of shape ", shape, " needs its last size to be ", inputs);
  if (bias.defined()) {
    check_float(op, "bias", bias.scalar_type());
    check_device(op, "bias", bias, input.device());
    TORCH_CHECK(bias.dim() == 1 && bias.sym_size(0) == outputs, op, ": bias has shape ", bias.sym_sizes(),
                ", but a weight of shape ", shape, " needs [", outputs, "]");
  }
  c10::SymDimVector sizes(input.sym_sizes().begin(), input.sym_sizes().end());
  sizes.back() = outputs;
  return sizes;
}

}  // namespace bnb::ops
