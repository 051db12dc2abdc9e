#include "ops/scales.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include "ops/checks.h"

namespace bnb::ops {
namespace {

Quantize quantize_arguments(const at::Tensor& input, int block_shift, const at::Tensor& codes,
                            const at::Tensor& absmax) {
  return {.input = input_buffer(input),
          .dtype = backend_dtype(input.scalar_type()),
          .count = input.numel(),
          .block_shift = block_shift,
          .offset = {},
          .exact_zeros = false,
          .codes = output_buffer(codes),
          .absmax = output_buffer(absmax)};
}

}  // namespace

void ScaleTensors::check(const char* op, c10::Device device, const c10::SymInt& count, int block_shift,
                         int nested_shift) const {
  const bool nested = nested_absmax.defined();
  TORCH_CHECK(nested_map.defined() == nested && offset.defined() == nested, op,
              ": nested_absmax, nested_map and offset must be given together");
  const c10::SymInt blocks = block_count(count, block_shift);
  check_tensor(op, "absmax", absmax, device, nested ? at::kByte : at::kFloat, blocks,
               [&] { return c10::str(count, " values in blocks of ", 1 << block_shift); });
  if (!nested) return;
  check_tensor(op, "nested_absmax", nested_absmax, device, at::kFloat, block_count(blocks, nested_shift),
               [&] { return c10::str(blocks, " scales in blocks of ", 1 << nested_shift); });
  check_map(op, "nested_map", nested_map, device);
  check_tensor(op, "offset", offset, device, at::kFloat, 1, [] { return "a scalar"; });
}

Scales ScaleTensors::buffers(int block_shift, int nested_shift) {
  const auto point_into = [](at::Tensor& tensor) { return input_buffer(tensor = dense(tensor)); };
  return {point_into(absmax), point_into(nested_absmax), point_into(nested_map), point_into(offset), block_shift,
          nested_shift};
}

Quantized quantize(const char* op, const at::Tensor& input, const at::Tensor& codes, int block_shift,
                   const at::Tensor& nested_map, int nested_shift, c10::function_ref<void(Call&, Quantize&)> encode) {
  check_float(op, "input", input.scalar_type());
  const bool nested = nested_map.defined();
  if (nested) check_map(op, "nested_map", nested_map, input.device());

  const auto floats = input.options().dtype(at::kFloat);
  const c10::SymInt blocks = block_count(input.sym_numel(), block_shift);
  const at::Tensor absmax = at::empty_symint({blocks}, floats);
  const at::Tensor nested_absmax = at::empty_symint({nested ? block_count(blocks, nested_shift) : 0}, floats);
  const at::Tensor stored_absmax = nested ? at::empty_symint({blocks}, floats.dtype(at::kByte)) : absmax;
  if (input.is_meta() || input.numel() == 0) {
    return {codes, stored_absmax, nested_absmax, nested ? at::zeros({}, floats) : at::empty({0}, floats)};
  }

  Call call(input.device());
  const at::Tensor values = dense(input);
  Quantize outer = quantize_arguments(values, block_shift, codes, absmax);
  outer.exact_zeros = nested;
  encode(call, outer);
  if (!nested) return {codes, absmax, nested_absmax, at::empty({0}, floats)};

  // Every block shares the offset, so a NaN or an infinity in one of them must stay out of it.
  const at::Tensor offset = absmax.nan_to_num(0.0, 0.0).mean();
  const at::Tensor map = dense(nested_map);
  Quantize inner = quantize_arguments(absmax, nested_shift, stored_absmax, nested_absmax);
  inner.offset = input_buffer(offset);
  call->quantize_8bit(call, inner, input_buffer(map));
  return {codes, stored_absmax, nested_absmax, offset};
}

}  // namespace bnb::ops
