#include "ops/padding.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>

namespace bnb::ops {

at::Tensor aligned(Call& call, const at::Tensor& tensor) {
  if (reinterpret_cast<uintptr_t>(input_buffer(tensor).data) % 16 == 0) return tensor;
  if (call->copy_rows == nullptr) return tensor.clone();
  at::Tensor copy = at::empty(tensor.sizes(), tensor.options());
  copy_rows(call, tensor.view({1, -1}), copy.view({1, -1}));
  return copy;
}

void copy_rows(Call& call, const at::Tensor& from, const at::Tensor& to) {
  call->copy_rows(call, {.input = input_buffer(from),
                         .rows = from.size(0),
                         .pitch = from.size(1) * from.element_size(),
                         .output = output_buffer(to),
                         .output_rows = to.size(0),
                         .output_pitch = to.size(1) * to.element_size()});
}

at::Tensor resized(Call& call, const at::Tensor& matrix, int64_t rows, int64_t columns) {
  if (matrix.size(0) == rows && matrix.size(1) == columns) return matrix;
  at::Tensor result = at::empty({rows, columns}, matrix.options());
  copy_rows(call, matrix, result);
  return result;
}

at::Tensor grown(const at::Tensor& tensor, int64_t rows, int64_t columns) {
  if (rows == 0 && columns == 0) return tensor;
  // torch's own takes two slow kernels, but can be traced and differentiated.
  const bool in_memory = !at::isTensorSubclassLike(tensor) && !tensor._is_zerotensor() && !tensor.is_neg();
  if (!in_memory || tensor.requires_grad() || tensor._fw_grad(0).defined() || tensor.numel() == 0)
    return rows == 0 ? at::constant_pad_nd(tensor, {0, columns}) : at::constant_pad_nd(tensor, {0, columns, 0, rows});
  Call call(tensor.device());
  const at::Tensor matrix = dense(tensor).view({-1, tensor.size(-1)});
  c10::DimVector sizes(tensor.sizes());
  sizes.front() += rows;
  sizes.back() += columns;
  return resized(call, matrix, matrix.size(0) + rows, sizes.back()).view(sizes);
}

}  // namespace bnb::ops
