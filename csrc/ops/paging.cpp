// Tensors that a GPU may page out to the host. Where that cannot work they are ordinary ones.
#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>

#include "ops/call.h"
#include "ops/checks.h"
#include "ops/registration.h"

namespace bnb::ops {
namespace {

void prefetch(const at::Tensor& tensor, bool to_cpu) {
  if (tensor.is_meta() || tensor.numel() == 0) return;
  TORCH_CHECK(tensor.is_contiguous(), "bnb::prefetch: the tensor must be contiguous");
  Call call(tensor.device());
  if (call->paging.prefetch == nullptr) return;
  call->paging.prefetch(call, input_buffer(tensor), static_cast<int64_t>(tensor.nbytes()), to_cpu);
}

at::Tensor new_paged_zeros(const at::Tensor& like, at::IntArrayRef shape, at::ScalarType dtype) {
  const int64_t count = checked_element_count("bnb::new_paged_zeros", c10::fromIntArrayRefSlow(shape)).expect_int();
  const auto options = like.options().dtype(dtype);
  if (like.is_meta() || count == 0) return at::zeros(shape, options);
  Call call(like.device());
  const Paging& paging = call->paging;
  const int64_t bytes = count * static_cast<int64_t>(c10::elementSize(dtype));
  void* data = paging.allocate != nullptr ? paging.allocate(call.device, bytes) : nullptr;
  if (data == nullptr) return at::zeros(shape, options);
  at::Tensor paged = at::from_blob(data, shape, paging.free, options, like.device());
  prefetch(paged, false);  // or zeroing would fault each page in by itself
  return paged.zero_();
}

TORCH_LIBRARY_FRAGMENT(bnb, library) {
  library.def("new_paged_zeros(Tensor like, int[] shape, ScalarType dtype) -> Tensor");
  register_without_gradient(library, "new_paged_zeros", TORCH_FN(new_paged_zeros));
  library.def("prefetch(Tensor tensor, bool to_cpu=False) -> ()");
  register_without_gradient(library, "prefetch", TORCH_FN(prefetch));
}

}  // namespace
}  // namespace bnb::ops
