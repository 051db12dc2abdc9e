// The product that decodes its weight, on Hopper. One thread feeds a ring of stages through the copy engine. Each math
// warpgroup decodes 64 weight rows into registers, as wgmma's A operand; the activations are B.
#pragma once

#include "cuda/decode_pairs.cuh"
#include "cuda/hopper.cuh"
#include "cuda/stream_k.cuh"

namespace bnb::cuda {

template <int kRows_, int kFeatures_, int kBits = 4>
struct WgmmaTile {
  static constexpr int kRows = kRows_;
  static constexpr int kFeatures = kFeatures_;
  // With few rows decoding is all the work, and it needs more warps to hide its latency: teams take steps in turn.
  static constexpr int kTeams = kRows * kFeatures <= 4096 && kBits == 4 ? 2 : 1;
  static constexpr int kTeamThreads = 2 * kFeatures;
  static constexpr int kMathThreads = kTeams * kTeamThreads;
  // Only the widest tile needs a whole loading warpgroup, for the registers that it gives away.
  static constexpr bool kTradesRegisters = kRows > 192;
  static constexpr int kThreads = kMathThreads + (kTradesRegisters ? 128 : 32);
  // The narrow tiles leave room for the kernel that gathers pieces, so that it starts early.
  static constexpr int kRegisters = kBits == 8     ? 168
                                    : kRows <= 16  ? 80
                                    : kRows <= 32  ? 96
                                    : kRows <= 64  ? 136
                                    : kRows <= 128 ? 152
                                                   : 168;

  static constexpr int kDepth = kRows <= 64 && kBits == 4 ? 256
                                : kRows <= 128            ? 128
                                                          : 64;      // weights of a row in one stage
  static constexpr int kBurst = kRows <= 16 || kRows > 128 ? 1 : 2;  // groups of 32 weights in one commit
  static constexpr int kRowBytes = kDepth * kBits / 8;

  struct alignas(1024) Stage {
    uint8_t activations[kDepth / 64][kRows * 128];
    uint8_t weights[kFeatures * kRowBytes];
  };
  // More stages than this only delay the first, which queues behind the others' loads.
  static constexpr int kStages =
      int(lesser(((kRows > 192 ? 192 : 175) << 10) / sizeof(Stage), kRows == 32 && kTeams == 2 ? 4 : 6)) / kTeams *
      kTeams;

  struct Shared {
    Stage stages[kStages];
    DecodeTables tables;
    float4 second_team[kTeams > 1 ? kRows / 8 * kTeamThreads : 1];
    Barrier full[kStages];
    Barrier empty[kStages];
  };
  static_assert(kTeams == 1 || kDepth == kStep, "a stage must always belong to the same team");
};

template <class Tile>
using Sums = float[Tile::kRows / 2];

// To the copy engine, one row of each strand together make one row of the weight. Where the last such row is not
// whole, the strands that reach into it have a description of their own.
template <class F>
struct WgmmaMatrices {
  CUtensorMap weights[1 + F::kStranded];
  CUtensorMap activations;

