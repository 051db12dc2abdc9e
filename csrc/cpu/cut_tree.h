// Searching a table of cuts, in every lane.
#pragma once

#include "cpu/simd_scalar.h"
#include "format/buckets.h"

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
  void rank_all(const float* values, int64_t count, uint8_t* ranks, bool /*normalized*/ = false) const {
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

// The nearest entry of an 8-bit map: by buckets where they serve, and otherwise by bisection.
template <class V>
class CodeSearch {
 public:
  // Filling the buckets is repaid only by many values.
  CodeSearch(const float* map, int64_t values)
      : tree_([map](int i) { return map != nullptr ? map_cut(map, i) : 0.0F; }),
        tabulated_(map != nullptr && values >= kElementsPerTask && fill_buckets(map, 0, 2 * kBucketsOfSign, buckets_)) {
  }

  // `count` is a multiple of 64. `normalized` says that all values are numbers, of magnitude below 1 + 2^-7.
  void rank_all(const float* values, int64_t count, uint8_t* ranks, bool normalized) const {
    if (!tabulated_ || !normalized) return tree_.rank_all(values, count, ranks);
    constexpr int64_t kPiece = 256;
    for (int64_t first = 0; first < count; first += kPiece) {
      const int64_t size = lesser(kPiece, count - first);
      int32_t keys[kPiece];
      uint16_t buckets[kPiece];
      int32_t entries[kPiece];
      for (int64_t i = 0; i < size; ++i) {
        keys[i] = bucket_key(values[first + i]);
        buckets[i] = uint16_t((keys[i] >> 16) + kBucketsOfSign);
      }
      gather(buckets_, buckets, size, entries);
      for (int64_t i = 0; i < size; ++i) ranks[first + i] = uint8_t((entries[i] + keys[i]) >> 16);
    }
  }

 private:
  CutTree<V, 8> tree_;
  int32_t buckets_[2 * kBucketsOfSign];
  bool tabulated_;
};

}  // namespace
}  // namespace bnb::cpu
