// The Dot of product_4bit.h for AVX-512 BF16.
#pragma once

#include "cpu/simd_avx512.h"

namespace bnb::cpu {
namespace {

struct BFloat16Dot {
  using V = Avx512;
  using Element = BFloat16;
  using Operand = __m512i;
  using Table = __m512i;
  static constexpr int kWidth = 32;
  static constexpr int kStep = 64;

  // The table stands twice, so the fifth bit that a word permute reads does not matter.
  static BNB_INLINE Operand table(const float* values, float scale) {
    const __m512 scaled = V::scaled(values, scale).values;
    return __builtin_bit_cast(Operand, _mm512_cvtne2ps_pbh(scaled, scaled));
  }
  static BNB_INLINE Operand even(const uint8_t* from, Operand table) {
    return _mm512_permutexvar_epi16(_mm512_srli_epi16(_mm512_cvtepu8_epi16(V::load256(from)), 4), table);
  }
  static BNB_INLINE Operand odd(const uint8_t* from, Operand table) {
    return _mm512_permutexvar_epi16(_mm512_cvtepu8_epi16(V::load256(from)), table);
  }
  static BNB_INLINE Operand load(const Element* from) { return _mm512_load_si512(from); }
  static BNB_INLINE __m512 accumulate(__m512 sums, Operand a, Operand b) {
    return _mm512_dpbf16_ps(sums, __builtin_bit_cast(__m512bh, a), __builtin_bit_cast(__m512bh, b));
  }
  static BNB_INLINE Element element(const Element* from) { return *from; }
};

}  // namespace
}  // namespace bnb::cpu
