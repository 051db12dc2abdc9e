// LLM.int8's product on Hopper, in one launch. While the first weights travel, the whole grid quantizes the input.
// A tile's integer sums then become floats in place, and its outlier columns are a few more steps, in bf16.
#include <bit>

#include "cuda/hopper.cuh"
#include "cuda/product_int8.cuh"

namespace bnb::cuda {
namespace {

constexpr int kThreads = 384;  // two math warpgroups, then the loader's
constexpr int kDepth = 128;    // bytes of a row in one stage

template <int kRows>
struct Shared {
  struct alignas(1024) Stage {
    uint8_t activations[kRows * kDepth];
    uint8_t weights[128 * kDepth];
  };
  static constexpr int kStages = (200 << 10) / sizeof(Stage);

  Stage stages[kStages];
  float row_steps[8][kRows];  // a copy for each math warp
  Barrier full[kStages];
  Barrier empty[kStages];
};

struct Matrices {
  CUtensorMap weights;
  CUtensorMap codes;
  CUtensorMap outliers;
};

struct Tiling {
  int features;  // 128, or 64 to occupy more multiprocessors
  int feature_tiles;
  int row_tiles;
  int steps;
  int head_start;

  __device__ int tiles() const { return feature_tiles * row_tiles; }

  // Tiles that run together form a patch, so that they share both operands in L2. Returns (row, feature) tiles.
  __device__ int2 locate(int tile) const {
    constexpr int kPatchRows = 8;
    const int first = tile / (kPatchRows * feature_tiles) * kPatchRows;
    const int height = min(kPatchRows, row_tiles - first);
    const int rest = tile - first * feature_tiles;
    return {first + rest % height, rest / height};
  }
};

template <int kRows>
__device__ __forceinline__ void load_weights(Shared<kRows>& shared, int stage, const Matrices& matrices,
                                             const Tiling& tiling, int feature_tile, int step) {
  shared.full[stage].arrive_expecting((kRows + tiling.features) * kDepth);
  copy_box(shared.stages[stage].weights, matrices.weights, feature_tile * tiling.features, step * kDepth,
           shared.full[stage]);
}

template <int kRows>
__device__ __forceinline__ void load_stages(Shared<kRows>& shared, const Matrices& matrices, const Tiling& tiling,
                                            const int* outlier_count) {
  Ring<Shared<kRows>::kStages> ring;
  int started = tiling.head_start;
  for (int tile = blockIdx.x; tile < tiling.tiles(); tile += gridDim.x, started = 0) {
    const int2 at = tiling.locate(tile);
#pragma unroll 1
    for (int step = 0; step < tiling.steps; ++step, ring.advance()) {
      if (step >= started) {
        shared.empty[ring.stage].wait(ring.parity ^ 1);
        load_weights(shared, ring.stage, matrices, tiling, at.y, step);
      }
      copy_box(shared.stages[ring.stage].activations, matrices.codes, at.x * kRows, step * kDepth,
               shared.full[ring.stage]);
    }
#pragma unroll 1
    for (int byte = 0, end = 2 * *outlier_count; byte < end; byte += kDepth, ring.advance()) {
      shared.empty[ring.stage].wait(ring.parity ^ 1);
      shared.full[ring.stage].arrive_expecting(kRows * kDepth);
      copy_box(shared.stages[ring.stage].activations, matrices.outliers, at.x * kRows, byte, shared.full[ring.stage]);
    }
  }
}

// The weights of up to 64 outlier columns on their way from memory, as a thread's share of the A operand.
struct PendingOutlierWeights {
  int codes[4][8];

  __device__ __forceinline__ void load(const int8_t* const (&rows)[2], const int* columns, int count) {
#pragma unroll
    for (int slice = 0; slice < 4; ++slice) {
      if (16 * slice >= count) break;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int2 pair = reinterpret_cast<const int2*>(columns)[8 * slice + 4 * half + threadIdx.x % 4];
#pragma unroll
        for (int i = 0; i < 4; ++i) codes[slice][4 * half + i] = rows[i / 2][i % 2 == 0 ? pair.x : pair.y];
      }
    }
  }

  __device__ __forceinline__ void convert(uint32_t (&a)[4][4]) const {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      a[i / 4][i % 4] = round_pair<nv_bfloat16>(float(codes[i / 4][i % 4 * 2]), float(codes[i / 4][i % 4 * 2 + 1]));
    }
  }
};

