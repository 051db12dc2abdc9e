// One call into the kernel library of a tensor's device.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/DeviceGuard.h>

#include <list>

#include "backend.h"

namespace bnb::ops {

// Makes the device current, and lends the backend its stream, allocator and threads.
class Call : public Context {
 public:
  explicit Call(c10::Device device);
  const Backend* operator->() const { return &backend_; }

 private:
  static Buffer allocate_workspace(Context& self, int64_t bytes);

  const Backend& backend_;
  c10::DeviceGuard guard_;
  std::list<at::Tensor> workspace_;
};

// The tensor must outlive the buffer. An undefined tensor gives a null buffer.
Buffer input_buffer(const at::Tensor& tensor);
Buffer output_buffer(const at::Tensor& tensor);

// The tensor's values in row-major order: the tensor itself, if they already are. Undefined stays undefined.
at::Tensor dense(const at::Tensor& tensor);

DType backend_dtype(at::ScalarType dtype);
at::ScalarType torch_dtype(DType dtype);

}  // namespace bnb::ops
