// The FloatDot of product_4bit.h for AVX2. Its float permute reaches only eight values and is slower than a byte
// shuffle, so each byte of a weight is looked up by itself.
#pragma once

#include "cpu/product_4bit.h"
#include "cpu/simd_avx2.h"

namespace bnb::cpu {
namespace {

template <int kWeightsPerStep>
struct FloatDot<Avx2, kWeightsPerStep> {
  using V = Avx2;
  using Element = float;
  static constexpr int kWidth = 16;
  static constexpr int kStep = kWeightsPerStep;

  struct Operand {
    __m256 first, second;
  };
  // Byte `i` of all sixteen values, in each half of a vector.
  struct Codebook {
    __m256i planes[4];

    explicit Codebook(const float* values) {
      uint8_t bytes[4][16];
      for (int i = 0; i < 64; ++i) bytes[i % 4][i / 4] = uint8_t(bits_of(values[i / 4]) >> i % 4 * 8);
      for (int i = 0; i < 4; ++i) planes[i] = _mm256_broadcastsi128_si256(V::load128(bytes[i]));
    }
  };
  struct Table {
    const Codebook* values;
    float scale;
  };

  static BNB_INLINE Table table(const Codebook& values, float scale) { return {&values, scale}; }
  static BNB_INLINE Operand even(const uint8_t* from, const Table& table) { return decode<false>(from, table); }
  static BNB_INLINE Operand odd(const uint8_t* from, const Table& table) { return decode<true>(from, table); }
  static BNB_INLINE Operand load(const Element* from) { return {V::load(from), V::load(from + 8)}; }
  static BNB_INLINE __m256 accumulate(__m256 sums, const Operand& a, const Operand& b) {
    return V::mul_add(a.second, b.second, V::mul_add(a.first, b.first, sums));
  }

  struct Sides {
    __m256i first, second;
  };
  static BNB_INLINE Sides sides(const uint8_t* from) { return {V::load_bytes(from), V::load_bytes(from + 8)}; }
  static BNB_INLINE Operand times(const Operand& weights, const float* scales, const Sides& sides) {
    const __m256 both = _mm256_castsi256_ps(_mm256_broadcastq_epi64(_mm_loadu_si64(scales)));
    return {V::mul(weights.first, _mm256_permutevar_ps(both, sides.first)),
            V::mul(weights.second, _mm256_permutevar_ps(both, sides.second))};
  }

 private:
  // The even and the odd weights share their lookups, which the compiler makes once.
  template <bool kOdd>
  static BNB_INLINE Operand decode(const uint8_t* from, const Table& table) {
    // Unpacking stays within a vector's halves, so each half gets every other run of four bytes, twice.
    constexpr int64_t kLow = 0x0b0a090803020100;
    constexpr int64_t kHigh = 0x0f0e0d0c07060504;
    const __m256i runs = _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(V::load128(from)),
                                             _mm256_setr_epi64x(kLow, kLow, kHigh, kHigh));
    const __m256i codes =
        _mm256_and_si256(_mm256_srlv_epi32(runs, _mm256_setr_epi32(4, 4, 0, 0, 4, 4, 0, 0)), _mm256_set1_epi8(15));
    const auto words = [&](int plane) {
      const __m256i low = _mm256_shuffle_epi8(table.values->planes[plane], codes);
      const __m256i high = _mm256_shuffle_epi8(table.values->planes[plane + 1], codes);
      return kOdd ? _mm256_unpackhi_epi8(low, high) : _mm256_unpacklo_epi8(low, high);
    };
    const __m256i low = words(0);
    const __m256i high = words(2);
    return {V::mul(_mm256_castsi256_ps(_mm256_unpacklo_epi16(low, high)), V::splat(table.scale)),
            V::mul(_mm256_castsi256_ps(_mm256_unpackhi_epi16(low, high)), V::splat(table.scale))};
  }
};

}  // namespace
}  // namespace bnb::cpu
