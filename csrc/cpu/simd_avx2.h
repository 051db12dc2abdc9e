// The vector interface of simd_scalar.h for AVX2, FMA and F16C.
#pragma once

#include "cpu/simd_x86.h"

namespace bnb::cpu {
namespace {

struct Avx2 : X86 {
  static constexpr int kLanes = 8;
  static constexpr int kRegisters = 16;
  using Floats = __m256;
  using Ints = __m256i;

  static BNB_INLINE Floats splat(float value) { return _mm256_set1_ps(value); }
  static BNB_INLINE Floats add(Floats a, Floats b) { return _mm256_add_ps(a, b); }
  static BNB_INLINE Floats mul(Floats a, Floats b) { return _mm256_mul_ps(a, b); }
  static BNB_INLINE Floats mul_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
  static BNB_INLINE void add_sums(const Floats (&v)[4], float* totals) {
    add_halves(_mm256_hadd_ps(_mm256_hadd_ps(v[0], v[1]), _mm256_hadd_ps(v[2], v[3])), totals);
  }

  static BNB_INLINE Floats load(const float* from) { return _mm256_loadu_ps(from); }
  static BNB_INLINE Floats load(const Half* from) { return _mm256_cvtph_ps(load128(from)); }
  static BNB_INLINE Floats load(const BFloat16* from) {
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load128(from)), 16));
  }

  static BNB_INLINE void store(float* to, Floats value) { _mm256_storeu_ps(to, value); }
  template <class T>
  static BNB_INLINE void store(T* to, Floats value) {
    store128(to, narrow(value, T{}));
  }

  static BNB_INLINE Ints zeros() { return _mm256_setzero_si256(); }
  static BNB_INLINE Ints load_bytes(const uint8_t* from) { return _mm256_cvtepu8_epi32(_mm_loadu_si64(from)); }
  static BNB_INLINE void store_bytes(uint8_t* to, Ints value) {
    const __m128i words = narrow(value);
    _mm_storeu_si64(to, _mm_packus_epi16(words, words));
  }
  static BNB_INLINE Ints high_nibbles(Ints bytes) { return _mm256_srli_epi32(bytes, 4); }

  static BNB_INLINE Ints max_magnitude(Ints so_far, Floats value) {
    return _mm256_max_epu32(so_far, _mm256_and_si256(_mm256_castps_si256(value), _mm256_set1_epi32(0x7fffffff)));
  }
  static BNB_INLINE float largest(Ints magnitudes) {
    __m128i four = _mm_max_epu32(_mm256_castsi256_si128(magnitudes), _mm256_extracti128_si256(magnitudes, 1));
    four = _mm_max_epu32(four, _mm_shuffle_epi32(four, 0x4e));
    return _mm_cvtss_f32(_mm_castsi128_ps(_mm_max_epu32(four, _mm_shuffle_epi32(four, 0xb1))));
  }

  static BNB_INLINE Ints descend(Ints path, Floats value, Floats cut) {
    return _mm256_sub_epi32(_mm256_add_epi32(path, path), _mm256_castps_si256(_mm256_cmp_ps(value, cut, _CMP_GT_OQ)));
  }

  template <int kSize>
  static BNB_INLINE Floats lookup(const float* table, Ints index) {
    if constexpr (kSize <= 8) {
      return _mm256_permutevar8x32_ps(load(table), index);
    } else if constexpr (kSize == 16) {
      return pick({load(table), load(table + 8)}, index);
    } else {
      alignas(32) uint32_t indices[kLanes];
      store256(indices, index);
      return entries(table, indices);
    }
  }
  static BNB_INLINE Floats map_bytes(const float* map, const uint8_t* codes) { return entries(map, codes); }

  struct Table {
    Floats low;
    Floats high;
  };
  static BNB_INLINE Table scaled(const float* values, float scale) {
    return {mul(load(values), splat(scale)), mul(load(values + 8), splat(scale))};
  }
  static BNB_INLINE Floats pick(const Table& table, Ints index) {
    return _mm256_blendv_ps(_mm256_permutevar8x32_ps(table.low, index), _mm256_permutevar8x32_ps(table.high, index),
                            _mm256_castsi256_ps(_mm256_slli_epi32(index, 28)));
  }

  template <class T>
  static BNB_INLINE void decode(const uint8_t* from, const Table& table, T* to) {
    const __m128i bytes = _mm_loadu_si64(from);
    const __m128i codes = _mm_unpacklo_epi8(_mm_srli_epi16(bytes, 4), bytes);
    if constexpr (sizeof(T) == 2) {
      // The table is rounded, not the elements, and each of an element's bytes is looked up by itself.
      const __m128i by_plane = _mm_setr_epi8(0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15);
      const __m128i first = _mm_shuffle_epi8(narrow(table.low, T{}), by_plane);
      const __m128i second = _mm_shuffle_epi8(narrow(table.high, T{}), by_plane);
      const __m128i indices = _mm_and_si128(codes, _mm_set1_epi8(15));
      const __m128i low = _mm_shuffle_epi8(_mm_unpacklo_epi64(first, second), indices);
      const __m128i high = _mm_shuffle_epi8(_mm_unpackhi_epi64(first, second), indices);
      store128(to, _mm_unpacklo_epi8(low, high));
      store128(to + 8, _mm_unpackhi_epi8(low, high));
    } else {
      store(to, pick(table, _mm256_cvtepu8_epi32(codes)));
      store(to + 8, pick(table, _mm256_cvtepu8_epi32(_mm_srli_si128(codes, 8))));
    }
  }

 private:
  // No gather instruction: microcode has made it slow on many processors, and qemu 7.2 runs it wrongly.
  template <class Index>
  static BNB_INLINE Floats entries(const float* table, const Index* at) {
    return _mm256_setr_ps(table[at[0]], table[at[1]], table[at[2]], table[at[3]], table[at[4]], table[at[5]],
                          table[at[6]], table[at[7]]);
  }
  static BNB_INLINE __m128i narrow(Ints value) {
    return _mm_packus_epi32(_mm256_castsi256_si128(value), _mm256_extracti128_si256(value, 1));
  }
  static BNB_INLINE __m128i narrow(Floats value, Half /*type*/) {
    return _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT);
  }
  static BNB_INLINE __m128i narrow(Floats value, BFloat16 /*type*/) {
    const Ints bits = _mm256_castps_si256(value);
    const Ints odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
    const Ints rounded = _mm256_add_epi32(bits, _mm256_add_epi32(odd, _mm256_set1_epi32(0x7fff)));
    const Ints nan = _mm256_castps_si256(_mm256_cmp_ps(value, value, _CMP_UNORD_Q));
    return narrow(_mm256_srli_epi32(_mm256_or_si256(rounded, nan), 16));
  }
};

}  // namespace
}  // namespace bnb::cpu
