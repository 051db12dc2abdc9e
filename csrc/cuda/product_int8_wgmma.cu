// LLM.int8's product on Hopper, in one launch. First the whole grid quantizes the input.
// A tile's integer sums then become floats in place, and its outlier columns are a few more steps, in bf16.
#include "cuda/hopper.cuh"
#include "cuda/hopper_costs.h"
#include "cuda/product_int8.cuh"

namespace bnb::cuda {
namespace {

constexpr int kThreads = 384;  // two math warpgroups, then the loader's
constexpr int kDepth = 128;    // bytes of a row in one stage

// The weights of this many outlier columns are picked out of the stages as they pass. Any more are read again.
constexpr int kKeptColumns = 256;

template <int kRows>
struct Shared {
  struct alignas(1024) Stage {
    uint8_t activations[kRows * kDepth];
    uint8_t weights[128 * kDepth];
  };
  static constexpr int kStages = (192 << 10) / sizeof(Stage);

  Stage stages[kStages];
  union {
    ColumnMask mask;
    int8_t kept_weights[128][kKeptColumns + 4];  // padded for the banks
  };
  int kept_columns[kKeptColumns];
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
  int rows;
  int feature_tiles;
  int row_tiles;
  int steps;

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
__device__ __forceinline__ void load_stages(Shared<kRows>& shared, const Matrices& matrices, const Tiling& tiling,
                                            const int* outlier_count) {
  const int outlier_bytes = 2 * *outlier_count;
  Ring<Shared<kRows>::kStages> ring;
  for (int tile = blockIdx.x; tile < tiling.tiles(); tile += gridDim.x) {
    const int2 at = tiling.locate(tile);
#pragma unroll 1
    for (int step = 0; step < tiling.steps; ++step, ring.advance()) {
      shared.empty[ring.stage].wait(ring.parity ^ 1);
      shared.full[ring.stage].arrive_expecting((tiling.rows + tiling.features) * kDepth);
      copy_box(shared.stages[ring.stage].weights, matrices.weights, at.y * tiling.features, step * kDepth,
               shared.full[ring.stage]);
      copy_box(shared.stages[ring.stage].activations, matrices.codes, at.x * tiling.rows, step * kDepth,
               shared.full[ring.stage]);
    }
#pragma unroll 1
    for (int byte = 0, end = outlier_bytes; byte < end; byte += kDepth, ring.advance()) {
      shared.empty[ring.stage].wait(ring.parity ^ 1);
      shared.full[ring.stage].arrive_expecting(tiling.rows * kDepth);
      copy_box(shared.stages[ring.stage].activations, matrices.outliers, at.x * tiling.rows, byte,
               shared.full[ring.stage]);
    }
  }
}

// One warp's weights in the outlier columns.
template <class T, int kRows>
class OutlierWeights {
  static constexpr int kTerms = kOutlierTerms<T>;

 public:
  __device__ __forceinline__ OutlierWeights(Shared<kRows>& shared, int kept) : shared_(shared), kept_(kept) {}

  __device__ __forceinline__ void keep(const uint8_t* stage, int step) {
    if (next_column_ >= (step + 1) * kDepth) return;
    const int lane = threadIdx.x % 32;
    const int row = threadIdx.x / 32 * 16 + lane % 16;
    for (int count = 32; count == 32 && next_ < kept_; next_ += count) {
      const int column = next_ + lane < kept_ ? shared_.kept_columns[next_ + lane] - step * kDepth : kDepth;
      count = __popc(__ballot_sync(kAllLanes, column < kDepth));
      for (int i = lane / 16; i - lane / 16 < count; i += 2) {
        const int byte = __shfl_sync(kAllLanes, column, i);
        if (i < count) shared_.kept_weights[row][next_ + i] = stage[swizzle<kDepth>(row * kDepth + byte)];
      }
    }
    next_column_ = next_ < kept_ ? shared_.kept_columns[next_] : INT_MAX;
    __syncwarp();
  }

