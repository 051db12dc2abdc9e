#include "check/bench.h"

#include <algorithm>
#include <cstring>

namespace bnb::check {

HostBench::HostBench(const Backend& backend)
    : Context{.device = 0,
              .stream = nullptr,
              .threads = 1,
              .allocate =
                  [](Context& self, int64_t bytes) {
                    return Buffer{static_cast<HostBench&>(self).memory_.emplace_back(bytes / 64 + 1).data(), nullptr};
                  },
              .parallel_for = [](int64_t count, int64_t /*grain*/, void (*body)(const void*, int64_t, int64_t),
                                 const void* closure) { body(closure, 0, count); },
              .int8_gemm = nullptr,
              .allows_tf32 = nullptr},
      Bench(backend, *this) {}

Buffer HostBench::place(const Bytes& bytes) {
  const Buffer buffer = allocate(*this, std::ssize(bytes));
  std::memcpy(buffer.data, bytes.data(), bytes.size());
  return buffer;
}

Bytes HostBench::fetch(const Buffer& buffer, int64_t size) {
  const auto* first = static_cast<const uint8_t*>(buffer.data);
  return {first, first + size};
}

std::string difference(const std::vector<Outcome>& expected, const std::vector<Outcome>& found, bool exact) {
  for (size_t i = 0; i < expected.size(); ++i) {
    const Outcome& truth = expected[i];
    const Floats& values = found.at(i).values;
    const bool must_equal = exact && truth.stored;
    const float largest = fabsf(std::ranges::max(truth.values, {}, [](float value) { return fabsf(value); }));
    const float allowed = must_equal ? 0 : truth.rounding * largest;
    size_t wrong = 0;
    for (size_t j = 0; j < values.size(); ++j) wrong += fabsf(values[j] - truth.values.at(j)) <= allowed ? 0 : 1;
    // A value on a cut may get either code.
    if (wrong > (must_equal || truth.rounding > 0 ? 0 : values.size() / 100))
      return std::to_string(wrong) + " of the " + std::to_string(values.size()) + " " + truth.name + " are wrong";
  }
  return "";
}

}  // namespace bnb::check
