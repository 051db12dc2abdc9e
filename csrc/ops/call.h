// One call into the kernel library of a tensor's device.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/DeviceGuard.h>

#include <list>
#include <optional>

#include "backend.h"

namespace bnb::ops {

using OptionalTensor = std::optional<at::Tensor>;

inline at::Tensor or_undefined(const OptionalTensor& tensor) { return tensor.value_or(at::Tensor()); }

inline OptionalTensor if_defined(const at::Tensor& tensor) {
  return tensor.defined() ? OptionalTensor(tensor) : std::nullopt;
}

// Makes the device current, and lends the backend its stream, allocator and threads.
class Call : public Context {
 public:
  explicit Call(c10::Device device);
  const Backend* operator->() const { return &backend_; }

 private:
  static Buffer allocate_workspace(Context& self, int64_t bytes);
  static Buffer multiply_int8(Context& self, Buffer a, Buffer b, int64_t m, int64_t n, int64_t k);

  const Backend& backend_;
  c10::DeviceGuard guard_;
  std::list<at::Tensor> workspace_;
};

// The tensor must outlive the buffer. An undefined tensor gives a null buffer.
Buffer input_buffer(const at::Tensor& tensor);
Buffer output_buffer(const at::Tensor& tensor);

// The tensor's values in row-major order: the tensor itself, if they already are. Undefined stays undefined.
at::Tensor dense(const at::Tensor& tensor);
at::Tensor cast(const at::Tensor& tensor, at::ScalarType dtype);

DType backend_dtype(at::ScalarType dtype);
at::ScalarType torch_dtype(DType dtype);

// The dtype in which torch multiplies this tensor fastest. On most CPUs 16-bit products are tens of times slower.
at::ScalarType gemm_dtype(const at::Tensor& tensor);

}  // namespace bnb::ops
