// The Dot of product_4bit.h for AVX-512 BF16.
#pragma once

#include "cpu/simd_avx512.h"

namespace bnb::cpu {
namespace {

struct BFloat16Dot {
  using V = Avx512;
  using Element = BFloat16;
  using Operand = __m512i;
  using Codebook = const float*;
  using Table = __m512i;
  static constexpr int kWidth = 32;
  static constexpr int kStep = 64;

  static BNB_INLINE Operand words(const uint8_t* bytes) { return _mm512_cvtepu8_epi16(V::load256(bytes)); }
  // The table stands twice, so the fifth bit that a word permute reads does not matter.
  static BNB_INLINE Operand table(const float* values, float scale) {
    const __m512 scaled = V::scaled(values, scale).values;
    return __builtin_bit_cast(Operand, _mm512_cvtne2ps_pbh(scaled, scaled));
  }
  static BNB_INLINE Operand even(const uint8_t* from, Operand table) {
    return _mm512_permutexvar_epi16(_mm512_srli_epi16(words(from), 4), table);
  }
  static BNB_INLINE Operand odd(const uint8_t* from, Operand table) {
    return _mm512_permutexvar_epi16(words(from), table);
  }
  static BNB_INLINE Operand load(const Element* from) { return _mm512_load_si512(from); }
  static BNB_INLINE __m512 accumulate(__m512 sums, Operand a, Operand b) {
    return _mm512_dpbf16_ps(sums, __builtin_bit_cast(__m512bh, a), __builtin_bit_cast(__m512bh, b));
  }
};

// The fifth bit chooses the scale.
struct SeamedBFloat16Dot : BFloat16Dot {
  using Sides = __m512i;
  static constexpr uint8_t kPastSeam = 16;

  static BNB_INLINE Sides sides(const uint8_t* from) { return words(from); }
  static BNB_INLINE Operand table(const float* values, const float* scales) {
    return __builtin_bit_cast(
        Operand, _mm512_cvtne2ps_pbh(V::scaled(values, scales[1]).values, V::scaled(values, scales[0]).values));
  }
  static BNB_INLINE Operand even(const uint8_t* from, Operand table, Sides sides) {
    return _mm512_permutexvar_epi16(_mm512_or_si512(_mm512_srli_epi16(words(from), 4), sides), table);
  }
  static BNB_INLINE Operand odd(const uint8_t* from, Operand table, Sides sides) {
    const Operand codes = _mm512_and_si512(words(from), _mm512_set1_epi16(15));
    return _mm512_permutexvar_epi16(_mm512_or_si512(codes, sides), table);
  }
};

}  // namespace
}  // namespace bnb::cpu
