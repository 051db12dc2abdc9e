// The product that a backend does not fuse: the weight is decoded a panel at a time, for torch's GEMM.
#include <ATen/ops/addmm.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/mm.h>

#include "ops/linear_4bit.h"

namespace bnb::ops {

namespace {

struct Span {
  int64_t first;
  int64_t count;
};

at::Tensor part_of(const at::Tensor& tensor, const Span& span) {
  return span.count == tensor.size(-1) ? tensor : tensor.narrow(-1, span.first, span.count);
}

// With zeros after each row, up to `length`.
at::Tensor padded(const at::Tensor& tensor, at::ScalarType dtype, int64_t length) {
  if (!tensor.defined() || tensor.size(-1) == length) return cast(tensor, dtype);
  c10::DimVector sizes(tensor.sizes());
  sizes.back() = length;
  at::Tensor result = at::empty(sizes, tensor.options().dtype(dtype));
  part_of(result, {0, tensor.size(-1)}).copy_(tensor);
  part_of(result, {tensor.size(-1), length - tensor.size(-1)}).zero_();
  return result;
}

// Holds a part of the weight in the weight's own order, and shows it as the GEMM's right factor.
class Panel {
 public:
  Panel(const Product4& product, const Route& route, int64_t depth, int64_t outputs, c10::Device device)
      : product_(product),
        route_(route),
        pitch_(product.transposed ? outputs : depth),
        values_(at::empty({depth * outputs}, at::TensorOptions(device).dtype(torch_dtype(route.panel_dtype)))) {}

  // The spans may reach past the weight. Surplus depth is zeros, and surplus outputs are left as they are.
  at::Tensor decode(Call& call, const Span& depth, const Span& outputs) const {
    const Span rows = inside(product_.transposed ? depth : outputs, product_.n);
    const Span columns = inside(product_.transposed ? outputs : depth, product_.k);
    const bool flat = columns.count == product_.k && pitch_ == product_.k;
    call->dequantize_4bit(call, {.weight = product_.weight,
                                 .first = (product_.skipped_rows + rows.first) * product_.k + columns.first,
                                 .rows = flat ? 1 : rows.count,
                                 .columns = flat ? rows.count * columns.count : columns.count,
                                 .pitch = product_.k,
                                 .picks = {},
                                 .output = output_buffer(values_),
                                 .output_pitch = pitch_,
                                 .dtype = route_.panel_dtype});
    at::Tensor factor = product_.transposed ? values_.as_strided({depth.count, outputs.count}, {pitch_, 1})
                                            : values_.as_strided({depth.count, outputs.count}, {1, pitch_});
    const int64_t decoded = product_.transposed ? rows.count : columns.count;
    if (decoded < depth.count) factor.slice(0, decoded).zero_();
    return factor;
  }

 private:
  static Span inside(const Span& span, int64_t size) { return {span.first, lesser(span.count, size - span.first)}; }

  const Product4& product_;
  const Route& route_;
  int64_t pitch_;
  at::Tensor values_;
};

void multiply_by_panels(Call& call, const Product4& product, const Route& route, const at::Tensor& input,
                        const at::Tensor& bias, const at::Tensor& output) {
  const at::ScalarType dtype = torch_dtype(route.panel_dtype);
  const int64_t depth = round_up(input.size(1), route.granule);
  const int64_t outputs = round_up(output.size(1), route.granule);
  const int64_t length = route.cuts_depth ? depth : outputs;
  const int64_t panels = ceil_div(outputs * depth * size_of(route.panel_dtype), route.panel_bytes);
  const int64_t width = lesser(round_up(ceil_div(length, panels), 64), length);

  const at::Tensor activations = padded(input, dtype, depth);
  const at::Tensor shift = padded(bias, dtype, outputs);
  const bool in_place = dtype == output.scalar_type() && outputs == output.size(1);
  const at::Tensor sums = in_place ? output : at::empty({product.m, outputs}, activations.options());
  const Panel panel(product, route, route.cuts_depth ? width : depth, route.cuts_depth ? outputs : width,
                    output.device());

  for (int64_t first = 0; first < length; first += width) {
    const Span cut{first, lesser(width, length - first)};
    const Span down = route.cuts_depth ? cut : Span{0, depth};
    const Span across = route.cuts_depth ? Span{0, outputs} : cut;
    const at::Tensor factor = panel.decode(call, down, across);
    at::Tensor target = part_of(sums, across);
    if (down.first > 0) {
      target.addmm_(part_of(activations, down), factor);
    } else if (shift.defined()) {
      at::addmm_out(target, part_of(shift, across), part_of(activations, down), factor);
    } else {
      at::mm_out(target, part_of(activations, down), factor);
    }
  }
  if (!in_place) output.copy_(part_of(sums, {0, output.size(1)}));
}

}  // namespace

void multiply(Call& call, const Product4& product, const at::Tensor& input, const at::Tensor& bias,
              const at::Tensor& output) {
  const Route route = call->route_4bit(call, product);
  if (route.fused) return call->product_4bit(call, product);
  multiply_by_panels(call, product, route, input.view({product.m, -1}), bias, output.view({product.m, -1}));
}

}  // namespace bnb::ops
