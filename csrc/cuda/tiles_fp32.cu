// The tiled product without tensor cores: for fp32 activations, and bf16 on sm75.
#include "cuda/tiles.cuh"

namespace bnb::cuda {
namespace {

constexpr int kThreads = 128;  // each has 8 outputs of every eighth row
constexpr int kDepth = 32;
constexpr int kPadding = 4;  // spreads rows over the banks

template <int kRows>
struct alignas(16) Stage {
  float activations[kRows][kDepth + kPadding];
  float weights[kDepth][kTileOutputs + kPadding];
  int rows[kRows];
};

constexpr __host__ __device__ int resident_blocks(int rows) { return rows <= 16 ? 4 : rows <= 32 ? 3 : 2; }

// Lanes 1 apart share rows, and lanes 2 apart outputs. Only in that order does a wide load from shared memory run at
// twice the rate.
__device__ __forceinline__ int own_row(int i) { return 8 * i + threadIdx.x % 32 / 8 * 2 + threadIdx.x / 2 % 2; }
__device__ __forceinline__ int own_output(int i) {
  return threadIdx.x / 32 * 32 + i / 4 * 16 + (threadIdx.x / 4 % 2 * 2 + threadIdx.x % 2) * 4 + i % 4;
}

template <int kRows, int kRoom>
__device__ __forceinline__ void multiply_stage(const Stage<kRoom>& stage, float (&sums)[kRows / 8][8]) {
  // Short runs are summed apart, since one long chain would lose fp32's accuracy.
  float run[kRows / 8][8] = {};
#pragma unroll 2
  for (int first = 0; first < kDepth; first += 4) {
    Vector<float, 4> x[kRows / 8];
#pragma unroll
    for (int r = 0; r < kRows / 8; ++r) x[r] = load_floats<4>(&stage.activations[own_row(r)][first]);
#pragma unroll
    for (int down = 0; down < 4; ++down) {
      const Vector<float, 4> w[2] = {load_floats<4>(&stage.weights[first + down][own_output(0)]),
                                     load_floats<4>(&stage.weights[first + down][own_output(4)])};
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        // Back and forth, so that each product reuses an operand and spares the register banks.
        const int output = i / (kRows / 8);
        const int r = output % 2 == 0 ? i % (kRows / 8) : (kRows - 1 - i) % (kRows / 8);
        run[r][output] += x[r][down] * w[output / 4][output % 4];
      }
    }
  }
#pragma unroll
  for (int i = 0; i < kRows; ++i) sums[i / 8][i % 8] += run[i / 8][i % 8];
}

template <int kRows, class Weights>
__global__ void __launch_bounds__(kThreads, resident_blocks(kRows))
    tiles_fp32_kernel(const __grid_constant__ Tiles tiles, const __grid_constant__ Weights weights) {
  constexpr int kLoads = ceil_div(kRows, 16);
  __shared__ Stage<16 * kLoads> stage;
  __shared__ typename Weights::Table table;
  if (tiles.is_idle()) return;
  weights.fill(table);
  if (threadIdx.x < 16 * kLoads) stage.rows[threadIdx.x] = tiles.row_at(min(threadIdx.x, kRows - 1));
  __syncthreads();

  const bool transposed = tiles.args.transposed;
  const int down = transposed ? threadIdx.x % 32 : 0;
  const int across = transposed ? threadIdx.x / 32 * 32 : threadIdx.x;
  PendingGroup<Weights> group(tiles, weights, transposed, down, across);
  int input_rows[kLoads];
#pragma unroll
  for (int i = 0; i < kLoads; ++i) input_rows[i] = max(stage.rows[16 * i + threadIdx.x / 8], 0) / tiles.routes.fan;
  float4 activations[kLoads];
  const auto load = [&](int64_t first) {
    group.load(first);
    const int64_t at = first + threadIdx.x % 8 * 4;
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const float* from = static_cast<const float*>(tiles.args.input.data) + input_rows[i] * tiles.input_pitch + at;
      activations[i] = at < tiles.end() ? *reinterpret_cast<const float4*>(from) : float4{};
    }
  };

  float sums[kRows / 8][8] = {};
  load(tiles.begin());
  for (int64_t first = tiles.begin(); first < tiles.end(); first += kDepth) {
    group.decode(table, [&](int part, const Vector<float, 8>& decoded) {
      if (transposed) return store_floats(&stage.weights[down][across + 8 * part], decoded);
#pragma unroll
      for (int i = 0; i < 8; ++i) stage.weights[8 * part + i][across] = decoded[i];
    });
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      *reinterpret_cast<float4*>(&stage.activations[16 * i + threadIdx.x / 8][threadIdx.x % 8 * 4]) = activations[i];
    }
    __syncthreads();
    load(first + kDepth);
    multiply_stage<kRows>(stage, sums);
    __syncthreads();
  }

  tiles.store<nv_bfloat16>([&](const auto& put) {
#pragma unroll
    for (int i = 0; i < kRows; i += 2) {
      put(stage.rows[own_row(i / 8)], tiles.first_output() + own_output(i % 8), sums[i / 8][i % 8],
          sums[i / 8][i % 8 + 1]);
    }
  });
}

template <int kRows, class Weight>
void launch_rows(Context& context, const Gpu& gpu, const Grouped& args, const Weight& weight) {
  const Tiles tiles(context, gpu, args, DType::f32, {kRows, kDepth, resident_blocks(kRows)});
  with_stored(args, weight, [&]<class Weights>(const Weights& weights) {
    launch<tiles_fp32_kernel<kRows, Weights>>(context, {tiles.blocks, kThreads}, tiles, weights);
  });
  tiles.add_parts(context);
}

}  // namespace

template <class Weight>
void tiles_fp32(Context& context, const Gpu& gpu, const Grouped& args, const Weight& weight) {
  const bool routed = args.routes.data != nullptr;
  // Routing is uneven, so an expert's tile has room to spare.
  const double rows = routed ? 1.3 * double(args.m) / experts_reached(args) : double(even_share(args.m, 64));
  if (rows <= 16) return launch_rows<16>(context, gpu, args, weight);
  if (rows <= 32) return launch_rows<32>(context, gpu, args, weight);
  if constexpr (std::is_same_v<Weight, Weight4>) {  // routes are sorted only into powers of two
    if (!routed && rows <= 48)
      return (rows <= 40 ? launch_rows<40, Weight> : launch_rows<48, Weight>)(context, gpu, args, weight);
  }
  launch_rows<64>(context, gpu, args, weight);
}

template void tiles_fp32(Context&, const Gpu&, const Grouped&, const Weight4&);
template void tiles_fp32(Context&, const Gpu&, const Grouped&, const WeightInt8&);

}  // namespace bnb::cuda
