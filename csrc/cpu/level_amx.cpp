// Products on Intel's matrix tiles. Weights are the left operand, whose rows lie as the checkpoint has them. The
// right one wants four bytes of each activation row side by side, so the activations are rearranged.
#include "cpu/bf16_dot_avx512.h"
#include "cpu/kernels.h"
#include "cpu/product_int8.h"
#include "cpu/weight_slab.h"

// GCC 12 passes a tile's stride as a long, which on Windows is too narrow for an address.
#if defined(__MINGW32__) && __GNUC__ == 12
#undef _tile_loadd
#undef _tile_stream_loadd
#undef _tile_stored
#define BNB_TILE_MOVE(text, base, stride) __asm__ volatile(text::"r"(base), "r"(int64_t{stride}) : "memory")
#define _tile_loadd(tile, base, stride) BNB_TILE_MOVE("tileloadd (%0,%1,1), %%tmm" #tile, base, stride)
#define _tile_stream_loadd(tile, base, stride) BNB_TILE_MOVE("tileloaddt1 (%0,%1,1), %%tmm" #tile, base, stride)
#define _tile_stored(tile, base, stride) BNB_TILE_MOVE("tilestored %%tmm" #tile ", (%0,%1,1)", base, stride)
#endif

namespace bnb::cpu {
namespace {

constexpr int kSide = 16;  // rows of a tile, each of 64 bytes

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

class TileProduct {
  static constexpr int kGroup = 2 * kSide;
  static constexpr int64_t kSlabDepth = 4096;
  static constexpr int64_t kPanelSteps = 4;  // of 64 weights, decoded into L1 at a time
  using Slab = WeightSlab<Avx512, kGroup, 64, kSlabDepth>;
  struct alignas(64) Tile {
    uint16_t words[kSide][32];
  };
  using Panel = Tile[2 * kPanelSteps][2];  // [the even, then the odd weights of a step][16 features]
  using Sums = float[kMaxTileRows / kSide][kGroup][kSide];

 public:
  TileProduct(Context& context, const Product4& args)
      : args_(args),
        row_tiles_(ceil_div(args.m, kSide)),
        activations_(allocate<Tile>(context, row_tiles_ * args.k / 32)) {}

  void run(Context& context) const {
    parallel_for(context, args_.k / 64, kElementsPerTask / (64 * args_.m), [&](int64_t begin, int64_t end) {
      for (int64_t step = begin; step < end; ++step) arrange(step);
    });
    parallel_for(context, ceil_div(args_.n, kGroup), 4 * kElementsPerTask / (kGroup * args_.k),
                 [&](int64_t begin, int64_t end) {
                   const Tiles tiles;
                   for (int64_t group = begin; group < end; ++group) multiply_group(group * kGroup);
                 });
  }

 private:
  Tile* activations_at(int64_t row_tile, int64_t step) const {
    return activations_ + (row_tile * args_.k / 64 + step) * 2;
  }

  void arrange(int64_t step) const {
    for (int64_t row = 0; row < row_tiles_ * kSide; ++row) {
      const auto* from =
          static_cast<const uint16_t*>(args_.input.data) + lesser(row, args_.m - 1) * args_.k + step * 64;
      Tile* to = activations_at(row / kSide, step);
      for (int64_t i = 0; i < 32; ++i) {
        const uint32_t pair = from[i / 2 * 4 + i % 2] | uint32_t{from[i / 2 * 4 + i % 2 + 2]} << 16;
        memcpy(&to[i % 2].words[i / 2][row % kSide * 2], &pair, sizeof(pair));
      }
    }
  }

  BNB_INLINE void decode(const Slab& slab, int64_t first_step, int64_t steps, Panel& panel) const {
    for (int f = 0; f < kGroup; ++f) {
      // The next group's rows follow this one's, and are fetched in order.
      const int64_t ahead = kGroup * args_.k / 2 + (slab.first + first_step * 64) * (kGroup / 2) + f * steps * 32;
      for (int64_t step = 0; step < steps; ++step) {
        if (step % 2 == 0) Avx512::prefetch(slab.packed[0] - slab.first / 2, ahead + step * 32);
        const uint8_t* from = slab.packed[f] + (first_step + step) * 32;
        const __m512i table = BFloat16Dot::table(args_.weight.codebook->values, slab.scales[f][first_step + step]);
        _mm512_store_si512(panel[2 * step][f / kSide].words[f % kSide], BFloat16Dot::even(from, table));
        _mm512_store_si512(panel[2 * step + 1][f / kSide].words[f % kSide], BFloat16Dot::odd(from, table));
      }
    }
  }

  BNB_INLINE void multiply_panel(const Panel& panel, int64_t first_step, int64_t steps, int64_t row_tile) const {
    const bool both = row_tile + 1 < row_tiles_;
    for (int64_t i = 0; i < 2 * steps; ++i) {
      _tile_loadd(4, &panel[i][0], 64);
      _tile_stream_loadd(6, activations_at(row_tile, first_step) + i, 64);
      _tile_dpbf16ps(0, 4, 6);
      _tile_loadd(5, &panel[i][1], 64);
      _tile_dpbf16ps(1, 5, 6);
      if (!both) continue;
      _tile_stream_loadd(7, activations_at(row_tile + 1, first_step) + i, 64);
      _tile_dpbf16ps(2, 4, 7);
      _tile_dpbf16ps(3, 5, 7);
    }
  }

