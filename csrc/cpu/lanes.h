// Vectors as arrays, so that the formats' scalar rules serve them: compilers vectorize a loop over the lanes.
#pragma once

#include "cpu/simd_scalar.h"

namespace bnb::cpu {
namespace {

template <class V>
struct FloatLanes {
  float at[V::kLanes];

  template <class T>
  BNB_INLINE explicit FloatLanes(const T* from) {
    V::store(at, V::load(from));
  }
};

template <class V>
struct ByteLanes {
  uint32_t at[V::kLanes];

  BNB_INLINE explicit ByteLanes(const uint8_t* from) {
    const auto widened = V::load_bytes(from);
    memcpy(at, &widened, sizeof(at));
  }
};

template <class V, class T, class ValueOf>
BNB_INLINE void store_lanes(T* to, const ValueOf& value_of) {
  float values[V::kLanes];
  BNB_KEEP_LOOP for (int i = 0; i < V::kLanes; ++i) values[i] = value_of(i);
  V::store(to, V::load(values));
}

template <class V, class BitsOf>
BNB_INLINE void store_low_bytes(uint8_t* to, const BitsOf& bits_of) {
  uint32_t bytes[V::kLanes];
  BNB_KEEP_LOOP for (int i = 0; i < V::kLanes; ++i) bytes[i] = bits_of(i) & 0xff;
  typename V::Ints vector;
  memcpy(&vector, bytes, sizeof(bytes));
  V::store_bytes(to, vector);
}

}  // namespace
}  // namespace bnb::cpu
