// As for nn.Linear, autocast decides the dtype of a product and of its result. Codes and scales keep theirs.
#include <ATen/autocast_mode.h>
#include <torch/library.h>

#include "ops/grouped_linear_int8.h"
#include "ops/linear_4bit.h"
#include "ops/linear_int8.h"

namespace bnb::ops {
namespace {

template <c10::DeviceType kDevice, class Linear>
at::Tensor with_autocast(Linear& linear) {
  const c10::impl::ExcludeDispatchKeyGuard guard(at::autocast::get_autocast_dispatch_key_from_device_type(kDevice));
  const at::ScalarType dtype = at::autocast::get_autocast_dtype(kDevice);
  linear.input = at::autocast::cached_cast(dtype, linear.input, kDevice);
  if constexpr (requires { linear.bias; }) linear.bias = at::autocast::cached_cast(dtype, linear.bias, kDevice);
  if constexpr (requires { linear.compute_dtype; }) linear.compute_dtype = std::nullopt;
  return linear.dispatch();
}

template <c10::DeviceType kDevice>
void register_autocast(torch::Library& library) {
  const auto add = [&](const char* name, auto function) { library.impl(name, function); };
  for_each_linear<with_autocast<kDevice, LinearCall>>(add);
  for_each_grouped_int8<with_autocast<kDevice, GroupedInt8Call>>(add);
  library.impl("linear_int8", TORCH_FN((linear_int8_kernel<with_autocast<kDevice, LinearInt8Call>>)));
}

TORCH_LIBRARY_IMPL(bnb, AutocastCPU, library) { register_autocast<at::kCPU>(library); }
TORCH_LIBRARY_IMPL(bnb, AutocastCUDA, library) { register_autocast<at::kCUDA>(library); }
TORCH_LIBRARY_IMPL(bnb, AutocastMPS, library) { register_autocast<at::kMPS>(library); }

}  // namespace
}  // namespace bnb::ops
