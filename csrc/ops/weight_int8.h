// Checks that the int8 operators share.
#pragma once

#include "format/int8.h"
#include "ops/checks.h"

namespace bnb::ops {

// All sizes but the last.
inline c10::SymIntArrayRef row_shape(const char* op, const char* name, const at::Tensor& tensor) {
  check_not_scalar(op, name, tensor);
  return tensor.sym_sizes().slice(0, tensor.dim() - 1);
}

inline void check_int8_rows(const char* op, const char* name, const at::Tensor& codes, const at::Tensor& absmax,
                            c10::Device device) {
  check_device(op, name, codes, device);
  TORCH_CHECK(codes.scalar_type() == at::kChar, op, ": ", name, " must be int8, not ", codes.scalar_type());
  check_tensor(op, "absmax", absmax, device, at::kFloat, checked_element_count(op, row_shape(op, name, codes)),
               [&] { return c10::str("codes of shape ", codes.sym_sizes()); });
}

inline void check_int8_depth(const char* op, c10::SymIntArrayRef shape) {
  TORCH_CHECK(shape.back().maybe_as_int().value_or(0) < kMaxInt8Depth, op, ": a weight must have fewer than ",
              kMaxInt8Depth, " columns for its sums to fit 32 bits, but its shape is ", shape);
}

inline void check_threshold(const char* op, double threshold) {
  TORCH_CHECK(threshold >= 0, op, ": threshold must be 0 or more, not ", threshold);
}

}  // namespace bnb::ops
