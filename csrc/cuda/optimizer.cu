// An optimizer step over many tensors in one launch. Their addresses travel as kernel arguments, so a step
// copies nothing from the host and can be captured. Thread blocks take equal runs of all the blocks of state.
#include "cuda/kernels.h"
#include "cuda/optimizer_block.cuh"

namespace bnb::cuda {
namespace {

constexpr int kThreads = 512;
constexpr int kWarps = kThreads / 32;

struct Batch {
  static constexpr int kCapacity = 160;  // 13 KB of arguments

  Settings settings;
  int64_t number;
  const float* lr;
  const float* maps[2];
  float2* squares;  // of the parameter and the direction, at thread block + tensor; null without clipping
  int64_t run;      // blocks of state in each thread block's share
  int count;
  int64_t first_blocks[kCapacity + 1];
  StateTensor tensors[kCapacity];
};

// Calls `body(tensor index, first block, end block)` for this thread block's share.
template <class Body>
__device__ __forceinline__ void for_each_part(const Batch& batch, const Body& body) {
  const int64_t begin = blockIdx.x * batch.run;
  int index = 0;
  for (int stride = 128; stride > 0; stride /= 2) {
    if (index + stride < batch.count && batch.first_blocks[index + stride] <= begin) index += stride;
  }
  for (; index < batch.count && batch.first_blocks[index] < begin + batch.run; ++index) {
    const int64_t origin = batch.first_blocks[index];
    body(index, greater(begin, origin) - origin, lesser(begin + batch.run, batch.first_blocks[index + 1]) - origin);
  }
}

template <Rule kRule>
__device__ __forceinline__ Coefficients coefficients_of(const Batch& batch, const StateTensor& tensor) {
  return coefficients_for(kRule, batch.settings, batch.lr != nullptr ? *batch.lr : batch.settings.lr,
                          batch.number > 0 ? batch.number : *tensor.step + 1, tensor.stream);
}

template <Rule kRule, bool kQuantized>
__device__ __forceinline__ StateMaps& load_maps(const Batch& batch) {
  extern __shared__ __align__(16) uint8_t shared_bytes[];
  auto& maps = *reinterpret_cast<StateMaps*>(shared_bytes);
  if constexpr (kQuantized) {
    const int which = threadIdx.x / 256;
    if (which < min(moment_count(kRule), 2))
      maps.values[which][threadIdx.x % 256] = batch.maps[which][threadIdx.x % 256];
    __syncthreads();
  }
  return maps;
}

__device__ __forceinline__ float2 warp_sums(float2 value) { return {warp_sum(value.x), warp_sum(value.y)}; }

template <class T, Rule kRule, bool kQuantized>
__global__ void __launch_bounds__(kThreads, 2) measure_kernel(const __grid_constant__ Batch batch) {
  __shared__ float2 of_warp[kWarps];
  const StateMaps& maps = load_maps<kRule, kQuantized>(batch);
  for_each_part(batch, [&](int index, int64_t begin, int64_t end) {
    const StateTensor& tensor = batch.tensors[index];
    const Coefficients c = coefficients_of<kRule>(batch, tensor);
    float2 squares{};
    for_each_block<kWarps>(
        StateArrays<T, kRule, kQuantized>(tensor, begin, end), tensor.aligned, maps, [&](auto block) {
#pragma unroll
          for (int i = 0; i < 8; ++i) {
            const float direction = clipped_direction<kRule, kQuantized>(c, block.p[i], block.g[i], block.moments[i]);
            squares.x += block.p[i] * block.p[i];
            if (block.has(i)) squares.y += direction * direction;
          }
        });
    squares = warp_sums(squares);
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = squares;
    __syncthreads();
    squares = warp_sums(threadIdx.x < kWarps ? of_warp[threadIdx.x] : float2{});
    if (threadIdx.x == 0) batch.squares[blockIdx.x + index] = squares;
    __syncthreads();
  });
}

__device__ __forceinline__ float clipping_of(const Batch& batch, int index) {
  const int64_t last = (batch.first_blocks[index + 1] - 1) / batch.run;
  float2 squares{};
  for (int64_t part = batch.first_blocks[index] / batch.run + threadIdx.x % 32; part <= last; part += 32) {
    squares.x += batch.squares[part + index].x;
    squares.y += batch.squares[part + index].y;
  }
  squares = warp_sums(squares);
  return clipping_factor(batch.settings.max_unorm, squares.x, squares.y);
}

template <class T, Rule kRule, bool kQuantized>
__global__ void __launch_bounds__(kThreads, 2) step_kernel(const __grid_constant__ Batch batch) {
  StateMaps& maps = load_maps<kRule, kQuantized>(batch);
  bool tabulated = kQuantized;
#pragma unroll 1
  for (int which = 0; kQuantized && which < min(moment_count(kRule), 2); ++which) {
    tabulated = maps.search[which].fill(batch.maps[which], true) && tabulated;
  }

  for_each_part(batch, [&](int index, int64_t begin, int64_t end) {
    const StateTensor& tensor = batch.tensors[index];
    Coefficients c = coefficients_of<kRule>(batch, tensor);
    if (can_clip(kRule) && batch.squares != nullptr) c.lr *= clipping_of(batch, index);
    const StateArrays<T, kRule, kQuantized> arrays(tensor, begin, end);
    for_each_block<kWarps>(arrays, tensor.aligned, maps, [&](auto block) {
      float poison = 0;  // NaN if any gradient is not finite
#pragma unroll
      for (int i = 0; i < 8 && drops_bad_gradients(kRule, kQuantized); ++i) poison = fmaf(block.g[i], 0.0F, poison);
      if (poison == 0 && !batch.settings.skip_zeros) {
#pragma unroll
        for (int i = 0; i < 8; ++i) block.p[i] = update<kRule>(c, block.p[i], block.g[i], block.moments[i]);
      } else {
#pragma unroll
        for (int i = 0; i < 8; ++i)
          block.p[i] = guarded_update<kRule, kQuantized>(c, block.p[i], block.g[i], block.moments[i]);
      }
      if (std::is_same_v<T, nv_bfloat16> && batch.settings.stochastic) {
#pragma unroll
        for (int i = 0; i < 8; ++i)
          block.p[i] = round_stochastically(block.p[i], c.random_key, arrays.first + block.element(i));
      }
      block.store(maps, tabulated);
    });
  });
}

struct Counters {
  int64_t* steps[Batch::kCapacity];
};

__global__ void count_step_kernel(const __grid_constant__ Counters counters) { ++*counters.steps[threadIdx.x]; }

StateTensor describe(const OptimizerStep& args, const StepTensor& tensor) {
  const bool planes_aligned = args.rule != Rule::kAdemamix || tensor.count % 8 == 0;
  return {tensor.parameter.data,
          tensor.grad.data,
          {tensor.state1.data, tensor.state2.data},
          {static_cast<float*>(tensor.absmax1.data), static_cast<float*>(tensor.absmax2.data)},
          static_cast<int64_t*>(tensor.step.data),
          tensor.count,
          tensor.stream,
          planes_aligned && is_aligned(tensor.parameter, 16) && is_aligned(tensor.grad, 16) &&
              is_aligned(tensor.state1, 16) && is_aligned(tensor.state2, 16)};
}

template <class T, Rule kRule, bool kQuantized>
void launch_batch(Context& context, const Gpu& gpu, Batch& batch) {
  const int64_t blocks = batch.first_blocks[batch.count];
  // 8-bit state wants long runs, to repay filling the tables. Short ones balance better.
  const int64_t shares = gpu.multiprocessors * (kQuantized ? 2 : 16);
  batch.run = lesser(round_up(ceil_div(blocks, shares), kWarps), (1 << 30) / kStateBlock);
  const Grid grid{unsigned(ceil_div(blocks, batch.run)), kThreads, kQuantized ? int(sizeof(StateMaps)) : 0};
  if constexpr (can_clip(kRule)) {
    if (batch.settings.max_unorm > 0) {
      batch.squares =
          static_cast<float2*>(context.allocate(context, (grid.blocks.x + batch.count) * sizeof(float2)).data);
      launch<measure_kernel<T, kRule, kQuantized>>(context, {grid.blocks, kThreads, sizeof(StateMaps::values)}, batch);
    }
  }
  launch<step_kernel<T, kRule, kQuantized>>(context, grid, batch);
}

}  // namespace

void optimizer_step(Context& context, const OptimizerStep& args) {
  const Gpu gpu = use_gpu(context.device);
  const int64_t batch_size = even_share(args.tensor_count, Batch::kCapacity);
  for (int64_t first = 0; first < args.tensor_count; first += batch_size) {
    Batch batch{.settings = args.settings,
                .number = args.number,
                .lr = static_cast<const float*>(args.lr.data),
                .maps = {static_cast<const float*>(args.map1.data), static_cast<const float*>(args.map2.data)},
                .count = int(lesser(batch_size, args.tensor_count - first))};
    Counters counters{};
    for (int i = 0; i < batch.count; ++i) {
      batch.tensors[i] = describe(args, args.tensors[first + i]);
      batch.first_blocks[i + 1] = batch.first_blocks[i] + ceil_div(batch.tensors[i].count, kStateBlock);
      counters.steps[i] = batch.tensors[i].step;
    }
    with_dtype(args.dtype, [&]<class T>(T) {
      with_rule(args.rule, [&]<Rule kRule>() {
        (args.quantized ? launch_batch<T, kRule, true> : launch_batch<T, kRule, false>)(context, gpu, batch);
      });
    });
    if (args.number == 0) launch<count_step_kernel>(context, {1, batch.count}, counters);
  }
}

}  // namespace bnb::cuda
