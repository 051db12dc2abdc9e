// Choosing a 4-bit block's scale, and its sign, for the least squared error.
//
// The block is divided by its absmax and encoded under each trial scale. Least squares then gives the best scale for
// those codes. The plain absmax is among the trials, so the result is never worse than it.
#pragma once

#include "format/portable.h"

namespace bnb {

BNB_CONSTANT int kTrialsOfSign = 13;

// A negated scale mirrors the codebook, which changes nothing if that is symmetric.
BNB_FORMAT int trial_count(bool symmetric) { return symmetric ? kTrialsOfSign : 2 * kTrialsOfSign; }

// The scales run from 0.72 to 1.2 times the absmax.
BNB_FORMAT float trial_reciprocal(int trial) {
  return (trial < kTrialsOfSign ? 25.0F : -25.0F) / float(18 + trial % kTrialsOfSign);
}

struct Fit {
  float explained;  // how much of the block's sum of squares
  float scale;
};

// `cross` sums each element times its code's value, and `squares` the squares of those values.
BNB_FORMAT Fit better_fit(Fit best, float cross, float squares) {
  const float scale = cross / squares;
  return cross * scale > best.explained ? Fit{cross * scale, scale} : best;
}

// Blocks of zeros, with a NaN, or near the end of fp16's range keep their absmax.
BNB_FORMAT float searched_scale(float absmax, Fit best) {
  return absmax > 0x1p-100F && absmax < 0x1p14F ? absmax * best.scale : absmax;
}

}  // namespace bnb
