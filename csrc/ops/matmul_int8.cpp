#include <ATen/ops/_int_mm.h>
#include <ATen/ops/empty.h>

#include "ops/call.h"
#include "ops/checks.h"
#include "ops/padding.h"
#include "ops/registration.h"

namespace bnb::ops {
namespace {

// cuBLASLt's fast kernels need over 16 rows, outputs in units of 8, and aligned rows.
void multiply_with_cublas(Call& call, const at::Tensor& input, const at::Tensor& weight, at::Tensor& sums) {
  const int64_t depth = gemm_size(input.size(1), 16);
  const at::Tensor left = aligned(call, resized(call, input, greater(input.size(0), 17), depth));
  const at::Tensor right = aligned(call, resized(call, weight, round_up(weight.size(0), 8), depth)).t();
  if (left.size(0) == sums.size(0) && right.size(1) == sums.size(1)) {
    at::_int_mm_out(sums, left, right);
  } else {
    copy_rows(call, at::_int_mm(left, right), sums);
  }
}

void multiply_with_torch(Call& call, const at::Tensor& input, const at::Tensor& weight, at::Tensor& sums) {
  if (input.is_cuda()) {
    multiply_with_cublas(call, input, weight, sums);
  } else if (input.is_mps()) {  // which has no int8 product
    sums.copy_(input.to(at::kInt).mm(weight.to(at::kInt).t()));
  } else {
    at::_int_mm_out(sums, input, weight.t());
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
  multiply_with_torch(call, rows.view({args.m, args.k}), codes, sums);
  return output;
}

TORCH_LIBRARY_FRAGMENT(bnb, library) {
  library.def("matmul_int8(Tensor input, Tensor weight) -> Tensor", {at::Tag::pt2_compliant_tag});
  register_without_gradient(library, "matmul_int8", TORCH_FN(matmul_int8));
}

}  // namespace
}  // namespace bnb::ops
