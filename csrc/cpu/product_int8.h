// LLM.int8's product. Four weight rows at a time meet every activation row, then their outlier columns do.
#pragma once

#include "cpu/rows_int8.h"

namespace bnb::cpu {
namespace {

// How vectors of codes are multiplied. A Dot may add kWeightBias to every weight, which is taken out afterwards.
struct ScalarByteDot {
  using Sums = int32_t;
  static constexpr int kBytes = 16;
  static constexpr int kTileRows = 1;
  static constexpr int kWeightBias = 0;

  static BNB_INLINE const int8_t* weights(const int8_t* from) { return from; }
  static BNB_INLINE const int8_t* activations(const int8_t* from) { return from; }
  static BNB_INLINE Sums accumulate(Sums sums, const int8_t* w, const int8_t* x) {
    for (int i = 0; i < kBytes; ++i) sums += w[i] * x[i];
    return sums;
  }
  static BNB_INLINE void store_sums(const Sums (&sums)[4], uint32_t* to) { memcpy(to, sums, sizeof(sums)); }
};

template <class V, class Dot, class T>
class Int8Product {
  static constexpr int kFeatures = 4;
  static constexpr int64_t kBlockBytes = 512 << 10;  // of activations, which stay in L2
  static constexpr int64_t kBlockRows = 132;
  static constexpr int64_t kOutlierPiece = 256;

  struct Tile {
    const int8_t* weights[kFeatures];
    uint32_t sums[kBlockRows][kFeatures];  // they may wrap until the weight bias is taken out
    float outliers[kBlockRows][kFeatures];
  };

 public:
  Int8Product(Context& context, const ProductInt8& args) : args_(args), whole_(args.k / Dot::kBytes * Dot::kBytes) {
    codes_ = allocate<int8_t>(context, args.m * args.k);
    absmax_ = allocate<float>(context, args.m);
    auto* is_outlier_column = allocate<uint8_t>(context, args.k);
    quantize_rows<V>(context, {args.input,
                               args.dtype,
                               args.m,
                               args.k,
                               args.threshold,
                               {codes_, nullptr},
                               {absmax_, nullptr},
                               {is_outlier_column, nullptr}});
    columns_ = allocate<int32_t>(context, args.k + V::kLanes);
    for (int64_t k = 0; k < args.k; ++k) {
      columns_[outliers_] = int32_t(k);
      outliers_ += is_outlier_column[k];
    }
    const int64_t count = outliers_;
    while (outliers_ % V::kLanes != 0) columns_[outliers_++] = 0;
    outlier_values_ = allocate<float>(context, args.m * outliers_);
    code_sums_ = allocate<uint32_t>(context, args.m);
    parallel_for(context, args.m, kElementsPerTask / args.k, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) prepare_row(row, count);
    });
  }

  void run(Context& context) const {
    const int64_t most = lesser(kBlockRows, greater(kBlockBytes / args_.k, Dot::kTileRows));
    const int64_t block = ceil_div(args_.m, ceil_div(args_.m, most));
    const int64_t grain = 4 * kElementsPerTask / (kFeatures * args_.k * args_.m);
    parallel_for(context, ceil_div(args_.n, kFeatures), grain, [&](int64_t begin, int64_t end) {
      for (int64_t row = 0; row < args_.m; row += block) {
        for (int64_t i = begin; i < end; ++i) multiply(i * kFeatures, row, lesser(block, args_.m - row));
      }
    });
  }

 private:
  void prepare_row(int64_t row, int64_t count) {
    const T* input = static_cast<const T*>(args_.input.data) + row * args_.k;
    for (int64_t i = 0; i < outliers_; ++i) {
      outlier_values_[row * outliers_ + i] = i < count ? Scalar::load(input + columns_[i]) : 0.0F;
    }
    int32_t sum = 0;
    for (int64_t k = 0; k < whole_; ++k) sum += codes_[row * args_.k + k];
    code_sums_[row] = uint32_t(sum);
  }

