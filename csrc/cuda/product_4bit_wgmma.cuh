// The fused 4-bit product on Hopper. One thread feeds a ring of stages through the copy engine. Each math
// warpgroup decodes 64 weight rows into registers, as wgmma's A operand; the activations are B.
#pragma once

#include "cuda/decode_4bit.cuh"
#include "cuda/hopper.cuh"
#include "cuda/stream_k.cuh"

namespace bnb::cuda {

template <int kRows_, int kGroups_, int kDepth_, int kBurst_, int kBudget = 208, int kRegisters_ = 0>
struct WgmmaTile {
  static constexpr int kRows = kRows_;      // activation rows
  static constexpr int kGroups = kGroups_;  // math warpgroups
  static constexpr int kDepth = kDepth_;    // weights of a row in one stage
  static constexpr int kBurst = kBurst_;    // groups of 32 weights between waits for the tensor cores
  static constexpr int kFeatures = 64 * kGroups;
  static constexpr int kMathThreads = 128 * kGroups;
  static constexpr bool kTrades = kRegisters_ == 0;
  static constexpr int kThreads = kMathThreads + (kTrades ? 128 : 32);
  static constexpr int kRegisters = kTrades ? 65536 / kThreads / 8 * 8 : kRegisters_;
  static constexpr int kLoaderRegisters = 24;
  static constexpr int kMathRegisters = (65536 / kThreads / 8 * 8 * (kGroups + 1) - kLoaderRegisters) / kGroups / 8 * 8;

  struct alignas(1024) Stage {
    uint8_t activations[kDepth / 64][kRows * 128];
    uint8_t weights[kFeatures * kDepth / 2];
  };
  // What is left of the 227 KB is L1, where the scales wait.
  static constexpr int kStages = int(lesser(((kBudget << 10) - sizeof(DecodeTables)) / sizeof(Stage), 8));

