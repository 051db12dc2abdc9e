// The grouped product for few rows an expert, made of the plain one's items.
//
// Each tile of eight routes meets its expert in strips of 16 weight rows. Teams of warps take equal runs of all
// those strips, a few at a time, and a team's warps take the steps in turn.
#include "cuda/grouped.h"
#include "cuda/mma_item.cuh"

namespace bnb::cuda {
namespace {

constexpr int kWarps = 16;
constexpr int kTileRows = 8;

struct Plan {
  Routes routes;
  int features;  // of an expert
  int strand_strips;
  int ways;     // warps of a team
  int tallest;  // strips between two of its barriers
};

// Consecutive strips of one strand, for one tile.
struct Band {
  int strips = 0;
  int first_feature;
  int expert;
  int route;  // of the row that this lane loads, or -1

  __device__ __forceinline__ Band(const Plan& plan, const Strands& strands, int first, int end) {
    if (first >= end) return;
    const int strand = first / plan.strand_strips;
    const int tile = strand >> strands.shift;
    strips = min(plan.tallest, min(end, (strand + 1) * plan.strand_strips) - first);
    first_feature = ((first - strand * plan.strand_strips) * 16 << strands.shift) + (strand & (strands.count() - 1));
    expert = plan.routes.experts[tile];
    route = plan.routes.slots[tile * kTileRows + threadIdx.x % 32 / 4];
  }

