// bnb::embedding_4bit and bnb::embedding_int8, which decode only the rows asked for.
#include <ATen/ops/empty.h>

#include "ops/registration.h"
#include "ops/weight_4bit.h"
#include "ops/weight_int8.h"

namespace bnb::ops {
namespace {

// `decode(call, picks, rows, output)` calls the backend.
template <class Decode>
at::Tensor look_up(const char* op, const at::Tensor& indices, c10::SymIntArrayRef shape, at::ScalarType dtype,
                   const Decode& decode) {
  check_float(op, "dtype", dtype);
  check_integer(op, "indices", indices.scalar_type());
  c10::SymDimVector sizes(indices.sym_sizes().begin(), indices.sym_sizes().end());
  sizes.push_back(shape[1]);
  at::Tensor output = at::empty_symint(sizes, indices.options().dtype(dtype));
  if (output.is_meta() || output.numel() == 0) return output;

  const int64_t limit = shape[0].expect_int();
  TORCH_CHECK(limit > 0, op, ": the weight has no rows to pick");
  const at::Tensor rows = dense(cast(indices, at::kLong));
  if (rows.is_cpu()) {
    for (const int64_t row : c10::IntArrayRef(static_cast<const int64_t*>(input_buffer(rows).data), rows.numel())) {
      TORCH_CHECK(row >= 0 && row < limit, op, ": the index ", row, " is outside [0, ", limit, ")");
    }
  }
  Call call(output.device());
  decode(call, Picks{input_buffer(rows), limit}, rows.numel(), output);
  return output;
}

at::Tensor embedding_4bit(const at::Tensor& indices, const at::Tensor& packed, const at::Tensor& absmax, c10::SymInt n,
                          c10::SymInt k, int64_t blocksize, std::string_view quant_type, at::ScalarType dtype,
                          const OptionalTensor& nested_absmax, const OptionalTensor& nested_map,
                          const OptionalTensor& offset) {
  constexpr const char* op = "bnb::embedding_4bit";
  const c10::SymInt shape[] = {std::move(n), std::move(k)};
  WeightTensors weight{packed, {absmax, nested_absmax, nested_map, offset}, shape, blocksize, quant_type};
  weight.check(op, indices.device());
  return look_up(op, indices, shape, dtype,
                 [&](Call& call, const Picks& picks, int64_t rows, const at::Tensor& output) {
                   call->dequantize_4bit(call, {.weight = weight.buffers(op),
                                                .first = 0,
                                                .rows = rows,
                                                .columns = output.size(-1),
                                                .pitch = output.size(-1),
                                                .picks = picks,
                                                .output = output_buffer(output),
                                                .output_pitch = output.size(-1),
                                                .dtype = backend_dtype(dtype)});
                 });
}

at::Tensor embedding_int8(const at::Tensor& indices, const at::Tensor& weight, const at::Tensor& absmax,
                          at::ScalarType dtype) {
  constexpr const char* op = "bnb::embedding_int8";
  TORCH_CHECK(weight.dim() == 2, op, ": the weight must be a matrix, but its shape is ", weight.sym_sizes());
  check_int8_rows(op, "weight", weight, absmax, indices.device());
  const auto decode = [&](Call& call, const Picks& picks, int64_t rows, const at::Tensor& output) {
    const at::Tensor codes = dense(weight);
    const at::Tensor scales = dense(absmax);
    call->dequantize_rows(call, {.codes = input_buffer(codes),
                                 .absmax = input_buffer(scales),
                                 .rows = rows,
                                 .columns = output.size(-1),
                                 .output = output_buffer(output),
                                 .dtype = backend_dtype(dtype),
                                 .picks = picks});
  };
  return look_up(op, indices, weight.sym_sizes(), dtype, decode);
}

TORCH_LIBRARY_FRAGMENT(bnb, library) {
  library.def(
      "embedding_4bit(Tensor indices, Tensor packed, Tensor absmax, SymInt n, SymInt k, int blocksize,"
      " str quant_type, ScalarType dtype, Tensor? nested_absmax=None, Tensor? nested_map=None, Tensor? offset=None)"
      " -> Tensor",
      {at::Tag::pt2_compliant_tag});
  register_without_gradient(library, "embedding_4bit", TORCH_FN(embedding_4bit));
  library.def("embedding_int8(Tensor indices, Tensor weight, Tensor absmax, ScalarType dtype) -> Tensor",
              {at::Tag::pt2_compliant_tag});
  register_without_gradient(library, "embedding_int8", TORCH_FN(embedding_int8));
}

}  // namespace
}  // namespace bnb::ops