// A thread has features f and f + 8 of pairs of rows.
template <class T, int kRows>
__device__ __forceinline__ void store_sums(const float (&sums)[kRows / 2], const Int8Operands<T>& operands,
                                           int first_row, int feature, const float2& steps, const float2& bias) {
  const int row = first_row + threadIdx.x % 4 * 2;
  const auto result = [&](int i) { return i % 4 < 2 ? sums[i] * steps.x + bias.x : sums[i] * steps.y + bias.y; };
  if constexpr (sizeof(T) == 2) {
    if (operands.n % 2 == 0) {
      // Neighbours trade one feature, so that each stores whole words.
      const bool odd = feature % 2 != 0;
      const int first = odd ? feature + 7 : feature;
      T* to = operands.output + int64_t{row} * operands.n + first;
#pragma unroll
      for (int i = 0; i < kRows / 2; i += 4) {
        const uint32_t low = round_pair<T>(result(i), result(i + 1));
        const uint32_t high = round_pair<T>(result(i + 2), result(i + 3));
        const uint32_t traded = __shfl_xor_sync(kAllLanes, odd ? low : high, 4);
#pragma unroll
        for (int r = 0; r < 2; ++r) {
          const uint32_t pair = __byte_perm(odd ? traded : low, odd ? high : traded, r == 0 ? 0x5410 : 0x7632);
          if (first < operands.n && row + 2 * i + r < operands.m)
            *reinterpret_cast<uint32_t*>(to + int64_t{2 * i + r} * operands.n) = pair;
        }
      }
      return;
    }
  }
#pragma unroll
  for (int i = 0; i < kRows / 2; ++i) {
    const int m = row + i / 4 * 8 + i % 2;
    const int n = feature + i / 2 % 2 * 8;
    if (m < operands.m && n < operands.n) operands.output[int64_t{m} * operands.n + n] = T(result(i));
  }
}

template <class T, int kRows>
__device__ __forceinline__ void multiply_stages(Shared<kRows>& shared, const Int8Operands<T>& operands,
                                                const Tiling& tiling) {
  const int warp = warp_index();
  const int lane = threadIdx.x % 32;
  const Outliers& outliers = operands.input().outliers;
  const int outlier_count = __shfl_sync(kAllLanes, *outliers.count, 0);
  Ring<Shared<kRows>::kStages> ring;
  const auto release = [&](int stage) {
    if (lane == 0) shared.empty[stage].arrive();
  };

  for (int tile = blockIdx.x; tile < tiling.tiles(); tile += gridDim.x) {
    const int2 at = tiling.locate(tile);
    const int feature = at.y * tiling.features + warp * 16 + lane / 4;
    const int8_t* const rows[2] = {operands.weight_row(feature), operands.weight_row(feature + 8)};
    int integers[kRows / 2] = {};
    pin(integers);
    int in_flight = 0;
    const auto multiply = [&] {
      const auto& stage = shared.stages[ring.stage];
      const uint64_t a = operand_at(shared_address(stage.weights) + warp / 4 * 64 * kDepth);
      const uint64_t b = operand_at(shared_address(stage.activations));
      shared.full[ring.stage].wait(ring.parity);
      wgmma_begin();
#pragma unroll
      for (int byte = 0; byte < kDepth; byte += 32) wgmma_int8<kRows>(integers, a + byte / 16, b + byte / 16);
      wgmma_commit();
    };

    // What the end of the tile needs is asked for now, and arrives behind the first step.
    multiply();
    PendingOutlierWeights pending{};
    pending.load(rows, outliers.columns, outlier_count);
    const float2 steps{operands.feature_step(feature), operands.feature_step(feature + 8)};
    const float2 bias{operands.bias_at(feature), operands.bias_at(feature + 8)};
    __syncwarp();
#pragma unroll
    for (int r = 0; r < kRows; r += 32) {
      if (r + lane < kRows) shared.row_steps[warp][r + lane] = operands.row_step(at.x * kRows + r + lane);
    }
    __syncwarp();
    for (int step = 1; step < tiling.steps; ++step) {
      in_flight = ring.stage;
      ring.advance();
      multiply();
      wgmma_wait<1>();
      release(in_flight);
    }
    wgmma_wait<0>();
    pin(integers);
    release(ring.stage);
    ring.advance();

    float sums[kRows / 2];
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i)
      sums[i] = float(integers[i]) * shared.row_steps[warp][i / 4 * 8 + lane % 4 * 2 + i % 2];
    pin(sums);
    for (int first = 0; first < outlier_count; first += 64, ring.advance()) {
      uint32_t a[4][4];
      pending.convert(a);
      pending.load(rows, outliers.columns + first + 64, outlier_count - first - 64);
      const uint64_t b = operand_at(shared_address(shared.stages[ring.stage].activations));
      shared.full[ring.stage].wait(ring.parity);
#pragma unroll
      for (int slice = 0; slice < 4; ++slice) {
        if (first + 16 * slice >= outlier_count) break;
        wgmma_begin();
        wgmma<nv_bfloat16, kRows>(sums, a[slice], b + 2 * slice);
        wgmma_commit();
        wgmma_wait<0>();
      }
      pin(sums);
      release(ring.stage);
    }
    store_sums<T, kRows>(sums, operands, at.x * kRows, feature, steps, bias);
  }
}

