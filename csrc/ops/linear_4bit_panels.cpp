#include <ATen/ops/addmm.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/mm.h>

#include "ops/linear_4bit.h"

namespace bnb::ops {

namespace {

// A panel covers some outputs and the whole reduction, so no partial sum is ever rounded.
void multiply_by_panels(Call& call, const Product4& product, const Route& route, const at::Tensor& input,
                        const at::Tensor& bias, const at::Tensor& output) {
  constexpr int64_t granule = 64;
  const at::ScalarType dtype = torch_dtype(route.panel_dtype);
  const int64_t depth = input.size(1);
  const int64_t outputs = output.size(1);
  const int64_t bytes = outputs * depth * static_cast<int64_t>(c10::elementSize(dtype));
  const int64_t even_share = ceil_div(outputs, ceil_div(bytes, route.panel_bytes));
  const int64_t width = lesser(ceil_div(even_share, granule) * granule, outputs);

  const at::Tensor activations = cast(input, dtype);
  const at::Tensor shift = cast(bias, dtype);
  const at::Tensor sums = dtype == output.scalar_type() ? output : at::empty(output.sizes(), activations.options());
  const at::Tensor panel = at::empty({width * depth}, activations.options());

  for (int64_t first = 0; first < outputs; first += width) {
    const int64_t count = lesser(width, outputs - first);
    const bool by_columns = product.transposed && count < outputs;
    call->dequantize_4bit(call,
                          {.weight = product.weight,
                           .first = product.skipped_rows * product.k + (product.transposed ? first : first * depth),
                           .rows = by_columns ? depth : 1,
                           .columns = by_columns ? count : count * depth,
                           .pitch = by_columns ? product.k : 0,
                           .picks = {},
                           .output = output_buffer(panel),
                           .dtype = route.panel_dtype});
    const at::Tensor factor = product.transposed ? panel.as_strided({depth, count}, {count, 1})
                                                 : panel.as_strided({depth, count}, {1, depth});
    at::Tensor target = count < outputs ? sums.narrow(1, first, count) : sums;
    if (shift.defined()) {
      at::addmm_out(target, shift.narrow(0, first, count), activations, factor);
    } else {
      at::mm_out(target, activations, factor);
    }
  }
  if (!sums.is_same(output)) output.copy_(sums);
}

}  // namespace

void multiply(Call& call, const Product4& product, const at::Tensor& input, const at::Tensor& bias,
              const at::Tensor& output) {
  const Route route = call->route_4bit(call, product);
  if (route.fused) return call->product_4bit(call, product);
  multiply_by_panels(call, product, route, input.view({product.m, -1}), bias, output.view({product.m, -1}));
}

}  // namespace bnb::ops
