// The fused 4-bit product for few rows. A vector of bytes decodes to its even and its odd weights, so the
// activations are rearranged to match and the weight is read as it is stored.
//
// Where rows start inside a block, each step has a seam with another scale on either side. Where they start inside
// a byte, they get a second copy of the activations, shifted by one.
#pragma once

#include "cpu/kernels.h"
#include "cpu/weight_slab.h"

namespace bnb::cpu {
namespace {

// How a vector of weights is decoded and multiplied. `kStep` weights always share a scale.
template <class Vector, int kWeightsPerStep>
struct FloatDot {
  using V = Vector;
  using Element = float;
  using Operand = typename V::Floats;
  using Table = typename V::Table;
  static constexpr int kWidth = V::kLanes;
  static constexpr int kStep = kWeightsPerStep;

  static BNB_INLINE auto table(const float* values, float scale) { return V::scaled(values, scale); }
  static BNB_INLINE Operand even(const uint8_t* from, const Table& table) {
    return V::pick(table, V::high_nibbles(V::load_bytes(from)));
  }
  static BNB_INLINE Operand odd(const uint8_t* from, const Table& table) { return V::pick(table, V::load_bytes(from)); }
  static BNB_INLINE Operand load(const Element* from) { return V::load(from); }
  static BNB_INLINE Operand accumulate(Operand sums, Operand a, Operand b) { return V::mul_add(a, b, sums); }
  template <class T>
  static BNB_INLINE Element element(const T* from) {
    return Scalar::load(from);
  }
  // For SeamedFloatDot.
  using Sides = typename V::Ints;
  static BNB_INLINE Sides sides(const uint8_t* from) { return V::load_bytes(from); }
  static BNB_INLINE Operand times(Operand weights, const float* scales, Sides sides) {
    return V::mul(weights, V::template lookup<2>(scales, sides));
  }
};

// A seamed Dot's table has two scales. Its sides are made from a byte for each byte of codes: 0 up to the seam, then
// kPastSeam.
template <class V, int kStep>
struct SeamedFloatDot : FloatDot<V, kStep> {
  using Plain = FloatDot<V, kStep>;
  struct Table {
    const float* values;
    const float* scales;
  };
  static constexpr uint8_t kPastSeam = 1;

  static BNB_INLINE Table table(const float* values, const float* scales) { return {values, scales}; }
  static BNB_INLINE auto even(const uint8_t* from, const Table& table, typename Plain::Sides sides) {
    return Plain::times(Plain::even(from, Plain::table(table.values, 1)), table.scales, sides);
  }
  static BNB_INLINE auto odd(const uint8_t* from, const Table& table, typename Plain::Sides sides) {
    return Plain::times(Plain::odd(from, Plain::table(table.values, 1)), table.scales, sides);
  }
};

template <class Dot, class T>
class FusedProduct {
  using V = typename Dot::V;
  using Element = typename Dot::Element;

  // A register tile is kTileFeatures weight rows by up to kTileRows activation rows.
  static constexpr int kTileRows = 4;
  static constexpr int kTileFeatures = V::kRegisters / 8;
  // A group of weight rows passes over a slab of activations while that slab is in L1.
  static constexpr int kGroup = 16;
  static constexpr int64_t kSlabBytes = 32 << 10;
  static constexpr int64_t kMaxDepth = 8192;

  static constexpr bool kSeamed = requires { Dot::kPastSeam; };
  using Slab = WeightSlab<V, kGroup, Dot::kStep, kMaxDepth, kSeamed>;
  // With more than two tiles of rows, each step's table is made once for them all.
  static constexpr int64_t kKeptSteps = 32;
  using Tables = typename Dot::Table[kGroup / kTileFeatures][kKeptSteps][kTileFeatures];
  using Sums = float[kMaxFusedRows + 1][kGroup];  // sums are added four at a time, which may reach into the next row

 public:
  FusedProduct(Context& context, const Product4& args)
      : args_(args),
        period_(row_period(args)),
        pitch_(round_up(args.k, Dot::kStep)),
        batch_(lesser(args.m, kMaxFusedRows)),
        activations_(allocate<Element>(context, period_ * batch_ * pitch_)) {
    const int64_t deepest = lesser(keeps_tables() ? kKeptSteps * Dot::kStep : kMaxDepth,
                                   kSlabBytes / (lesser(args.m, kTileRows) * int64_t{sizeof(Element)}));
    depth_ = round_up(even_share(pitch_, deepest), Dot::kStep);
    if constexpr (kSeamed) memset(sides_ + Dot::kStep / 2, Dot::kPastSeam, Dot::kStep / 2);
  }

