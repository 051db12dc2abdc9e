// Shaders are compiled on the user's machine. Before its first use in a dtype, each entry must match the CPU's.
#include <ATen/core/Tensor.h>
#include <ATen/ops/from_blob.h>

#include <atomic>
#include <utility>

#include "check/problems.h"
#include "metal/unchecked.h"

namespace bnb::metal {
namespace {

const Backend* reference = nullptr;

class GpuBench : public check::Bench {
 public:
  explicit GpuBench(Context& context) : Bench(kUnchecked, context) {}

  Buffer place(const check::Bytes& bytes) override {
    const Buffer buffer = context.allocate(context, std::ssize(bytes));
    tensor_of(buffer).copy_(at::from_blob(const_cast<uint8_t*>(bytes.data()), {std::ssize(bytes)}, at::kByte));
    return buffer;
  }

  check::Bytes fetch(const Buffer& buffer, int64_t size) override {
    check::Bytes bytes(size);
    at::from_blob(bytes.data(), {size}, at::kByte).copy_(tensor_of(buffer).slice(0, 0, size));
    return bytes;
  }

 private:
  static const at::Tensor& tensor_of(const Buffer& buffer) { return *static_cast<const at::Tensor*>(buffer.tensor); }
};

void compare_with_cpu(Context& context, check::Problem problem, DType dtype) {
  check::HostBench cpu(*reference);
  GpuBench gpu(context);
  problem(cpu, dtype);
  problem(gpu, dtype);
  const std::string fault = check::difference(cpu.outcomes, gpu.outcomes, false);
  TORCH_CHECK(fault.empty(), "bnb_ops does not trust its Metal kernel on this machine: in a test against the CPU, ",
              fault, ". Use the CPU, and please report this");
}

template <auto kEntry, check::Problem kProblem, class Arguments, class... More>
void checked(Context& context, const Arguments& args, More... more) {
  static std::atomic<bool> passed[3];
  if (auto& trusted = passed[std::to_underlying(args.dtype)]; !trusted) {
    compare_with_cpu(context, kProblem, args.dtype);
    trusted = true;
  }
  (kUnchecked.*kEntry)(context, args, more...);
}

Backend with_checks() {
  Backend backend = kUnchecked;
#define BNB_CHECKED(entry) backend.entry = checked<&Backend::entry, check::entry>
  BNB_CHECKED(quantize_4bit);
  BNB_CHECKED(quantize_8bit);
  BNB_CHECKED(dequantize_4bit);
  BNB_CHECKED(dequantize_8bit);
  BNB_CHECKED(product_4bit);
  BNB_CHECKED(grouped_4bit);
  BNB_CHECKED(grouped_int8);
  BNB_CHECKED(quantize_rows);
  BNB_CHECKED(quantize_columns);
  BNB_CHECKED(dequantize_rows);
  BNB_CHECKED(dequantize_sums);
  BNB_CHECKED(product_int8);
  BNB_CHECKED(optimizer_step);
#undef BNB_CHECKED
  return backend;
}

}  // namespace
}  // namespace bnb::metal

BNB_EXPORT const bnb::Backend* bnb_metal_backend(const bnb::Backend* cpu) {
  bnb::metal::reference = cpu;
  static const bnb::Backend backend = bnb::metal::with_checks();
  return &backend;
}
