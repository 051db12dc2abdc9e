#include <ATen/ops/_int_mm.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>

#include "ops/call.h"
#include "ops/checks.h"
#include "ops/registration.h"

namespace bnb::ops {
namespace {

// To the sizes and alignment that cuBLASLt needs for its fast kernels.
at::Tensor padded(const at::Tensor& matrix, int64_t rows) {
  const int64_t more_rows = greater(rows - matrix.size(0), 0);
  const int64_t more_columns = -matrix.size(1) & 15;
  if (more_rows == 0 && more_columns == 0) return aligned(matrix);
  return at::constant_pad_nd(matrix, {0, more_columns, 0, more_rows});
}

void multiply_with_torch(const at::Tensor& input, const at::Tensor& weight, at::Tensor& sums) {
  if (input.is_mps()) {  // which has no int8 product
    sums.copy_(input.to(at::kInt).mm(weight.to(at::kInt).t()));
  } else if (!input.is_cuda()) {
    at::_int_mm_out(sums, input, weight.t());
  } else if (sums.size(0) > 16 && sums.size(1) % 8 == 0) {
    at::_int_mm_out(sums, padded(input, 0), padded(weight, 0).t());
  } else {
    const at::Tensor whole = at::_int_mm(padded(input, 17), padded(weight, round_up(sums.size(1), 8)).t());
    sums.copy_(whole.narrow(0, 0, sums.size(0)).narrow(1, 0, sums.size(1)));
  }
}

at::Tensor matmul_int8(const at::Tensor& input, const at::Tensor& weight) {
  constexpr const char* op = "bnb::matmul_int8";
  check_device(op, "weight", weight, input.device());
  TORCH_CHECK(input.scalar_type() == at::kChar && weight.scalar_type() == at::kChar, op,
              ": input and weight must be int8, not ", input.scalar_type(), " and ", weight.scalar_type());
  TORCH_CHECK(input.dim() > 0 && weight.dim() == 2 && input.sym_size(-1) == weight.sym_size(1), op, ": input of shape ",
              input.sym_sizes(), " cannot be multiplied by a weight of shape ", weight.sym_sizes());
  c10::SymDimVector sizes(input.sym_sizes().begin(), input.sym_sizes().end());
  sizes.back() = weight.sym_size(0);
  at::Tensor output = at::empty_symint(sizes, input.options().dtype(at::kInt));
  if (output.is_meta() || output.numel() == 0) return output;
  if (input.numel() == 0) return output.zero_();

  Call call(output.device());
  const at::Tensor rows = dense(input);
  const at::Tensor codes = dense(weight);
  const MatmulInt8 args{.input = input_buffer(rows),
                        .weight = input_buffer(codes),
                        .m = output.numel() / codes.size(0),
                        .n = codes.size(0),
                        .k = codes.size(1),
                        .sums = output_buffer(output)};
  if (call->matmul_int8 != nullptr && call->matmul_int8(call, args)) return output;
  at::Tensor sums = output.view({args.m, args.n});
  multiply_with_torch(rows.view({args.m, args.k}), codes, sums);
  return output;
}

TORCH_LIBRARY_FRAGMENT(bnb, library) {
  library.def("matmul_int8(Tensor input, Tensor weight) -> Tensor", {at::Tag::pt2_compliant_tag});
  register_without_gradient(library, "matmul_int8", TORCH_FN(matmul_int8));
}

}  // namespace
}  // namespace bnb::ops
