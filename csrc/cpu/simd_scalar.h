// The vector interface, at one lane. It is the reference for the wider ones, and handles their ragged ends.
#pragma once

#include "cpu/common.h"

namespace bnb::cpu {
namespace {

struct Scalar {
  static constexpr int kLanes = 1;
  static constexpr int kRegisters = 16;
  using Floats = float;
  using Ints = uint32_t;

  static BNB_INLINE Floats splat(float value) { return value; }
  static BNB_INLINE Floats add(Floats a, Floats b) { return a + b; }
  static BNB_INLINE Floats mul(Floats a, Floats b) { return a * b; }
  static BNB_INLINE Floats mul_add(Floats a, Floats b, Floats c) { return a * b + c; }
  // Adds the sum of each vector's lanes to its total.
  static BNB_INLINE void add_sums(const Floats (&vectors)[4], float* totals) {
    for (int i = 0; i < 4; ++i) totals[i] += vectors[i];
  }

  static BNB_INLINE Floats load(const float* from) { return *from; }
  static BNB_INLINE Floats load(const BFloat16* from) { return float_of(uint32_t{from->bits} << 16); }
  static BNB_INLINE Floats load(const Half* from) {
    const uint32_t sign = (from->bits & 0x8000U) << 16;
    const uint32_t magnitude = from->bits & 0x7fffU;
    if (magnitude >= 0x7c00) return float_of(sign | 0x7f800000 | magnitude << 13);
    if (magnitude < 0x400) return float_of(sign | bits_of(float(magnitude) * 0x1p-24F));
    return float_of(sign | ((magnitude << 13) + (112U << 23)));
  }

  static BNB_INLINE void store(float* to, Floats value) { *to = value; }
  static BNB_INLINE void store(BFloat16* to, Floats value) { to->bits = bfloat16_bits(value); }
  static BNB_INLINE void store(Half* to, Floats value) {
    const uint32_t bits = magnitude_bits(value);
    uint32_t result = 0;
    if (bits >= bits_of(65536.0F)) {
      result = bits > 0x7f800000 ? 0x7e00 : 0x7c00;
    } else if (bits < bits_of(0x1p-14F)) {
      result = bits_of(float_of(bits) + 0.5F) - bits_of(0.5F);  // the sum rounds to a multiple of 2^-24
    } else {
      result = (bits - (112U << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
    }
    to->bits = uint16_t((bits_of(value) >> 16 & 0x8000) | result);
  }

  static BNB_INLINE Ints zeros() { return 0; }
  static BNB_INLINE Ints load_bytes(const uint8_t* from) { return *from; }
  static BNB_INLINE void store_bytes(uint8_t* to, Ints value) { *to = uint8_t(value); }
  static BNB_INLINE Ints high_nibbles(Ints bytes) { return bytes >> 4; }

  static BNB_INLINE Ints max_magnitude(Ints so_far, Floats value) {
    return magnitude_bits(value) > so_far ? magnitude_bits(value) : so_far;
  }
  static BNB_INLINE float largest(Ints magnitudes) { return float_of(magnitudes); }

  // One level of a binary search.
  static BNB_INLINE Ints descend(Ints path, Floats value, Floats cut) { return 2 * path + Ints{value > cut}; }

  // `table` must be readable for kSize floats, and for 16 at least.
  template <int kSize>
  static BNB_INLINE Floats lookup(const float* table, Ints index) {
    return table[index];
  }

  static BNB_INLINE Floats map_bytes(const float* map, const uint8_t* codes) { return map[*codes]; }

  // Sixteen values times a scale. Picking from it ignores all but the low four bits of an index.
  struct Table {
    const float* values;
    float scale;
  };
  static BNB_INLINE Table scaled(const float* values, float scale) { return {values, scale}; }
  static BNB_INLINE Floats pick(const Table& table, Ints index) { return table.values[index & 15] * table.scale; }

  // Decodes kLanes bytes to 2 * kLanes elements, in order.
  template <class T>
  static BNB_INLINE void decode(const uint8_t* from, const Table& table, T* to) {
    store(to, pick(table, high_nibbles(*from)));
    store(to + 1, pick(table, *from));
  }

  // Turns 32 ranks into 16 bytes of codes.
  static BNB_INLINE void pack32(const uint8_t* ranks, const uint8_t* code_of_rank, uint8_t* to) {
    for (int64_t i = 0; i < 16; ++i) {
      to[i] = uint8_t(code_of_rank[ranks[2 * i]] << 4 | code_of_rank[ranks[2 * i + 1]]);
    }
  }

  // The offset may lead out of the buffer.
  static BNB_INLINE void prefetch(const void* /*buffer*/, int64_t /*offset*/) {}
};

// Calls `body(V{}, first)` for vectors that cover `count` elements. The last one may overlap the one before it.
template <class V, class Body>
BNB_INLINE void for_each_vector(int64_t count, const Body& body) {
  if (count < V::kLanes) {
    for (int64_t first = 0; first < count; ++first) body(Scalar{}, first);
    return;
  }
  for (int64_t first = 0; first < count - V::kLanes; first += V::kLanes) body(V{}, first);
  body(V{}, count - V::kLanes);
}

template <class V, class From, class To>
BNB_INLINE void convert_floats(const From* from, int64_t count, To* to) {
  for_each_vector<V>(count, [=]<class W>(W, int64_t i) { W::store(to + i, W::load(from + i)); });
}

}  // namespace
}  // namespace bnb::cpu
