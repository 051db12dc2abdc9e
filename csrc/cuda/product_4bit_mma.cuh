// The fused 4-bit product on mma.sync, for every GPU generation.
//
// A thread block owns a band of one strand's rows, cut into items of 16 rows by one step. A warp keeps one step of
// the activations in registers while it passes down the band, and weights go from global memory to registers.
#pragma once

#include "cuda/mma_item.cuh"

namespace bnb::cuda {

template <int kRowTiles_, int kWarps_>
struct MmaTile {
  static constexpr int kRowTiles = kRowTiles_;  // of 8 activation rows
  static constexpr int kWarps = kWarps_;
  static constexpr int kRows = 8 * kRowTiles;
  static constexpr int kThreads = 32 * kWarps;
};

// The first `tall` bands have `tiles` tiles of 16 weight rows, and the rest one fewer.
struct Bands {
  int tiles;
  int tall;
  int fold_shift;  // see MmaPlan
};

// A warp's way through the band. Warps take whole steps in turn, so that together they read memory in order,
// and then share the items of the steps left over.
template <int kWarps>
struct Walk {
  int step;
  int tile = 0;
  int left;  // items, this one included

  __device__ __forceinline__ Walk(int steps, int tiles)
      : step(warp_index()), tiles_(tiles), whole_steps_(steps / kWarps * kWarps) {
    const int shared_items = (steps - whole_steps_) * tiles;
    const int first = step * shared_items / kWarps;
    left = steps / kWarps * tiles + (step + 1) * shared_items / kWarps - first;
    shared_step_ = whole_steps_ + first / tiles;
    shared_tile_ = first % tiles;
    if (whole_steps_ == 0) enter_shared();
  }

  __device__ __forceinline__ void advance() {
    --left;
    if (++tile < tiles_) return;
    tile = 0;
    if (step >= whole_steps_) {
      ++step;
    } else if ((step += kWarps) >= whole_steps_) {
      enter_shared();
    }
  }

 private:
  __device__ __forceinline__ void enter_shared() {
    step = shared_step_;
    tile = shared_tile_;
  }

  int tiles_;
  int whole_steps_;
  int shared_step_;
  int shared_tile_;
};

// Each warp's running sums for the band, in the layout of its registers, without the rows that do not exist.
template <class Tile>
struct PartialSums {
  float4* sums;  // [warp][tile][row tile][8 features][pairs of rows]
  int pairs;

  static __host__ __device__ int pairs_of(int rows) { return Tile::kRowTiles > 1 || rows > 6 ? 4 : (rows + 1) / 2; }
  __host__ __device__ int per_tile() const { return Tile::kRowTiles * 8 * pairs; }
};

template <class T, class Tile>
__device__ __forceinline__ void add_up_warps(const PartialSums<Tile>& partial, int tiles, const Operands<T>& operands,
                                             const Strands& strands, int first_feature, int first_row) {
  const int per_warp = tiles * partial.per_tile();
  for (int i = threadIdx.x; i < per_warp; i += Tile::kThreads) {
    const int slot = i / partial.pairs;
    const int feature = slot / (8 * Tile::kRowTiles) * 16 + slot % 8;
    const int row = first_row + slot / 8 % Tile::kRowTiles * 8 + i % partial.pairs * 2;
    float sums[4] = {};
#pragma unroll
    for (int warp = 0; warp < Tile::kWarps; ++warp) {
      const float4 part = partial.sums[warp * per_warp + i];
      sums[0] += part.x, sums[1] += part.y, sums[2] += part.z, sums[3] += part.w;
    }
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const int n = first_feature + ((feature + j / 2 * 8) << strands.shift);
      if (n < operands.n && row + j % 2 < operands.m) {
        operands.output[int64_t{row + j % 2} * operands.n + n] = T(sums[j] + operands.bias_at(n));
      }
    }
  }
}

// An output is the sum over its pieces, of a piece of the weight's row with the same piece of the input's.
template <class T, class Tile>
__device__ __forceinline__ void add_up_folded(const PartialSums<Tile>& partial, int tiles, const Operands<T>& operands,
                                              int first_feature, int shift) {
  const int pieces = 1 << shift;
  const int per_warp = tiles * partial.per_tile();
  const int lane = threadIdx.x % 32;
  const int rows = operands.m >> shift;
  // A warp takes a tile and a row, and each half of it adds up half of the warps.
  for (int task = warp_index(); task < tiles * rows; task += Tile::kWarps) {
    const int tile = task / rows;
    const int folded_row = task % rows * pieces + lane % pieces;
    const float4* sums = partial.sums + lane / 16 * per_warp + (tile * 8 + lane % 8) * partial.pairs + folded_row / 2;
    float sum = 0;
#pragma unroll
    for (int warp = 0; warp < Tile::kWarps; warp += 2) {
      sum += reinterpret_cast<const float*>(sums + warp * per_warp)[lane / 8 % 2 * 2 + folded_row % 2];
    }
    sum += __shfl_xor_sync(kAllLanes, sum, 16);
    for (int apart = 1; apart < pieces; apart *= 2) sum += __shfl_xor_sync(kAllLanes, sum, apart);
    const int folded_feature = first_feature + 16 * tile + lane;
    if (lane < 16 && lane % pieces == 0 && folded_feature < operands.n) {
      const int feature = folded_feature >> shift;
      operands.output[task % rows * (operands.n >> shift) + feature] = T(sum + operands.bias_at(feature));
    }
  }
}

