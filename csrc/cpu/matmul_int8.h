// Exact products of int8 codes, -128 included. They are widened to words, whose dot product compilers vectorize.
#pragma once

#include "cpu/common.h"

namespace bnb::cpu {
namespace {

class WordProduct {
  static constexpr int kRows = 2;  // of a register tile
  static constexpr int kFeatures = 4;
  static constexpr int kGroup = 16;  // features whose words stay in L1
  static constexpr int64_t kDepth = 768;
  static constexpr int64_t kUnit = 32;  // depths are padded with zeros to whole vectors
  static constexpr int64_t kBlockRows = 128;

  using Weights = int16_t[kGroup][kDepth];

 public:
  WordProduct(Context& context, const MatmulInt8& args)
      : args_(args),
        pitch_(round_up(args.k, kUnit)),
        input_(allocate<int16_t>(context, lesser(kBlockRows, args.m) * pitch_)) {}

  void run(Context& context) const {
    for (int64_t first = 0; first < args_.m; first += kBlockRows) {
      const int64_t rows = lesser(kBlockRows, args_.m - first);
      const auto* codes = static_cast<const int8_t*>(args_.input.data) + first * args_.k;
      // Shared among threads, this is slower: each would then fetch the words from another's cache.
      for (int64_t row = 0; row < rows; ++row) widen(codes + row * args_.k, args_.k, input_ + row * pitch_);
      uint32_t* sums = static_cast<uint32_t*>(args_.sums.data) + first * args_.n;
      const int64_t grain = 4 * kElementsPerTask / (kGroup * args_.k * rows);
      parallel_for(context, ceil_div(args_.n, kGroup), grain, [&](int64_t begin, int64_t end) {
        for (int64_t group = begin; group < end; ++group) multiply_group(group * kGroup, rows, sums);
      });
    }
  }

 private:
  static void widen(const int8_t* from, int64_t count, int16_t* to) {
    for (int64_t i = 0; i < count; ++i) to[i] = int16_t{from[i]};
    for (int64_t i = count; i % kUnit != 0; ++i) to[i] = 0;
  }

  void multiply_group(int64_t first_feature, int64_t rows, uint32_t* output) const {
    const int64_t features = lesser(kGroup, args_.n - first_feature);
    const auto* codes = static_cast<const int8_t*>(args_.weight.data) + first_feature * args_.k;
    uint32_t sums[kBlockRows][kGroup];
    memset(sums, 0, rows * sizeof(sums[0]));
    for (int64_t first = 0; first < args_.k; first += kDepth) {
      const int64_t depth = lesser(kDepth, args_.k - first);
      alignas(64) Weights weights;
      // Past the last feature, the last one is computed again and dropped.
      for (int f = 0; f < kGroup; ++f) widen(codes + lesser(f, features - 1) * args_.k + first, depth, weights[f]);
      int64_t row = 0;
      for (; row + kRows <= rows; row += kRows) multiply<kRows>(weights, row, first, depth, sums + row);
      if (row < rows) multiply<1>(weights, row, first, depth, sums + row);
    }
    for (int64_t row = 0; row < rows; ++row)
      memcpy(output + row * args_.n + first_feature, sums[row], features * sizeof(uint32_t));
  }

  template <int kCount>
  void multiply(const Weights& weights, int64_t row, int64_t first, int64_t depth, uint32_t (*sums)[kGroup]) const {
    const int16_t* x = input_ + row * pitch_ + first;
    const int64_t padded = round_up(depth, kUnit);
    for (int feature = 0; feature < kGroup; feature += kFeatures) {
      int32_t tile[kCount * kFeatures] = {};
      for (int64_t k = 0; k < padded; ++k) {
        BNB_UNROLL for (int i = 0; i < kCount * kFeatures; ++i) tile[i] +=
            x[i / kFeatures * pitch_ + k] * weights[feature + i % kFeatures][k];
      }
      BNB_UNROLL for (int i = 0; i < kCount * kFeatures; ++i) sums[i / kFeatures][feature + i % kFeatures] += tile[i];
    }
  }

  const MatmulInt8& args_;
  int64_t pitch_;
  int16_t* input_;  // of the block of rows in hand
};

inline void matmul_by_words(Context& context, const MatmulInt8& args) { WordProduct(context, args).run(context); }

}  // namespace
}  // namespace bnb::cpu