  void multiply(int64_t first_feature, int64_t first_row, int64_t rows) const {
    Tile tile;
    for (int f = 0; f < kFeatures; ++f) {
      // Past the last row, the last one is computed again and dropped.
      tile.weights[f] =
          static_cast<const int8_t*>(args_.weight.data) + lesser(first_feature + f, args_.n - 1) * args_.k;
    }
    for (int64_t r = 0; r < rows; r += Dot::kTileRows) multiply_codes<Dot::kTileRows>(tile, first_row, r, rows - r);
    multiply_outliers(tile, first_row, rows);

    const T* bias = static_cast<const T*>(args_.bias.data);
    for (int64_t n = first_feature; n < lesser(first_feature + kFeatures, args_.n); ++n) {
      const int64_t f = n - first_feature;
      const float step = int8_step(static_cast<const float*>(args_.absmax.data)[n]);
      const float shift = bias != nullptr ? Scalar::load(bias + n) : 0.0F;
      for (int64_t r = 0, row = first_row; r < rows; ++r, ++row) {
        auto sum = int32_t(tile.sums[r][f] - Dot::kWeightBias * code_sums_[row]);
        for (int64_t k = whole_; k < args_.k; ++k) sum += tile.weights[f][k] * codes_[row * args_.k + k];
        const float result = (float(sum) * int8_step(absmax_[row]) + tile.outliers[r][f]) * step + shift;
        Scalar::store(static_cast<T*>(args_.output.data) + row * args_.n + n, result);
      }
    }
  }

  template <int kRows>
  void multiply_codes(Tile& tile, int64_t first_row, int64_t r, int64_t rows) const {
    if constexpr (kRows > 1) {
      if (rows < kRows) return multiply_codes<kRows - 1>(tile, first_row, r, rows);
    }
    const int8_t* x = codes_ + (first_row + r) * args_.k;
    const int64_t pitch = args_.k;
    // Each pass over these weight rows asks for a share of the next ones.
    const int64_t share = r / Dot::kTileRows;
    const int64_t ahead = (kFeatures + share % kFeatures) * pitch;
    const bool only_pass = r == 0 && rows == kRows;
    typename Dot::Sums sums[kRows][kFeatures] = {};
    for (int64_t k = 0; k < whole_; k += Dot::kBytes) {
      V::prefetch(tile.weights[0], ahead + k);
      V::prefetch(tile.weights[0], (kFeatures + kFeatures - 1 - share % kFeatures) * pitch + k);
      if (only_pass) {
        V::prefetch(tile.weights[1], kFeatures * pitch + k);
        V::prefetch(tile.weights[2], kFeatures * pitch + k);
      }
      decltype(Dot::weights(x)) w[kFeatures];
      BNB_UNROLL for (int f = 0; f < kFeatures; ++f) w[f] = Dot::weights(tile.weights[f] + k);
      BNB_UNROLL for (int i = 0; i < kRows; ++i) {
        const auto codes = Dot::activations(x + i * pitch + k);
        BNB_UNROLL for (int f = 0; f < kFeatures; ++f) sums[i][f] = Dot::accumulate(sums[i][f], w[f], codes);
      }
    }
    BNB_UNROLL for (int i = 0; i < kRows; ++i) Dot::store_sums(sums[i], tile.sums[r + i]);
  }

  void multiply_outliers(Tile& tile, int64_t first_row, int64_t rows) const {
    memset(tile.outliers, 0, rows * sizeof(tile.outliers[0]));
    for (int64_t first = 0; first < outliers_; first += kOutlierPiece) {
      const int64_t count = lesser(kOutlierPiece, outliers_ - first);
      int8_t picked[kFeatures][kOutlierPiece];
      float weights[kFeatures][kOutlierPiece];
      for (int64_t i = 0; i < count; ++i) {
        BNB_UNROLL for (int f = 0; f < kFeatures; ++f) picked[f][i] = tile.weights[f][columns_[first + i]];
      }
      for (int f = 0; f < kFeatures; ++f) {
        for (int64_t i = 0; i < count; ++i) weights[f][i] = picked[f][i];
      }
      for (int64_t r = 0; r < rows; ++r) {
        const float* x = outlier_values_ + (first_row + r) * outliers_ + first;
        typename V::Floats sums[kFeatures] = {};
        for (int64_t i = 0; i < count; i += V::kLanes) {
          BNB_UNROLL for (int f = 0; f < kFeatures; ++f) sums[f] =
              V::mul_add(V::load(weights[f] + i), V::load(x + i), sums[f]);
        }
        V::add_sums(sums, tile.outliers[r]);
      }
    }
  }

  const ProductInt8& args_;
  int64_t whole_;  // columns that whole vectors cover
  int8_t* codes_;
  float* absmax_;
  uint32_t* code_sums_;
  int32_t* columns_;
  float* outlier_values_;
  int64_t outliers_ = 0;  // padded with zero values to whole vectors
};

template <class V, class Dot>
void product_int8(Context& context, const ProductInt8& args) {
  with_dtype(args.dtype, [&]<class T>(T) { Int8Product<V, Dot, T>(context, args).run(context); });
}

}  // namespace
}  // namespace bnb::cpu