template <class F, class Tile>
__global__ void __launch_bounds__(Tile::kThreads, 1)
    product_mma_kernel(const __grid_constant__ Operands<typename F::Element> operands, Bands bands, bool early) {
  using T = typename F::Element;
  extern __shared__ __align__(16) uint8_t shared_bytes[];
  auto& tables = *reinterpret_cast<DecodeTables*>(shared_bytes);
  const PartialSums<Tile> partial{reinterpret_cast<float4*>(&tables + 1), PartialSums<Tile>::pairs_of(operands.m)};
  const int lane = threadIdx.x % 32;
  const Strands strands = strands_of<F>(operands);
  const int band = blockIdx.x >> strands.shift;
  const int tile_pitch = 16 << strands.shift;
  const int first_feature =
      tile_pitch * (band * (bands.tiles - 1) + min(band, bands.tall)) + (blockIdx.x & (strands.count() - 1));
  const int first_row = blockIdx.y * Tile::kRows;
  const int tiles = bands.tiles - (band < bands.tall ? 0 : 1);

  if (early && warp_index() == 0 && elect_one()) {
    // About what the first items read. More would keep the scales and activations waiting behind it.
    constexpr int64_t kPrefetchBytes = 32 << 10;
    const int64_t first = share_to_prefetch<F>(operands, first_feature, tiles * 16);
    prefetch_scales<F>(operands, first_feature, tiles * 16);
    prefetch_to_l2(operands.packed + first * operands.k / 2,
                   lesser(kPrefetchBytes, lesser(tiles * 16, operands.n - first) * operands.k / 2));
  }
  Walk<Tile::kWarps> walk(strands.steps(operands.k), tiles);
  float4* const warp_sums = partial.sums + warp_index() * tiles * partial.per_tile();
  const auto prepare = [&] {
    tables.fill_pairs<Tile::kThreads>(operands);
#pragma unroll 1
    for (int i = lane; i < tiles * partial.per_tile(); i += 32) warp_sums[i] = {};
  };
  // The table fills while something else is awaited: the kernel ahead, or else the first loads.
  if (early) prepare();
  await_previous_kernel();

  // L1 answers in order, so whatever is needed first is asked for first.
  uint4 x[2][Tile::kRowTiles][4] = {};
  const InputOrigin origin = input_origin<F>(operands, first_feature);
  const auto load_activations = [&](int step, int half) {
#pragma unroll
    for (int r = 0; r < Tile::kRowTiles; ++r) {
      const uint32_t row = first_row + 8 * r + lane / 4;
      if (row < operands.m) load_half_step<F>(operands, origin, row, step, half, x[half][r]);
    }
  };
  const float offset = offset_of<F>(operands.scales);
  const PendingMap<F> map(operands.scales);
  PendingItem<F> pending;
  if (walk.left > 0) {
    pending.load(operands, first_feature + tile_pitch * walk.tile, walk.step);
    load_activations(walk.step, 0);
    load_activations(walk.step, 1);
  }
  if (!early) prepare();
  map.store(tables);
  __syncthreads();

  const PairDecoder<T> decode(tables);
  const bool has_sums = lane % 4 < partial.pairs;
  while (walk.left > 0) {
    const int step = walk.step;
    float4* const kept = warp_sums + walk.tile * partial.per_tile() + lane / 4 * partial.pairs + lane % 4;
    walk.advance();
    float4 sums[Tile::kRowTiles] = {};
#pragma unroll
    for (int r = 0; r < Tile::kRowTiles; ++r) {
      if (has_sums) sums[r] = kept[r * 32];
    }
    // One counter tracks all of a warp's loads, so the next item's start only when this one's have ended.
    const StepScales<F> scales = pending.scales.value(tables, offset);
    const PendingItem<F> item = pending;
    if (walk.left > 0) pending.load(operands, first_feature + tile_pitch * walk.tile, walk.step);

    multiply_item(operands, decode, item, scales, step, x, sums, [&](int half) {
      if (walk.step != step && walk.left > 0) load_activations(walk.step, half);
    });
#pragma unroll
    for (int r = 0; r < Tile::kRowTiles; ++r) {
      if (has_sums) kept[r * 32] = sums[r];
    }
  }
  __syncthreads();
  if (Tile::kRowTiles == 1 && bands.fold_shift > 0)
    return add_up_folded(partial, tiles, operands, first_feature, bands.fold_shift);
  add_up_warps(partial, tiles, operands, strands, first_feature, first_row);
}

template <class Tile>
int mma_shared_bytes(int64_t rows, int band_tiles) {
  const PartialSums<Tile> partial{nullptr, PartialSums<Tile>::pairs_of(int(rows))};
  return sizeof(DecodeTables) + Tile::kWarps * band_tiles * partial.per_tile() * sizeof(float4);
}

template <class F, class Tile>
void launch_mma(Context& context, const Gpu& gpu, const Product4& args, const MmaPlan& plan) {
  Operands<typename F::Element> operands(context, as_grouped(args), args.weight);
  operands.copy_cut_group(context);
  const int tiles = int(ceil_div(operands.strands.most_rows(args.n), 16));
  const Bands bands{int(ceil_div(tiles, plan.bands)), (tiles - 1) % plan.bands + 1, plan.fold_shift};
  const Grid grid{dim3(plan.bands << operands.strands.shift, unsigned(ceil_div(args.m, Tile::kRows))), Tile::kThreads,
                  mma_shared_bytes<Tile>(args.m, bands.tiles), gpu.overlaps_kernels()};
  launch<product_mma_kernel<F, Tile>>(context, grid, operands, bands, grid.early);
}

}  // namespace bnb::cuda