template <class T, int kRows>
__global__ void __launch_bounds__(kThreads, 1)
    product_int8_kernel(const __grid_constant__ Matrices matrices, const __grid_constant__ Int8Operands<T> operands,
                        const Tiling tiling) {
  extern __shared__ __align__(1024) uint8_t shared_bytes[];
  auto& shared = *reinterpret_cast<Shared<kRows>*>(shared_bytes);
  const int warp = warp_index();
  const bool loads = warp == kThreads / 32 - 1;
  if (loads && blockIdx.x < tiling.tiles() && elect_one()) {
    for (int stage = 0; stage < Shared<kRows>::kStages; ++stage) {
      shared.full[stage].init(1);
      shared.empty[stage].init(tiling.features / 16);
    }
    publish_to_async_units();
    prefetch_description(matrices.codes);
    prefetch_description(matrices.outliers);
    for (int step = 0; step < tiling.head_start; ++step)
      load_weights(shared, step, matrices, tiling, tiling.locate(blockIdx.x).y, step);
  }
  __syncwarp();

  operands.quantizer.run();
  publish_all_to_async_units();
  cooperative_groups::this_grid().sync();

  if (warp >= 8) {
    give_up_registers<40>();
    if (!loads) return;
    publish_all_to_async_units();
    if (elect_one()) load_stages(shared, matrices, tiling, operands.input().outliers.count);
  } else {
    take_registers<232>();
    if (warp < tiling.features / 16) multiply_stages(shared, operands, tiling);
  }
}

template <class T, int kRows>
void launch_tiles(Context& context, const Gpu& gpu, const ProductInt8& args, int features) {
  const Int8Operands<T> operands(context, args, gpu.multiprocessors * kThreads / 32);
  const QuantizedRows& input = operands.quantizer.result;
  const Matrices matrices{describe_matrix(operands.weight, args.n, args.k, features, kDepth),
                          describe_matrix(input.codes, args.m, args.k, kRows, kDepth),
                          describe_matrix(input.outliers.values, args.m, 2 * input.outliers.pitch, kRows, kDepth)};
  const int steps = int(ceil_div(args.k, kDepth));
  const Tiling tiling{
      features, int(ceil_div(args.n, features)), int(ceil_div(args.m, kRows)), steps,
      int(lesser(steps, getenv("HS") ? lesser(atoi(getenv("HS")), Shared<kRows>::kStages) : Shared<kRows>::kStages))};
  const int64_t units = int64_t{operands.quantizer.slabs} * operands.quantizer.groups;
  const auto blocks =
      unsigned(lesser(gpu.multiprocessors, greater(units, int64_t{tiling.feature_tiles} * tiling.row_tiles)));
  launch<product_int8_kernel<T, kRows>>(
      context, {.blocks = blocks, .threads = kThreads, .shared_bytes = sizeof(Shared<kRows>), .cooperative = true},
      matrices, operands, tiling);
}

// Clock cycles for each column of the busiest multiprocessor's tiles, which wait for L2 or the tensor cores.
double tile_cost(const Gpu& gpu, const ProductInt8& args, int rows, int features) {
  const int64_t tiles = ceil_div(args.m, rows) * ceil_div(args.n, features);
  const double bytes = double(lesser(rows, args.m) + features);
  const double one_tile = fmax(bytes / 48, rows * features / 4096.0) + 0.5;
  return fmax(double(ceil_div(tiles, gpu.multiprocessors)) * one_tile, double(tiles) * bytes / 4000);
}

}  // namespace

void product_int8_wgmma(Context& context, const Gpu& gpu, const ProductInt8& args) {
  int best_rows = 16;
  int best_features = 128;
  for (int rows = 16; rows <= 256 && rows < 2 * greater(args.m, 16); rows *= 2) {
    for (const int features : {128, 64}) {
      if (tile_cost(gpu, args, rows, features) >= tile_cost(gpu, args, best_rows, best_features)) continue;
      best_rows = rows;
      best_features = features;
    }
  }
  with_dtype(args.dtype, [&]<class T>(T) {
    constexpr decltype(&launch_tiles<T, 16>) launchers[] = {
        launch_tiles<T, 16>, launch_tiles<T, 32>, launch_tiles<T, 64>, launch_tiles<T, 128>, launch_tiles<T, 256>};
    launchers[std::countr_zero(unsigned(best_rows / 16))](context, gpu, args, best_features);
  });
}

}  // namespace bnb::cuda
