// The one way that shaders start: compiled on first use, and queued on torch's MPS stream.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "backend.h"

namespace bnb::metal {

// A shader's arguments, in order.
class Arguments {
 public:
  // An absent buffer leaves its slot to another, which the shader does not read there.
  void add(const Buffer& buffer);
  void add(const Picks& picks);
  void add(const Scales& scales);
  void add(const Weight4& weight);

  template <class Value>
  void add(const Value& value) {
    static_assert(std::is_trivially_copyable_v<Value>);
    const auto* bytes = reinterpret_cast<const char*>(&value);
    slots_.push_back({{}, {bytes, bytes + sizeof(value)}});
  }

  void run(const char* kernel, DType dtype, int64_t tasks) const;

 private:
  struct Slot {
    at::Tensor tensor;
    std::vector<char> bytes;
  };
  std::vector<Slot> slots_;
};

template <class... Values>
void launch(const char* kernel, DType dtype, int64_t tasks, const Values&... values) {
  Arguments arguments;
  (arguments.add(values), ...);
  arguments.run(kernel, dtype, tasks);
}

}  // namespace bnb::metal
