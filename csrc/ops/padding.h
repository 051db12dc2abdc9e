// Copies of dense tensors, with the sizes and alignment that fast kernels need.
#pragma once

#include "ops/call.h"

namespace bnb::ops {

// The tensor itself, if it starts at a multiple of 16 bytes.
at::Tensor aligned(Call& call, const at::Tensor& tensor);

// A size for cuBLAS, whose fast kernels need multiples of `granule`. Where that takes a copy, it is padded to whole
// cache lines, which are faster still.
inline int64_t gemm_size(int64_t size, int64_t granule) {
  return size % granule == 0 ? size : round_up(size, 8 * granule);
}

// These two need the backend's copy_rows. They cut a matrix, or pad it with zeros.
void copy_rows(Call& call, const at::Tensor& from, const at::Tensor& to);
at::Tensor resized(Call& call, const at::Tensor& matrix, int64_t rows, int64_t columns);

// The same by amounts, which may be negative, for autograd's formulas. Only a matrix can have more rows.
at::Tensor grown(const at::Tensor& tensor, int64_t rows, int64_t columns);

}  // namespace bnb::ops
