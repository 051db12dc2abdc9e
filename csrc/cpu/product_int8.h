// LLM.int8's product. A group of weight rows meets every activation row, and then their outlier columns do.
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
  static constexpr int kFeatures = 4;  // of a register tile
  static constexpr int kGroup = 16;
  static constexpr int64_t kBlockBytes = 512 << 10;  // of activations, which stay in L2
  static constexpr int64_t kBlockRows = 144;
  static_assert(kBlockRows % Dot::kTileRows == 0);
  // Such a Dot multiplies a whole group by itself, inside its Scope.
  static constexpr bool kOnTiles = requires { typename Dot::Scope; };
  static constexpr int64_t kOutlierPiece = 256;

  struct Tile {
    const int8_t* weights[kGroup];
    uint32_t sums[kBlockRows][kGroup];  // they may wrap until the weight bias is taken out
    float outliers[kBlockRows][kGroup];
  };

 public:
  Int8Product(Context& context, const ProductInt8& args) : args_(args), whole_(round_up(args.k, Dot::kBytes)) {
    // A row's last vector runs on into the next rows, where it meets zeros, and tiles read whole groups of rows. So the
    // last rows may be read from a copy.
    const int64_t overrun = whole_ == args.k ? 0 : ceil_div(Dot::kBytes, args.k);
    first_copied_ = overrun > 0 || kOnTiles ? greater(args.n - overrun, 0) / kGroup * kGroup : args.n;
    const int64_t copied = args.n - first_copied_;
    last_rows_ = allocate<int8_t>(context, round_up(copied, kGroup) * args.k + Dot::kBytes);
    memcpy(last_rows_, static_cast<const int8_t*>(args.weight.data) + first_copied_ * args.k, copied * args.k);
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
    columns_ = allocate<int32_t>(context, args.k + 16);
    for (int64_t k = 0; k < args.k; ++k) {
      columns_[outliers_] = int32_t(k);
      outliers_ += is_outlier_column[k];
    }
    const int64_t count = outliers_;
    while (outliers_ % 16 != 0) columns_[outliers_++] = 0;
    outlier_values_ = allocate<float>(context, args.m * outliers_);
    tiled_codes_ = allocate<int8_t>(context, args.m * whole_ + Dot::kBytes);
    code_sums_ = allocate<uint32_t>(context, args.m);
    // By whole tiles, since their rows share cache lines.
    const int64_t tiles = ceil_div(args.m, Dot::kTileRows);
    parallel_for(context, tiles, kElementsPerTask / (Dot::kTileRows * args.k), [&](int64_t begin, int64_t end) {
      for (int64_t row = begin * Dot::kTileRows; row < lesser(end * Dot::kTileRows, args.m); ++row)
        prepare_row(row, count);
    });
  }

  void run(Context& context) const {
    const int64_t most = lesser(kBlockRows, greater(kBlockBytes / args_.k, Dot::kTileRows));
    const int64_t block = round_up(even_share(args_.m, most), Dot::kTileRows);
    const int64_t grain = 4 * kElementsPerTask / (kGroup * args_.k * args_.m);
    parallel_for(context, ceil_div(args_.n, kGroup), grain, [&](int64_t begin, int64_t end) {
      const auto multiply_all = [&](const auto&... /*scope*/) {
        for (int64_t row = 0; row < args_.m; row += block) {
          for (int64_t i = begin; i < end; ++i) multiply(i * kGroup, row, lesser(block, args_.m - row));
        }
      };
      if constexpr (kOnTiles) {
        multiply_all(typename Dot::Scope());
      } else {
        multiply_all();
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
    for (int64_t k = 0; k < args_.k; ++k) sum += codes_[row * args_.k + k];
    code_sums_[row] = uint32_t(sum);
    const int64_t first_row = row / Dot::kTileRows * Dot::kTileRows;
    const int64_t rows = lesser(Dot::kTileRows, args_.m - first_row);
    constexpr int64_t run = kOnTiles ? 4 : Dot::kBytes;
    int8_t* tiled = tiled_codes_ + first_row * whole_ + (row - first_row) * run;
    int64_t k = 0;
    for (; k + run <= args_.k; k += run) memcpy(tiled + k * rows, codes_ + row * args_.k + k, run);
    for (; k < whole_; k += run) {
      memset(tiled + k * rows, 0, run);
      if (k < args_.k) memcpy(tiled + k * rows, codes_ + row * args_.k + k, args_.k - k);
    }
  }

  void multiply(int64_t first_feature, int64_t first_row, int64_t rows) const {
    Tile tile;
    float steps[kGroup];
    float shifts[kGroup];
    for (int f = 0; f < kGroup; ++f) {
      // Past the last row, the last one is computed again and dropped.
      const int64_t n = lesser(first_feature + f, args_.n - 1);
      tile.weights[f] = n < first_copied_ ? static_cast<const int8_t*>(args_.weight.data) + n * args_.k
                                          : last_rows_ + (n - first_copied_) * args_.k;
      steps[f] = int8_step(static_cast<const float*>(args_.absmax.data)[n]);
      shifts[f] = args_.bias.data != nullptr ? Scalar::load(static_cast<const T*>(args_.bias.data) + n) : 0.0F;
    }
    memset(tile.outliers, 0, rows * sizeof(tile.outliers[0]));
    if constexpr (kOnTiles) {
      Dot::multiply_group(tile.weights[0], args_.k, tiled_codes_ + first_row * whole_, whole_, rows, tile.sums);
      for (int f = 0; f < kGroup; f += kFeatures) multiply_outliers(tile, f, first_row, rows);
    } else {
      for (int64_t r = 0; r < rows; r += Dot::kTileRows) {
        for (int f = 0; f < kGroup; f += kFeatures) {
          multiply_codes<Dot::kTileRows>(tile, f, first_row, r, rows - r);
          if (r == 0) multiply_outliers(tile, f, first_row, rows);
        }
      }
    }
    for (int64_t r = 0, row = first_row; r < rows; ++r, ++row) {
      const float step = int8_step(absmax_[row]);
      const uint32_t excess = Dot::kWeightBias * code_sums_[row];
      float results[kGroup];
      for (int f = 0; f < kGroup; ++f) {
        results[f] = (float(int32_t(tile.sums[r][f] - excess)) * step + tile.outliers[r][f]) * steps[f] + shifts[f];
      }
      convert_floats<V>(results, lesser(kGroup, args_.n - first_feature),
                        static_cast<T*>(args_.output.data) + row * args_.n + first_feature);
    }
  }

  template <int kRows>
  void multiply_codes(Tile& tile, int feature, int64_t first_row, int64_t r, int64_t rows) const {
    if constexpr (kRows > 1) {
      if (rows < kRows) return multiply_codes<kRows - 1>(tile, feature, first_row, r, rows);
    }
    const int8_t* x = tiled_codes_ + (first_row + r) * whole_;
    const int8_t* const* weights = tile.weights + feature;
    // A lone pass asks for the next tile's weights. Several share the next group's, two rows each.
    const bool lone = r == 0 && rows == kRows;
    const int64_t share = r / Dot::kTileRows;
    const int64_t ahead = (lone ? kFeatures : kGroup + 2 * share) * args_.k;
    typename Dot::Sums sums[kRows][kFeatures] = {};
    const auto pass = [&]<int kPrefetches>() {
      for (int64_t k = 0; k < whole_; k += Dot::kBytes, x += kRows * Dot::kBytes) {
        BNB_UNROLL for (int f = 0; f < kPrefetches; ++f) V::prefetch(weights[f], ahead + k);
        decltype(Dot::weights(x)) w[kFeatures];
        BNB_UNROLL for (int f = 0; f < kFeatures; ++f) w[f] = Dot::weights(weights[f] + k);
        BNB_UNROLL for (int64_t i = 0; i < kRows; ++i) {
          const auto codes = Dot::activations(x + i * Dot::kBytes);
          BNB_UNROLL for (int f = 0; f < kFeatures; ++f) sums[i][f] = Dot::accumulate(sums[i][f], w[f], codes);
        }
      }
    };
    lone ? pass.template operator()<4>() : share < 2 ? pass.template operator()<2>() : pass.template operator()<0>();
    BNB_UNROLL for (int i = 0; i < kRows; ++i) Dot::store_sums(sums[i], tile.sums[r + i] + feature);
  }

  void multiply_outliers(Tile& tile, int feature, int64_t first_row, int64_t rows) const {
    for (int64_t first = 0; first < outliers_; first += kOutlierPiece) {
      const int64_t count = lesser(kOutlierPiece, outliers_ - first);
      int32_t picked[kFeatures][kOutlierPiece];
      alignas(64) float weights[kFeatures][kOutlierPiece];
      for (int f = 0; f < kFeatures; ++f) gather(tile.weights[feature + f], columns_ + first, count, picked[f]);
      for (int f = 0; f < kFeatures; ++f) {
        for (int64_t i = 0; i < count; ++i) weights[f][i] = float(picked[f][i]);
      }
      for (int64_t r = 0; r < rows; ++r) {
        const float* x = outlier_values_ + (first_row + r) * outliers_ + first;
        typename V::Floats sums[kFeatures] = {};
        for (int64_t i = 0; i < count; i += V::kLanes) {
          BNB_UNROLL for (int f = 0; f < kFeatures; ++f) sums[f] =
              V::mul_add(V::load(weights[f] + i), V::load(x + i), sums[f]);
        }
        V::add_sums(sums, tile.outliers[r] + feature);
      }
    }
  }

  const ProductInt8& args_;
  int64_t whole_;  // columns, padded to whole vectors
  int64_t first_copied_;
  int8_t* last_rows_;
  int8_t* codes_;
  int8_t* tiled_codes_;  // in the order that multiply_codes reads them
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
