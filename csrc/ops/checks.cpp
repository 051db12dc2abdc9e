#include "ops/checks.h"

#include "format/scales.h"

namespace bnb::ops {

void check_float(const char* op, const char* name, at::ScalarType dtype) {
  TORCH_CHECK(dtype == at::kFloat || dtype == at::kHalf || dtype == at::kBFloat16, op, ": ", name,
              " must be float32, float16 or bfloat16, not ", dtype);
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

}  // namespace bnb::ops
