// LLM.int8's codes: each row is scaled so that its largest magnitude becomes 127.
#pragma once

#include "format/portable.h"

namespace bnb {

// Past this many columns a sum of products of codes might not fit 32 bits.
BNB_CONSTANT int64_t kMaxInt8Depth = 1 << 17;

// A row too small for the quotient to be finite encodes as zeros.
BNB_FORMAT float int8_multiplier(float absmax) { return absmax < 0x1p-120F ? 0.0F : 127.0F / absmax; }

BNB_FORMAT float int8_step(float absmax) { return absmax / 127.0F; }

BNB_FORMAT float scaled_sum(int32_t sum, float row_absmax, float column_absmax) {
  return rounded_product(float(sum) * (row_absmax * (1.0F / (127 * 127))), column_absmax);
}

// The code is the low byte: the sum rounds to an integer, with ties to even.
BNB_FORMAT uint32_t int8_code_bits(float value, float multiplier) {
  return bits_of(rounded_product(value, multiplier) + 0x1.8p23F);
}

// A threshold of 0 means that there are no outliers, and no comparison with NaN is true.
BNB_FORMAT float outlier_limit(float threshold) { return threshold > 0 ? threshold : not_a_number(); }

BNB_FORMAT bool is_outlier(float value, float limit) { return fabsf(value) >= limit; }

// With a mask, since compilers vectorize no choice between floats.
BNB_FORMAT float unless_outlier(float value, float limit) {
  return float_of(bits_of(value) & (is_outlier(value, limit) ? 0U : ~0U));
}

}  // namespace bnb