  struct Shared {
    Stage stages[kStages];
    DecodeTables tables;
    Barrier full[kStages];
    Barrier empty[kStages];
  };
  static_assert(kStep % kDepth == 0 && kDepth % (32 * kBurst) == 0 && kStages >= 2);
};

struct WgmmaMatrices {
  CUtensorMap weights;
  CUtensorMap activations;
};

template <class Tile>
__device__ __forceinline__ void load_stages(typename Tile::Shared& shared, const WgmmaMatrices& matrices,
                                            const Schedule& schedule) {
  Ring<Tile::kStages> ring;
  schedule.for_each_segment([&](const Schedule::Segment& segment) {
    const int first_feature = schedule.first_feature(segment.tile);
    const int first_row = schedule.first_row(segment.tile);
#pragma unroll 1
    for (int k = segment.first_step * kStep; k < segment.end_step * kStep; k += Tile::kDepth, ring.advance()) {
      auto& stage = shared.stages[ring.stage];
      Barrier& full = shared.full[ring.stage];
      shared.empty[ring.stage].wait(ring.parity ^ 1);
      full.arrive_expecting(sizeof(stage.activations) + sizeof(stage.weights));
      copy_box(stage.weights, matrices.weights, first_feature, k / 2, full);
#pragma unroll
      for (int box = 0; box < Tile::kDepth / 64; ++box) {
        copy_box(stage.activations[box], matrices.activations, first_row, 2 * (k + 64 * box), full);
      }
    }
  });
}

// A thread's two rows of the A operand are neighbours in the weight, so that it stores pairs.
__device__ __forceinline__ int feature_in_tile() { return threadIdx.x / 4 * 2; }

template <class T, class Tile>
__device__ __forceinline__ void store_sums(const float (&sums)[Tile::kRows / 2], const Operands<T>& operands,
                                           const Schedule& schedule, const Schedule::Segment& segment) {
  const int feature = schedule.first_feature(segment.tile) + feature_in_tile();
  const int row_in_tile = threadIdx.x % 4 * 2;
  const int row = schedule.first_row(segment.tile) + row_in_tile;
  if (feature >= operands.n) return;
  const auto store = [&](auto* to, int64_t pitch, float bias0, float bias1) {
#pragma unroll
    for (int i = 0; i < Tile::kRows / 4; ++i) {
      const int down = i / 2 * 8 + i % 2;
      const int sum = i / 2 * 4 + i % 2;
      if (row + down < operands.m) store_floats<2>(to + down * pitch, {sums[sum] + bias0, sums[sum + 2] + bias1});
    }
  };
  if (segment.end_step - segment.first_step == schedule.tile_steps) {
    store(operands.output + int64_t{row} * operands.n + feature, operands.n, operands.bias_at(feature),
          operands.bias_at(feature + 1));
  } else {
    store(schedule.piece(blockIdx.x, segment.tile) + row_in_tile * Tile::kFeatures + feature_in_tile(), Tile::kFeatures,
          -0.0F, -0.0F);
  }
}

template <class F, class Tile, class T = typename F::Element>
__device__ __forceinline__ void multiply_stages(typename Tile::Shared& shared, const Operands<T>& operands,
                                                const Schedule& schedule) {
  constexpr int kRowBytes = Tile::kDepth / 2;
  constexpr int kGroupsInStage = Tile::kDepth / 32;
  const PairDecoder<T> decode(shared.tables);
  // wgmma fixes the order of k: a lane needs one byte of every word, so a quad reads the same words.
  const uint32_t selector = decode.selector(threadIdx.x % 4);
  const float offset = offset_of<F>(operands.scales);
  Ring<Tile::kStages> ring;
  bool first_segment = true;

  schedule.for_each_segment([&](const Schedule::Segment& segment) {
    const int feature = schedule.first_feature(segment.tile) + feature_in_tile();
    const uint32_t rows[2] = {uint32_t(min(feature, operands.n - 1)), uint32_t(min(feature + 1, operands.n - 1))};
    PendingStepScales<F> pending;
    pending.load(operands, rows, segment.first_step);
    if (first_segment) {
      PendingMap<F>(operands.scales).store(shared.tables);
      wait_until_ready<Tile::kMathThreads + 32>();
      first_segment = false;
    }

    float sums[Tile::kRows / 2] = {};
    pin(sums);
    int finished_stage = -1;
    const auto release = [&] {
      if (finished_stage >= 0 && threadIdx.x % 32 == 0) shared.empty[finished_stage].arrive();
    };
    for (int step = segment.first_step; step < segment.end_step; ++step) {
      const StepScales<F> scales = pending.value(shared.tables, offset);
      pending.load(operands, rows, step + 1);
      Pair<T> scale;
      Vector<uint32_t, 4> words[2][2 * Tile::kBurst];
#pragma unroll
      for (int first_group = 0; first_group < kStep / 32; first_group += Tile::kBurst) {
        const auto& stage = shared.stages[ring.stage];
        if (first_group % kGroupsInStage == 0) shared.full[ring.stage].wait(ring.parity);

        const auto read = [&](int burst_group) {
#pragma unroll
          for (int i = 0; i < 2 * Tile::kBurst; ++i) {
            const uint32_t byte = swizzle<kRowBytes>((feature_in_tile() + i % 2) * kRowBytes) ^
                                  (burst_group + i / 2) % kGroupsInStage * 16;
            words[burst_group / Tile::kBurst % 2][i] =
                *reinterpret_cast<const Vector<uint32_t, 4>*>(stage.weights + byte);
          }
        };
        // Within a stage, packed words are read one burst ahead.
        if (first_group % kGroupsInStage == 0) read(first_group);
        if ((first_group + Tile::kBurst) % kGroupsInStage != 0) read(first_group + Tile::kBurst);

        uint32_t a[2 * Tile::kBurst][4];
#pragma unroll
        for (int g = 0; g < Tile::kBurst; ++g) {
          const int group = first_group + g;
          if (group % 2 == 0 || F::kHalved) scale = as_pair<T>(scales.of_half(group / 2, group % 2));
#pragma unroll
          for (int i = 0; i < 8; ++i) {
            const int row = i % 2;
            const uint32_t word = words[first_group / Tile::kBurst % 2][2 * g + row][i / 2];
            a[2 * g + i / 4][i % 4] = decode(word, selector, of_row(scale, row));
          }
        }

        const uint64_t b = operand_at(shared_address(stage.activations));
        wgmma_begin();
#pragma unroll
        for (int i = 0; i < 2 * Tile::kBurst; ++i) {
          const int k = first_group % kGroupsInStage * 32 + 16 * i;
          wgmma<T, Tile::kRows>(sums, a[i], b + (k / 64 * sizeof(stage.activations[0]) + k % 64 * 2) / 16);
        }
        wgmma_commit();
        wgmma_wait<1>();
        if (first_group % kGroupsInStage == 0) release();
        if ((first_group + Tile::kBurst) % kGroupsInStage == 0) {
          finished_stage = ring.stage;
          ring.advance();
        }
      }
    }
    wgmma_wait<0>();
    pin(sums);
    release();
    store_sums<T, Tile>(sums, operands, schedule, segment);
  });
}

template <class F, class Tile>
__global__ void __maxnreg__(Tile::kRegisters)
    product_wgmma_kernel(const __grid_constant__ WgmmaMatrices matrices,
                         const __grid_constant__ Operands<typename F::Element> operands, const Schedule schedule,
                         int prefetch_depth) {
  extern __shared__ __align__(1024) uint8_t shared_bytes[];
  auto& shared = *reinterpret_cast<typename Tile::Shared*>(shared_bytes);

  // Until the kernel ahead has ended, each role prepares what it can.
  if (const int helper = warp_index() - Tile::kMathThreads / 32; helper >= 0) {
    if constexpr (Tile::kTrades) give_up_registers<Tile::kLoaderRegisters>();
    if (helper > 0) return;
    const Schedule::Segment first = schedule.segment_at(blockIdx.x * schedule.block_steps);
    const int first_feature = schedule.first_feature(first.tile);
    if (elect_one()) {
      prefetch_description(matrices.weights);
      prefetch_description(matrices.activations);
      prefetch_scales<F>(operands, first_feature, Tile::kFeatures);
      const int end = min(first.end_step * kStep, first.first_step * kStep + prefetch_depth);
      for (int k = first.first_step * kStep; k < end; k += Tile::kDepth)
        prefetch_box(matrices.weights, first_feature, k / 2);
      for (int stage = 0; stage < Tile::kStages; ++stage) {
        shared.full[stage].init(1);
        shared.empty[stage].init(Tile::kMathThreads / 32);
      }
      publish_to_async_units();
    }
    __syncwarp();
    signal_ready<Tile::kMathThreads + 32>();
    await_previous_kernel();
    if (elect_one()) load_stages<Tile>(shared, matrices, schedule);
  } else {
    if constexpr (Tile::kTrades) take_registers<Tile::kMathRegisters>();
    shared.tables.template fill_pairs<Tile::kMathThreads>(operands);
    await_previous_kernel();
    multiply_stages<F, Tile>(shared, operands, schedule);
  }
}

template <class F, class Tile, class T = typename F::Element>
void launch_wgmma(Context& context, const Gpu& gpu, const Product4& args, int block_steps, int prefetch_depth) {
  const Operands<T> operands(args);
  const int row_tiles = int(ceil_div(args.m, Tile::kRows));
  Schedule schedule{.tile_features = Tile::kFeatures,
                    .tile_rows = Tile::kRows,
                    .row_tiles = row_tiles,
                    .tiles = row_tiles * int(ceil_div(args.n, Tile::kFeatures)),
                    .tile_steps = int(ceil_div(args.k, kStep)),
                    .block_steps = block_steps};
  allocate_pieces(context, schedule);
  const WgmmaMatrices matrices{describe_matrix(operands.packed, args.n, args.k / 2, Tile::kFeatures, Tile::kDepth / 2),
                               describe_matrix(operands.input, args.m, args.k * 2, Tile::kRows, 128)};
  launch<product_wgmma_kernel<F, Tile>>(
      context, {unsigned(schedule.blocks()), Tile::kThreads, sizeof(typename Tile::Shared), true}, matrices, operands,
      schedule, prefetch_depth);
  gather_pieces<T>(context, gpu, schedule, {operands.output, operands.bias, operands.m, operands.n});
}

}  // namespace bnb::cuda
