// Helpers for the kernel templates. Everything that a level_*.cpp file includes has internal linkage and uses
// no library template: the linker must not hand code for one instruction set to another.
#pragma once

#include <string.h>

#include "backend.h"

#ifdef _MSC_VER
#define BNB_INLINE __forceinline
#define BNB_NOINLINE __declspec(noinline)
#define BNB_UNROLL
#define BNB_KEEP_LOOP
#else
#define BNB_INLINE inline __attribute__((always_inline))
#define BNB_NOINLINE __attribute__((noinline))
#define BNB_UNROLL _Pragma("GCC unroll 32")
#define BNB_KEEP_LOOP _Pragma("GCC unroll 1")  // for the vectorizer, which runs after short loops are unrolled
#endif

namespace bnb::cpu {
namespace {

struct Half {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

// Below this many elements a second thread costs more than it saves.
constexpr int64_t kElementsPerTask = 1 << 15;

template <class Body>
void parallel_for(Context& context, int64_t count, int64_t grain, const Body& body) {
  context.parallel_for(
      count, greater(grain, 1),
      [](const void* closure, int64_t begin, int64_t end) { (*static_cast<const Body*>(closure))(begin, end); }, &body);
}

template <class T>
T* allocate(Context& context, int64_t count) {
  return static_cast<T*>(context.allocate(context, count * int64_t{sizeof(T)}).data);
}

BNB_INLINE int64_t picked_row(const Picks& picks, int64_t row) {
  return picks.rows.data != nullptr ? static_cast<const int64_t*>(picks.rows.data)[row] : row;
}

// One at a time, on the integer units: faster than any gather instruction. `count` is a multiple of 8.
// The volatile keeps the compiler from assembling vectors lane by lane.
template <class Entry, class Index>
BNB_INLINE void gather(const Entry* table, const Index* indices, int64_t count, volatile int32_t* to) {
  for (int64_t i = 0; i < count; i += 8) {
    // NOLINTNEXTLINE(bugprone-signed-char-misuse): an int8 entry is a signed number
    BNB_UNROLL for (int j = 0; j < 8; ++j) to[i + j] = table[indices[i + j]];
  }
}

// Calls `body` with a value of the element type.
template <class Body>
void with_dtype(DType dtype, const Body& body) {
  switch (dtype) {
    case DType::f32:
      return body(float{});
    case DType::f16:
      return body(Half{});
    case DType::bf16:
      return body(BFloat16{});
  }
}

}  // namespace
}  // namespace bnb::cpu
