// What the grouped products add to the plain ones.
#include <ATen/ops/empty.h>

#include <algorithm>

#include "ops/checks.h"
#include "ops/linear_4bit.h"

namespace bnb::ops {
namespace {

void multiply_expert_by_expert(const Grouped4& grouped, const at::Tensor& routes, const at::Tensor& input,
                               const at::Tensor& output) {
  const auto [sorted, order] = routes.sort(/*stable=*/true, 0, false);
  const at::Tensor inputs = input.index_select(0, order.floor_divide(grouped.fan));
  const int64_t* const start = sorted.const_data_ptr<int64_t>();
  const int64_t* const end = start + sorted.numel();
  for (const int64_t* first = start; first != end;) {
    const int64_t expert = *first;
    const int64_t rows = std::upper_bound(first, end, expert) - first;
    const at::Tensor taken = inputs.narrow(0, first - start, rows);
    const at::Tensor results = at::empty({rows, output.size(1)}, output.options());
    if (expert >= 0 && expert < grouped.experts) {
      Product4 product = grouped.product;
      product.m = rows;
      product.input = input_buffer(taken);
      product.output = output_buffer(results);
      product.skipped_rows = expert * product.n;
      Call call(output.device());
      multiply(call, product, taken, {}, results);
    } else {
      results.zero_();
    }
    output.index_copy_(0, order.narrow(0, first - start, rows), results);
    first += rows;
  }
}

}  // namespace

c10::SymDimVector check_routes(const LinearCall& linear) {
  const char* op = linear.name();
  const at::Tensor& routes = linear.routes;
  const c10::SymIntArrayRef shape = linear.weight.shape;
  check_device(op, "routes", routes, linear.input.device());
  check_integer(op, "routes", routes.scalar_type());
  TORCH_CHECK(shape[0] <= kMaxExperts, op, ": there can be at most ", kMaxExperts, " experts, not ", shape[0]);
  TORCH_CHECK(routes.sym_numel().maybe_as_int().value_or(0) < 1 << 28, op, ": there must be fewer than 2^28 routes");
  c10::SymDimVector sizes = checked_product_shape(op, linear.input, shape.slice(1), linear.transposed, {});
  const int64_t last = routes.dim() - 1;
  bool fits = last >= 0 && linear.input.dim() == last + 2;
  for (int64_t i = 0; fits && i <= last; ++i) fits = (i == last && sizes[i] == 1) || sizes[i] == routes.sym_size(i);
  TORCH_CHECK(fits, op, ": input has shape ", linear.input.sym_sizes(), ", but routes of shape ", routes.sym_sizes(),
              " need one row each, or one for all along their last dimension");
  sizes[last] = routes.sym_size(last);
  return sizes;
}

void multiply_routed(Call& call, const Product4& product, const LinearCall& linear, const at::Tensor& input,
                     const at::Tensor& output) {
  const at::Tensor routes = dense(cast(linear.routes, at::kLong));
  const Grouped4 grouped{.product = product,
                         .experts = linear.weight.shape[0].expect_int(),
                         .routes = input_buffer(routes),
                         .fan = routes.size(-1) / input.size(-2)};
  if (grouped.experts == 0) {
    output.zero_();
  } else if (call->grouped_4bit != nullptr) {
    call->grouped_4bit(call, grouped);
  } else {
    multiply_expert_by_expert(grouped, routes.flatten(), input.flatten(0, -2), output.flatten(0, -2));
  }
}

}  // namespace bnb::ops
