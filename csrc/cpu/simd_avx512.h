// The vector interface of simd_scalar.h for AVX-512 F, BW, DQ and VL.
#pragma once

#include "cpu/simd_x86.h"

namespace bnb::cpu {
namespace {

struct Avx512 : X86 {
  static constexpr int kLanes = 16;
  static constexpr int kRegisters = 32;
  using Floats = __m512;
  using Ints = __m512i;

  static BNB_INLINE Floats splat(float value) { return _mm512_set1_ps(value); }
  static BNB_INLINE Floats add(Floats a, Floats b) { return _mm512_add_ps(a, b); }
  static BNB_INLINE Floats mul(Floats a, Floats b) { return _mm512_mul_ps(a, b); }
  static BNB_INLINE Floats mul_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
  static BNB_INLINE void add_sums(const Floats (&v)[4], float* totals) {
    const Floats low = add(_mm512_unpacklo_ps(v[0], v[1]), _mm512_unpackhi_ps(v[0], v[1]));
    const Floats high = add(_mm512_unpacklo_ps(v[2], v[3]), _mm512_unpackhi_ps(v[2], v[3]));
    const Floats all = add(_mm512_shuffle_ps(low, high, 0x44), _mm512_shuffle_ps(low, high, 0xee));
    add_halves(_mm256_add_ps(_mm512_castps512_ps256(all), _mm512_extractf32x8_ps(all, 1)), totals);
  }

  static BNB_INLINE Floats load(const float* from) { return _mm512_loadu_ps(from); }
  static BNB_INLINE Floats load(const Half* from) { return _mm512_cvtph_ps(load256(from)); }
  static BNB_INLINE Floats load(const BFloat16* from) {
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(load256(from)), 16));
  }

  static BNB_INLINE void store(float* to, Floats value) { _mm512_storeu_ps(to, value); }
  template <class T>
  static BNB_INLINE void store(T* to, Floats value) {
    store256(to, narrow(value, T{}));
  }

  static BNB_INLINE Ints zeros() { return _mm512_setzero_si512(); }
  static BNB_INLINE Ints load_bytes(const uint8_t* from) { return _mm512_cvtepu8_epi32(load128(from)); }
  static BNB_INLINE void store_bytes(uint8_t* to, Ints value) { store128(to, _mm512_cvtepi32_epi8(value)); }
  static BNB_INLINE Ints high_nibbles(Ints bytes) { return _mm512_srli_epi32(bytes, 4); }

  static BNB_INLINE Ints max_magnitude(Ints so_far, Floats value) {
    return _mm512_max_epu32(so_far, _mm512_castps_si512(_mm512_abs_ps(value)));
  }
  static BNB_INLINE float largest(Ints magnitudes) { return float_of(_mm512_reduce_max_epu32(magnitudes)); }

  static BNB_INLINE Ints descend(Ints path, Floats value, Floats cut) {
    const Ints doubled = _mm512_add_epi32(path, path);
    return _mm512_mask_add_epi32(doubled, _mm512_cmp_ps_mask(value, cut, _CMP_GT_OQ), doubled, _mm512_set1_epi32(1));
  }

  // Permutes and blends: a gather is several times slower, even for 256 entries.
  template <int kSize>
  static BNB_INLINE Floats lookup(const float* table, Ints index) {
    if constexpr (kSize <= 16) {
      return _mm512_permutexvar_ps(index, load(table));
    } else if constexpr (kSize == 32) {
      return _mm512_permutex2var_ps(load(table), index, load(table + 16));
    } else {
      constexpr int half = kSize / 2;
      return _mm512_mask_blend_ps(_mm512_test_epi32_mask(index, _mm512_set1_epi32(half)), lookup<half>(table, index),
                                  lookup<half>(table + half, index));
    }
  }

  static BNB_INLINE Floats map_bytes(const float* map, const uint8_t* codes) {
    return lookup<256>(map, load_bytes(codes));
  }

  struct Table {
    Floats values;
  };
  static BNB_INLINE Table scaled(const float* values, float scale) { return {mul(load(values), splat(scale))}; }
  static BNB_INLINE Floats pick(const Table& table, Ints index) { return _mm512_permutexvar_ps(index, table.values); }

  template <class T>
  static BNB_INLINE void decode(const uint8_t* from, const Table& table, T* to) {
    const Ints bytes = load_bytes(from);
    const Ints codes = _mm512_or_si512(high_nibbles(bytes), _mm512_slli_epi32(bytes, 16));  // one in each word
    if constexpr (sizeof(T) == 2) {
      // The table is rounded, not the elements. A word permute reads five bits, so the table stands twice.
      const Ints words = _mm512_broadcast_i64x4(narrow(table.values, T{}));
      _mm512_storeu_si512(to, _mm512_permutexvar_epi16(codes, words));
    } else {
      store(to, pick(table, _mm512_cvtepu16_epi32(_mm512_castsi512_si256(codes))));
      store(to + 16, pick(table, _mm512_cvtepu16_epi32(_mm512_extracti64x4_epi64(codes, 1))));
    }
  }

 private:
  static BNB_INLINE __m256i narrow(Floats value, Half /*type*/) {
    return _mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT);
  }
  // By integers even where there is an instruction for it, because that one flushes subnormals.
  static BNB_INLINE __m256i narrow(Floats value, BFloat16 /*type*/) {
    const Ints bits = _mm512_castps_si512(value);
    const Ints odd = _mm512_and_si512(_mm512_srli_epi32(bits, 16), _mm512_set1_epi32(1));
    const Ints rounded = _mm512_mask_add_epi32(_mm512_set1_epi32(-1), _mm512_cmp_ps_mask(value, value, _CMP_ORD_Q),
                                               bits, _mm512_add_epi32(odd, _mm512_set1_epi32(0x7fff)));
    return _mm512_cvtepi32_epi16(_mm512_srli_epi32(rounded, 16));
  }
};

}  // namespace
}  // namespace bnb::cpu
