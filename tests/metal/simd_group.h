// Runs a shader's SIMD group as 32 fibers, each until it needs the others' values.
#pragma once

#include <setjmp.h>
#include <ucontext.h>

#include <array>
#include <bit>
#include <cstdint>
#include <functional>
#include <stdexcept>
#include <utility>
#include <vector>

namespace stand_in {

constexpr unsigned kLanes = 32;

struct Group {
  unsigned lane = 0;
  unsigned waiting = 0;
  unsigned round = 0;
  std::array<uint32_t, kLanes> offered[2] = {};
  std::function<void()> body;

  void run() {
    if (stacks_.empty()) start_fibers();
    for (round = 0;; ++round) {
      waiting = 0;
      for (lane = 0; lane < kLanes; ++lane) jump(scheduler_, fibers_[lane]);
      if (waiting == 0) return;
      if (waiting != kLanes) throw std::runtime_error("only some lanes reached a SIMD operation");
    }
  }

  void yield() { jump(fibers_[lane], scheduler_); }

 private:
  // swapcontext would make a system call each time.
  [[gnu::noinline]] static void jump(jmp_buf from, jmp_buf to) {
    if (_setjmp(from) == 0) _longjmp(to, 1);
  }
  void start_fibers();

  jmp_buf scheduler_ = {};
  jmp_buf fibers_[kLanes] = {};
  std::vector<std::vector<char>> stacks_;
};

inline Group group;

inline void Group::start_fibers() {
  for (lane = 0; lane < kLanes; ++lane) {
    ucontext_t context;
    getcontext(&context);
    auto& stack = stacks_.emplace_back(1 << 16);
    context.uc_stack = {stack.data(), 0, stack.size()};
    const auto loop = [] {
      for (;; group.body()) group.yield();
    };
    makecontext(&context, loop, 0);
    if (_setjmp(scheduler_) == 0) setcontext(&context);
  }
}

template <class T>
std::array<T, kLanes> exchange(T value) {
  auto& offered = group.offered[group.round % 2];
  offered[group.lane] = std::bit_cast<uint32_t>(value);
  ++group.waiting;
  group.yield();
  return std::bit_cast<std::array<T, kLanes>>(offered);
}

template <class T, class Combine>
T reduce(T value, Combine combine) {
  auto values = exchange(value);
  for (unsigned half = kLanes / 2; half > 0; half /= 2) {
    for (unsigned i = 0; i < half; ++i) values[i] = combine(values[i], values[i + half]);
  }
  return values[0];
}

struct Slot {
  void* address;
  uint64_t size;  // of a value; 0 for a buffer
};

template <class Parameter>
Parameter argument(const std::vector<Slot>& slots, size_t index, unsigned position) {
  if constexpr (std::is_same_v<Parameter, unsigned>) {
    return index == slots.size() ? position : group.lane;
  } else if constexpr (std::is_pointer_v<Parameter>) {
    return static_cast<Parameter>(slots[index].address);
  } else {
    return *static_cast<std::remove_reference_t<Parameter>*>(slots[index].address);
  }
}

// The last two parameters are the group's position and the lane.
template <class... Parameters>
void dispatch(void (*kernel)(Parameters...), const std::vector<Slot>& slots, unsigned groups) {
  constexpr uint64_t sizes[] = {(std::is_reference_v<Parameters> ? sizeof(Parameters) : 0)...};
  bool fits = slots.size() + 2 == sizeof...(Parameters);
  for (size_t i = 0; fits && i < slots.size(); ++i) fits = slots[i].size == sizes[i];
  if (!fits) throw std::runtime_error("the arguments do not fit the shader's parameters");
  unsigned position = groups;
  group.body = [&] {
    [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
      kernel(argument<Parameters>(slots, kIndex, position)...);
    }(std::index_sequence_for<Parameters...>{});
  };
  // Backwards, since no shader may count on an order.
  while (position-- > 0) group.run();
}

}  // namespace stand_in
