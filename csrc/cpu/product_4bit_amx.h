// The fused 4-bit product on matrix tiles. While the tiles multiply one panel of weights in L1, the vector units
// decode the next.
#pragma once

#include "cpu/amx.h"
#include "cpu/bf16_dot_avx512.h"
#include "cpu/kernels.h"
#include "cpu/weight_slab.h"

namespace bnb::cpu {
namespace {

static_assert(kTileGroup == 2 * kSide);
constexpr int64_t kTileSlabDepth = 16384;
constexpr int64_t kPanelSteps = 4;  // of 64 weights
// [feature][the even, then the odd weights of each step]. The spare vector spreads a tile over the cache's sets.
using Panel = __m512i[kTileGroup][2 * kPanelSteps + 1];

// Decodes some columns of one group of features after another.
template <bool kSeamed>
class PanelDecoder {
  using Slab = WeightSlab<Avx512, kTileGroup, 64, kTileSlabDepth, kSeamed>;

 public:
  PanelDecoder(const Product4& args, int64_t first, int64_t depth)
      : args_(args), panels_(ceil_div(depth, 64 * kPanelSteps)) {
    slab_.first = first;
    slab_.depth = depth;
  }

  void start_group(int64_t group) {
    slab_.load(args_, group * kTileGroup);
    ahead_ = {(args_.skipped_rows + (group + 1) * kTileGroup) * args_.k + slab_.first, 0};
  }

  // Features [begin, end) of the panel that starts at `first_step`.
  BNB_NOINLINE void decode(int64_t begin, int64_t end, int64_t first_step, Panel& panel) {
    const int64_t steps = slab_.depth / 64 - first_step;
    if (steps >= kPanelSteps) return decode(begin, end, first_step, kPanelSteps, panel);
    decode(begin, end, first_step, steps, panel);
  }

 private:
  // The next group is fetched row by row, a panel's width at a time.
  struct Lookahead {
    int64_t row_start;
    int64_t panel;
  };

  BNB_INLINE void decode(int64_t begin, int64_t end, int64_t first_step, int64_t steps, Panel& panel) {
    // Locals, since a vector store may alias any member.
    alignas(64) float values[16];
    memcpy(values, args_.weight.codebook->values, sizeof(values));
    const int64_t k = args_.k;
    const int64_t skipped = args_.skipped_rows;
    const void* weight = args_.weight.packed.data;
    const int64_t panels = panels_;
    Lookahead ahead = ahead_;
    for (int64_t feature = begin; feature < end; ++feature) {
      BNB_UNROLL for (int64_t line = 0; line < kPanelSteps * 32; line += 64)
          Avx512::prefetch<_MM_HINT_T1>(weight, (ahead.row_start >> 1) + ahead.panel * kPanelSteps * 32 + line);
      if (++ahead.panel == panels) ahead = {ahead.row_start + k, 0};
      const uint8_t* bytes = slab_.packed[feature] + first_step * 32;
      const float* scales = slab_.scales[feature] + first_step;
      const int64_t row = Slab::row_of(feature, k);
      __m512i* to = panel[row];
      if constexpr (kSeamed) {
        // A row that starts inside a byte has its even weights in the low halves, and its odd ones a byte later.
        const int64_t late = (skipped + row) & k & 1;
        const __m512i high_sides = sides_from(slab_.seams[feature] - late);
        const __m512i low_sides = sides_from(slab_.seams[feature]);
        BNB_UNROLL for (int64_t step = 0; step < kPanelSteps && step < steps; ++step) {
          const __m512i table = SeamedBFloat16Dot::table(values, scales + step);
          (to + late)[2 * step] = SeamedBFloat16Dot::even(bytes + late + step * 32, table, high_sides);
          (to + 1 - late)[2 * step] = SeamedBFloat16Dot::odd(bytes + step * 32, table, low_sides);
        }
      } else {
        BNB_UNROLL for (int64_t step = 0; step < kPanelSteps && step < steps; ++step) {
          const __m512i table = BFloat16Dot::table(values, scales[step]);
          const __m512i even = BFloat16Dot::even(bytes + step * 32, table);
          const __m512i odd = BFloat16Dot::odd(bytes + step * 32, table);
          to[2 * step] = even;
          to[2 * step + 1] = odd;
        }
      }
    }
    ahead_ = ahead;
  }

