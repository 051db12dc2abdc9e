// The Hopper product over a stack of experts. Its input is gathered into whole tiles, and its results are scattered.
#include "cuda/grouped.h"
#include "cuda/product_wgmma.cuh"

namespace bnb::cuda {
namespace {

constexpr int kFeatures = 128;

// Blocks take tiles in turn, so that those of one expert run together and share its weights in L2.
struct RoutedSchedule {
  static constexpr bool kKnownEarly = false;

  Routes routes;
  Strands strands;
  int features;  // of an expert
  int across;    // its tiles
  int steps;
  int tile_rows = routes.tile_rows;

  struct Place {
    int row_tile;
    int first_feature;
    int expert;
  };
  struct Segment {
    Place tile;
    int first_step;
    int end_step;
  };

  __device__ int first_feature(const Place& tile) const { return tile.expert * features + tile.first_feature; }
  __device__ int first_row(const Place& tile) const { return tile.row_tile * tile_rows; }

  template <class Body>
  __device__ __forceinline__ void for_each_segment(const Body& body) const {
    const int tiles = *routes.count * across;
    const auto expert_at = [&](int tile) { return tile < tiles ? routes.experts[tile / across] : 0; };
    int next_expert = expert_at(blockIdx.x);
    for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
      const Segment segment{{tile / across, strands.first_row(tile % across, kFeatures), next_expert}, 0, steps};
      next_expert = expert_at(tile + gridDim.x);
      body(segment);
    }
  }
};

template <class F, class Tile, class T>
__device__ __forceinline__ void store_sums(const Sums<Tile>& sums, const Operands<T>& operands,
                                           const RoutedSchedule& schedule, const RoutedSchedule::Segment& segment) {
  const StrandedResults layout{strands_of<F>(operands), schedule.features};
  const int feature = segment.tile.first_feature + feature_in_tile<Tile>() * layout.strands.count();
  if (feature >= schedule.features) return;
  const auto* slots = reinterpret_cast<const int2*>(schedule.routes.slots + schedule.first_row(segment.tile));
  const auto store = [&](int route, float low, float high) {
    if (route < 0) return;
    T* to = operands.output + int64_t{route} * layout.pitch() + layout.column(feature);
    if (layout.pitch() % 2 == 0) return store_floats<2>(to, {low, high});
    to[0] = T(low);
    if (feature + 1 < schedule.features) to[1] = T(high);
  };
  // No load can pass a store, so they go out in batches.
  constexpr int kBatch = Tile::kRows > 32 ? 8 : 4;
#pragma unroll
  for (int first = 0; first < Tile::kRows / 8; first += kBatch) {
    int2 routes[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) routes[i] = slots[4 * (first + i) + threadIdx.x % 4];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int sum = 4 * (first + i);
      store(routes[i].x, sums[sum], sums[sum + 2]);
      store(routes[i].y, sums[sum + 1], sums[sum + 3]);
    }
  }
}

template <class F, int kShape = 0>
void launch_shape(Context& context, const Operands<typename F::Element>& operands, const RoutedSchedule& schedule,
                  int blocks) {
  if constexpr (kShape < std::extent_v<decltype(kGroupedWgmmaRows)>) {
    constexpr int kRows = kGroupedWgmmaRows[kShape];
    if (schedule.tile_rows != kRows) return launch_shape<F, kShape + 1>(context, operands, schedule, blocks);
    launch_wgmma<F, WgmmaTile<kRows, kFeatures, F::kBits>>(context, operands, schedule, blocks);
  }
}

template <class F>
void multiply(Context& context, const Gpu& gpu, const Grouped& args, Operands<typename F::Element> operands,
              int tile_rows) {
  using T = typename F::Element;
  const Strands strands = operands.strands;
  const StrandedResults layout{strands, int(args.n)};
  with_stranded_results(context, layout, args.m, args.output, [&](const Buffer& results) {
    Grouped stored = args;
    stored.output = results;
    stored.n = layout.pitch();
    const Routes routes = sort_routes(context, gpu, stored, tile_rows);
    const Buffer gathered = gather_rows(context, gpu, routes, operands.input, operands.input_rows,
                                        2 * operands.input_pitch, strands.input_copies());
    operands.input = static_cast<const T*>(gathered.data);
    operands.input_rows = routes.most_tiles * tile_rows;
    operands.output = static_cast<T*>(results.data);
    const RoutedSchedule schedule{routes, strands, int(args.n), int(strands.tiles(args.n, kFeatures)),
                                  strands.steps(args.k)};
    launch_shape<F>(context, operands, schedule, gpu.multiprocessors);
  });
}

}  // namespace

template <class Weight>
void grouped_wgmma(Context& context, const Gpu& gpu, const Grouped& args, const Weight& weight, int tile_rows) {
  with_format(args, weight, [&]<class F>(F) { multiply<F>(context, gpu, args, {context, args, weight}, tile_rows); });
}

template void grouped_wgmma(Context&, const Gpu&, const Grouped&, const Weight4&, int);
template void grouped_wgmma(Context&, const Gpu&, const Grouped&, const WeightInt8&, int);

}  // namespace bnb::cuda
