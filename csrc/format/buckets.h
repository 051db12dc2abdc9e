// Finding the nearest entry of an 8-bit map by table.
#pragma once

#include "format/nearest.h"

namespace bnb {

// For values in [-1, 1]. A float's sign, exponent and top seven mantissa bits name a bucket. If no
// bucket holds two cuts, as in every usual map, one load and one addition give the code: it is the third byte of
// `buckets[(key >> 16) + kBucketsOfSign] + key`, which carries into the next code at the cut.
constexpr float kLeastKeyed = 0x1p-23F;  // smaller magnitudes share its code
constexpr int kBucketsOfSign = 23 * 128 + 1;

// An integer that orders like the value.
BNB_FORMAT int32_t bucket_key(float value) {
#ifdef __CUDA_ARCH__
  const float magnitude = fmaxf(fabsf(value), kLeastKeyed);
#else
  const float magnitude = fabsf(value) > kLeastKeyed ? fabsf(value) : kLeastKeyed;  // fmaxf would not vectorize
#endif
  return int32_t(bits_of(magnitude) - bits_of(kLeastKeyed)) ^ int32_t(bits_of(value)) >> 31;
}

BNB_FORMAT float value_of_key(int32_t key) {
  const float magnitude = float_of((key ^ key >> 31) + bits_of(kLeastKeyed));
  return key < 0 ? -magnitude : magnitude;
}

// Fills buckets [first, end), counted from the lowest. Returns whether none of them holds two cuts.
BNB_FORMAT bool fill_buckets(const float* map, int first, int end, int32_t* buckets) {
  const auto cut = [map](int i) { return i < 255 ? map_cut(map, i) : INFINITY; };
  int code = code_in_map(map, value_of_key((first - kBucketsOfSign) * 65536));
  bool fits = true;
  float next_cut = cut(code);
  for (int bucket = first; bucket < end; ++bucket) {
    const int32_t start = (bucket - kBucketsOfSign) * 65536;
    const float last = value_of_key(start + 65535);
    const bool holds_cut = next_cut <= last;
    buckets[bucket] = code * 65536 - start + (holds_cut ? 65535 - ((bucket_key(next_cut) - start) & 65535) : 0);
    // The small magnitudes between the two signs have no bucket, so no cut may lie among them.
    const bool before_gap = bucket == kBucketsOfSign - 1;
    fits = fits && !(before_gap && next_cut == last);
    if (holds_cut) next_cut = cut(++code);
    fits = fits && next_cut > (before_gap ? kLeastKeyed : last);
  }
  return fits;
}

// Whether a block times this reciprocal of its absmax is all numbers, of magnitude 1 or a rounding more.
BNB_FORMAT bool normalizes(float reciprocal) { return reciprocal >= 0x1p-126F && reciprocal < INFINITY; }

}  // namespace bnb
