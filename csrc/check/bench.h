// Runs fixed problems on a backend, so that two backends can be compared where the test suite cannot go: on a
// user's Mac, and under emulators.
#pragma once

#include <list>
#include <string>
#include <vector>

#include "backend.h"

namespace bnb::check {

using Bytes = std::vector<uint8_t>;
using Floats = std::vector<float>;

struct Outcome {
  std::string name;
  Floats values;
  float rounding;  // allowed, as a share of the largest value
  bool stored;     // the format fixes its bits
};

class Bench {
 public:
  Bench(const Backend& backend, Context& context) : backend(backend), context(context) {}
  virtual ~Bench() = default;

  virtual Buffer place(const Bytes& bytes) = 0;
  virtual Bytes fetch(const Buffer& buffer, int64_t size) = 0;

  const Backend& backend;
  Context& context;
  std::vector<Outcome> outcomes;
};

// For a backend that works in the host's memory. It uses one thread.
class HostBench : private Context, public Bench {
 public:
  explicit HostBench(const Backend& backend);

  Buffer place(const Bytes& bytes) override;
  Bytes fetch(const Buffer& buffer, int64_t size) override;

 private:
  struct alignas(64) Line {
    uint8_t bytes[64];
  };
  std::list<std::vector<Line>> memory_;
};

// Describes the first difference, or is empty. With `exact`, what is stored must be equal.
std::string difference(const std::vector<Outcome>& expected, const std::vector<Outcome>& found, bool exact);

}  // namespace bnb::check
