// The fused 4-bit product for few rows. A vector of bytes decodes to its even and its odd weights, so the
// activations are rearranged to match and the weight is read as it is stored.
//
// Where rows start inside a block, each step has a seam with another scale on either side. Where they start inside
// a byte, they get a second copy of the activations, shifted by one.
#pragma once

#include "cpu/kernels.h"
#include "cpu/weight_slab.h"
#include "cpu/weight_tile.h"

namespace bnb::cpu {
namespace {

// How a vector of weights is decoded and multiplied. `kStep` weights always share a scale.
template <class Vector, int kWeightsPerStep>
struct FloatDot {
  using V = Vector;
  using Element = float;
  using Operand = typename V::Floats;
  using Codebook = const float*;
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
    typename Plain::Table unscaled;
    const float* scales;
  };
  static constexpr uint8_t kPastSeam = 1;

  static BNB_INLINE Table table(const typename Plain::Codebook& values, const float* scales) {
    return {Plain::table(values, 1), scales};
  }
  static BNB_INLINE auto even(const uint8_t* from, const Table& table, typename Plain::Sides sides) {
    return Plain::times(Plain::even(from, table.unscaled), table.scales, sides);
  }
  static BNB_INLINE auto odd(const uint8_t* from, const Table& table, typename Plain::Sides sides) {
    return Plain::times(Plain::odd(from, table.unscaled), table.scales, sides);
  }
};

template <class Dot, class T>
class FusedProduct {
  using V = typename Dot::V;
  using Element = typename Dot::Element;

  // A register tile is kTileFeatures weight rows by up to kTileRows activation rows.
  static constexpr int kTileRows = 4;
  static constexpr int kTileFeatures = V::kRegisters / 8;
  // A group of weight rows passes over a stretch of the activations while that stretch is in L1.
  static constexpr int kGroup = 16;
  static constexpr int64_t kStretchBytes = 32 << 10;
  // With several tiles of rows, the first keeps the decoded weights for the others. Then those must fit L1 too.
  static constexpr int64_t kKeptDepth = kStretchBytes * 3 / 4 / (kGroup * int64_t{sizeof(Element)});
  static constexpr int64_t kSlabDepth = 8192;
  // In bytes. A tile of short rows is over before memory answers.
  static constexpr int64_t kLeastAhead = 8192;
  // Where the slab of a weight with odd k puts each of a group's rows.
  static constexpr uint8_t kByParity[kGroup] = {0, 8, 1, 9, 2, 10, 3, 11, 4, 12, 5, 13, 6, 14, 7, 15};

  using Slab = WeightSlab<V, kGroup, Dot::kStep, kSlabDepth, Seamed<Dot>>;
  using Packed = PackedTile<Dot, kTileFeatures>;
  using Kept = KeptTile<Dot, kTileFeatures, kKeptDepth>;
  using Sums = float[kMaxFusedRows + 1][kGroup];  // sums are added four at a time, which may reach into the next row
  struct Stretch {
    int64_t first;
    int64_t steps;
  };

 public:
  FusedProduct(Context& context, const Product4& args)
      : codebook_(args.weight.codebook->values),
        args_(args),
        period_(row_period(args)),
        pitch_(round_up(args.k, Dot::kStep)),
        batch_(lesser(args.m, kMaxFusedRows)),
        activations_(allocate<Element>(context, period_ * batch_ * pitch_)) {
    const int64_t deepest =
        keeps_weights() ? kKeptDepth : lesser(kSlabDepth, kStretchBytes / (args.m * int64_t{sizeof(Element)}));
    depth_ = round_up(even_share(pitch_, deepest), Dot::kStep);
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

  bool keeps_weights() const { return args_.m > kTileRows; }
  Element* activations_of(int64_t phase, int64_t row) const { return activations_ + (phase * args_.m + row) * pitch_; }

  static BNB_INLINE void copy(const T& from, float& to) { to = Scalar::load(&from); }
  static BNB_INLINE void copy(BFloat16 from, BFloat16& to) { to = from; }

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
            copy(from[2 * i], to[row * Dot::kWidth + i]);
            copy(from[2 * i + 1], to[(rows + row) * Dot::kWidth + i]);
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
    alignas(64) Sums sums;
    memset(sums, 0, (args_.m + 1) * sizeof(sums[0]));
    Slab slab;
    const int64_t slab_depth = kSlabDepth / depth_ * depth_;
    for (slab.first = 0; slab.first < pitch_; slab.first += slab_depth) {
      slab.depth = lesser(slab_depth, pitch_ - slab.first);
      slab.load(args_, first_feature);
      for (int64_t done = 0; done < slab.depth; done += depth_)
        multiply_stretch(slab, {slab.first + done, lesser(depth_, slab.depth - done) / Dot::kStep}, sums);
    }
    store_group(first_feature, sums);
  }