  WgmmaMatrices(const Operands<typename F::Element>& operands, int features, int row_bytes, int tile_rows) {
    const int64_t k = operands.k;
    const Strands& strands = operands.strands;
    const int64_t pitch = (k << strands.shift) * F::kBits / 8;
    const int64_t whole = operands.n >> strands.shift;
    weights[0] = describe_matrix(operands.packed, whole, pitch, features, row_bytes);
    if (const int64_t rest = operands.n % strands.count(); rest != 0)
      weights[F::kStranded] =
          describe_matrix(operands.packed, whole + 1, ceil_div(rest * k, 2), features, row_bytes, pitch);
    activations = describe_matrix(operands.input, int64_t{operands.input_rows} * strands.input_copies(),
                                  2 * operands.input_pitch, tile_rows, 128);
  }
};

// Where the copy engine finds the start of a tile's weights.
struct WeightOrigin {
  const CUtensorMap& matrix;
  int row;
  int byte;
};

template <class F>
__device__ __forceinline__ WeightOrigin weight_origin(const WgmmaMatrices<F>& matrices,
                                                      const Operands<typename F::Element>& operands, int feature) {
  const Strands strands = strands_of<F>(operands);
  const int mask = strands.count() - 1;
  return {matrices.weights[(feature & mask) < (operands.n & mask) ? F::kStranded : 0], feature >> strands.shift,
          int(int64_t{feature & mask} * operands.k / 32 * 16)};
}

template <class F, class Tile, class Order>
__device__ __forceinline__ void load_stages(typename Tile::Shared& shared, const WgmmaMatrices<F>& matrices,
                                            const Operands<typename F::Element>& operands, const Order& schedule) {
  Ring<Tile::kStages> ring;
  schedule.for_each_segment([&](const typename Order::Segment& segment) {
    const int first_feature = schedule.first_feature(segment.tile);
    const WeightOrigin weights = weight_origin(matrices, operands, first_feature);
    const InputOrigin input = input_origin<F>(operands, first_feature);
    const int first_row = input.row + schedule.first_row(segment.tile);
    if constexpr (!Order::kKnownEarly) prefetch_scales<F>(operands, first_feature, Tile::kFeatures);
#pragma unroll 1
    for (int k = segment.first_step * kStep; k < segment.end_step * kStep; k += Tile::kDepth, ring.advance()) {
      auto& stage = shared.stages[ring.stage];
      Barrier& full = shared.full[ring.stage];
      shared.empty[ring.stage].wait(ring.parity ^ 1);
      full.arrive_expecting(schedule.tile_rows * Tile::kDepth * 2 + sizeof(stage.weights));
      copy_box(stage.weights, weights.matrix, weights.row, weights.byte + k / (8 / F::kBits), full);
#pragma unroll
      for (int box = 0; box < Tile::kDepth / 64; ++box) {
        copy_box(stage.activations[box], matrices.activations, first_row, 2 * (input.column + k + 64 * box), full);
      }
    }
  });
}

// A thread's two rows of the A operand are neighbours in a strand, so that it stores pairs.
template <class Tile>
__device__ __forceinline__ int feature_in_tile() {
  return threadIdx.x % Tile::kTeamThreads / 4 * 2;
}

// One math thread's side of the ring.
template <class F, class Tile>
class StageMultiplier {
  using T = typename F::Element;
  using Words = Vector<uint32_t, 4>[2 * Tile::kBurst];  // [group][row]
  static constexpr int kGroupsInStage = Tile::kDepth / 32;

 public:
  __device__ __forceinline__ StageMultiplier(typename Tile::Shared& shared, int team)
      : shared_(shared), decode_(shared.tables), ring_{.stage = team} {}

  __device__ __forceinline__ void multiply_step(Sums<Tile>& sums, const StepScales<F>& scales) {
    // wgmma fixes the order of k: a lane needs one byte of every word, so a quad reads the same words.
    const uint32_t selector = decode_.selector(threadIdx.x % 4);
    Pair<T> scale;
    Words words[2];
#pragma unroll
    for (int burst = 0; burst < kStep / 32 / Tile::kBurst; ++burst) {
      const auto& stage = shared_.stages[ring_.stage];
      const int first_group = burst * Tile::kBurst % kGroupsInStage;
      const bool ends_stage = first_group + Tile::kBurst == kGroupsInStage;
      if (first_group == 0) {
        shared_.full[ring_.stage].wait(ring_.parity);
        read(stage, 0, words[burst % 2]);
      }
      if (!ends_stage) read(stage, first_group + Tile::kBurst, words[(burst + 1) % 2]);

      uint32_t a[2 * Tile::kBurst][4];
#pragma unroll
      for (int g = 0; g < Tile::kBurst; ++g) {
        const int group = burst * Tile::kBurst + g;
        if (group % 2 == 0 || F::kHalved) scale = as_pair<T>(scales.of_half(group / 2, group % 2));
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          a[2 * g + i / 4][i % 4] = decode_(words[burst % 2][2 * g + i % 2][i / 2], selector, of_row(scale, i % 2));
        }
      }

      const uint64_t b = operand_at(shared_address(stage.activations));
      wgmma_begin();
#pragma unroll
      for (int i = 0; i < 2 * Tile::kBurst; ++i) {
        const int k = first_group * 32 + 16 * i;
        wgmma<T, Tile::kRows>(sums, a[i], b + (k / 64 * sizeof(stage.activations[0]) + k % 64 * 2) / 16);
      }
      wgmma_commit();
      wgmma_wait<1>();
      if (first_group == 0) release();
      if (ends_stage) {
        in_flight_ = ring_.stage;
        ring_.advance(Tile::kTeams);
      }
    }
  }

  __device__ __forceinline__ void finish(Sums<Tile>& sums) {
    wgmma_wait<0>();
    pin(sums);
    release();
    in_flight_ = -1;
  }

