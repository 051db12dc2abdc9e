// Intel's matrix tiles. Weights are the left operand, whose rows lie as the checkpoint has them. The right one wants
// four bytes of each activation row side by side, so activations and results are transposed.
#pragma once

#include "cpu/simd_avx512.h"

#ifdef BNB_MODEL_TILES
#include "check/tile_model.h"
#endif

namespace bnb::cpu {
namespace {

constexpr int64_t kSide = 16;  // rows of a tile, each of 64 bytes

// GCC's tile intrinsics do not tell it which memory they touch.
BNB_INLINE void order_memory() {
#ifndef _MSC_VER
  __asm__ volatile("" ::: "memory");
#endif
}

// Eight whole tiles, for this thread. Tiles 0 to 3 hold sums.
struct Tiles {
  Tiles() {
    struct alignas(64) Config {
      uint8_t palette[16];
      uint16_t bytes[16];
      uint8_t rows[16];
    };
    static constexpr Config config{{1}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    _tile_loadconfig(&config);
  }
  ~Tiles() { _tile_release(); }
};

struct Tile {
  __m512i rows[kSide];

  // As a square of four-byte elements.
  BNB_INLINE Tile transposed() const { return zipped().zipped().zipped().zipped(); }

 private:
  BNB_INLINE Tile zipped() const {
    const __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
    const __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(kSide / 2));
    Tile result;
    BNB_UNROLL for (int i = 0; i < kSide; ++i) result.rows[i] =
        _mm512_permutex2var_epi32(rows[i / 2], i % 2 == 0 ? low : high, rows[(i + kSide) / 2]);
    return result;
  }
};

BNB_INLINE void zero_sums() {
  _tile_zero(0);
  _tile_zero(1);
  _tile_zero(2);
  _tile_zero(3);
}

BNB_INLINE void load_sums(const void* four_tiles) {
  const auto* from = static_cast<const Tile*>(four_tiles);
  _tile_loadd(0, from, 64);
  _tile_loadd(1, from + 1, 64);
  _tile_loadd(2, from + 2, 64);
  _tile_loadd(3, from + 3, 64);
}

BNB_INLINE void store_sums(void* four_tiles) {
  auto* to = static_cast<Tile*>(four_tiles);
  _tile_stored(0, to, 64);
  _tile_stored(1, to + 1, 64);
  _tile_stored(2, to + 2, 64);
  _tile_stored(3, to + 3, 64);
}

}  // namespace
}  // namespace bnb::cpu
