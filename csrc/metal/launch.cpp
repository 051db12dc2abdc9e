#include "metal/launch.h"

#include <ATen/native/mps/MetalShaderLibrary.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <utility>

#include "metal/arguments.h"

namespace bnb::metal {
namespace {

using at::native::mps::DynamicMetalShaderLibrary;
using at::native::mps::MetalKernelFunction;

constexpr const char* kShaders =
#include "shaders.inc"
    ;

// Nothing here is ever destroyed, since Metal may be gone by the time that a process exits.
MetalKernelFunction& function_named(const char* kernel, DType dtype) {
  static std::mutex mutex;
  static auto& libraries = *new std::map<DType, std::unique_ptr<DynamicMetalShaderLibrary>>;
  const std::scoped_lock lock(mutex);
  auto& library = libraries[dtype];
  if (!library) {
    library = std::make_unique<DynamicMetalShaderLibrary>(
        c10::str("#define BNB_DTYPE ", std::to_underlying(dtype), "\n", kShaders));
  }
  MetalKernelFunction& function = *library->getCachedKernelFunctionPtr(kernel);
  TORCH_CHECK(function.getThreadExecutionWidth() == kSimdLanes, "bnb_ops needs an Apple GPU, whose SIMD groups have ",
              kSimdLanes, " threads, but this one's have ", function.getThreadExecutionWidth());
  return function;
}

}  // namespace

void Arguments::add(const Buffer& buffer) {
  if (buffer.data == nullptr) return slots_.push_back({});
  const auto& tensor = *static_cast<const at::Tensor*>(buffer.tensor);
  // Packed optimizer state begins inside its tensor. Only the difference of these addresses means anything.
  const int64_t skipped = static_cast<const char*>(buffer.data) - static_cast<const char*>(tensor.const_data_ptr());
  slots_.push_back({skipped == 0 ? tensor : tensor.flatten().slice(0, skipped / tensor.element_size()), {}});
}

void Arguments::add(const Picks& picks) {
  add(picks.rows);
  add(picks.limit);
}

void Arguments::add(const Scales& scales) {
  for (const Buffer& buffer : {scales.absmax, scales.nested_absmax, scales.nested_map, scales.offset}) add(buffer);
  add(ScaleArguments{scales.block_shift, scales.nested_shift, scales.nested_map.data != nullptr});
}

void Arguments::add(const Weight4& weight) {
  add(weight.packed);
  add(weight.scales);
  add(*weight.codebook);
}

void Arguments::run(const char* kernel, DType dtype, int64_t tasks) const {
  constexpr int64_t kMostTasks = 1 << 24;  // so that a grid's threads number fewer than 2^32
  MetalKernelFunction& function = function_named(kernel, dtype);
  const at::Tensor& spare =
      std::ranges::find_if(slots_, [](const Slot& slot) { return slot.tensor.defined(); })->tensor;
  function.runCommandBlock([&] {
    function.startEncoding();
    unsigned index = 0;
    for (const Slot& slot : slots_) {
      if (slot.bytes.empty()) {
        function.setArg(index++, static_cast<const at::TensorBase&>(slot.tensor.defined() ? slot.tensor : spare));
      } else {
        function.setArg(index++, slot.bytes.data(), slot.bytes.size());
      }
    }
    for (int64_t first = 0; first < tasks; first += kMostTasks) {
      function.setArg(index, first);
      function.dispatch(static_cast<uint64_t>(lesser(kMostTasks, tasks - first)) * kSimdLanes, kSimdLanes);
    }
  });
}

}  // namespace bnb::metal