 private:
  static __device__ __forceinline__ void read(const typename Tile::Stage& stage, int first_group, Words& words) {
#pragma unroll
    for (int i = 0; i < 2 * Tile::kBurst; ++i) {
      const uint32_t row = swizzle<Tile::kRowBytes>((feature_in_tile<Tile>() + i % 2) * Tile::kRowBytes);
      const uint32_t group = (first_group + i / 2) * 4 * F::kBits;
      if constexpr (F::kBits == 4) {
        words[i] = *reinterpret_cast<const Vector<uint32_t, 4>*>(stage.weights + (row ^ group));
      } else {
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          words[i][j] =
              *reinterpret_cast<const uint32_t*>(stage.weights + (row ^ (threadIdx.x & 2) * 2 ^ (group + 8 * j)));
        }
      }
    }
  }

  __device__ __forceinline__ void release() {
    if (in_flight_ >= 0 && threadIdx.x % 32 == 0) shared_.empty[in_flight_].arrive();
  }

  typename Tile::Shared& shared_;
  std::conditional_t<F::kBits == 4, PairDecoder<T>, Int8PairDecoder<T>> decode_;
  Ring<Tile::kStages> ring_;
  int in_flight_ = -1;  // the stage that the tensor cores may still be reading
};

template <class Tile>
__device__ __forceinline__ void add_second_team(typename Tile::Shared& shared, Sums<Tile>& sums, int team) {
  float4* handed = shared.second_team + threadIdx.x % Tile::kTeamThreads;
#pragma unroll
  for (int i = 0; i < Tile::kRows / 2 && team == 1; i += 4) {
    handed[i / 4 * Tile::kTeamThreads] = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
  }
  sync_math<Tile::kMathThreads>();
#pragma unroll
  for (int i = 0; i < Tile::kRows / 2 && team == 0; i += 4) {
    const float4 part = handed[i / 4 * Tile::kTeamThreads];
    sums[i] += part.x, sums[i + 1] += part.y, sums[i + 2] += part.z, sums[i + 3] += part.w;
  }
  sync_math<Tile::kMathThreads>();
}

// With an odd number of outputs, pairs are not aligned. Neighbouring lanes trade a row for a feature, so that each
// store still leaves no gaps.
template <class Tile, class T>
__device__ __forceinline__ void store_singly(const Sums<Tile>& sums, const Operands<T>& operands, int first_feature,
                                             int first_row, int rows) {
  const int odd = threadIdx.x % 2;
  const int feature = first_feature + feature_in_tile<Tile>() + odd;
  const int row = (threadIdx.x & 2) * 2;
  const int rows_left = feature < operands.n ? rows - row : 0;
  const float bias = operands.bias_at(min(feature, operands.n - 1));
  T* to = operands.output + int64_t{first_row + row} * operands.n + feature;
#pragma unroll
  for (int i = 0; i < Tile::kRows / 4; ++i) {
    const int down = i / 2 * 8 + i % 2;
    const int sum = i / 2 * 4 + i % 2;
    const float traded = __shfl_xor_sync(kAllLanes, odd != 0 ? sums[sum] : sums[sum + 2], 1);
    if (down < rows_left) to[int64_t{down} * operands.n] = T((odd != 0 ? traded : sums[sum]) + bias);
    if (down + 2 < rows_left) to[int64_t{down + 2} * operands.n] = T((odd != 0 ? sums[sum + 2] : traded) + bias);
  }
}

template <class F, class Tile, class T>
__device__ __forceinline__ void store_sums(const Sums<Tile>& sums, const Operands<T>& operands,
                                           const Schedule& schedule, const Schedule::Segment& segment) {
  const StrandedResults layout{strands_of<F>(operands), operands.n};
  const int first_feature = schedule.first_feature(segment.tile);
  const int first_row = schedule.first_row(segment.tile);
  const int rows = min(schedule.tile_rows, operands.m - first_row);
  const bool whole = segment.end_step - segment.first_step == schedule.tile_steps;
  if (whole && layout.pitch() % 2 != 0) return store_singly<Tile>(sums, operands, first_feature, first_row, rows);

  const int apart = layout.strands.count();
  const int feature = first_feature + feature_in_tile<Tile>() * apart;
  const int row = threadIdx.x % 4 * 2;
  if (feature >= operands.n) return;
  const auto store = [&](auto* to, int64_t pitch, float bias0, float bias1) {
#pragma unroll
    for (int i = 0; i < Tile::kRows / 4; ++i) {
      const int down = i / 2 * 8 + i % 2;
      const int sum = i / 2 * 4 + i % 2;
      if (down < rows - row) store_floats<2>(to + down * pitch, {sums[sum] + bias0, sums[sum + 2] + bias1});
    }
  };
  if (whole) {
    store(operands.output + int64_t{first_row + row} * layout.pitch() + layout.column(feature), layout.pitch(),
          operands.bias_at(feature), operands.bias_at(min(feature + apart, operands.n - 1)));
  } else {
    float* piece = schedule.piece(blockIdx.x, segment.tile);
    store(piece + row * Tile::kFeatures + feature_in_tile<Tile>(), Tile::kFeatures, -0.0F, -0.0F);
  }
}

