// A binary search in every lane.
#pragma once

#include "cpu/simd_scalar.h"
#include "format/nearest.h"

namespace bnb::cpu {
namespace {

template <class V, int kDepth>
struct CutTree {
  alignas(64) float nodes[(1 << kDepth) + 16] = {};  // padded, so that a whole vector loads at any level

  template <class Cut>
  explicit CutTree(const Cut& cut) {
    for (int node = 1; node < 1 << kDepth; ++node) nodes[node] = cut(cut_at_node(node, kDepth));
  }

  // `count` is a multiple of four vectors.
  void rank_all(const float* values, int64_t count, uint8_t* ranks) const {
    for (int64_t i = 0; i < count; i += kWays * V::kLanes) {
      typename V::Ints paths[kWays] = {};
      descend(values + i, paths);
      BNB_UNROLL for (int64_t way = 0; way < kWays; ++way) V::store_bytes(ranks + i + way * V::kLanes, paths[way]);
    }
  }

 private:
  // Each level waits for the one before, so several searches go side by side.
  static constexpr int64_t kWays = 4;

  template <int kLevel = 0>
  BNB_INLINE void descend(const float* values, typename V::Ints (&paths)[kWays]) const {
    BNB_UNROLL for (int64_t way = 0; way < kWays; ++way) {
      const auto cut = V::template lookup<1 << kLevel>(nodes + (1 << kLevel), paths[way]);
      paths[way] = V::descend(paths[way], V::load(values + way * V::kLanes), cut);
    }
    if constexpr (kLevel + 1 < kDepth) descend<kLevel + 1>(values, paths);
  }
};

}  // namespace
}  // namespace bnb::cpu