  __device__ __forceinline__ int weight_row(const Plan& plan, const Strands& strands, int strip) const {
    return expert * plan.features + first_feature + (16 * strip << strands.shift);
  }
};

// `sums` is [warp of the team][strip][lane].
template <class T>
__device__ __forceinline__ void add_up_team(const Plan& plan, const Strands& strands, const Band& band,
                                            const float4* sums, int member, T* output) {
  const int lane = threadIdx.x % 32;
  const int routes[2] = {__shfl_sync(kAllLanes, band.route, lane % 4 * 8),
                         __shfl_sync(kAllLanes, band.route, lane % 4 * 8 + 4)};
  if (routes[0] < 0) return;
  for (int strip = member; strip < band.strips; strip += plan.ways) {
    float totals[4] = {};
    for (int warp = 0; warp < plan.ways; ++warp) {
      const float4 part = sums[(warp * plan.tallest + strip) * 32 + lane];
      totals[0] += part.x, totals[1] += part.y, totals[2] += part.z, totals[3] += part.w;
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int feature = band.first_feature + ((16 * strip + lane / 4 + i / 2 * 8) << strands.shift);
      if (routes[i % 2] >= 0 && feature < plan.features)
        output[int64_t{routes[i % 2]} * plan.features + feature] = T(totals[i]);
    }
  }
}

template <class F>
__global__ void __launch_bounds__(kWarps * 32, 1)
    grouped_mma_kernel(const __grid_constant__ Operands<typename F::Element> operands, const Plan plan) {
  using T = typename F::Element;
  extern __shared__ __align__(16) uint8_t shared_bytes[];
  auto& tables = *reinterpret_cast<DecodeTables*>(shared_bytes);
  const int teams = kWarps / plan.ways;
  const int team = warp_index() / plan.ways;
  const int member = warp_index() % plan.ways;
  float4* const team_sums = reinterpret_cast<float4*>(&tables + 1) + team * plan.ways * plan.tallest * 32;
  float4* const own_sums = team_sums + member * plan.tallest * 32 + threadIdx.x % 32;
  const Strands strands = strands_of<F>(operands);
  const int steps = strands.steps(operands.k);
  tables.fill_pairs<kWarps * 32>(operands);

  const float offset = offset_of<F>(operands.scales);
  const PendingMap<F> map(operands.scales);
  const int64_t strips = int64_t{*plan.routes.count} * plan.strand_strips << strands.shift;
  const int block_first = int(strips * blockIdx.x / gridDim.x);
  const int block_strips = int(strips * (blockIdx.x + 1) / gridDim.x) - block_first;
  int position = block_first + block_strips * team / teams;
  const int end = team < teams ? block_first + block_strips * (team + 1) / teams : 0;

  uint4 x[2][1][4] = {};
  const auto load_activations = [&](int route, int weight_row, int step, int half) {
    if (route < 0) return;
    load_half_step<F>(operands, input_origin<F>(operands, weight_row), route / plan.routes.fan, step, half, x[half][0]);
  };
  Band band(plan, strands, position, end);
  PendingItem<F> pending;
  if (band.strips > 0) {
    const int row = band.weight_row(plan, strands, 0);
    pending.load(operands, row, member);
    load_activations(band.route, row, member, 0);
    load_activations(band.route, row, member, 1);
  }
  map.store(tables);
  __syncthreads();

  const PairDecoder<T> decode(tables);
  const auto sync_team = [&] {
    if (plan.ways > 1) asm volatile("bar.sync %0, %1;" ::"r"(1 + team), "r"(32 * plan.ways) : "memory");
  };
  while (band.strips > 0) {
    const Band next(plan, strands, position += band.strips, end);
    for (int step = member; step < steps; step += plan.ways) {
      const bool last_step = step + plan.ways >= steps;
      const int next_step = last_step ? member : step + plan.ways;
      for (int strip = 0; strip < band.strips; ++strip) {
        float4 sums[1] = {};
        if (step != member) sums[0] = own_sums[strip * 32];
        const StepScales<F> scales = pending.scales.value(tables, offset);
        const PendingItem<F> item = pending;
        const bool last_strip = strip + 1 == band.strips;
        const bool leaves = last_strip && last_step;
        const bool goes_on = !leaves || next.strips > 0;
        const int next_row =
            leaves ? next.weight_row(plan, strands, 0) : band.weight_row(plan, strands, last_strip ? 0 : strip + 1);
        if (goes_on) pending.load(operands, next_row, last_strip ? next_step : step);
        multiply_item(operands, decode, item, scales, step, x, sums, [&](int half) {
          if (last_strip && goes_on) load_activations(leaves ? next.route : band.route, next_row, next_step, half);
        });
        own_sums[strip * 32] = sums[0];
      }
    }
    sync_team();
    add_up_team(plan, strands, band, team_sums, member, operands.output);
    sync_team();
    band = next;
  }
}

// The team size that leaves the busiest warp the fewest items.
int best_ways(const Gpu& gpu, const Grouped& args, int64_t expert_strips, int64_t steps) {
  const int64_t tiles = greater(int64_t(experts_reached(args) + 0.5), args.m / kTileRows);
  const int64_t strips = ceil_div(tiles * expert_strips, gpu.multiprocessors);
  const auto items = [&](int ways) { return ceil_div(strips, kWarps / ways) * ceil_div(steps, ways); };
  int best = 1;
  for (int ways = 2; ways <= lesser(steps, kWarps); ++ways) {
    if (items(ways) <= items(best)) best = ways;
  }
  return best;
}

}  // namespace

void grouped_4bit_mma(Context& context, const Gpu& gpu, const Grouped& args, const Weight4& weight) {
  constexpr int kStripBytes = kWarps * 32 * sizeof(float4);
  const Strands strands = Strands::of(args.k);
  const int64_t strips = ceil_div(strands.most_rows(args.n), 16);
  const Plan plan{sort_routes(context, gpu, args, kTileRows), int(args.n), int(strips),
                  best_ways(gpu, args, strips * strands.count(), strands.steps(args.k)),
                  int(lesser(16, (gpu.shared_bytes - sizeof(DecodeTables)) / kStripBytes))};
  // Not early: started beside the sort, it can take half as long again.
  const Grid grid{unsigned(gpu.multiprocessors), kWarps * 32, int(sizeof(DecodeTables)) + plan.tallest * kStripBytes};
  with_format(args, weight, [&]<class F>(F) {
    Operands<typename F::Element> operands(context, args, weight);
    operands.copy_cut_group(context);
    launch<grouped_mma_kernel<F>>(context, grid, operands, plan);
  });
}

}  // namespace bnb::cuda