template <class F, class Tile, class Order, class T = typename F::Element>
__device__ __forceinline__ void multiply_stages(typename Tile::Shared& shared, const Operands<T>& operands,
                                                const Order& schedule) {
  const int team = Tile::kTeams > 1 ? warp_index() / (Tile::kTeamThreads / 32) : 0;
  StageMultiplier<F, Tile> multiplier(shared, team);
  const float offset = offset_of<F>(operands.scales);
  bool first_segment = true;
  int lead = team;  // steps from a segment's start to this team's first

  schedule.for_each_segment([&](const typename Order::Segment& segment) {
    const int apart = strands_of<F>(operands).count();
    const uint32_t feature = schedule.first_feature(segment.tile) + feature_in_tile<Tile>() * apart;
    const uint32_t rows[2] = {min(feature, operands.n - 1), min(feature + apart, operands.n - 1)};
    int step = segment.first_step + lead;
    PendingStepScales<F> pending;
    pending.load(operands, rows, step);
    if (first_segment) {
      PendingMap<F>(operands.scales).store(shared.tables);
      wait_until_ready<Tile::kMathThreads + 32>();
      first_segment = false;
    }

    Sums<Tile> sums = {};
    pin(sums);
    for (; step < segment.end_step; step += Tile::kTeams) {
      const StepScales<F> scales = pending.value(shared.tables, offset);
      pending.load(operands, rows, step + Tile::kTeams);
      multiplier.multiply_step(sums, scales);
    }
    multiplier.finish(sums);
    if constexpr (Tile::kTeams > 1) {
      lead = step - segment.end_step;
      add_second_team<Tile>(shared, sums, team);
    }
    if (team == 0) store_sums<F, Tile>(sums, operands, schedule, segment);
  });
}

// `Order` is a Schedule, or another type with its tiles and segments and an overload of store_sums.
template <class F, class Tile, class Order>
__global__ void __maxnreg__(Tile::kRegisters)
    product_wgmma_kernel(const __grid_constant__ WgmmaMatrices<F> matrices,
                         const __grid_constant__ Operands<typename F::Element> operands, const Order schedule) {
  extern __shared__ __align__(1024) uint8_t shared_bytes[];
  auto& shared = *reinterpret_cast<typename Tile::Shared*>(shared_bytes);

  // Until the kernel ahead has ended, each role prepares what it can.
  if (const int loader = warp_index() - Tile::kMathThreads / 32; loader >= 0) {
    if constexpr (Tile::kTradesRegisters) give_up_registers<24>();
    if (loader > 0) return;
    if (elect_one()) {
      prefetch_description(matrices.weights[0]);
      prefetch_description(matrices.activations);
      if constexpr (Order::kKnownEarly) {
        const auto first = schedule.segment_at(blockIdx.x * schedule.block_steps);
        const int first_feature = schedule.first_feature(first.tile);
        prefetch_scales<F>(operands, first_feature, Tile::kFeatures);
        const WeightOrigin weights = weight_origin(matrices, operands, first_feature);
        for (int team = 0; team < Tile::kTeams; ++team) {
          prefetch_box(weights.matrix, weights.row, weights.byte + (first.first_step + team) * (kStep / 2));
        }
      }
      for (int stage = 0; stage < Tile::kStages; ++stage) {
        shared.full[stage].init(1);
        shared.empty[stage].init(Tile::kTeamThreads / 32);
      }
      publish_to_async_units();
    }
    __syncwarp();
    signal_ready<Tile::kMathThreads + 32>();
    await_previous_kernel();
    if (elect_one()) load_stages<F, Tile>(shared, matrices, operands, schedule);
  } else {
    if constexpr (Tile::kTradesRegisters) take_registers<240>();
    if constexpr (F::kBits == 4) shared.tables.template fill_pairs<Tile::kMathThreads>(operands);
    await_previous_kernel();
    multiply_stages<F, Tile>(shared, operands, schedule);
  }
}

template <class F, class Tile, class Order>
void launch_wgmma(Context& context, const Operands<typename F::Element>& operands, const Order& schedule, int blocks) {
  const WgmmaMatrices<F> matrices(operands, Tile::kFeatures, Tile::kRowBytes, schedule.tile_rows);
  const Grid grid{unsigned(blocks), Tile::kThreads, sizeof(typename Tile::Shared), true};
  launch<product_wgmma_kernel<F, Tile, Order>>(context, grid, matrices, operands, schedule);
}

}  // namespace bnb::cuda