  static BNB_INLINE void load_sums(const Sums& sums, int64_t row_tile) {
    _tile_loadd(0, sums[row_tile][0], 64);
    _tile_loadd(1, sums[row_tile][kSide], 64);
    _tile_loadd(2, sums[row_tile + 1][0], 64);
    _tile_loadd(3, sums[row_tile + 1][kSide], 64);
  }
  static BNB_INLINE void store_sums(Sums& sums, int64_t row_tile) {
    _tile_stored(0, sums[row_tile][0], 64);
    _tile_stored(1, sums[row_tile][kSide], 64);
    _tile_stored(2, sums[row_tile + 1][0], 64);
    _tile_stored(3, sums[row_tile + 1][kSide], 64);
  }

  void multiply_group(int64_t first_feature) const {
    alignas(64) Sums sums;
    memset(sums, 0, ceil_div(row_tiles_, 2) * 2 * sizeof(sums[0]));
    order_memory();
    const bool resident = row_tiles_ <= 2;  // the sums stay in the tiles
    if (resident) load_sums(sums, 0);
    Slab slab;
    Panel panel;
    for (slab.first = 0; slab.first < args_.k; slab.first += kSlabDepth) {
      slab.depth = lesser(kSlabDepth, args_.k - slab.first);
      slab.load(args_, first_feature);
      for (int64_t step = 0; step < slab.depth / 64; step += kPanelSteps) {
        const int64_t steps = lesser(kPanelSteps, slab.depth / 64 - step);
        decode(slab, step, steps, panel);
        order_memory();
        for (int64_t row_tile = 0; row_tile < row_tiles_; row_tile += 2) {
          if (!resident) load_sums(sums, row_tile);
          multiply_panel(panel, slab.first / 64 + step, steps, row_tile);
          if (!resident) store_sums(sums, row_tile);
        }
        order_memory();
      }
    }
    if (resident) store_sums(sums, 0);
    order_memory();

    const auto* bias = static_cast<const BFloat16*>(args_.bias.data);
    const int64_t features = lesser(kGroup, args_.n - first_feature);
    float shifts[kGroup] = {};
    if (bias != nullptr) load_floats<Avx512>(bias + first_feature, features, shifts);
    for (int64_t row = 0; row < args_.m; ++row) {
      float results[kGroup];
      for (int f = 0; f < kGroup; ++f) results[f] = sums[row / kSide][f][row % kSide] + shifts[f];
      store_floats<Avx512>(results, features,
                           static_cast<BFloat16*>(args_.output.data) + row * args_.n + first_feature);
    }
  }

  const Product4& args_;
  int64_t row_tiles_;
  Tile* activations_;
};

// Multiplies a whole group of weight rows at once.
struct TileDot {
  using Scope = Tiles;
  static constexpr int kBytes = 64;
  static constexpr int kTileRows = kSide;
  static constexpr int kWeightBias = 0;

  // A tile of fewer rows is narrower in memory. What is read beside it lands in sums that are dropped.
  static void multiply_group(const int8_t* weights, int64_t pitch, const int8_t* codes, int64_t depth, int64_t rows,
                             uint32_t (*sums)[kSide]) {
    for (int64_t first = 0; first < rows; first += int64_t{4} * kSide) {
      const auto height = [&](int64_t tile) { return lesser(kSide, rows - first - tile * kSide); };
      alignas(64) uint32_t turned[4][kSide][kSide];
      _tile_zero(0);
      _tile_zero(1);
      _tile_zero(2);
      _tile_zero(3);
      for (int64_t k = 0; k < depth; k += kBytes) {
        const auto at = [&](int64_t tile) { return codes + (first + tile * kSide) * depth + k * height(tile); };
        for (int64_t line = 0; line < kSide && first == 0; ++line)
          Avx512::prefetch(weights, kSide * (pitch + k) + 64 * line);
        _tile_loadd(4, weights + k, pitch);
        _tile_loadd(5, at(0), 4 * height(0));
        _tile_dpbssd(0, 4, 5);
        if (height(1) <= 0) continue;
        _tile_loadd(6, at(1), 4 * height(1));
        _tile_dpbssd(1, 4, 6);
        if (height(2) <= 0) continue;
        _tile_loadd(7, at(2), 4 * height(2));
        _tile_dpbssd(2, 4, 7);
        if (height(3) <= 0) continue;
        _tile_loadd(5, at(3), 4 * height(3));
        _tile_dpbssd(3, 4, 5);
      }
      _tile_stored(0, turned[0], 64);
      _tile_stored(1, turned[1], 64);
      _tile_stored(2, turned[2], 64);
      _tile_stored(3, turned[3], 64);
      order_memory();
      for (int64_t row = 0; row < lesser(int64_t{4} * kSide, rows - first); ++row) {
        for (int f = 0; f < kSide; ++f) sums[first + row][f] = turned[row / kSide][f][row % kSide];
      }
    }
  }
};

}  // namespace

// A few rows would leave the tiles almost empty.
void product_4bit_amx(Context& context, const Product4& args) {
  if (args.m < 4 || !scale_covers_64(args)) return product_4bit_bf16(context, args);
  TileProduct(context, args).run(context);
}

void product_int8_amx(Context& context, const ProductInt8& args) {
  if (args.m < 16 || args.n % kSide != 0) return product_int8_vnni(context, args);
  product_int8<Avx512, TileDot>(context, args);
}

}  // namespace bnb::cpu
