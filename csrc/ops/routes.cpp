#include "ops/routes.h"

#include <algorithm>

#include "ops/checks.h"

namespace bnb::ops {

c10::SymDimVector check_routes(const char* op, const at::Tensor& input, const at::Tensor& routes,
                               c10::SymIntArrayRef shape, bool transposed) {
  check_device(op, "routes", routes, input.device());
  check_integer(op, "routes", routes.scalar_type());
  TORCH_CHECK(shape[0] <= kMaxExperts, op, ": there can be at most ", kMaxExperts, " experts, not ", shape[0]);
  TORCH_CHECK(routes.sym_numel().maybe_as_int().value_or(0) < 1 << 28, op, ": there must be fewer than 2^28 routes");
  c10::SymDimVector sizes = checked_product_shape(op, input, shape.slice(1), transposed, {});
  const int64_t last = routes.dim() - 1;
  bool fits = last >= 0 && input.dim() == last + 2;
  for (int64_t i = 0; fits && i <= last; ++i) fits = (i == last && sizes[i] == 1) || sizes[i] == routes.sym_size(i);
  TORCH_CHECK(fits, op, ": input has shape ", input.sym_sizes(), ", but routes of shape ", routes.sym_sizes(),
              " need one row each, or one for all along their last dimension");
  sizes[last] = routes.sym_size(last);
  return sizes;
}

RoutedProduct::RoutedProduct(const at::Tensor& input, const at::Tensor& routes, c10::SymIntArrayRef shape,
                             bool transposed, const at::Tensor& output)
    : input_(input),
      routes_(dense(cast(routes, at::kLong))),
      shape_(C10_AS_INTARRAYREF_SLOW(shape)),
      transposed_(transposed),
      output_(output) {}

Grouped RoutedProduct::arguments() const {
  return {.experts = shape_[0],
          .m = routes_.numel(),
          .n = shape_[1],
          .k = shape_[2],
          .transposed = transposed_,
          .dtype = backend_dtype(output_.scalar_type()),
          .input = input_buffer(input_),
          .routes = input_buffer(routes_),
          .fan = routes_.size(-1) / input_.size(-2),
          .output = output_buffer(output_)};
}

void RoutedProduct::expert_by_expert(c10::function_ref<at::Tensor(int64_t, const at::Tensor&)> multiply) const {
  const int64_t fan = arguments().fan;
  const auto [sorted, order] = routes_.flatten().sort(/*stable=*/true, 0, false);
  const at::Tensor inputs = input_.flatten(0, -2).index_select(0, order.floor_divide(fan));
  const at::Tensor outputs = output_.flatten(0, -2);
  const int64_t* const start = sorted.const_data_ptr<int64_t>();
  const int64_t* const end = start + sorted.numel();
  for (const int64_t* first = start; first != end;) {
    const int64_t expert = *first;
    const int64_t rows = std::upper_bound(first, end, expert) - first;
    const at::Tensor places = order.narrow(0, first - start, rows);
    if (expert >= 0 && expert < shape_[0]) {
      outputs.index_copy_(0, places, multiply(expert, inputs.narrow(0, first - start, rows)));
    } else {
      outputs.index_fill_(0, places, 0);
    }
    first += rows;
  }
}

}  // namespace bnb::ops