  // This thread's share of the A operand for 16 entries of the list. Those that pad the list meet zeros.
  __device__ __forceinline__ void operand(uint32_t (&a)[4], int first, const int8_t* const (&rows)[2],
                                          const int* columns) const {
    float codes[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int entry = first + i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
      const int row = threadIdx.x / 32 * 16 + i / 2 % 2 * 8 + threadIdx.x % 32 / 4;
      codes[i] =
          first < kKeptColumns * kTerms ? shared_.kept_weights[row][entry / kTerms] : rows[i / 2 % 2][columns[entry]];
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) a[i] = round_pair<nv_bfloat16>(codes[2 * i], codes[2 * i + 1]);
  }

 private:
  Shared<kRows>& shared_;
  int kept_;
  int next_ = 0;
  int next_column_ = 0;
};

// A thread has features f and f + 8 of pairs of rows.
template <class T, int kRows>
__device__ __forceinline__ void store_sums(const float (&sums)[kRows / 2], const Int8Operands<T>& operands,
                                           int first_row, int end_row, int feature, const float2& steps,
                                           const float2& bias) {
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
          if (first < operands.n && row + 2 * i + r < end_row)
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
    if (m < end_row && n < operands.n) operands.output[int64_t{m} * operands.n + n] = T(result(i));
  }
}

template <class T, int kRows>
__device__ __forceinline__ void multiply_stages(Shared<kRows>& shared, const Int8Operands<T>& operands,
                                                const Tiling& tiling) {
  const int warp = warp_index();
  const int lane = threadIdx.x % 32;
  const Outliers& outliers = operands.input().outliers;
  const int outlier_count = __shfl_sync(kAllLanes, *outliers.count, 0);
  const int kept = min(outlier_count / kOutlierTerms<T> + 1, kKeptColumns);
  for (int i = threadIdx.x; i < kept; i += 2 * tiling.features) {
    // Padding repeats column 0, which must not look as if it were still to come.
    const int entry = i * kOutlierTerms<T>;
    const int column = entry < outlier_count ? outliers.columns[entry] : 0;
    shared.kept_columns[i] = column == 0 && (i > 0 || outlier_count == 0) ? INT_MAX : column;
  }
  tiling.features == 128 ? sync_math<256>() : sync_math<128>();
  Ring<Shared<kRows>::kStages> ring;
  const auto release = [&](int stage) {
    if (lane == 0) shared.empty[stage].arrive();
  };

  for (int tile = blockIdx.x; tile < tiling.tiles(); tile += gridDim.x) {
    const int2 at = tiling.locate(tile);
    const int feature = at.y * tiling.features + warp * 16 + lane / 4;
    // What the end of the tile needs is asked for now.
    constexpr int kRowsOfLane = (kRows + 31) / 32;
    float absmax[kRowsOfLane];
#pragma unroll
    for (int i = 0; i < kRowsOfLane; ++i)
      absmax[i] = operands.input().absmax[min(at.x * tiling.rows + 32 * i + lane, operands.m - 1)];
    const float2 weight_absmax{operands.weight_absmax[min(feature, operands.n - 1)],
                               operands.weight_absmax[min(feature + 8, operands.n - 1)]};
    const float2 bias{operands.bias_at(feature), operands.bias_at(feature + 8)};

    OutlierWeights<T, kRows> outlier_weights(shared, kept);
    int integers[kRows / 2] = {};
    pin(integers);
    int in_flight = 0;
    for (int step = 0; step < tiling.steps; ++step, ring.advance()) {
      const auto& stage = shared.stages[ring.stage];
      const uint64_t a = operand_at(shared_address(stage.weights) + warp / 4 * 64 * kDepth);
      const uint64_t b = operand_at(shared_address(stage.activations));
      shared.full[ring.stage].wait(ring.parity);
      wgmma_begin();
#pragma unroll
      for (int byte = 0; byte < kDepth; byte += 32) wgmma_int8<kRows>(integers, a + byte / 16, b + byte / 16);
      wgmma_commit();
      wgmma_wait<1>();
      if (step > 0) release(in_flight);
      outlier_weights.keep(stage.weights, step);
      in_flight = ring.stage;
    }
    wgmma_wait<0>();
    pin(integers);
    release(in_flight);

    float sums[kRows / 2];
#pragma unroll
    for (float& value : absmax) value = int8_step(value);
#pragma unroll
    for (int i = 0; i < kRows / 4; ++i) {
      const float step = __shfl_sync(kAllLanes, absmax[i / 8], i / 2 * 8 + lane % 4 * 2 + i % 2);
      const int sum = i / 2 * 4 + i % 2;
      sums[sum] = float(integers[sum]) * step;
      sums[sum + 2] = float(integers[sum + 2]) * step;
    }
    pin(sums);
    const int8_t* const rows[2] = {operands.weight_row(feature), operands.weight_row(feature + 8)};
    for (int first = 0; first < outlier_count; first += 64, ring.advance()) {
      const uint64_t b = operand_at(shared_address(shared.stages[ring.stage].activations));
      shared.full[ring.stage].wait(ring.parity);
      for (int entry = first; entry < min(first + 64, outlier_count); entry += 16) {
        uint32_t a[4];
        outlier_weights.operand(a, entry, rows, outliers.columns);
        wgmma_begin();
        wgmma<nv_bfloat16, kRows>(sums, a, b + (entry - first) / 8);
        wgmma_commit();
        wgmma_wait<0>();
      }
      pin(sums);
      release(ring.stage);
    }
    __syncwarp();
    store_sums<T, kRows>(sums, operands, at.x * tiling.rows, min(operands.m, (at.x + 1) * tiling.rows), feature,
                         {int8_step(weight_absmax.x), int8_step(weight_absmax.y)}, bias);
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
    prefetch_description(matrices.weights);
    prefetch_description(matrices.codes);
    prefetch_description(matrices.outliers);
  }
  __syncwarp();
  operands.quantizer.run(shared.mask);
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
void launch_tiles(Context& context, const Gpu& gpu, const PitchedInt8& args, int features) {
  const Int8Operands<T> operands(context, args, gpu.multiprocessors * kThreads / 32);
  const QuantizedRows& input = operands.quantizer.result;
  const int rows = int(even_share(args.m, kRows));
  const Matrices matrices{describe_matrix(operands.weight, args.n, args.weight_pitch, features, kDepth),
                          describe_matrix(input.codes, args.m, args.k, rows, kDepth),
                          describe_matrix(input.outliers.values, args.m, 2 * input.outliers.pitch, rows, kDepth)};
  const int steps = int(ceil_div(args.k, kDepth));
  const Tiling tiling{features, rows, int(ceil_div(args.n, features)), int(ceil_div(args.m, kRows)), steps};
  const int64_t units = int64_t{operands.quantizer.slabs} * operands.quantizer.groups;
  const auto blocks =
      unsigned(lesser(gpu.multiprocessors, greater(units, int64_t{tiling.feature_tiles} * tiling.row_tiles)));
  launch<product_int8_kernel<T, kRows>>(
      context, {.blocks = blocks, .threads = kThreads, .shared_bytes = sizeof(Shared<kRows>), .cooperative = true},
      matrices, operands, tiling);
}

template <int kShape = 0>
void launch_shape(Context& context, const Gpu& gpu, const PitchedInt8& args, const WgmmaShape& shape) {
  if constexpr (kShape < std::extent_v<decltype(kInt8WgmmaRows)>) {
    constexpr int kRows = kInt8WgmmaRows[kShape];
    if (shape.rows != kRows) return launch_shape<kShape + 1>(context, gpu, args, shape);
    with_dtype(args.dtype, [&]<class T>(T) { launch_tiles<T, kRows>(context, gpu, args, shape.features); });
  }
}

}  // namespace

void product_int8_wgmma(Context& context, const Gpu& gpu, const PitchedInt8& args) {
  launch_shape(context, gpu, args, best_int8_shape(gpu, args));
}

}  // namespace bnb::cuda