  void run(Context& context) {
    const Product4 whole = args_;
    for (int64_t first = 0; first < whole.m; first += batch_) {
      args_.m = lesser(batch_, whole.m - first);
      args_.input.data = static_cast<T*>(whole.input.data) + first * whole.k;
      args_.output.data = static_cast<T*>(whole.output.data) + first * whole.n;
      multiply_batch(context);
    }
  }

 private:
  void multiply_batch(Context& context) const {
    const int64_t tiles = ceil_div(args_.m, kTileRows);
    parallel_for(context, period_ * tiles, kElementsPerTask / (kTileRows * args_.k), [&](int64_t begin, int64_t end) {
      for (int64_t task = begin; task < end; ++task) arrange(task / tiles, task % tiles * kTileRows);
    });
    const int64_t grain = 4 * kElementsPerTask / (kGroup * args_.k * args_.m);
    parallel_for(context, ceil_div(args_.n, kGroup), grain, [&](int64_t begin, int64_t end) {
      for (int64_t group = begin; group < end; ++group) multiply_group(group * kGroup);
    });
  }

  // Not those that only point to their values and scales.
  bool keeps_tables() const {
    return ceil_div(batch_, kTileRows) > 2 && sizeof(typename Dot::Table) > 2 * sizeof(void*);
  }
  Element* activations_of(int64_t phase, int64_t row) const { return activations_ + (phase * args_.m + row) * pitch_; }

  // Lays a tile's activations out in the order that multiply_tile reads them.
  void arrange(int64_t phase, int64_t first_row) const {
    constexpr int64_t kRun = int64_t{2} * Dot::kWidth;
    const int64_t rows = lesser(kTileRows, args_.m - first_row);
    const T* input = static_cast<const T*>(args_.input.data) + first_row * args_.k;
    Element* to = activations_of(phase, first_row);
    const int64_t lead = (args_.skipped_rows + phase) * args_.k % 2;
    for (int64_t k = -lead; k < pitch_ - lead; k += kRun, to += rows * kRun) {
      for (int64_t row = 0; row < rows; ++row) {
        const auto place = [&](const T* from) {
          for (int64_t i = 0; i < Dot::kWidth; ++i) {
            to[row * Dot::kWidth + i] = Dot::element(from + 2 * i);
            to[(rows + row) * Dot::kWidth + i] = Dot::element(from + 2 * i + 1);
          }
        };
        if (k >= 0 && k + kRun <= args_.k) {
          place(input + row * args_.k + k);
        } else {
          T edge[kRun] = {};
          for (int64_t i = greater(k, 0); i < lesser(k + kRun, args_.k); ++i) edge[i - k] = input[row * args_.k + i];
          place(edge);
        }
      }
    }
  }

  void multiply_group(int64_t first_feature) const {
    const float* values = args_.weight.codebook->values;
    Sums sums;
    memset(sums, 0, (args_.m + 1) * sizeof(sums[0]));
    Slab slab;
    const auto table = [&](int feature, int64_t step) {
      if constexpr (kSeamed) {
        return Dot::table(values, slab.scales[feature] + step);
      } else {
        return Dot::table(values, slab.scales[feature][step]);
      }
    };
    for (slab.first = 0; slab.first < pitch_; slab.first += depth_) {
      slab.depth = lesser(depth_, pitch_ - slab.first);
      slab.load(args_, first_feature);
      if (keeps_tables()) {
        Tables kept;
        for (int f = 0; f < kGroup; ++f) {
          for (int64_t step = 0; step < slab.depth / Dot::kStep; ++step)
            kept[f / kTileFeatures][step][f % kTileFeatures] = table(f, step);
        }
        multiply_slab(slab, sums, [&](int first, int f, int64_t step) { return kept[first / kTileFeatures][step][f]; });
      } else {
        multiply_slab(slab, sums, [&](int first, int f, int64_t step) { return table(first + f, step); });
      }
    }
    store_group(first_feature, sums);
  }

  void store_group(int64_t first_feature, const Sums& sums) const {
    const int64_t count = lesser(kGroup, args_.n - first_feature);
    float bias[kGroup] = {};
    if (args_.bias.data != nullptr) load_floats<V>(static_cast<const T*>(args_.bias.data) + first_feature, count, bias);
    for (int64_t row = 0; row < args_.m; ++row) {
      float results[kGroup];
      if (kSeamed && period_ == 2) {
        BNB_UNROLL for (int i = 0; i < kGroup; ++i) results[i] = sums[row][i / 2 + i % 2 * (kGroup / 2)] + bias[i];
      } else {
        for (int i = 0; i < kGroup; ++i) results[i] = sums[row][i] + bias[i];
      }
      store_floats<V>(results, count, static_cast<T*>(args_.output.data) + row * args_.n + first_feature);
    }
  }

