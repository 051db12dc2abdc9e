// The 128-bit steps that AVX2 and AVX-512 share.
#pragma once

#include <immintrin.h>

#include "cpu/common.h"

namespace bnb::cpu {
namespace {

struct X86 {
  static BNB_INLINE __m128i load128(const void* from) { return _mm_loadu_si128(static_cast<const __m128i*>(from)); }
  static BNB_INLINE __m256i load256(const void* from) { return _mm256_loadu_si256(static_cast<const __m256i*>(from)); }
  static BNB_INLINE void store128(void* to, __m128i value) { _mm_storeu_si128(static_cast<__m128i*>(to), value); }
  static BNB_INLINE void store256(void* to, __m256i value) { _mm256_storeu_si256(static_cast<__m256i*>(to), value); }

  static BNB_INLINE void add_halves(__m256 halves, float* totals) {
    const __m128 sums = _mm_add_ps(_mm256_castps256_ps128(halves), _mm256_extractf128_ps(halves, 1));
    _mm_storeu_ps(totals, _mm_add_ps(_mm_loadu_ps(totals), sums));
  }

  static BNB_INLINE void store_integer_sums(const __m256i (&v)[4], uint32_t* to) {
    const __m256i halves = _mm256_hadd_epi32(_mm256_hadd_epi32(v[0], v[1]), _mm256_hadd_epi32(v[2], v[3]));
    store128(to, _mm_add_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1)));
  }

  static BNB_INLINE void pack32(const uint8_t* ranks, const uint8_t* code_of_rank, uint8_t* to) {
    const auto pairs = [&](const uint8_t* sixteen) {
      return _mm_maddubs_epi16(_mm_shuffle_epi8(load128(code_of_rank), load128(sixteen)), _mm_set1_epi16(0x0110));
    };
    store128(to, _mm_packus_epi16(pairs(ranks), pairs(ranks + 16)));
  }

  template <auto kHint = _MM_HINT_T0>
  static BNB_INLINE void prefetch(const void* buffer, int64_t offset) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): a pointer could not leave its buffer
    _mm_prefetch(reinterpret_cast<const char*>(reinterpret_cast<intptr_t>(buffer) + offset), kHint);
  }
};

}  // namespace
}  // namespace bnb::cpu
