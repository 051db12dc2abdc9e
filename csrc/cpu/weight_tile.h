// The weights of a few features as vectors, a step at a time: decoded as they are read, or kept from an earlier pass.
#pragma once

#include "cpu/common.h"

namespace bnb::cpu {
namespace {

template <class Dot>
concept Seamed = requires { Dot::kPastSeam; };

// Which side of its step's seam each code is on.
template <class Dot, int kFeatures>
struct TileSides {};

template <Seamed Dot, int kFeatures>
struct TileSides<Dot, kFeatures> {
  static constexpr int kRuns = Dot::kStep / (2 * Dot::kWidth);
  struct Bytes {
    uint8_t around_seam[Dot::kStep] = {};
    constexpr Bytes() {
      for (int i = Dot::kStep / 2; i < Dot::kStep; ++i) around_seam[i] = Dot::kPastSeam;
    }
  };
  static constexpr Bytes kBytes{};

  BNB_INLINE void load(const int64_t* seams) {
    BNB_UNROLL for (int i = 0; i < kFeatures * kRuns; ++i) of[i / kRuns][i % kRuns] =
        Dot::sides(kBytes.around_seam + Dot::kStep / 2 - seams[i / kRuns] + i % kRuns * Dot::kWidth);
  }

  typename Dot::Sides of[kFeatures][kRuns];
};

template <class Dot, int kFeatures>
class PackedTile {
 public:
  struct Step {
    const PackedTile& tile;
    const uint8_t* bytes[kFeatures];
    typename Dot::Table tables[kFeatures];

    BNB_INLINE typename Dot::Operand weights(int part, int f) const {
      const uint8_t* from = bytes[f] + int64_t{part / 2} * Dot::kWidth;
      if constexpr (Seamed<Dot>) {
        const auto sides = tile.sides_.of[f][part / 2];
        return part % 2 == 0 ? Dot::even(from, tables[f], sides) : Dot::odd(from, tables[f], sides);
      } else {
        return part % 2 == 0 ? Dot::even(from, tables[f]) : Dot::odd(from, tables[f]);
      }
    }
  };

  // Steps count from column `first`. The bytes `ahead` of each are fetched as it is read.
  template <class Slab>
  BNB_INLINE PackedTile(const Slab& slab, int feature, int64_t first, const typename Dot::Codebook& values,
                        int64_t ahead)
      : values_(values), ahead_(ahead) {
    BNB_UNROLL for (int f = 0; f < kFeatures; ++f) {
      packed_[f] = slab.packed[feature + f] + (first - slab.first) / 2;
      scales_[f] = slab.scales[feature + f] + (first - slab.first) / Dot::kStep;
    }
    if constexpr (Seamed<Dot>) sides_.load(slab.seams + feature);
  }

  BNB_INLINE Step at(int64_t index) const {
    Step step{*this, {}, {}};
    BNB_UNROLL for (int f = 0; f < kFeatures; ++f) {
      step.bytes[f] = packed_[f] + index * (Dot::kStep / 2);
      Dot::V::prefetch(step.bytes[f], ahead_);
      if constexpr (Seamed<Dot>) {
        step.tables[f] = Dot::table(values_, scales_[f] + index);
      } else {
        step.tables[f] = Dot::table(values_, scales_[f][index]);
      }
    }
    return step;
  }

 private:
  const uint8_t* packed_[kFeatures];
  const float* scales_[kFeatures];
  typename Dot::Codebook values_;
  int64_t ahead_;
  TileSides<Dot, kFeatures> sides_;
};

template <class Dot, int kFeatures, int64_t kMaxDepth>
class KeptTile {
  static_assert(kMaxDepth % Dot::kStep == 0);
  static constexpr int kParts = Dot::kStep / Dot::kWidth;

 public:
  struct Step {
    typename Dot::Operand parts[kParts][kFeatures];
    BNB_INLINE typename Dot::Operand weights(int part, int f) const { return parts[part][f]; }
  };

  // Reads as `packed` does, and keeps what it gives.
  struct Filling {
    struct Step {
      typename PackedTile<Dot, kFeatures>::Step from;
      KeptTile::Step& to;
      BNB_INLINE typename Dot::Operand weights(int part, int f) const {
        return to.parts[part][f] = from.weights(part, f);
      }
    };
    PackedTile<Dot, kFeatures> packed;
    KeptTile& kept;
    BNB_INLINE Step at(int64_t index) const { return {packed.at(index), kept.steps_[index]}; }
  };

  BNB_INLINE const Step& at(int64_t index) const { return steps_[index]; }

 private:
  Step steps_[kMaxDepth / Dot::kStep];
};

}  // namespace
}  // namespace bnb::cpu
