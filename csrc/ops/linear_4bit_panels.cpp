// The product that a backend does not fuse: the weight is decoded a panel at a time, for torch's GEMM.
#include <ATen/ops/addmm.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/mm.h>

#include "ops/linear_4bit.h"
#include "ops/padding.h"

namespace bnb::ops {

namespace {

struct Span {
  int64_t first;
  int64_t count;
};

at::Tensor part_of(const at::Tensor& tensor, const Span& span) {
  return span.count == tensor.size(-1) ? tensor : tensor.narrow(-1, span.first, span.count);
}

// Decodes the weight for some outputs into `panel`, in the weight's own order, and returns it as the GEMM's right
// factor. Depth past the weight's is zeros, and outputs past it are left as they are.
at::Tensor decode(Call& call, const Product4& product, const at::Tensor& panel, int64_t depth, const Span& outputs) {
  const auto inside = [&](int64_t size) { return Span{outputs.first, lesser(outputs.count, size - outputs.first)}; };
  const Span rows = product.transposed ? Span{0, product.n} : inside(product.n);
  const Span columns = product.transposed ? inside(product.k) : Span{0, product.k};
  const int64_t pitch = product.transposed ? outputs.count : depth;
  const bool flat = columns.count == product.k && pitch == product.k;
  call->dequantize_4bit(call, {.weight = product.weight,
                               .first = (product.skipped_rows + rows.first) * product.k + columns.first,
                               .rows = flat ? 1 : rows.count,
                               .columns = flat ? rows.count * columns.count : columns.count,
                               .pitch = product.k,
                               .picks = {},
                               .output = output_buffer(panel),
                               .output_pitch = pitch,
                               .dtype = backend_dtype(panel.scalar_type()),
                               .pads = pitch > columns.count});
  if (!product.transposed) return panel.as_strided({depth, outputs.count}, {1, pitch});
  at::Tensor factor = panel.as_strided({depth, outputs.count}, {pitch, 1});
  // Unlike zero_(), this kernel overlaps those around it.
  if (product.n < depth) copy_rows(call, factor.slice(0, 0, 0), factor.slice(0, product.n));
  return factor;
}

// A panel covers some outputs and the whole reduction, so no partial sum is ever rounded.
void multiply_by_panels(Call& call, const Product4& product, const Route& route, const at::Tensor& input,
                        const at::Tensor& bias, const at::Tensor& output) {
  const at::ScalarType dtype = torch_dtype(route.panel_dtype);
  const int64_t depth = gemm_size(input.size(1), route.granule);
  const int64_t outputs = gemm_size(output.size(1), route.granule);
  const int64_t panels = ceil_div(outputs * depth * size_of(route.panel_dtype), route.panel_bytes);
  const int64_t width = lesser(round_up(ceil_div(outputs, panels), 64), outputs);

  const at::Tensor activations = resized(call, cast(input, dtype), product.m, depth);
  const bool padded = outputs != output.size(1);
  at::Tensor shift = cast(bias, dtype);
  if (padded && shift.defined()) shift = resized(call, shift.view({1, -1}), 1, outputs)[0];
  const bool in_place = dtype == output.scalar_type() && !padded;
  const at::Tensor sums = in_place ? output : at::empty({product.m, outputs}, activations.options());
  const at::Tensor panel = at::empty({width * depth}, activations.options());

  for (int64_t first = 0; first < outputs; first += width) {
    const Span span{first, lesser(width, outputs - first)};
    const at::Tensor factor = decode(call, product, panel, depth, span);
    at::Tensor target = part_of(sums, span);
    if (shift.defined()) {
      at::addmm_out(target, part_of(shift, span), activations, factor);
    } else {
      at::mm_out(target, activations, factor);
    }
  }
  if (padded) return copy_rows(call, sums, output);
  if (!in_place) output.copy_(sums);
}

}  // namespace

void multiply(Call& call, const Product4& product, const at::Tensor& input, const at::Tensor& bias,
              const at::Tensor& output) {
  const Route route = call->route_4bit(call, product);
  if (route.fused) return call->product_4bit(call, product);
  multiply_by_panels(call, product, route, input.view({product.m, -1}), bias, output.view({product.m, -1}));
}

}  // namespace bnb::ops