  void store_group(int64_t first_feature, const Sums& sums) const {
    const int64_t count = lesser(kGroup, args_.n - first_feature);
    float bias[kGroup] = {};
    if (args_.bias.data != nullptr)
      convert_floats<V>(static_cast<const T*>(args_.bias.data) + first_feature, count, bias);
    for (int64_t row = 0; row < args_.m; ++row) {
      float results[kGroup];
      BNB_UNROLL for (int i = 0; i < kGroup; i += V::kLanes) {
        const auto ordered = Seamed<Dot> && period_ == 2
                                 ? V::template lookup<kGroup>(sums[row], V::load_bytes(kByParity + i))
                                 : V::load(sums[row] + i);
        V::store(results + i, V::add(ordered, V::load(bias + i)));
      }
      convert_floats<V>(results, count, static_cast<T*>(args_.output.data) + row * args_.n + first_feature);
    }
  }

  void multiply_stretch(const Slab& slab, Stretch stretch, Sums& sums) const {
    const auto packed = [&](int feature) {
      return Packed(slab, feature, stretch.first, codebook_, bytes_ahead(stretch, feature));
    };
    if (!keeps_weights()) return multiply_rows_left<kTileRows>(stretch, 0, sums, packed);
    Kept kept[kGroup / kTileFeatures];
    const auto kept_at = [&](int feature) -> Kept& { return kept[feature / kTileFeatures]; };
    multiply_rows<kTileRows>(stretch, 0, sums,
                             [&](int feature) { return typename Kept::Filling{packed(feature), kept_at(feature)}; });
    for (int64_t row = kTileRows; row < args_.m; row += kTileRows)
      multiply_rows_left<kTileRows>(stretch, row, sums, kept_at);
  }

  template <int kRows, class TileAt>
  void multiply_rows_left(Stretch stretch, int64_t row, Sums& sums, const TileAt& tile_at) const {
    if constexpr (kRows > 1) {
      if (args_.m - row < kRows) return multiply_rows_left<kRows - 1>(stretch, row, sums, tile_at);
    }
    multiply_rows<kRows>(stretch, row, sums, tile_at);
  }

  // `tile_at(feature)` gives the weights from that feature on.
  template <int kRows, class TileAt>
  void multiply_rows(Stretch stretch, int64_t row, Sums& sums, const TileAt& tile_at) const {
    for (int feature = 0; feature < kGroup; feature += kTileFeatures) {
      const Element* x = activations_of(feature * period_ / kGroup, row) + stretch.first * kRows;
      multiply_tile<kRows>(tile_at(feature), x, stretch.steps, &sums[0][0] + row * kGroup + feature);
    }
  }

  // How far ahead to fetch: to the next tile, stretch or group. Kept tiles are filled in a rush, so they look a whole
  // stretch ahead.
  BNB_INLINE int64_t bytes_ahead(Stretch stretch, int feature) const {
    const int64_t to_next_stretch = stretch.first + depth_ < pitch_ ? depth_ : kGroup * args_.k - stretch.first;
    if (keeps_weights()) return to_next_stretch / 2;
    const int64_t down = kTileFeatures * period_ * args_.k;
    if (depth_ == pitch_) return greater(down / 2, kLeastAhead);
    const bool is_last = (feature + kTileFeatures) * period_ % kGroup == 0;
    return (is_last ? down - kGroup * args_.k + to_next_stretch : down) / 2;
  }

  template <int kRows, class Tile>
  static BNB_INLINE void multiply_tile(const Tile& tile, const Element* x, int64_t steps, float* sums) {
    typename V::Floats totals[kRows][4] = {};
    for (int64_t step = 0; step < steps; ++step, x += Dot::kStep * kRows) {
      const auto& in_step = tile.at(step);
      BNB_UNROLL for (int part = 0; part < Dot::kStep / Dot::kWidth; ++part) {
        typename Dot::Operand weights[kTileFeatures];
        BNB_UNROLL for (int f = 0; f < kTileFeatures; ++f) weights[f] = in_step.weights(part, f);
        BNB_UNROLL for (int r = 0; r < kRows; ++r) {
          const auto activations = Dot::load(x + (part * kRows + r) * Dot::kWidth);
          BNB_UNROLL for (int f = 0; f < kTileFeatures; ++f) totals[r][f] =
              Dot::accumulate(totals[r][f], weights[f], activations);
        }
      }
    }
    BNB_UNROLL for (int64_t r = 0; r < kRows; ++r) V::add_sums(totals[r], sums + r * kGroup);
  }

  typename Dot::Codebook codebook_;
  Product4 args_;  // of the batch of rows in hand
  int64_t period_;
  int64_t pitch_;  // whole steps
  int64_t batch_;
  Element* activations_;
  int64_t depth_;  // of a stretch
};

template <class V>
void product_4bit(Context& context, const Product4& args) {
  with_dtype(args.dtype, [&](auto type) {
    using T = decltype(type);
    if (scale_covers_64(args)) return FusedProduct<FloatDot<V, 64>, T>(context, args).run(context);
    if (args.k % 32 == 0) return FusedProduct<FloatDot<V, 32>, T>(context, args).run(context);
    // Shorter steps waste less at the end of a short row.
    const bool half_step_counts = args.k < 512 && args.k % 64 < 32;
    if (blocks_reach_64(args) && !half_step_counts)
      return FusedProduct<SeamedFloatDot<V, 64>, T>(context, args).run(context);
    FusedProduct<SeamedFloatDot<V, 32>, T>(context, args).run(context);
  });
}

}  // namespace
}  // namespace bnb::cpu