  static BNB_INLINE __m512i sides_from(int64_t seam) {
    return _mm512_maskz_set1_epi16(__mmask32(~uint64_t{0} << seam), SeamedBFloat16Dot::kPastSeam);
  }

  const Product4& args_;
  int64_t panels_;
  Slab slab_;
  Lookahead ahead_{};
};

// A pass multiplies a batch of rows by as many columns as keep its activations in L2.
template <bool kSeamed>
class TileProduct {
  static constexpr int64_t kBatchRows = 128;
  static constexpr int64_t kPassBytes = 1 << 20;
  static constexpr int64_t kLeastDecoded = 8;  // features between two multiplications: fewer cost more in calls
  using Sums = Tile[2][2];                     // [16 rows][16 features]

 public:
  TileProduct(Context& context, const Product4& args)
      : args_(args),
        groups_(ceil_div(args.n, kTileGroup)),
        batch_(round_up(even_share(args.m, kBatchRows), 2 * kSide)),
        most_depth_(round_up(even_share(args.k, lesser(kTileSlabDepth, kPassBytes / (2 * batch_))), 64)),
        activations_(allocate<Tile>(context, batch_ / kSide * most_depth_ / 32)),
        carried_(most_depth_ < args.k ? allocate<Sums>(context, groups_ * batch_ / (2 * kSide)) : nullptr) {}

  void run(Context& context) {
    for (first_row_ = 0; first_row_ < args_.m; first_row_ += batch_) {
      rows_ = lesser(batch_, args_.m - first_row_);
      for (first_ = 0; first_ < args_.k; first_ += most_depth_) {
        steps_ = ceil_div(lesser(most_depth_, args_.k - first_), 64);
        parallel_for(context, ceil_div(rows_, kSide) * steps_, kElementsPerTask / (64 * kSide),
                     [&](int64_t begin, int64_t end) {
                       for (int64_t task = begin; task < end; ++task) arrange(task / steps_, task % steps_);
                     });
        parallel_for(context, groups_, 4 * kElementsPerTask / (steps_ * 64 * batch_),
                     [&](int64_t begin, int64_t end) { multiply_groups(begin, end); });
      }
    }
  }

 private:
  Tile* activations_at(int64_t row_tile, int64_t step) const { return activations_ + (row_tile * steps_ + step) * 2; }

  void arrange(int64_t row_tile, int64_t step) const {
    const int64_t column = first_ + step * 64;
    const uint64_t inside = ~uint64_t{0} >> greater(column + 64 - args_.k, 0);
    const __m512i evens = _mm512_set_epi16(62, 60, 58, 56, 54, 52, 50, 48, 46, 44, 42, 40, 38, 36, 34, 32, 30, 28, 26,
                                           24, 22, 20, 18, 16, 14, 12, 10, 8, 6, 4, 2, 0);
    for (int parity = 0; parity < 2; ++parity) {
      const __m512i words = _mm512_add_epi16(evens, _mm512_set1_epi16(int16_t(parity)));
      Tile tile;
      BNB_UNROLL for (int i = 0; i < kSide; ++i) {
        const int64_t row = first_row_ + lesser(row_tile * kSide + i, rows_ - 1);
        const auto* from = static_cast<const BFloat16*>(args_.input.data) + row * args_.k + column;
        tile.rows[i] = _mm512_permutex2var_epi16(_mm512_maskz_loadu_epi16(__mmask32(inside), from), words,
                                                 _mm512_maskz_loadu_epi16(__mmask32(inside >> 32), from + 32));
      }
      activations_at(row_tile, step)[parity] = tile.transposed();
    }
  }

