// Intel's tile instructions in plain AVX-512, for builds with BNB_MODEL_TILES. The AMX kernels then run on processors
// without tiles, and a sanitizer sees what they read and write. Only whole tiles are modelled.
#pragma once

#include <immintrin.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

namespace bnb::cpu {
namespace {

class TileModel {
 public:
  void configure(bool configured) { configured_ = configured; }
  void zero(int tile) { memset(rows(tile), 0, sizeof(tiles_[0])); }

  void load(int tile, const void* from, int64_t stride) {
    for (int i = 0; i < 16; ++i) memcpy(rows(tile)[i], static_cast<const char*>(from) + i * stride, sizeof(Row));
  }
  void store(int tile, void* to, int64_t stride) {
    for (int i = 0; i < 16; ++i) memcpy(static_cast<char*>(to) + i * stride, rows(tile)[i], sizeof(Row));
  }

  void dot_bf16(int sums, int left, int right) {
    multiply(sums, left, right, [](__m512i total, __m512i a, __m512i b) {
      return __m512i(_mm512_dpbf16_ps(__m512(total), __m512bh(a), __m512bh(b)));
    });
  }
  void dot_int8(int sums, int left, int right) {
    multiply(sums, left, right, [](__m512i total, __m512i a, __m512i b) {
      const auto high = [](__m512i pairs) { return _mm512_srai_epi16(pairs, 8); };
      const __m512i lows = _mm512_madd_epi16(high(_mm512_slli_epi16(a, 8)), high(_mm512_slli_epi16(b, 8)));
      return _mm512_add_epi32(total, _mm512_add_epi32(lows, _mm512_madd_epi16(high(a), high(b))));
    });
  }

 private:
  using Row = int32_t[16];

  // The processor faults too, on a thread that has not configured its tiles.
  Row* rows(int tile) {
    if (!configured_) abort();
    return tiles_[tile];
  }

  template <class Dot>
  __attribute__((no_sanitize("address", "undefined"))) void multiply(int sums, int left, int right, const Dot& dot) {
    const Row* a = rows(left);
    const Row* b = rows(right);
    for (int i = 0; i < 16; ++i) {
      __m512i total = _mm512_loadu_si512(tiles_[sums][i]);
      for (int k = 0; k < 16; ++k) total = dot(total, _mm512_set1_epi32(a[i][k]), _mm512_loadu_si512(b[k]));
      _mm512_storeu_si512(tiles_[sums][i], total);
    }
  }

  bool configured_;
  Row tiles_[8][16];
};

inline thread_local TileModel tile_model;

}  // namespace
}  // namespace bnb::cpu

#undef _tile_zero
#undef _tile_loadd
#undef _tile_stream_loadd
#undef _tile_stored
#undef _tile_dpbf16ps
#undef _tile_dpbssd
#define _tile_loadconfig(config) tile_model.configure((config) != nullptr)
#define _tile_release() tile_model.configure(false)
#define _tile_zero tile_model.zero
#define _tile_loadd tile_model.load
#define _tile_stream_loadd tile_model.load
#define _tile_stored tile_model.store
#define _tile_dpbf16ps tile_model.dot_bf16
#define _tile_dpbssd tile_model.dot_int8
