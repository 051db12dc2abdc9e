// A counting sort of routes by expert. The order within an expert varies from run to run, and changes no result.
#include "cuda/grouped.h"
#include "cuda/launch.cuh"
#include "cuda/vectors.cuh"

namespace bnb::cuda {
namespace {

constexpr int kSortThreads = 1024;

struct Unsorted {
  const int64_t* routes;
  int count;
  int experts;
  uint16_t* output;
  int64_t output_pitch;

  __device__ int expert_of(int route) const { return uint64_t(routes[route]) < experts ? int(routes[route]) : -1; }
};

// Turns each expert's number of rows into its first tile. For one warp; returns the number of tiles.
__device__ int place_tiles(const int* rows, int* first_tiles, int experts, int tile_rows) {
  int placed = 0;
  for (int first = 0; first < experts; first += 32) {
    const int expert = first + threadIdx.x;
    const int own = expert < experts ? (rows[expert] + tile_rows - 1) / tile_rows : 0;
    const int through = warp_running_sum(own);
    if (expert < experts) first_tiles[expert] = placed + through - own;
    placed += __shfl_sync(kAllLanes, through, 31);
  }
  return placed;
}

__device__ void zero_unrouted(const Unsorted& unsorted) {
  const int first = (blockIdx.x - 1) * blockDim.x + threadIdx.x / 32 * 32;
  const int own = first + threadIdx.x % 32;
  uint32_t unrouted = __ballot_sync(kAllLanes, own < unsorted.count && unsorted.expert_of(own) < 0);
  for (; unrouted != 0; unrouted &= unrouted - 1) {
    uint16_t* row = unsorted.output + (first + __ffs(unrouted) - 1) * unsorted.output_pitch;
    for (int64_t i = threadIdx.x % 32; i < unsorted.output_pitch; i += 32) row[i] = 0;
  }
}

__global__ void __launch_bounds__(kSortThreads) sort_routes_kernel(Unsorted unsorted, Routes routes) {
  __shared__ int rows[kMaxExperts];
  __shared__ int first_tiles[kMaxExperts];
  for (int expert = threadIdx.x; expert < unsorted.experts; expert += blockDim.x) rows[expert] = 0;
  await_previous_kernel();
  if (blockIdx.x > 0) return zero_unrouted(unsorted);

  const auto for_each_route = [&](auto body) {
    // Loads go out in batches: one at a time, each would wait for L2.
    constexpr int kBatch = 8;
    for (int first = threadIdx.x; first < unsorted.count; first += kBatch * blockDim.x) {
      int experts[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int route = first + i * blockDim.x;
        experts[i] = route < unsorted.count ? unsorted.expert_of(route) : -1;
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (experts[i] >= 0) body(first + i * blockDim.x, experts[i]);
      }
    }
  };
  __syncthreads();
  for_each_route([&](int /*route*/, int expert) { atomicAdd(&rows[expert], 1); });
  __syncthreads();
  if (threadIdx.x < 32) {
    const int tiles = place_tiles(rows, first_tiles, unsorted.experts, routes.tile_rows);
    if (threadIdx.x == 0) *routes.count = tiles;
  }
  __syncthreads();
  // Eight threads mark the empty slots of each expert's last tile.
  for (int expert = threadIdx.x / 8; expert < unsorted.experts; expert += blockDim.x / 8) {
    const int filled = first_tiles[expert] * routes.tile_rows + rows[expert];
    const int empty = -filled & (routes.tile_rows - 1);
    for (int i = threadIdx.x % 8; i < empty; i += 8) routes.slots[filled + i] = -1;
  }
  __syncthreads();
  for_each_route([&](int route, int expert) {
    const int slot = first_tiles[expert] * routes.tile_rows + atomicSub(&rows[expert], 1) - 1;
    routes.slots[slot] = route;
    if ((slot & (routes.tile_rows - 1)) == 0) routes.experts[slot / routes.tile_rows] = expert;
  });
}

constexpr int kGatherWarps = 8;

__global__ void __launch_bounds__(kGatherWarps * 32)
    gather_rows_kernel(Routes routes, const uint4* __restrict__ input, uint4* __restrict__ gathered, int64_t rows,
                       int64_t pitch) {
  const int slot = blockIdx.x * kGatherWarps + threadIdx.x / 32;
  await_previous_kernel();
  if (slot >= *routes.count * routes.tile_rows || routes.slots[slot] < 0) return;
  const uint4* from = input + (blockIdx.y * rows + routes.slots[slot] / routes.fan) * pitch;
  uint4* to = gathered + (int64_t{blockIdx.y} * gridDim.x * kGatherWarps + slot) * pitch;
#pragma unroll 4
  for (int i = threadIdx.x % 32; i < pitch; i += 32) to[i] = __ldcg(from + i);
}

}  // namespace

Routes sort_routes(Context& context, const Gpu& gpu, const Grouped& args, int tile_rows) {
  const int64_t begun = lesser(args.m, args.experts);
  const int64_t most_tiles = begun + (args.m - begun) / tile_rows;
  const int64_t slots = most_tiles * tile_rows;
  auto* table = static_cast<int*>(context.allocate(context, (slots + most_tiles + 1) * sizeof(int)).data);
  const Routes routes{table + slots + most_tiles, table + slots, table, tile_rows, int(most_tiles), int(args.fan)};
  const Unsorted unsorted{static_cast<const int64_t*>(args.routes.data), int(args.m), int(args.experts),
                          static_cast<uint16_t*>(args.output.data),
                          (args.transposed ? args.k : args.n) * size_of(args.dtype) / 2};
  const Grid grid{
      .blocks = unsigned(1 + ceil_div(args.m, kSortThreads)), .threads = kSortThreads, .early = gpu.overlaps_kernels()};
  launch<sort_routes_kernel>(context, grid, unsorted, routes);
  return routes;
}

Buffer gather_rows(Context& context, const Gpu& gpu, const Routes& routes, const void* input, int64_t rows,
                   int64_t row_bytes, int copies) {
  const int64_t slots = int64_t{routes.most_tiles} * routes.tile_rows;
  const Buffer gathered = context.allocate(context, copies * slots * row_bytes);
  const Grid grid{.blocks = dim3(unsigned(slots / kGatherWarps), copies),
                  .threads = kGatherWarps * 32,
                  .early = gpu.overlaps_kernels()};
  launch<gather_rows_kernel>(context, grid, routes, static_cast<const uint4*>(input),
                             static_cast<uint4*>(gathered.data), rows, row_bytes / 16);
  return gathered;
}

}  // namespace bnb::cuda