  // `table(a tile's first feature, feature in the tile, step)` gives the weights' values.
  template <class Table>
  void multiply_slab(const Slab& slab, Sums& sums, const Table& table) const {
    for (int64_t row = 0; row < args_.m; row += kTileRows) multiply_rows<kTileRows>(slab, row, sums, table);
  }

  template <int kRows, class Table>
  void multiply_rows(const Slab& slab, int64_t row, Sums& sums, const Table& table) const {
    if constexpr (kRows > 1) {
      if (args_.m - row < kRows) return multiply_rows<kRows - 1>(slab, row, sums, table);
    }
    for (int feature = 0; feature < kGroup; feature += kTileFeatures) {
      const Element* x = activations_of(feature * period_ / kGroup, row) + slab.first * kRows;
      if constexpr (kSeamed) {
        constexpr int kRuns = Dot::kStep / (2 * Dot::kWidth);
        typename Dot::Sides sides[kTileFeatures][kRuns];
        BNB_UNROLL for (int i = 0; i < kTileFeatures * kRuns; ++i) sides[i / kRuns][i % kRuns] =
            Dot::sides(sides_ + Dot::kStep / 2 - slab.seams[feature + i / kRuns] + i % kRuns * Dot::kWidth);
        multiply_tile<kRows>(slab, x, feature, row, sums, table, sides);
      } else {
        multiply_tile<kRows>(slab, x, feature, row, sums, table);
      }
    }
  }

  // After the group's last tile comes its next slab, and then the next group's first.
  BNB_INLINE int64_t bytes_to_next_tile(const Slab& slab, int feature) const {
    const int64_t down = kTileFeatures * period_ * args_.k;
    if ((feature + kTileFeatures) * period_ % kGroup != 0) return down / 2;
    return (slab.first + depth_ < pitch_ ? down - kGroup * args_.k + depth_ : down - slab.first) / 2;
  }

  template <int kRows, class Table, class... Sides>
  BNB_INLINE void multiply_tile(const Slab& slab, const Element* x, int feature, int64_t row, Sums& sums,
                                const Table& table, const Sides&... sides) const {
    const uint8_t* const* packed = slab.packed + feature;
    const int64_t next_tile = bytes_to_next_tile(slab, feature);
    typename V::Floats tile[kRows][4] = {};

    for (int64_t step = 0; step < slab.depth / Dot::kStep; ++step, x += Dot::kStep * kRows) {
      typename Dot::Table tables[kTileFeatures];
      BNB_UNROLL for (int f = 0; f < kTileFeatures; ++f) {
        V::prefetch(packed[f], step * (Dot::kStep / 2) + next_tile);
        tables[f] = table(feature, f, step);
      }
      BNB_UNROLL for (int part = 0; part < Dot::kStep / Dot::kWidth; ++part) {
        typename Dot::Operand weights[kTileFeatures];
        BNB_UNROLL for (int f = 0; f < kTileFeatures; ++f) {
          const uint8_t* from = packed[f] + step * (Dot::kStep / 2) + int64_t{part / 2} * Dot::kWidth;
          weights[f] = part % 2 == 0 ? Dot::even(from, tables[f], sides[f][part / 2]...)
                                     : Dot::odd(from, tables[f], sides[f][part / 2]...);
        }
        BNB_UNROLL for (int r = 0; r < kRows; ++r) {
          const auto activations = Dot::load(x + (part * kRows + r) * Dot::kWidth);
          BNB_UNROLL for (int f = 0; f < kTileFeatures; ++f) tile[r][f] =
              Dot::accumulate(tile[r][f], weights[f], activations);
        }
      }
    }
    BNB_UNROLL for (int r = 0; r < kRows; ++r) V::add_sums(tile[r], &sums[0][0] + (row + r) * kGroup + feature);
  }

  Product4 args_;  // of the batch of rows in hand
  int64_t period_;
  int64_t pitch_;  // whole steps
  int64_t batch_;
  Element* activations_;
  int64_t depth_;
  uint8_t sides_[Dot::kStep] = {};  // with the seam in the middle
};

template <class V>
void product_4bit(Context& context, const Product4& args) {
  with_dtype(args.dtype, [&](auto type) {
    using T = decltype(type);
    if (scale_covers_64(args)) return FusedProduct<FloatDot<V, 64>, T>(context, args).run(context);
    if (args.k % 32 == 0) return FusedProduct<FloatDot<V, 32>, T>(context, args).run(context);
    if (blocks_reach_64(args)) return FusedProduct<SeamedFloatDot<V, 64>, T>(context, args).run(context);
    FusedProduct<SeamedFloatDot<V, 32>, T>(context, args).run(context);
  });
}

}  // namespace
}  // namespace bnb::cpu