  void multiply_groups(int64_t begin, int64_t end) const {
    const Tiles tiles;
    const int64_t pairs = ceil_div(rows_, 2 * kSide);  // of row tiles
    Sums own_sums[kBatchRows / (2 * kSide)];
    Panel panels[2];
    int turn = 0;
    PanelDecoder<kSeamed> decoder(args_, first_, steps_ * 64);
    decoder.start_group(begin);
    decoder.decode(0, kTileGroup, 0, panels[turn]);

    for (int64_t group = begin; group < end; ++group) {
      Sums* sums = carried_ != nullptr ? carried_ + group * pairs : own_sums;
      for (int64_t step = 0; step < steps_; step += kPanelSteps, turn ^= 1) {
        const int64_t halves = 2 * lesser(kPanelSteps, steps_ - step);
        const int64_t next = step + kPanelSteps < steps_ ? step + kPanelSteps : 0;
        if (next == 0 && group + 1 < end) decoder.start_group(group + 1);
        int64_t decoded = next == 0 && group + 1 == end ? kTileGroup : 0;
        const int64_t share = pairs * halves * kLeastDecoded >= kTileGroup ? kLeastDecoded : kTileGroup;
        order_memory();
        for (int64_t pair = 0; pair < pairs; ++pair) {
          // A lone pair's sums stay in the tiles.
          if (first_ + step == 0) {
            zero_sums();
          } else if (pairs > 1 || step == 0) {
            load_sums(sums[pair]);
          }
          const Tile* upper = activations_at(2 * pair, step);
          const Tile* lower = (2 * pair + 1) * kSide < rows_ ? activations_at(2 * pair + 1, step) : nullptr;
          for (int64_t half = 0; half < halves; ++half) {
            multiply(panels[turn], upper, lower, half);
            if (decoded < kTileGroup) decoder.decode(decoded, decoded + share, next, panels[turn ^ 1]);
            decoded += share;
          }
          if (pairs > 1 || next == 0) store_sums(sums[pair]);
        }
      }
      order_memory();
      if (first_ + most_depth_ >= args_.k) store_group(group * kTileGroup, sums);
    }
  }

  static BNB_INLINE void multiply(const Panel& weights, const Tile* upper, const Tile* lower, int64_t half) {
    _tile_loadd(4, &weights[0][half], sizeof(weights[0]));
    _tile_stream_loadd(6, upper + half, 64);
    _tile_dpbf16ps(0, 4, 6);
    _tile_loadd(5, &weights[kSide][half], sizeof(weights[0]));
    _tile_dpbf16ps(1, 5, 6);
    if (lower == nullptr) return;
    _tile_stream_loadd(7, lower + half, 64);
    _tile_dpbf16ps(2, 4, 7);
    _tile_dpbf16ps(3, 5, 7);
  }

  void store_group(int64_t first_feature, const Sums* sums) const {
    const int64_t features = lesser(kTileGroup, args_.n - first_feature);
    float bias[kTileGroup] = {};
    if (args_.bias.data != nullptr)
      convert_floats<Avx512>(static_cast<const BFloat16*>(args_.bias.data) + first_feature, features, bias);
    auto* output = static_cast<BFloat16*>(args_.output.data) + first_row_ * args_.n + first_feature;
    for (int64_t first = 0; first < rows_; first += kSide) {
      const auto& tiles = sums[first / (2 * kSide)][first / kSide % 2];
      const Tile halves[2] = {tiles[0].transposed(), tiles[1].transposed()};
      for (int64_t row = first; row < lesser(first + kSide, rows_); ++row) {
        float results[kTileGroup];
        for (int64_t i = 0; i < 2; ++i) {
          const __m512 totals = _mm512_castsi512_ps(halves[i].rows[row - first]);
          Avx512::store(results + i * kSide, Avx512::add(totals, Avx512::load(bias + i * kSide)));
        }
        convert_floats<Avx512>(results, features, output + row * args_.n);
      }
    }
  }

  const Product4& args_;
  int64_t groups_;
  int64_t batch_;
  int64_t most_depth_;
  Tile* activations_;
  Sums* carried_;  // from one pass to the next
  // The pass in hand.
  int64_t first_row_ = 0;
  int64_t rows_ = 0;
  int64_t first_ = 0;
  int64_t steps_ = 0;
};

}  // namespace
}  // namespace bnb::cpu
