#pragma once

#include "cuda/vectors.cuh"

namespace bnb::cuda {

// Bytes on their way from memory. A ragged run starts anywhere, and loads the aligned units that it touches.
template <int kUnits, bool kRagged>
struct PendingRun {
  Vector<uint32_t, 4> units[kUnits + kRagged];
  uint32_t skipped;

  // Bytes from `end` on are zeros. With `one_more` the run takes a byte after its last word.
  __device__ __forceinline__ void load(const uint8_t* from, const uint8_t* end, bool one_more = false) {
    skipped = kRagged ? reinterpret_cast<uintptr_t>(from) % 16 : 0;
#pragma unroll
    for (int i = 0; i < kUnits + kRagged; ++i) {
      if (i == kUnits && skipped == 0 && !one_more) break;
      const uint8_t* unit = from - skipped + 16 * i;
      units[i] = !kRagged || unit + 16 <= end ? load_once(unit) : load_ragged<16>(unit, int(end - unit));
    }
  }

  __device__ __forceinline__ uint32_t word(int i) const {
    if constexpr (!kRagged) return units[i / 4][i % 4];
    const auto loaded = [&](int j) { return j < 4 * (kUnits + 1) ? units[j / 4][j % 4] : 0; };
    const auto by_pairs = [&](int j) { return (skipped & 8) != 0 ? loaded(j + 2) : loaded(j); };
    const auto by_words = [&](int j) { return (skipped & 4) != 0 ? by_pairs(j + 1) : by_pairs(j); };
    return __funnelshift_r(by_words(i), by_words(i + 1), 8 * skipped);
  }
};

}  // namespace bnb::cuda
