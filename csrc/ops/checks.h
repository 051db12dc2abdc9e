// Argument checks that several operators share. `op` is the operator's name, for the message.
#pragma once

#include <ATen/core/Tensor.h>

namespace bnb::ops {

void check_float(const char* op, const char* name, at::ScalarType dtype);
void check_integer(const char* op, const char* name, at::ScalarType dtype);
void check_not_scalar(const char* op, const char* name, const at::Tensor& tensor);
void check_device(const char* op, const char* name, const at::Tensor& tensor, c10::Device device);

// `describe()` says what needs that many elements. It runs only on failure.
template <class Describe>
void check_tensor(const char* op, const char* name, const at::Tensor& tensor, c10::Device device, at::ScalarType dtype,
                  const c10::SymInt& count, const Describe& describe) {
  check_device(op, name, tensor, device);
  TORCH_CHECK(tensor.scalar_type() == dtype, op, ": ", name, " must be ", dtype, ", not ", tensor.scalar_type());
  TORCH_SYM_CHECK(tensor.sym_numel().sym_eq(count), op, ": ", name, " has ", tensor.sym_numel(), " elements, but ",
                  count, " are needed for ", describe());
}

void check_map(const char* op, const char* name, const at::Tensor& map, c10::Device device);

// Returns the block size's logarithm.
int checked_block_shift(const char* op, int64_t blocksize);

c10::SymInt checked_element_count(const char* op, c10::SymIntArrayRef shape);

// Checks the input and the bias, which may be undefined, against a weight's shape. Returns the output's shape.
c10::SymDimVector checked_product_shape(const char* op, const at::Tensor& input, c10::SymIntArrayRef shape,
                                        bool transposed, const at::Tensor& bias);

inline c10::SymInt block_count(const c10::SymInt& count, int shift) {
  const int64_t size = int64_t{1} << shift;
  return (count + (size - 1)) / size;
}

}  // namespace bnb::ops
