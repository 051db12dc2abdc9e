#include "ops/call.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/ops/_int_mm.h>
#include <ATen/ops/empty.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <array>
#include <string>
#include <utility>

namespace bnb::ops {
namespace {

struct Attachment {
  const Backend* backend = nullptr;
  std::string why_missing = "its kernels are not loaded: import bnb_ops first";
};

Attachment& attachment(c10::DeviceType type) {
  static std::array<Attachment, c10::COMPILE_TIME_MAX_DEVICE_TYPES> attachments;
  return attachments[std::to_underlying(type)];
}

const Backend& backend_for(c10::Device device) {
  const Attachment& found = attachment(device.type());
  TORCH_CHECK(found.backend != nullptr, "bnb_ops cannot run on ", device, ": ", found.why_missing);
  return *found.backend;
}

thread_local bool used_threads = false;

void run_on_torch_threads(int64_t count, int64_t grain, void (*body)(const void*, int64_t, int64_t),
                          const void* closure) {
  used_threads = used_threads || count > grain;
  at::parallel_for(0, count, grain, [=](int64_t begin, int64_t end) { body(closure, begin, end); });
}

// FSDP and offloading free a tensor's memory and keep its shape.
void check_has_memory(const at::Tensor& tensor) {
  if (tensor.numel() == 0) return;
  int64_t last = tensor.storage_offset();
  for (int64_t i = 0; i < tensor.dim(); ++i) last += (tensor.size(i) - 1) * tensor.stride(i);
  const size_t needed = (last + 1) * tensor.itemsize();
  TORCH_CHECK(tensor.storage().nbytes() >= needed, "bnb_ops got a tensor of shape ", tensor.sizes(),
              " whose memory was freed: it has ", tensor.storage().nbytes(), " bytes, but needs ", needed);
}

bool torch_allows_tf32() {
  return at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL) ==
         at::Float32Precision::TF32;
}

void* current_stream(c10::Device device) {
  if (!device.is_cuda()) return nullptr;
  return c10::impl::getDeviceGuardImpl(device.type())->getStream(device).native_handle();
}

}  // namespace

Call::Call(c10::Device device)
    : Context{device.index(),
              nullptr,
              device.is_cpu() ? at::get_num_threads() : 1,
              allocate_workspace,
              run_on_torch_threads,
              multiply_int8,
              torch_allows_tf32},
      backend_(backend_for(device)),
      guard_(device) {
  stream = current_stream(device);
}

Buffer Call::allocate_workspace(Context& self, int64_t bytes) {
  auto& call = static_cast<Call&>(self);
  const auto options = at::TensorOptions(call.guard_.current_device()).dtype(at::kByte);
  return output_buffer(call.workspace_.emplace_back(at::empty({bytes}, options)));
}

Buffer Call::multiply_int8(Context& self, Buffer a, Buffer b, int64_t m, int64_t n, int64_t k) {
  const auto matrix = [k](const Buffer& buffer, int64_t rows) {
    return static_cast<const at::Tensor*>(buffer.tensor)->view(at::kChar).as_strided({rows, k}, {k, 1});
  };
  return output_buffer(static_cast<Call&>(self).workspace_.emplace_back(at::_int_mm(matrix(a, m), matrix(b, n).t())));
}

Buffer input_buffer(const at::Tensor& tensor) {
  if (!tensor.defined()) return {};
  check_has_memory(tensor);
  return {const_cast<void*>(tensor.const_data_ptr()), &tensor};
}

Buffer output_buffer(const at::Tensor& tensor) {
  check_has_memory(tensor);
  return {tensor.mutable_data_ptr(), &tensor};
}

at::Tensor dense(const at::Tensor& tensor) {
  if (!tensor.defined() || tensor.is_contiguous()) return tensor;
  check_has_memory(tensor);
  return tensor.contiguous();
}

at::Tensor cast(const at::Tensor& tensor, at::ScalarType dtype) {
  if (!tensor.defined() || tensor.scalar_type() == dtype) return tensor;
  check_has_memory(tensor);
  return tensor.to(dtype);
}

DType backend_dtype(at::ScalarType dtype) {
  return dtype == at::kFloat ? DType::f32 : dtype == at::kHalf ? DType::f16 : DType::bf16;
}

at::ScalarType torch_dtype(DType dtype) {
  return dtype == DType::f32 ? at::kFloat : dtype == DType::f16 ? at::kHalf : at::kBFloat16;
}

at::ScalarType gemm_dtype(const at::Tensor& tensor) {
  const at::ScalarType own = tensor.scalar_type();
  const Backend* backend = attachment(tensor.device().type()).backend;
  if (backend == nullptr || backend->gemm_dtype == nullptr) return own;
  return torch_dtype(backend->gemm_dtype(backend_dtype(own)));
}

}  // namespace bnb::ops

// The loader calls this once for each device type, before any operator runs.
BNB_EXPORT void bnb_attach(const char* device_type, const bnb::Backend* backend, const char* why_missing) {
  bnb::ops::attachment(c10::Device(device_type).type()) = {backend, why_missing};
}

// Whether this thread has shared a kernel with others.
BNB_EXPORT int bnb_used_threads() { return bnb::ops::used_threads ? 1 : 0; }
