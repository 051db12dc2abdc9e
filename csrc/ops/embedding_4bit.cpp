#include <ATen/ops/_assert_async.h>
#include <ATen/ops/empty.h>

#include "ops/checks.h"
#include "ops/registration.h"
#include "ops/weight_4bit.h"

namespace bnb::ops {
namespace {

at::Tensor embedding_4bit(const at::Tensor& indices, const at::Tensor& packed, const at::Tensor& absmax, c10::SymInt n,
                          c10::SymInt k, int64_t blocksize, std::string_view quant_type, at::ScalarType dtype,
                          const OptionalTensor& nested_absmax, const OptionalTensor& nested_map,
                          const OptionalTensor& offset) {
  constexpr const char* op = "bnb::embedding_4bit";
  const c10::SymInt shape[] = {std::move(n), std::move(k)};
  WeightTensors weight{packed, {absmax, nested_absmax, nested_map, offset}, shape, blocksize, quant_type};
  weight.check(op, indices.device());
  check_float(op, "dtype", dtype);
  TORCH_CHECK(indices.scalar_type() == at::kLong || indices.scalar_type() == at::kInt, op,
              ": indices must be Long or Int, not ", indices.scalar_type());
  c10::SymDimVector sizes(indices.sym_sizes().begin(), indices.sym_sizes().end());
  sizes.push_back(shape[1]);
  at::Tensor output = at::empty_symint(sizes, indices.options().dtype(dtype));
  if (output.is_meta() || output.numel() == 0) return output;

  const int64_t rows = shape[0].expect_int();
  TORCH_CHECK(rows > 0, op, ": the weight has no rows to pick");
  // As for nn.Embedding, a GPU reports a bad index later, so that the host need not wait for it.
  const at::Tensor picks = dense(cast(indices, at::kLong).clamp(0, rows - 1));
  if (!indices.is_mps())
    at::_assert_async(picks.eq(indices).all(), c10::str(op, ": an index is outside [0, ", rows, ")"));
  Call call(output.device());
  call->dequantize_4bit(call, {.weight = weight.buffers(op),
                               .first = 0,
                               .rows = picks.numel(),
                               .columns = output.size(-1),
                               .pitch = output.size(-1),
                               .picks = input_buffer(picks),
                               .output = output_buffer(output),
                               .dtype = backend_dtype(dtype)});
  // Metal has no way to fail later, so there a bad index gives NaN.
  return indices.is_mps() ? output.masked_fill_(picks.ne(indices).unsqueeze(-1), NAN) : output;
}

TORCH_LIBRARY_FRAGMENT(bnb, library) {
  library.def(
      "embedding_4bit(Tensor indices, Tensor packed, Tensor absmax, SymInt n, SymInt k, int blocksize,"
      " str quant_type, ScalarType dtype, Tensor? nested_absmax=None, Tensor? nested_map=None, Tensor? offset=None)"
      " -> Tensor",
      {at::Tag::pt2_compliant_tag});
  register_without_gradient(library, "embedding_4bit", TORCH_FN(embedding_4bit));
}

}  // namespace
}  // namespace bnb::ops
